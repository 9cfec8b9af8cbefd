"""What `prepare csv` and `prepare json` share: finding the input files, and writing the table."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.output import OutputFile

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextFiles:
    """The files that the user's `sources` name, each of which is a file, a folder or a glob."""

    sources: Sequence[str]
    files: list[Path]
    role = "input"

    @classmethod
    def find(cls, sources: Sequence[str]) -> "TextFiles":
        return cls(sources, list(dict.fromkeys(chain.from_iterable(map(_files_of, sources)))))

    def holds(self, place: Location) -> bool:
        """Whether `place` is one of the files, or would be read from a source folder next time."""
        folders = filter(os.path.isdir, self.sources) if place.name[:1] not in "._" else ()
        real = Path(os.path.realpath(str(place)))
        return any(real.is_relative_to(os.path.realpath(x)) for x in [*folders, *self.files])


def write_rows(tables: Iterator[pa.Table], output: OutputFile) -> None:
    """Write one or more tables as one Parquet file, and log its columns."""
    first, rows, missing = next(tables), 0, Counter[str]()
    with (
        output.create() as stream,
        pq.ParquetWriter(stream, first.schema, compression="zstd") as writer,
    ):
        for table in chain([first], tables):
            writer.write_table(table)
            rows += len(table)
            missing.update({name: table[name].null_count for name in table.column_names})
    _log.info(f"Wrote {rows:,} rows to {output.file}:")
    for field in first.schema:
        gaps = f", {missing[field.name]:,} missing" * bool(missing[field.name])
        _log.info(f"  {field.name:<20} {field.type}{gaps}")


def _files_of(source: str) -> list[Path]:
    """One source's files in natural order, so part-2 comes before part-10."""
    files = []
    matches = [source] if os.path.exists(source) else glob.glob(source, recursive=True)
    for match in (Path(os.path.abspath(each)) for each in matches):
        if (match / "_temporary").exists() or match.name == "_temporary":
            raise DienError(f"{source} has a _temporary folder. Wait until its export has ended.")
        for file in [*match.rglob("*")] if match.is_dir() else [match]:
            parts = file.relative_to(os.path.commonpath([file, os.path.abspath(source)])).parts
            # As in Spark, a leading underscore hides a name unless it is a partition.
            if not file.is_dir() and not any(re.fullmatch(r"\..*|_[^=]*", part) for part in parts):
                files.append(file)
    if not files:
        raise DienError(f"There is no file in {source!r}. Check the path.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))
