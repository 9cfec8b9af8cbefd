"""The shares of new and missing things that are usual in a log. Scoring's limits follow them.

A later job meets what training has not seen. So each share is that of the log's latest tenth, for a
model that knew only what came before, unless the whole log's is higher.
"""

from collections.abc import Sequence

import numpy as np

from dien_batch.scoring import event_mix
from dien_batch.tables import (
    HISTORY,
    UNKNOWN,
    Encoders,
    Field,
    Histories,
    Indices,
    Mask,
    Rows,
    Times,
    group_starts,
)
from dien_batch.training.data._reading import Tables

_LATEST_SHARE = 0.1
_DAY = 86_400


def usual_rates(
    tables: Tables, histories: Histories, rows: Rows, encoders: Encoders
) -> dict[str, float]:
    """For `Encoders.unknown_rates`. The histories and the rows are indexed by the catalog."""
    samples, events = tables.samples, histories.events
    late_rows, late_events = _latest(samples.times, len(rows), histories)
    # The samples are in order of user and time, so a user's first and last tell when they came.
    firsts = group_starts(rows.users)
    old_users, late_users = ~late_rows[firsts], late_rows[np.append(firsts[1:], len(rows)) - 1]
    has_history = np.isin(rows.users[firsts], histories.owners[~late_events])

    def unknown_items(items: Indices, late: Mask) -> float:
        is_unknown = (items == UNKNOWN) | (items >= encoders.items.size)
        if late_rows.all():  # one time, so nothing tells how fast items come
            return _share(is_unknown)
        earlier = np.append(events[~late_events], rows.items[~late_rows])
        return _higher(is_unknown, (is_unknown | ~np.isin(items, earlier))[late])

    rates = {
        **tables.skipped,
        "cold_users": _share(~has_history[late_users]),
        "unknown_items": unknown_items(rows.items, late_rows),
        **_of_fields("profile", encoders.profile, rows.profile[firsts], old_users, late_users),
        **_of_fields("context", encoders.context, rows.context, ~late_rows, late_rows),
    }
    # Later histories hold what later samples show, also where these events end before them.
    rates[HISTORY] = unknown_items(events, late_events)
    if not late_events.any():
        rates[HISTORY] = max(rates[HISTORY], rates["unknown_items"])
    if tables.users:
        is_missing = ~np.isin(
            np.arange(1, samples.user_ids.size), samples.user_ids.encode(tables.users.ids)
        )
        rates["missing_users"] = _higher(is_missing, is_missing[late_users])
    if encoders.event:
        codes = rows.events["features"]
        rates |= _of_fields("event", encoders.event, codes, ~late_events, late_events)
        rates |= event_mix(encoders, codes)
    if encoders.timing and encoders.timing.seconds_per_unit:
        rates["longest_pause"] = _longest_pause(rows.events["time"]) / _DAY
    return rates


def _latest(times: Times | None, count: int, histories: Histories) -> tuple[Mask, Mask]:
    """Which samples are in the latest period, and which events. Without times, all samples are."""
    if times is None or histories.times is None:
        return np.ones(count, bool), np.zeros(len(histories.events), bool)
    floats = times.floats()
    is_late = floats >= np.quantile(floats, 1 - _LATEST_SHARE, method="higher")
    start = times.take(np.flatnonzero(is_late)[[floats[is_late].argmin()]])
    return is_late, ~histories.times.before(start)


def _of_fields(
    group: str, fields: Sequence[Field], codes: Indices, early: Mask, late: Mask
) -> dict[str, float]:
    """From [rows, fields], and which rows occur before the latest period, and which in it."""
    rates = {}
    for field, column in zip(fields, codes.T, strict=True):
        is_unknown = is_new = column == UNKNOWN
        if field.spec.kind != "number" and early.any():
            is_new = is_unknown | ~np.isin(column, column[early])
        rates[f"{group}.{field.spec.name}"] = _higher(is_unknown, is_new[late])
    return rates


def _longest_pause(times: np.ndarray) -> float:
    """Between two events, but for a few stray times at either end, such as 1970."""
    low, high = np.quantile(times, [0.01, 0.99])
    return float(np.diff(np.unique(times[(times >= low) & (times <= high)])).max(initial=0))


def _higher(of_all: Mask, of_latest: Mask) -> float:
    return max(_share(of_all), _share(of_latest))


def _share(chosen: Mask) -> float:
    return float(chosen.mean()) if len(chosen) else 0.0
