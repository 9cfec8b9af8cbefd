"""A folder of Parquet parts, which opens as the earlier table, as the new one, or not at all.

1. Add a barrier: a file that is named like a part but is not Parquet, so that readers fail.
2. Add the new parts beside the earlier ones.
3. Replace `_summary.json`. That commits: the summary's token says which parts are the table.
4. Delete the other parts and the barrier, and write `_SUCCESS`.

Wherever a job is stopped, running step 4 leaves one whole table. On a local disk, all four steps
happen in a hidden copy of the folder that is then swapped in, so no reader meets the barrier.
"""

import json
import re
from collections.abc import Sequence

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.output import Claim
from dien_batch.pipeline.sinks._base import Sink, in_parallel
from dien_batch.pipeline.sinks._staging import Part, Staging
from dien_batch.scoring import Summary
from dien_batch.tables import REJECTED, SUCCESS, SUMMARY

_PART = re.compile(r"part-\d+-dien-([0-9a-f]{8})\.(?:parquet|pq)")
_BARRIER = re.compile(r"part-0-unfinished-([0-9a-f]{8})\.parquet")
_KINDS = _PART, _BARRIER
_BARRIER_TEXT = b"dien-batch is replacing this table. If its job has stopped, run it again.\n"


class ParquetFolder(Sink):
    """The default output."""

    def earlier_result(self, claim: Claim) -> str | None:
        self._require_only(*_KINDS)
        parts, barriers = _files(self.folder)
        has_parts = set(parts.values()) - {claim.token, *barriers.values()}
        has_marks = any((self.folder / name).exists() for name in (SUCCESS, SUMMARY))
        return "a result" if has_parts or (has_marks and not claim.resumed) else None

    def summary(self) -> Summary:
        return self._stored_summary()

    def publish(
        self, staging: Staging, parts: Sequence[tuple[int, Part]], summary: Summary
    ) -> None:
        def add_part(folder: Location, bucket: int, part: Part) -> None:
            name = f"part-{bucket:05d}-dien-{staging.token}"
            # DuckDB reads every *.parquet below a folder, even under names that start with `_`.
            name = f"{name}.parquet" if part == "scored" else f"{REJECTED}/{name}.pq"
            staging.file(bucket, part).copy_to(folder / name)

        def add(folder: Location) -> None:
            barrier = folder / f"part-0-unfinished-{staging.token}.parquet"
            (staging.own / "barrier").write_bytes(_BARRIER_TEXT)
            staging.require()
            (staging.own / "barrier").move_to(barrier)
            (folder / SUCCESS).delete()
            in_parallel(add_part, [(folder, *part) for part in parts])
            if not barrier.exists():
                raise DienError(f"The new parts were taken out of {folder}. Run the job again.")

        text = json.dumps(summary | {"parts": len(parts)}, indent=2) + "\n"
        self.commit(staging, text.encode(), add)

    def settle(self, folder: Location, claim: Claim) -> None:
        """Step 4: keep the table that the summary describes."""
        (parts, barriers), summary = _files(folder), (folder / SUMMARY).read_json()
        if claim.is_anothers():  # checked after the listing, so no listed file is a later job's
            return
        for barrier, new in barriers.items():
            is_committed = summary.get("token") == new
            losers = [(file,) for file, token in parts.items() if (token != new) == is_committed]
            in_parallel(Location.delete, losers)
            barrier.delete()
        if barriers:
            (folder / REJECTED).delete_if_empty()
        is_whole = summary and (barriers or summary.get("parts") == len(parts))
        if is_whole and not (folder / SUCCESS).exists():
            (folder / SUCCESS).write_bytes(b"")


def _files(folder: Location) -> list[dict[Location, str]]:
    """A folder's parts and its barriers, each with the token of its job."""
    entries = [*folder.entries(), *(folder / REJECTED).entries()]
    return [
        {folder.at(e.path): match[1] for e in entries if (match := kind.fullmatch(e.base_name))}
        for kind in _KINDS
    ]
