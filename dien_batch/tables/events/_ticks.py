"""Whether an event is surely before a cut-off, though its log kept only a rough time.

A click logged as 10:00:03 happened somewhere in that second: its *tick*. So it may be the answer to
an impression at 10:00:03.250. A column's type does not tell the tick, since whole seconds and dates
are often stored as microseconds. It is read from the latest few times before the cut-off, so that
one round time among finer ones hides nothing, and later events play no part.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._times import Times
from dien_batch.tables.columns._vocabulary import Mask

WITNESSES = 3
"""How many different times must all be round for their tick to be believed."""
_SECOND = 10**9
_TICKS = (1000, 10**6, _SECOND, 60 * _SECOND, 3600 * _SECOND, 86_400 * _SECOND)


def in_same_tick(witnesses: Sequence[Times], cutoffs: Times) -> Mask:
    """[rows]: whether the cut-off falls within the tick that starts at the latest time before it.

    Args:
        witnesses: each [rows]: that latest time, and then the ones before it.
        cutoffs: [rows], or one for all.
    """
    found = np.zeros(len(witnesses[0].values), bool)
    # A day may start at midnight in UTC, or in the column's own zone.
    for zone in {None, witnesses[0].zone}:
        limits = cutoffs.wall_clock(zone)
        latest, *earlier = (times.wall_clock(zone) for times in witnesses)
        rows, limits = np.flatnonzero(latest), np.broadcast_to(limits, len(latest))
        for tick in _TICKS:
            for times in (latest, *earlier):
                rows = rows[times[rows] % tick == 0]
            found[rows] |= limits[rows] // tick == latest[rows] // tick
    return found


def surely_before(times: Times, cutoff: Times) -> Mask:
    """As `times.before`, but for those whose tick holds the cut-off. For a whole table at once."""
    before = times.before(cutoff)
    earlier = times.values.filter(before).unique()
    if len(earlier) == 0:
        return before
    latest = earlier.take(pc.top_k_unstable(earlier, WITNESSES)).sort("descending")
    witnesses = [Times(times.name, pa.chunked_array([latest[n:][:1]])) for n in range(len(latest))]
    if in_same_tick(witnesses, cutoff)[0]:
        return before & times.before(witnesses[0])
    return before
