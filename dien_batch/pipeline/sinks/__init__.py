"""Where the job's result goes: parts are staged, and a `Sink` publishes them."""

from dien_batch._storage import Location
from dien_batch.pipeline.sinks._base import Sink
from dien_batch.pipeline.sinks._bigquery import BigQueryTable
from dien_batch.pipeline.sinks._parquet import ParquetFolder
from dien_batch.pipeline.sinks._staging import Part, Receipt, Staging

__all__ = ["Part", "Receipt", "Sink", "Staging", "choose_sink"]


def choose_sink(
    folder: Location, overwrite: bool, bigquery_table: str | None, project: str | None
) -> Sink:
    if bigquery_table is None:
        return ParquetFolder(folder, overwrite)
    return BigQueryTable.parse(folder, overwrite, bigquery_table, project)
