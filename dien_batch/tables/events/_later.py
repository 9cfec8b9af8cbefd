"""Events that a cut-off rules out by their time alone, so that they need not be read or moved.

The others must then be read as they would be in the whole log. A time in a finer unit must stay, to
be refused. And enough real rows must stay to infer the format of the times from.
"""

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.tables.columns._times import Clock, Times
from dien_batch.tables.columns._types import plain_type
from dien_batch.tables.columns._vocabulary import Mask


def is_ruled_out(column: pa.ChunkedArray, clock: Clock, cutoff: Times, is_whole: bool) -> Mask:
    """Whether each time is known, is the cut-off or later, and can be done without.

    Args:
        is_whole: the column has the least and the greatest times of its table.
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
    is_ordinary = ((values > limit / 2) & (values < 2 * limit)) | (values == 0)
    if is_typed or is_ordinary.all():
        is_later[known] = ~before[known] & is_ordinary
    return is_later
