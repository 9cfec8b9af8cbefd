"""The training baseline: the shares of unknown ids and values that scoring should expect.

A later job meets ids that training has not seen. So each rate is measured on the log's latest
tenth, as if the model knew only what came before. If the whole log's rate is higher, that is taken.
"""

from collections.abc import Sequence
from typing import NamedTuple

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
    parts,
    sample_places,
    tally,
    time_parts,
)
from dien_batch.training.data._reading import Tables

_LATE_SHARE = 0.1


class _ValueCounts(NamedTuple):
    """[values]: how many rows have each value in all, before the late period, and in it."""

    total: Indices
    early: Indices
    late: Indices

    def unknown_rate(self, is_unknown: Mask, is_new: Mask) -> float:
        return max(_share(is_unknown, self.total), _share(is_unknown | is_new, self.late))


def baseline_rates(
    tables: Tables, rows: Rows, encoders: Encoders, negative_rate: float
) -> dict[str, float]:
    """The rates by the names of scoring's checks. The tables' histories index the catalog."""
    samples, histories = tables.samples, tables.histories
    late_rows, late_events = _late(tables, _LATE_SHARE)
    # The samples are in order of user and time, so a user's first and last tell when they came.
    firsts, lasts = samples.starts[1:-1], samples.starts[2:] - 1
    early_users, late_users = ~late_rows[firsts], late_rows[lasts]
    users = histories.known_users(rows.users[firsts])
    has_history = (users != UNKNOWN) & ~late_events[histories.starts[users]]
    rates = {**tables.skipped, "cold_users": _share(~has_history, late_users)}

    assert rows.item_ids
    size = rows.item_ids.size
    of_rows = _count(rows.items, size, late_rows)
    of_events = _count(histories.events, size, late_events)
    is_unknown = (np.arange(size) == UNKNOWN) | (np.arange(size) >= encoders.items.size)
    # If all rows have the same time, none is early, and nothing tells how fast new items come.
    is_new = (of_rows.early + of_events.early == 0) & of_rows.early.any()
    rates["unknown_items"] = of_rows.unknown_rate(is_unknown, is_new)
    later_rows, later_events = _late(tables, 0.5)
    in_first_half = _count(rows.items, size, later_rows).early
    in_first_half += _count(histories.events, size, later_events).early
    rates[LASTING_ITEMS] = _share(in_first_half > 0, of_rows.late)

    profiles = rows.profile[firsts][:, encoders.profile_starts[:-1]]
    rates |= _of_fields("profile", encoders.profile, profiles, late_users, early_users)
    rates |= _of_fields("context", encoders.context, rows.context, late_rows)
    rates[HISTORY] = of_events.unknown_rate(is_unknown, is_new)
    if not late_events.any():  # the events end early, but later histories will have the new items
        rates[HISTORY] = max(rates[HISTORY], rates["unknown_items"])
    if tables.users:
        with_row = samples.user_ids.encode(tables.users.ids)
        is_missing = ~np.isin(np.arange(1, samples.user_ids.size), with_row)
        rates["missing_users"] = max(float(is_missing.mean()), _share(is_missing, late_users))
    if encoders.event:
        codes = rows.events["features"]
        rates |= _of_fields("event", encoders.event, codes, late_events)
        rates |= event_mix(encoders, codes[sample_places(len(codes))])
    if encoders.spec.timing and tables.log.has_clock:
        times = histories.scratch.sorted(parts(tables.log.times))
        rates["longest_pause"] = longest_pause(times) / DAY
    if samples.labels is not None:
        positives = np.count_nonzero(samples.labels[:, 0])
        rates["positives"] = positives / (positives + (len(samples) - positives) / negative_rate)
    return rates


def _late(tables: Tables, share: float) -> tuple[Mask, Mask]:
    """Which samples are in the latest `share` of them, and which events are in the same period."""
    samples, histories = tables.samples, tables.histories
    if samples.times is None or histories.times is None:
        return np.broadcast_to(True, len(samples)), np.broadcast_to(False, len(histories.events))
    some = samples.times.take(sample_places(len(samples)))
    first = np.quantile(floats := some.floats(), 1 - share, method="higher")
    start = some.take(np.flatnonzero(floats == first)[:1])
    return (
        histories.scratch.array(each.floats() >= first for each in time_parts(samples.times)),
        histories.scratch.array(~each.before(start) for each in time_parts(histories.times)),
    )


def _of_fields(
    group: str, fields: Sequence[Field], codes: Indices, late: Mask, early: Mask | None = None
) -> dict[str, float]:
    """The unknown rate of each field, from `codes` [rows, fields]."""
    rates = {}
    for field, column in zip(fields, codes.T, strict=True):
        counts = _count(column, field.size, late, early)
        is_unknown = np.arange(field.size) == UNKNOWN
        is_new = (counts.early == 0) & (field.spec.kind != "number" and counts.early.any())
        rates[f"{group}.{field.spec.name}"] = counts.unknown_rate(is_unknown, is_new)
    return rates


def _count(values: Indices, size: int, late: Mask, early: Mask | None = None) -> _ValueCounts:
    """The masks are [rows]. A user may be both early and late; other rows are one or the other."""
    total, of_late = tally(parts(values), size), tally(parts(values), size, parts(late))
    of_early = total - of_late if early is None else tally(parts(values), size, parts(early))
    return _ValueCounts(total, of_early, of_late)


def _share(chosen: Mask, counts: np.ndarray) -> float:
    return float(counts[chosen].sum() / max(counts.sum(), 1))
