"""A Delta table, which one commit turns from the earlier result into the new one.

The parts are added under names of their own, and the commit lists them and holds the summary.
`_rejected/`, `_summary.json` and `_SUCCESS` then follow the log. No part is ever deleted: a reader
may still be at an earlier version, and a job that was overtaken may yet commit its own.
"""

import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch.pipeline._plan import Plan
from dien_batch.pipeline.sinks._base import Sink, in_parallel
from dien_batch.pipeline.sinks._columns import for_delta
from dien_batch.pipeline.sinks._staging import Part, Staging, read_json
from dien_batch.scoring import Summary
from dien_batch.tables import DELTA_LOG, REJECTED, SUCCESS, SUMMARY, using_delta

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from deltalake.transaction import AddAction

_PART = re.compile(r"part-\d+-delta-([0-9a-f]{8})\.(?:parquet|pq)")
_SUMMARY_KEY = "dien_batch"
# Each of these asks more of a writer than to list its files.
_DEMANDS = re.compile(r"delta\.(appendOnly=true|columnMapping\.mode=(name|id)|constraints\.)")


class DeltaOutput(Sink):
    """For --output-format delta."""

    def requirements(self) -> dict[str, str]:
        return {"deltalake": version("deltalake")}

    def fit(self, plan: Plan) -> Plan:
        plan = self._retyped(plan, for_delta, "Delta")
        with using_delta(self.folder):
            from deltalake import Schema

            Schema.from_arrow(plan.output_schemas["scored"])  # refuses names that differ in case
        return plan

    def check(self, fingerprint: str) -> Staging:
        staging, summary = Staging.open(self.folder, fingerprint), self.summary()
        if table := self._open():
            self._require_replaceable(table, summary)
        else:
            self._require_only(_PART, re.compile(DELTA_LOG))
        if summary and not self.overwrite and summary["token"] != staging.token:
            raise self._needs_overwrite()
        self.folder.require_writable()
        self.folder.clear_temporaries()
        return staging

    def summary(self) -> Summary:
        return self._summary(self._open())

    def publish(
        self, staging: Staging, parts: Sequence[tuple[int, Part]], summary: Summary
    ) -> None:
        def add(bucket: int, part: Part) -> "AddAction | None":
            name = f"part-{bucket:05d}-delta-{staging.attempt}"
            name = f"{name}.parquet" if part == "scored" else f"{REJECTED}/{name}.pq"
            staging.file(bucket, part).copy_to(self.folder / name)
            return self._added(name) if part == "scored" else None

        staging.require_claim()
        added = [action for action in in_parallel(add, parts) if action]
        # The commit fails if any other has come since this, and a later job claims before its own.
        table = self._open()
        staging.require_claim()
        if self._summary(table).get("attempt") != staging.attempt:
            self._commit(table, added, summary)

    def repair(self, staging: Staging) -> None:
        rejected, copy = (self.folder / REJECTED).entries(), self.folder / SUMMARY
        # The log is read again after each write, in case a later job has committed meanwhile.
        while (summary := self.summary()) and summary["attempt"] != read_json(copy).get("attempt"):
            copy.write_bytes(f"{json.dumps(summary, indent=2)}\n".encode())
        if staging.is_anothers():  # asked after the listing, so no listed file is a later job's
            return
        for entry in rejected:
            if (match := _PART.fullmatch(entry.base_name)) and match[1] != summary.get("attempt"):
                self.folder.at(entry.path).delete()
        if summary and not (self.folder / SUCCESS).exists():
            (self.folder / SUCCESS).write_bytes(b"")

    def _open(self) -> "DeltaTable | None":
        log = [] if self.folder.is_file() else (self.folder / DELTA_LOG).entries()
        if not any(entry.extension == "json" for entry in log):
            return None
        with using_delta(self.folder) as (uri, options):
            from deltalake import DeltaTable

            return DeltaTable(uri, storage_options=options)

    def _summary(self, table: "DeltaTable | None") -> Summary:
        """Others may have committed since, to compact the table, and old commits expire."""
        if table is None:
            return {}
        with using_delta(self.folder):
            ours = (commit[_SUMMARY_KEY] for commit in table.history() if _SUMMARY_KEY in commit)
            return json.loads(next(ours, "{}")) or read_json(self.folder / SUMMARY)

    def _require_replaceable(self, table: "DeltaTable", summary: Summary) -> None:
        if not summary and table.file_uris():
            raise DienError(
                f"{self.folder} is a Delta table that dien-batch did not write and will not "
                "replace. Empty it, or choose another --output."
            )
        metadata = table.metadata()
        settings = (f"{name}={value}" for name, value in metadata.configuration.items())
        demands = [f"the partition column {name!r}" for name in metadata.partition_columns]
        if demands := demands + list(filter(_DEMANDS.match, settings)):
            raise DienError(
                f"The Delta table {self.folder} has {demands[0]}, which dien-batch cannot honor. "
                "Remove that, or choose another --output."
            )

    def _added(self, name: str) -> "AddAction":
        from deltalake.transaction import AddAction

        info = (file := self.folder / name).info()
        stats = {"numRecords": pq.read_metadata(file.path, filesystem=file.filesystem).num_rows}
        return AddAction(name, info.size, {}, info.mtime_ns // 10**6, True, json.dumps(stats))

    def _commit(
        self, table: "DeltaTable | None", added: list["AddAction"], summary: Summary
    ) -> None:
        first = self.folder / added[0].path
        columns = pq.read_schema(first.path, filesystem=first.filesystem)
        with using_delta(self.folder) as (uri, options):
            from deltalake import CommitProperties, Schema, TableFeatures
            from deltalake.transaction import create_table_with_add_actions

            schema = Schema.from_arrow(pa.schema(zip(columns.names, columns.types, strict=True)))
            notes = CommitProperties({_SUMMARY_KEY: json.dumps(summary)}, max_commit_retries=0)
            if table is None:
                create_table_with_add_actions(
                    uri, schema, added, storage_options=options, commit_properties=notes
                )
                return
            # The library would commit such a column without its feature, and break the table.
            has_feature = "timestampNtz" in (table.protocol().reader_features or ())
            if '"timestamp_ntz"' in schema.to_json() and not has_feature:
                once = CommitProperties(max_commit_retries=0)
                feature = TableFeatures.TimestampWithoutTimezone
                table.alter.add_feature(feature, True, commit_properties=once)
            table.create_write_transaction([*added], "overwrite", schema, commit_properties=notes)
