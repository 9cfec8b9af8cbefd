"""Loading the Parquet parts into BigQuery, with one load job that a retry does not repeat."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch._formats import checksum
from dien_batch._storage import Location
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline.sinks._parquet import ParquetFolder
from dien_batch.pipeline.sinks._staging import Staging
from dien_batch.scoring import Counts, Summary

if TYPE_CHECKING:
    from google.cloud import bigquery

_NAME = re.compile(r"(?P<project>[\w.:-]+)[:.](?P<dataset>\w+)\.(?P<table>[\w -]+)")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BigQueryTable(ParquetFolder):
    """The Parquet folder, and a table that its parts are loaded into."""

    dataset: str
    table: str
    job_project: str
    """Runs the load job, and needs no rights in the table's project beyond the dataset."""

    @classmethod
    def parse(
        cls, folder: Location, overwrite: bool, name: str, project: str | None
    ) -> "BigQueryTable":
        match = _NAME.fullmatch(name)
        if match is None:
            raise DienError(f"--bigquery-table {name!r} should look like project:dataset.table.")
        if not folder.origin.startswith("gs://"):
            raise DienError("BigQuery loads from Cloud Storage. Give a gs:// folder as --output.")
        dataset = f"{match['project']}.{match['dataset']}"
        table = f"{dataset}.{match['table']}"
        return cls(folder, overwrite, dataset, table, project or match["project"])

    def fit(self, plan: Plan) -> Plan:
        """The same plan, with times in a unit that BigQuery loads as TIMESTAMP."""
        schema = plan.output_schemas["scored"]
        fine = {i: field for i, field in enumerate(schema) if "timestamp[ns" in str(field.type)}
        if not fine:
            return plan
        for index, field in fine.items():
            _log.warning(
                f"Writing the times of {field.name!r} in microseconds: BigQuery would load "
                "nanoseconds as integers. The job fails if that would change a time."
            )
            schema = schema.set(index, _in_microseconds(field))
        return replace(
            plan,
            output_schemas={**plan.output_schemas, "scored": schema},
            fingerprint=checksum(f"{plan.fingerprint} in microseconds".encode()),
        )

    def cast(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        try:
            return super().cast(table, schema)
        except pa.ArrowInvalid as error:
            raise DienError(
                f"A time is finer than the microseconds that BigQuery keeps ({error}). Round it in "
                "the input, or store it as an integer, or drop --bigquery-table."
            ) from error

    def check(self, fingerprint: str) -> Staging:
        staging = super().check(fingerprint)
        with self._client() as client:
            client.get_dataset(self.dataset)
        # A job that is resumed may have filled the table itself.
        if not (self.overwrite or staging.resumed) and self._rows():
            raise DienError(f"{self.table} already holds rows. Add --overwrite to replace them.")
        return staging

    def replaced(self, new: Counts) -> Summary | None:
        """The folder may be a new one each night. Then only the table's rows are known."""
        return super().replaced(new) or {
            "counts": {"rows_written": self._rows()},
            "rules": new.rules,
        }

    def before_commit(self, staging: Staging) -> None:
        parts = str(self.folder / f"part-*-dien-{staging.token}.parquet")
        name = f"dien_batch_{staging.token}_{checksum(f'{self.table} {parts}'.encode())[:16]}"
        staging.require_claim()
        with self._client() as client:
            from google.api_core.exceptions import Conflict
            from google.cloud import bigquery

            config = bigquery.LoadJobConfig(source_format="PARQUET")
            # WRITE_TRUNCATE would also remove the table's row access policies and policy tags.
            config.write_disposition = "WRITE_TRUNCATE_DATA" if self.overwrite else "WRITE_EMPTY"
            if self.overwrite:
                config.schema_update_options = ["ALLOW_FIELD_ADDITION", "ALLOW_FIELD_RELAXATION"]
            config.parquet_options = bigquery.ParquetOptions.from_api_repr(
                {"enableListInference": True}
            )
            location = client.get_dataset(self.dataset).location
            # BigQuery runs an id only once. The next id is tried only if that job failed.
            for attempt in count():
                job_id = f"{name}_{attempt}"
                try:
                    job = client.load_table_from_uri(
                        parts, self.table, job_id=job_id, location=location, job_config=config
                    )
                except Conflict:
                    job = client.get_job(job_id, location=location)
                    if job.error_result:
                        continue
                job.result()
                return

    def _rows(self) -> int:
        with self._client() as client:
            from google.api_core.exceptions import NotFound

            with suppress(NotFound):
                return client.get_table(self.table).num_rows
        return 0

    @contextmanager
    def _client(self) -> Iterator["bigquery.Client"]:
        try:
            from google.api_core.exceptions import GoogleAPIError
            from google.auth.credentials import AnonymousCredentials
            from google.auth.exceptions import GoogleAuthError
            from google.cloud import bigquery
        except ImportError as error:
            raise DienError("--bigquery-table needs the `gcp` extra. Install it.") from error
        # The client sends its requests to an emulator, but would still look for credentials.
        credentials = AnonymousCredentials() if os.environ.get("BIGQUERY_EMULATOR_HOST") else None
        try:
            with bigquery.Client(self.job_project, credentials) as client:
                yield client
        except (GoogleAPIError, GoogleAuthError) as error:
            raise DienError(
                f"Cannot load {self.table}: {' '.join(str(error).split())}. Fix that and run the "
                "same command again; parts that are already scored are kept."
            ) from error


def _in_microseconds(field: pa.Field) -> pa.Field:
    # Parquet 2.4 has no nanoseconds, so Arrow changes them at any depth of lists and structs.
    file = pa.BufferOutputStream()
    pq.write_metadata(pa.schema([field]), file, version="2.4", use_compliant_nested_type=False)
    return pq.read_schema(pa.BufferReader(file.getvalue())).field(0)
