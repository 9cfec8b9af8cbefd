"""How long after its logged time an event may have happened, in a log that keeps rough times.

A click logged as 10:00:03 happened somewhere in that second: its *tick*. So it may be the answer to
an impression at 10:00:03.250. A column's type does not tell the tick, since whole seconds and dates
are often stored as microseconds. It is read from the event's time and its user's few times before
that, so that one round time among finer ones hides nothing, and later events play no part.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._times import Times
from dien_batch.tables.columns._vocabulary import Indices, Mask

_TIMES_TO_INFER_FROM = 3  # so many different times must all be round
_SECOND = 10**9
_TICKS = (1000, 10**6, _SECOND, 60 * _SECOND, 3600 * _SECOND, 86_400 * _SECOND)


def infer_resolutions(times: Times, owners: Indices) -> Indices:
    """[events]: in nanoseconds, for times sorted by owner and time. 0 if they have no tick."""
    values, instants = times.values.to_numpy(), times.nanoseconds()
    is_new = np.ones(len(values), bool)
    is_new[1:] = (values[1:] != values[:-1]) | (owners[1:] != owners[:-1])
    instants, owners = instants[is_new], owners[is_new]
    ticks = _common_ticks(instants, owners)
    if times.zone not in (None, "UTC"):  # a day may start at midnight there, too
        offsets = _offsets(instants, times.zone)
        local = _common_ticks(instants + offsets, owners)
        days = np.flatnonzero(local == _TICKS[-1])
        # When the clocks change, a day has 23 or 25 hours.
        local[days] += offsets[days] - _offsets(instants[days] + _TICKS[-1], times.zone)
        ticks = np.where(ticks < _TICKS[-1], np.maximum(ticks, local), ticks)
        ticks[days] = local[days]
    return (ticks * (instants != 0))[is_new.cumsum() - 1]


def surely_before(times: Times, cutoff: Times) -> Mask:
    """As `times.before`, but for those whose tick holds the cut-off. One tick serves the table."""
    before = times.before(cutoff)
    earlier = times.values.filter(before).unique()
    if len(earlier) == 0:
        return before
    latest = earlier.take(pc.top_k_unstable(earlier, _TIMES_TO_INFER_FROM)).sort()
    witnesses = Times(times.name, pa.chunked_array([latest]))
    last = witnesses.take(np.array([len(latest) - 1]))
    tick = infer_resolutions(witnesses, np.zeros(len(latest), np.int64))[-1:]
    return times.before(last) if is_within(cutoff, last, tick)[0] else before


def is_within(cutoffs: Times, times: Times, ticks: Indices) -> Mask:
    """Whether each cut-off comes before the tick of an earlier time is over."""
    instants = cutoffs.nanoseconds()
    return (ticks > 0) & (instants != 0) & (instants < times.nanoseconds() + ticks)


def _common_ticks(clock: Indices, owners: Indices) -> Indices:
    """The longest tick that divides each time, and its owner's few before it."""
    own, rows = np.zeros(len(clock), np.int64), np.arange(len(clock))
    for tick in _TICKS:
        rows = rows[clock[rows] % tick == 0]
        own[rows] = tick
    common = own.copy()
    for back in range(1, _TIMES_TO_INFER_FROM):
        is_same = owners[back:] == owners[:-back]
        np.minimum(common[back:], own[:-back], out=common[back:], where=is_same)
    return common


def _offsets(instants: Indices, zone: str) -> Indices:
    local = pc.local_timestamp(pa.array(instants, pa.timestamp("ns", zone)))
    return local.cast(pa.int64()).to_numpy() - instants
