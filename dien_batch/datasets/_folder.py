"""Writing a data set's tables into a folder."""

import logging
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.output import OutputFile

Tables = dict[str, pa.Table]
_NAMES = ("events", "items", "users", "samples", "histories", "candidates", "held_out")
_LAST_SECOND = 10**10  # the year 2286. A larger time must be in a smaller unit
_log = logging.getLogger(__name__)


def from_epoch_seconds(times: pa.ChunkedArray, source: Path) -> pa.ChunkedArray:
    if (latest := pc.max(times).as_py() or 0) > _LAST_SECOND:
        raise DienError(
            f"The time {latest} in {source} is too large. Give times in seconds since 1970."
        )
    return times.cast(pa.timestamp("s", "UTC"))


def write_tables(make: Callable[[], Tables], folder: Path, overwrite: bool) -> None:
    """Check every file that a data set may have, and only then `make` the tables and write them."""
    files = {x: OutputFile(Location.parse(folder) / f"{x}.parquet", overwrite) for x in _NAMES}
    for output in files.values():
        output.check()
    for name, table in make().items():
        with files[name].create() as stream:
            pq.write_table(table, stream, compression="zstd")
        _log.info(f"  {files[name].file.name:<20}{len(table):>12,} rows")
