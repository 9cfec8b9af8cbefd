"""The files' rows are stored as text, since only a whole column tells its type."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError, did_you_mean
from dien_batch.datasets._files import TextFiles, write_rows
from dien_batch.datasets.csv._rows import Layout, LineCounts, read_rows
from dien_batch.datasets.csv._types import Column, Spelling, typed
from dien_batch.output import OutputFile
from dien_batch.tables import rechunk

_GROUP_ROWS, _GROUP_BYTES = 500_000, 32 << 20
_FEW_BAD_LINES, _FEW_BAD_SHARE = 10, 0.05
_log = logging.getLogger(__name__)


def convert_csv(
    sources: Sequence[str],
    output: OutputFile,
    layout: Layout,
    spelling: Spelling,
    skip_bad_lines: bool,
) -> None:
    """Each source is a file, a folder or a glob."""
    found = TextFiles.find(sources)
    output.check([found])
    files = found.files
    root, tally = os.path.commonpath([*map(os.path.abspath, sources), *files]), LineCounts()
    try:
        # It has no name, so no copy of the data outlives the process, however that ends.
        with tempfile.TemporaryFile() as store:
            tables = rechunk(_tables(files, root, layout, tally), _GROUP_ROWS, _GROUP_BYTES)
            if (first := next(tables, None)) is None:
                raise DienError(f"All files of {sources[0]} are empty. Check what wrote them.")
            names = first.column_names
            _check_names(names, spelling)
            with pq.ParquetWriter(store, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
            _report(tally, len(files), skip_bad_lines)
            cells = pq.ParquetFile(store, read_dictionary=names)
            columns = [typed(Column(cells, x), spelling, ";" in tally.separators) for x in names]
            groups = (
                pa.table({each.name: each.read(group).dictionary_decode() for each in columns})
                for group in range(cells.num_row_groups)
            )
            write_rows(groups, output)
    except DienError:
        raise
    except OSError as error:
        raise DienError(
            f"Cannot keep the rows in {tempfile.gettempdir()}: {error}. Free some space there, or "
            "set TMPDIR to another folder."
        ) from error


def _tables(files: list[Path], root: str, layout: Layout, tally: LineCounts) -> Iterator[pa.Table]:
    """Every file's rows in the first one's columns, with those that its folders name."""
    headers: dict[tuple[str, ...], Path] = {}
    names: list[str] = []
    for file in files:
        folders = file.parts[len(Path(root).parts) : -1]
        pairs = [unquote(os.fsencode(name)).partition("=") for name in folders if "=" in name]
        for header, table in read_rows(file, layout, tally):
            if layout.names and header:
                headers.setdefault(tuple(header), file)
            for key, _, value in pairs:
                if key not in table.column_names:
                    text = pa.scalar(value.replace("__HIVE_DEFAULT_PARTITION__", "") or None, "str")
                    table = table.append_column(key, pa.repeat(text, len(table)))
            names = names or table.column_names
            if len(headers) > 1 or sorted(table.column_names) != sorted(names):
                own, others = (
                    (header, next(iter(headers))) if headers else (table.column_names, names)
                )
                raise DienError(
                    f"{file} has the columns {list(own or ())}, but the files before it have "
                    f"{list(others)}. Leave it out, or convert it by itself."
                )
            yield table if table.column_names == names else table.select(names)


def _check_names(names: list[str], spelling: Spelling) -> None:
    name, uses = Counter(map(str.casefold, names)).most_common(1)[0]
    if uses > 1:
        raise DienError(f"{uses} columns are named {name!r}. Rename them with --names.")
    for flag, given in [("--text", spelling.text), ("--number", spelling.numbers)]:
        for name in given:
            if name not in names:
                hint = did_you_mean(name, names)
                raise DienError(f"{flag} names {name!r}, which is no column.{hint}")


def _report(tally: LineCounts, files: int, skip_bad_lines: bool) -> None:
    counts = ", ".join(f"{count:,} {kind}" for kind, count in tally.lines.items() if count)
    _log.info(f"Read {tally.lines.total():,} lines of {files:,} file{'s' * (files > 1)}: {counts}.")
    bad, rows = tally.lines["bad"], tally.lines["rows"]
    if bad:
        _log.warning(f"Left out {bad:,} bad line{'s' * int(bad > 1)}:")
    for file, example in tally.examples:
        _log.warning(f"  {f'{file}, ' * (files > 1)}{example}")
    if bad > min(rows, max(_FEW_BAD_LINES, _FEW_BAD_SHARE * (bad + rows))) and not skip_bad_lines:
        raise DienError(
            f"{bad:,} of {bad + rows:,} lines have the wrong number of columns. Check the "
            "--separator and the quotes, give --pad-short-lines if lines omit their empty last "
            "values, or go on without them with --skip-bad-lines."
        )
