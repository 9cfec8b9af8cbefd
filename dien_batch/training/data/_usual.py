"""The shares of new and missing things that are usual in a log. Scoring's limits follow them.

A later job meets what training has not seen. So each share is that of the log's latest tenth, for a
model that knew only what came before, unless the whole log's is higher.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dien_batch._config import DAY
from dien_batch.replay import longest_pause
from dien_batch.scoring import event_mix
from dien_batch.tables import (
    HISTORY,
    LASTING_ITEMS,
    UNKNOWN,
    Encoders,
    Field,
    Indices,
    Mask,
    Rows,
    ShardedHistories,
    parts,
    sample_places,
    tally,
    time_parts,
)
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._samples import Samples

_LATEST_SHARE = 0.1


@dataclass(frozen=True)
class _Uses:
    """[values]: how many rows have each: in all, before the latest period, and in it."""

    total: Indices
    early: Indices
    late: Indices

    @classmethod
    def count(cls, values: Indices, size: int, late: Mask, early: Mask | None = None) -> "_Uses":
        """Without `early`, those rows are early that are not `late`."""
        total, of_late = tally(parts(values), size), tally(parts(values), size, parts(late))
        of_early = total - of_late if early is None else tally(parts(values), size, parts(early))
        return cls(total, of_early, of_late)

    def rate(self, is_unknown: Mask, is_new: Mask) -> float:
        """The share of all rows with an unknown value, or of the late with a new one too."""
        return max(_share(is_unknown, self.total), _share(is_unknown | is_new, self.late))


def usual_rates(
    tables: Tables, histories: ShardedHistories, rows: Rows, encoders: Encoders
) -> dict[str, float]:
    """For `Encoders.unknown_rates`. The histories and the rows are indexed by the catalog."""
    samples, scratch = tables.samples, histories.scratch
    late_rows, late_events = _latest(samples, histories, _LATEST_SHARE)
    # The samples are in order of user and time, so a user's first and last tell when they came.
    firsts, lasts = samples.starts[1:-1], samples.starts[2:] - 1
    old_users, late_users = ~late_rows[firsts], late_rows[lasts]
    users = histories.known_users(rows.users[firsts])
    has_history = (users != UNKNOWN) & ~late_events[histories.starts[users]]

    assert rows.item_ids
    items = np.arange(rows.item_ids.size)
    of_rows = _Uses.count(rows.items, len(items), late_rows)
    of_events = _Uses.count(histories.events, len(items), late_events)
    is_unknown = (items == UNKNOWN) | (items >= encoders.items.size)
    # If all have one time, nothing tells how fast items come.
    is_new = (of_rows.early + of_events.early == 0) & of_rows.early.any()
    rates = {
        **tables.skipped,
        "cold_users": _share(~has_history, late_users),
        "unknown_items": of_rows.rate(is_unknown, is_new),
    }
    later_rows, later_events = _latest(samples, histories, 0.5)
    sides = (rows.items, later_rows), (histories.events, later_events)
    in_first_half = sum(_Uses.count(own, len(items), later).early for own, later in sides)
    rates[LASTING_ITEMS] = _share(np.asarray(in_first_half) > 0, of_rows.late)
    profiles = rows.profile[firsts][:, encoders.profile_starts[:-1]]
    rates |= _of_fields("profile", encoders.profile, profiles, late_users, old_users)
    rates |= _of_fields("context", encoders.context, rows.context, late_rows)
    # Later histories hold what later samples show, also where these events end before them.
    rates[HISTORY] = of_events.rate(is_unknown, is_new)
    if not late_events.any():
        rates[HISTORY] = max(rates[HISTORY], rates["unknown_items"])
    if tables.users:
        is_missing = ~np.isin(
            np.arange(1, samples.user_ids.size), samples.user_ids.encode(tables.users.ids)
        )
        rates["missing_users"] = max(float(is_missing.mean()), _share(is_missing, late_users))
    if encoders.event:
        codes = rows.events["features"]
        rates |= _of_fields("event", encoders.event, codes, late_events)
        rates |= event_mix(encoders, codes[sample_places(len(codes))])
    if encoders.spec.timing and tables.log.has_clock:
        rates["longest_pause"] = longest_pause(scratch.sorted(parts(tables.log.times))) / DAY
    return rates


def _latest(samples: Samples, histories: ShardedHistories, share: float) -> tuple[Mask, Mask]:
    """Which samples are in the latest share, and which events. Without times, all samples are."""
    if samples.times is None or histories.times is None:
        no_event = np.broadcast_to(False, len(histories.events))
        return np.broadcast_to(True, len(samples.users)), no_event
    some = samples.times.take(sample_places(len(samples.users)))
    floats = some.floats()
    first = np.quantile(floats, 1 - share, method="higher")
    start = some.take(np.flatnonzero(floats == first)[:1])
    return (
        histories.scratch.array(each.floats() >= first for each in time_parts(samples.times)),
        histories.scratch.array(~each.before(start) for each in time_parts(histories.times)),
    )


def _of_fields(
    group: str, fields: Sequence[Field], codes: Indices, late: Mask, early: Mask | None = None
) -> dict[str, float]:
    """From [rows, fields], and masks as in `_Uses.count`."""
    rates = {}
    for field, column in zip(fields, codes.T, strict=True):
        uses = _Uses.count(column, field.size, late, early)
        is_new = (uses.early == 0) & (field.spec.kind != "number" and uses.early.any())
        rates[f"{group}.{field.spec.name}"] = uses.rate(np.arange(field.size) == UNKNOWN, is_new)
    return rates


def _share(chosen: Mask, counts: np.ndarray) -> float:
    return float(counts[chosen].sum() / max(counts.sum(), 1))
