"""The conversion. Rows wait as text in a temporary file, since a type must fit a whole column."""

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
from dien_batch.datasets.csv._rows import LineCounts, read_rows
from dien_batch.datasets.csv._types import TextColumn, typed
from dien_batch.options import CsvOptions
from dien_batch.output import OutputFile
from dien_batch.tables import rechunk

_GROUP_ROWS, _GROUP_BYTES = 500_000, 32 << 20
_FEW_BAD_LINES, _FEW_BAD_SHARE = 10, 0.05  # more than both is a misread file, and not a few slips
_log = logging.getLogger(__name__)


def convert_csv(sources: Sequence[str], output: OutputFile, options: CsvOptions) -> None:
    """Each source is a file, a folder or a glob."""
    found = TextFiles.find(sources)
    output.check([found])
    files = found.files
    root, counts = os.path.commonpath([*map(os.path.abspath, sources), *files]), LineCounts()
    try:
        # The file has no name, so no copy of the data outlives the process, even if it is killed.
        with tempfile.TemporaryFile() as store:
            tables = rechunk(_tables(files, root, options, counts), _GROUP_ROWS, _GROUP_BYTES)
            if (first := next(tables, None)) is None:
                raise DienError(f"All files of {sources[0]} are empty. Check what wrote them.")
            names = first.column_names
            _check_names(names, options)
            with pq.ParquetWriter(store, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
            _report(counts, len(files), options.skip_bad_lines)
            cells = pq.ParquetFile(store, read_dictionary=names)
            columns = [
                typed(TextColumn(cells, x), options, ";" in counts.separators) for x in names
            ]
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


def _tables(
    files: list[Path], root: str, options: CsvOptions, counts: LineCounts
) -> Iterator[pa.Table]:
    """All rows as text, in the first file's column order, with a column per key=value folder."""
    first_header: list[str] = []  # only compared under --names, where the columns always match
    names: list[str] = []
    for file in files:
        folders = file.parts[len(Path(root).parts) : -1]
        pairs = [unquote(os.fsencode(name)).partition("=") for name in folders if "=" in name]
        for header, table in read_rows(file, options, counts):
            for key, _, value in pairs:
                if key not in table.column_names:
                    text = pa.scalar(value.replace("__HIVE_DEFAULT_PARTITION__", "") or None, "str")
                    table = table.append_column(key, pa.repeat(text, len(table)))
            names = names or table.column_names
            if options.names is not None and header:
                first_header = first_header or list(header)
                if list(header) != first_header:
                    raise _other_columns(file, list(header), first_header)
            if sorted(table.column_names) != sorted(names):
                raise _other_columns(file, table.column_names, names)
            yield table if table.column_names == names else table.select(names)


def _other_columns(file: Path, own: list[str], earlier: list[str]) -> DienError:
    return DienError(
        f"{file} has the columns {own}, but the files before it have {earlier}. Leave it out, or "
        "convert it by itself."
    )


def _check_names(names: list[str], options: CsvOptions) -> None:
    name, uses = Counter(map(str.casefold, names)).most_common(1)[0]
    if uses > 1:
        raise DienError(f"{uses} columns are named {name!r}. Rename them with --names.")
    for flag, given in [("--text", options.text), ("--number", options.number)]:
        for name in given:
            if name not in names:
                hint = did_you_mean(name, names)
                raise DienError(f"{flag} names {name!r}, which is not a column.{hint}")


def _report(counts: LineCounts, files: int, skip_bad_lines: bool) -> None:
    """Log what became of every line, and refuse the files if too many were bad."""
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.lines.items() if count)
    _log.info(f"Read {counts.lines.total():,} lines of {files:,} file{'s' * (files > 1)}: {kinds}.")
    bad, rows = counts.lines["bad"], counts.lines["rows"]
    if bad:
        _log.warning(f"Left out {bad:,} bad line{'s' * int(bad > 1)}:")
    for file, example in counts.examples:
        _log.warning(f"  {f'{file}, ' * (files > 1)}{example}")
    if bad > min(rows, max(_FEW_BAD_LINES, _FEW_BAD_SHARE * (bad + rows))) and not skip_bad_lines:
        raise DienError(
            f"{bad:,} of {bad + rows:,} lines have the wrong number of columns. Check the "
            "--separator and the quotes, give --pad-short-lines if lines omit their empty last "
            "values, or go on without them with --skip-bad-lines."
        )
