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

from dien_batch._errors import DienError, DienOSError
from dien_batch._storage import Location
from dien_batch.output import Claim
from dien_batch.pipeline.sinks._base import Sink, in_parallel
from dien_batch.pipeline.sinks._columns import for_delta
from dien_batch.pipeline.sinks._delta_target import in_target_types, require_committable
from dien_batch.pipeline.sinks._staging import Part, Staging
from dien_batch.scoring import Summary
from dien_batch.tables import DELTA_LOG, REJECTED, SUCCESS, SUMMARY, using_delta

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from deltalake.transaction import AddAction

_PART = re.compile(r"part-\d+-delta-([0-9a-f]{8})\.(?:parquet|pq)")
_SUMMARY_KEY = "dien_batch"
_COMMIT = re.compile(r"[0-9]{20}\.json")


class DeltaOutput(Sink):
    """For --output-format delta."""

    def requirements(self) -> dict[str, str]:
        return {"deltalake": version("deltalake")}

    def fit(self, schema: pa.Schema) -> pa.Schema:
        schema = self._retyped(schema, for_delta, "Delta")
        with using_delta(self.folder):
            from deltalake import Schema

            # These are the types of a new table. This also refuses names that differ only in case.
            schema = pa.schema(Schema.from_arrow(_bare(schema)).to_arrow())
        if table := self._open():
            self._require_replaceable(table)
            schema = in_target_types(schema, table, self.folder)
        return schema

    def earlier_result(self, claim: Claim) -> str | None:
        if self._open():
            (self.folder / DELTA_LOG).require_writable()
        else:
            self._require_only(_PART, re.compile(DELTA_LOG))
        return None if self.summary().get("token") in (None, claim.token) else "a result"

    def summary(self) -> Summary:
        """From our latest commit, or from the copy beside the log once that commit has expired.

        Others may have committed since, to compact the table. The log is read directly, because
        the library's history is empty if the path holds `#` or `?`.
        """
        commits = self._commits()
        for commit in reversed(commits):
            for line in commit.read_bytes().splitlines():
                if _SUMMARY_KEY.encode() in line and (
                    ours := json.loads(line).get("commitInfo", {}).get(_SUMMARY_KEY)
                ):
                    return json.loads(ours)
        return self._stored_summary() if commits else {}

    def publish(
        self, staging: Staging, parts: Sequence[tuple[int, Part]], summary: Summary
    ) -> None:
        def add(bucket: int, part: Part) -> "AddAction | None":
            name = f"part-{bucket:05d}-delta-{staging.attempt}"
            name = f"{name}.parquet" if part == "scored" else f"{REJECTED}/{name}.pq"
            staging.file(bucket, part).copy_to(self.folder / name)
            return self._added(name) if part == "scored" else None

        staging.require()
        added = [action for action in in_parallel(add, parts) if action]
        # The commit fails if another one follows this opening, and a later job claims the output
        # before it commits. So a job that was overtaken cannot commit over the later one.
        table = self._open()
        staging.require()
        if not self.has_published(staging):
            self._commit(table, added, summary)

    def settle(self, folder: Location, claim: Claim) -> None:
        rejected, copy = (self.folder / REJECTED).entries(), self.folder / SUMMARY
        # The log is read again after each write, in case a later job has committed meanwhile.
        while (summary := self.summary()) and summary["attempt"] != copy.read_json().get("attempt"):
            try:
                copy.write_bytes(f"{json.dumps(summary, indent=2)}\n".encode())
            except OSError as error:
                raise DienOSError(
                    f"The table's last commit stands, but lacks its summary. {error}"
                ) from error
        if claim.is_anothers():  # checked after the listing, so no listed file is a later job's
            return
        for entry in rejected:
            if (match := _PART.fullmatch(entry.base_name)) and match[1] != summary.get("attempt"):
                self.folder.at(entry.path).delete()
        if summary and not (self.folder / SUCCESS).exists():
            (self.folder / SUCCESS).write_bytes(b"")

    def _commits(self) -> list[Location]:
        log = [] if self.folder.is_file() else (self.folder / DELTA_LOG).entries()
        return [self.folder.at(x.path) for x in log if _COMMIT.fullmatch(x.base_name)]

    def _open(self) -> "DeltaTable | None":
        if not self._commits():
            return None
        with using_delta(self.folder) as (uri, options):
            from deltalake import DeltaTable

            return DeltaTable(uri, storage_options=options)

    def _require_replaceable(self, table: "DeltaTable") -> None:
        with using_delta(self.folder):
            if not self.summary() and table.file_uris():
                raise DienError(
                    f"{self.folder} is a Delta table that dien-batch did not write and will not "
                    "replace. Empty it, or choose another --output."
                )
            require_committable(table, self.folder)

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

            schema = Schema.from_arrow(_bare(columns))
            notes = CommitProperties({_SUMMARY_KEY: json.dumps(summary)}, max_commit_retries=0)
            if table is None:
                create_table_with_add_actions(
                    uri, schema, added, storage_options=options, commit_properties=notes
                )
                return
            in_target_types(columns, table, self.folder)  # it may have changed during the job
            kept = table.schema().fields
            names = {field.name.casefold() for field in kept}
            schema = Schema([*kept, *(x for x in schema.fields if x.name.casefold() not in names)])
            # The library would commit such a column without its feature, and break the table.
            has_feature = "timestampNtz" in (table.protocol().reader_features or ())
            if '"timestamp_ntz"' in schema.to_json() and not has_feature:
                once = CommitProperties(max_commit_retries=0)
                feature = TableFeatures.TimestampWithoutTimezone
                table.alter.add_feature(feature, True, commit_properties=once)
            table.create_write_transaction([*added], "overwrite", schema, commit_properties=notes)


def _bare(schema: pa.Schema) -> pa.Schema:
    return pa.schema(zip(schema.names, schema.types, strict=True))
