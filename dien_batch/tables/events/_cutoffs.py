"""Which events are surely before a cut-off, and which are surely not.

A click logged as 10:00:03 happened at some time in that second, so it may be the result of an
impression at 10:00:03.250. An event is therefore *surely before* a cut-off only if its time plus
its timestamp's *resolution* is. A column's type does not tell the resolution, since whole seconds
and dates are often stored as microseconds. It is inferred from the event's time and its user's few
earlier times, so that one round time among finer ones hides no event and later events play no part.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._groups import starts_a_group
from dien_batch.tables.columns._times import Clock, Times
from dien_batch.tables.columns._types import plain_type
from dien_batch.tables.columns._vocabulary import Indices, Mask

_TIMESTAMPS_TO_INFER_RESOLUTION = 3  # this many distinct times must all be round
_SECOND, _DAY = 10**9, 86_400 * 10**9
_RESOLUTIONS = (1000, 10**6, _SECOND, 60 * _SECOND, 3600 * _SECOND, _DAY)


def infer_resolutions(times: Times, owners: Indices) -> Indices:
    """[events]: in nanoseconds, for times that are sorted by owner and time. 0 for exact times."""
    is_new = starts_a_group(times.values.to_numpy(), owners)
    instants, owners = times.nanoseconds()[is_new], owners[is_new]
    resolutions = _common_resolutions(instants, owners)
    if times.zone not in (None, "UTC"):  # times may also be round on the local clock
        offsets = _utc_offsets(instants, times.zone)
        local = _common_resolutions(instants + offsets, owners)
        days = np.flatnonzero(local == _DAY)
        # When the clocks change, a day has 23 or 25 hours.
        local[days] += offsets[days] - _utc_offsets(instants[days] + _DAY, times.zone)
        resolutions = np.where(resolutions < _DAY, np.maximum(resolutions, local), resolutions)
        resolutions[days] = local[days]
    return (resolutions * (instants != 0))[is_new.cumsum() - 1]


def is_within(cutoffs: Times, times: Times, resolutions: Indices) -> Mask:
    """Whether each cut-off is less than one resolution after an earlier time."""
    instants = cutoffs.nanoseconds()
    return (resolutions > 0) & (instants != 0) & (instants < times.nanoseconds() + resolutions)


def surely_before(times: Times, cutoff: Times) -> Mask:
    """Whether each time is surely before a single cut-off, by one resolution for all of them."""
    before = times.before(cutoff)
    earlier = times.values.filter(before).unique()
    if len(earlier) == 0:
        return before
    values = earlier.take(pc.top_k_unstable(earlier, _TIMESTAMPS_TO_INFER_RESOLUTION)).sort()
    latest = Times(times.name, pa.chunked_array([values]))
    last = latest.take(np.array([len(values) - 1]))
    resolution = infer_resolutions(latest, np.zeros(len(values), np.int64))[-1:]
    return times.before(last) if is_within(cutoff, last, resolution)[0] else before


def is_ruled_out(column: pa.ChunkedArray, clock: Clock, cutoff: Times, is_whole: bool) -> Mask:
    """Whether each time is at or after the cut-off, so that its row need not be read or shuffled.

    Dropping rows must not change how the others are read. So a time that may be in another unit
    stays, to be refused later, and so do rows that are needed to infer the format of the times.

    Args:
        is_whole: the column has the least and the greatest times of its table. Text and numbers
            are ruled out only then, since a part of a table does not tell their format.
    """
    is_later, is_typed = np.zeros(len(column), bool), pa.types.is_temporal(plain_type(column.type))
    if not (is_typed or is_whole):
        return is_later
    try:
        times = clock.read(column, "")
        before = times.before(cutoff)
    except DienError:  # reading the events will say what is wrong
        return is_later
    known = np.flatnonzero(times.values.is_valid().to_numpy())
    values, limit = times.take(known).floats(), cutoff.floats()[0]
    has_same_unit = ((values > limit / 2) & (values < 2 * limit)) | (values == 0)
    if is_typed or has_same_unit.all():
        is_later[known] = ~before[known] & has_same_unit
    return is_later


def _common_resolutions(instants: Indices, owners: Indices) -> Indices:
    """The coarsest resolution that divides each time and its owner's few earlier ones."""
    own, rows = np.zeros(len(instants), np.int64), np.arange(len(instants))
    for resolution in _RESOLUTIONS:
        rows = rows[instants[rows] % resolution == 0]
        own[rows] = resolution
    common = own.copy()
    for back in range(1, _TIMESTAMPS_TO_INFER_RESOLUTION):
        is_same = owners[back:] == owners[:-back]
        np.minimum(common[back:], own[:-back], out=common[back:], where=is_same)
    return common


def _utc_offsets(instants: Indices, zone: str) -> Indices:
    local = pc.local_timestamp(pa.array(instants, pa.timestamp("ns", zone)))
    return local.cast(pa.int64()).to_numpy() - instants
