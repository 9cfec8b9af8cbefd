"""A folder of Parquet parts, which opens as the earlier table, as the new one, or not at all.

1. Add a file that is named like a part and is no Parquet, so that readers fail.
2. Add the new parts beside the earlier ones.
3. Replace `_summary.json`. That commits: the summary's token says which parts are the table.
4. Delete the other parts and the file of step 1, and write `_SUCCESS`.

After a stop, step 4 alone leaves one whole table. On a disk, all four happen in a hidden twin of
the folder, which then takes its place.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from dien_batch._errors import DienError
from dien_batch._storage import Location
from dien_batch.pipeline.sinks._base import Sink, in_parallel
from dien_batch.pipeline.sinks._staging import Part, Staging, read_json
from dien_batch.pipeline.sinks._swap import swapped, undo_swaps
from dien_batch.scoring import Summary
from dien_batch.tables import REJECTED, SUCCESS, SUMMARY

_PART = re.compile(r"part-\d+-dien-([0-9a-f]{8})\.(?:parquet|pq)")
_BARRIER = re.compile(r"part-0-unfinished-([0-9a-f]{8})\.parquet")
_KINDS = _PART, _BARRIER
_BARRIER_TEXT = b"dien-batch is replacing this table. If its job has stopped, run it again.\n"


class ParquetFolder(Sink):
    """The default output."""

    def check(self, fingerprint: str) -> Staging:
        folder = self.folder
        undo_swaps(folder)
        self._require_only(*_KINDS)
        staging, (parts, barriers) = Staging.open(folder, fingerprint), _files(folder)
        has_parts = set(parts.values()) - {staging.token, *barriers.values()}
        has_marks = any((folder / name).exists() for name in (SUCCESS, SUMMARY))
        if not self.overwrite and (has_parts or (has_marks and not staging.resumed)):
            raise self._needs_overwrite()
        folder.require_writable()
        folder.clear_temporaries()
        return staging

    def summary(self) -> Summary:
        return read_json(self.folder / SUMMARY)

    def publish(
        self, staging: Staging, parts: Sequence[tuple[int, Part]], summary: Summary
    ) -> None:
        if not self.folder.origin:
            # Some folders cannot be swapped: a mount point, or one whose parent is read-only.
            with suppress(OSError), swapped(self.folder) as twin:
                self._replace_files(twin, staging, parts, summary)
        if not self.has_published(staging):
            self._replace_files(self.folder, staging, parts, summary)

    def repair(self, staging: Staging) -> None:
        undo_swaps(self.folder)
        _settle(self.folder, staging)

    def before_commit(self, staging: Staging) -> None:
        """The new parts are all in place. If this fails, the earlier table stays."""

    def _replace_files(
        self,
        folder: Location,
        staging: Staging,
        parts: Sequence[tuple[int, Part]],
        summary: Summary,
    ) -> None:
        def add(bucket: int, part: Part) -> None:
            name = f"part-{bucket:05d}-dien-{staging.token}"
            # DuckDB reads every *.parquet below a folder, even under names that start with `_`.
            name = f"{name}.parquet" if part == "scored" else f"{REJECTED}/{name}.pq"
            staging.file(bucket, part).copy_to(folder / name)

        barrier = folder / f"part-0-unfinished-{staging.token}.parquet"
        text = json.dumps(summary | {"parts": len(parts)}, indent=2) + "\n"
        (staging.own / SUMMARY).write_bytes(text.encode())
        (staging.own / "barrier").write_bytes(_BARRIER_TEXT)
        staging.require_claim()
        (staging.own / "barrier").move_to(barrier)
        (folder / SUCCESS).delete()
        in_parallel(add, parts)
        self.before_commit(staging)
        if not barrier.exists():
            raise DienError(f"The new parts were taken out of {folder} again. Run the job again.")
        (staging.own / SUMMARY).move_to(folder / SUMMARY)
        _settle(folder, staging)


def _settle(folder: Location, staging: Staging) -> None:
    """Step 4: keep the table that the summary describes."""
    (parts, barriers), summary = _files(folder), read_json(folder / SUMMARY)
    if staging.is_anothers():  # asked after the listing, so that no listed file is a later job's
        return
    for barrier, new in barriers.items():
        is_committed = summary.get("token") == new
        losers = [(file,) for file, token in parts.items() if (token != new) == is_committed]
        in_parallel(Location.delete, losers)
        barrier.delete()
    if barriers and not (folder / REJECTED).entries():
        (folder / REJECTED).delete_folder()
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
