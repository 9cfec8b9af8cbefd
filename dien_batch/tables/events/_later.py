"""Events that a cut-off rules out by their time alone, so that they need not be read or moved."""

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch.tables.columns._times import Clock, Times, differ_in_unit
from dien_batch.tables.columns._vocabulary import Mask


def is_ruled_out(column: pa.ChunkedArray, clock: Clock, cutoff: Times) -> Mask:
    """Whether each time is known, and is the cut-off or later.

    Whatever looks wrong stays in, such as a time in a finer unit. It is judged with the whole log.
    """
    try:
        times = clock.read(column, "")
        is_later = times.values.is_valid().to_numpy() & ~times.before(cutoff)
    except DienError:
        return np.zeros(len(column), bool)
    later = times.take(np.flatnonzero(is_later)).floats()
    is_later[is_later] = ~differ_in_unit(max(cutoff.floats()[0], 1), later)
    return is_later
