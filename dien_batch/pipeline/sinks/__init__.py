"""Where the job's result goes: parts are staged, and a `Sink` publishes them."""

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.options import JobOptions
from dien_batch.pipeline.sinks._base import Sink
from dien_batch.pipeline.sinks._bigquery import BigQueryTable
from dien_batch.pipeline.sinks._delta import DeltaOutput
from dien_batch.pipeline.sinks._parquet import ParquetFolder
from dien_batch.pipeline.sinks._staging import Part, Receipt, Staging, Writers


def choose_sink(folder: Location, overwrite: bool, job: JobOptions, project: str | None) -> Sink:
    if job.bigquery_table is None:
        return (DeltaOutput if job.output_format == "delta" else ParquetFolder)(folder, overwrite)
    if job.output_format == "delta":
        raise DienError("--bigquery-table loads a Parquet folder. Drop --output-format delta.")
    return BigQueryTable.parse(folder, overwrite, job.bigquery_table, project)
