"""Loading the Parquet parts into BigQuery, with one load job that a retry does not repeat."""

import io
import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from itertools import count
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch._formats import checksum
from dien_batch._storage import Location
from dien_batch.output import Claim
from dien_batch.pipeline.sinks._columns import for_bigquery
from dien_batch.pipeline.sinks._parquet import ParquetFolder
from dien_batch.pipeline.sinks._staging import Part, Staging
from dien_batch.scoring import Counts, Summary
from dien_batch.tables import empty_table

if TYPE_CHECKING:
    from google.cloud import bigquery

_NAME = re.compile(
    r"(?P<project>[\w.:-]+)[:.](?P<dataset>\w+)\.(?P<table>[\w -]+)(?P<day>\$\d{8})?"
)


@dataclass(frozen=True)
class BigQueryTable(ParquetFolder):
    """The Parquet folder, and a table that its parts are loaded into."""

    dataset: str
    table: str
    day: str
    """Such as "$20240131" for that day's partition; empty for the whole table."""
    job_project: str
    """The project that runs the load job, which need not be the table's."""

    @classmethod
    def parse(
        cls, folder: Location, overwrite: bool, name: str, project: str | None
    ) -> "BigQueryTable":
        match = _NAME.fullmatch(name)
        if match is None:
            raise DienError(
                f"--bigquery-table {name!r} should look like project:dataset.table, or for one day "
                "like project:dataset.table$20240131."
            )
        if day := match["day"] or "":
            try:
                date.fromisoformat(day[1:])
            except ValueError:
                raise DienError(f"{day} in --bigquery-table is no day. Give $YYYYMMDD.") from None
        if not folder.origin.startswith("gs://"):
            raise DienError("BigQuery loads from Cloud Storage. Give a gs:// folder as --output.")
        dataset = f"{match['project']}.{match['dataset']}"
        table = f"{dataset}.{match['table']}"
        return cls(folder, overwrite, dataset, table, day, project or match["project"])

    @property
    def target(self) -> str:
        return self.table + self.day

    def fit(self, schema: pa.Schema) -> pa.Schema:
        schema = self._retyped(schema, for_bigquery, "BigQuery")
        self._try_load(schema)
        return schema

    def check(self, claim: Claim) -> None:
        super().check(claim)
        # A job that is resumed may have filled the table itself.
        if not (self.overwrite or claim.resumed) and self._rows():
            raise DienError(f"{self.target} already holds rows. Add --overwrite to replace them.")

    def replaced(self, new: Counts) -> Summary | None:
        """With a new folder each night there is no summary, only the table's number of rows."""
        return super().replaced(new) or {
            "counts": {"rows_written": self._rows()},
            "rules": new.rules,
        }

    def publish(
        self, staging: Staging, parts: Sequence[tuple[int, Part]], summary: Summary
    ) -> None:
        """The load comes first, so the folder stays as it is while that runs, and if it fails."""
        self._load(staging)
        super().publish(staging, parts, summary)

    def _load(self, staging: Staging) -> None:
        parts = str(staging.folder / f"*-{staging.token}.scored")
        name = f"dien_batch_{staging.token}_{checksum(f'{self.target} {parts}'.encode())[:16]}"
        staging.require()
        with self._client() as client:
            from google.api_core.exceptions import Conflict

            config = self._load_config()
            location = client.get_dataset(self.dataset).location
            # BigQuery runs an id only once. The next id is tried only if that job failed.
            for attempt in count():
                job_id = f"{name}_{attempt}"
                try:
                    job = client.load_table_from_uri(
                        parts, self.target, job_id=job_id, location=location, job_config=config
                    )
                except Conflict:
                    job = client.get_job(job_id, location=location)
                    if job.error_result:
                        continue
                job.result()
                return

    def _try_load(self, schema: pa.Schema) -> None:
        """Find BigQuery's objections before scoring, by loading no rows into an empty copy."""
        pq.write_table(empty_table(schema), file := io.BytesIO())
        twin = f"{self.dataset}.dien_batch_trial_{secrets.token_hex(8)}"
        with self._client() as client:
            from google.api_core.exceptions import GoogleAPIError

            location, table = client.get_dataset(self.dataset).location, self._find(self.table)
            try:
                if table:
                    self._require_same_kind(table)
                    client.create_table(_twin_of(table, twin))
                client.load_table_from_file(
                    file,
                    twin + self.day,
                    rewind=True,
                    size=file.tell(),
                    location=location,
                    job_config=self._load_config(),
                ).result()
            finally:
                # If creating the copy failed, so does this, and the first error says more.
                with suppress(GoogleAPIError):
                    client.delete_table(twin)

    def _require_same_kind(self, table: "bigquery.Table") -> None:
        if table.table_type != "TABLE":
            raise DienError(f"{self.table} is of the type {table.table_type}. Name a plain table.")
        days = table.time_partitioning
        by_load_time = days is not None and days.field is None
        if by_load_time and not self.day:
            raise DienError(
                f"{self.table} has partitions by time, and the job would replace them all. Name "
                f"one, in single quotes: '{self.table}$YYYYMMDD'."
            )
        if self.day and not (by_load_time and days.type_ == "DAY"):
            raise DienError(
                f"{self.table} has no daily partitions by ingestion time, so it cannot take "
                f"{self.day}. Name a new table, which the job makes so."
            )

    def _load_config(self) -> "bigquery.LoadJobConfig":
        from google.cloud import bigquery

        config = bigquery.LoadJobConfig(source_format="PARQUET")
        # WRITE_TRUNCATE would also remove the table's row access policies and policy tags.
        config.write_disposition = "WRITE_TRUNCATE_DATA" if self.overwrite else "WRITE_EMPTY"
        if self.overwrite:
            config.schema_update_options = ["ALLOW_FIELD_ADDITION", "ALLOW_FIELD_RELAXATION"]
        # Each decimal gets the first that holds all of its type, so that no value is refused.
        config.decimal_target_types = ["NUMERIC", "BIGNUMERIC", "STRING"]
        config.parquet_options = bigquery.ParquetOptions.from_api_repr(
            {"enableListInference": True}
        )
        # Only for a new table: for an existing one, the clustering and expiry would be needed too.
        if self.day and not self._find(self.table):
            config.time_partitioning = bigquery.TimePartitioning("DAY")
        return config

    def _rows(self) -> int:
        table = self._find(self.target)
        return table.num_rows if table else 0

    def _find(self, name: str) -> "bigquery.Table | None":
        with self._client() as client:
            from google.api_core.exceptions import NotFound

            with suppress(NotFound):
                return client.get_table(name)
        return None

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
                f"Cannot load {self.target}: {' '.join(str(error).split())}. Fix that and run the "
                "same command again; parts that are already scored are kept."
            ) from error


def _twin_of(table: "bigquery.Table", name: str) -> "bigquery.Table":
    """An empty table with the same columns, without policies, which need further rights."""
    from google.cloud import bigquery

    def without_policies(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: entries[key] for key in entries.keys() - {"policyTags", "dataPolicies"}}

    fields = json.dumps([field.to_api_repr() for field in table.schema])
    twin = bigquery.Table(name, json.loads(fields, object_hook=without_policies))
    twin.time_partitioning = table.time_partitioning
    return twin
