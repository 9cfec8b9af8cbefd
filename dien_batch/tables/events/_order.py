"""Sorts events by user, then by time, then by any tiebreak, and then by a hash.

Ties are broken by a hash of the user and the item, because the order of a table's rows and the
order of its ids often leak which event came next.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._groups import grouping_order
from dien_batch.tables.columns._ids import hash_ids, mix_hashes
from dien_batch.tables.columns._vocabulary import Indices, Mask, Vocabulary

_MANTISSA_BITS = 52
_WINDOW = 256  # NumPy sorts so many keys within its vector registers


def order_events(
    events: pa.Table, users: Vocabulary, items: Vocabulary, extras: Iterable[pa.ChunkedArray]
) -> Indices:
    """The row numbers that sort the events.

    Args:
        events: `user` and `item` as indices, `time`, and maybe `tiebreak`, which may have nulls.
        extras: further columns, which order the events that have one user, time and item.
    """
    order, is_tied = _rough_order(events["user"].to_numpy(), events["time"])
    if not is_tied.any():
        return order
    tied = order[is_tied]
    events = events.take(tied)
    user_hashes, item_hashes = _hashes(users, events["user"]), _hashes(items, events["item"])
    keys = [
        *events.drop_columns("item").columns,
        pa.array(mix_hashes(user_hashes, item_hashes)),
        *(column.take(tied) for column in extras if not pa.types.is_nested(column.type)),
    ]
    table = pa.table({str(number): key for number, key in enumerate(keys)}).combine_chunks()
    ascending = [(name, "ascending") for name in table.column_names]
    order[is_tied] = tied[pc.sort_indices(table, ascending).to_numpy()]
    return order


def _hashes(vocabulary: Vocabulary, indices: pa.ChunkedArray) -> np.ndarray:
    """Each id that occurs is hashed once, however large the vocabulary."""
    coded = indices.combine_chunks().dictionary_encode()
    return hash_ids(vocabulary.decode(coded.dictionary.to_numpy()))[coded.indices.to_numpy()]


def _rough_order(users: Indices, times: pa.ChunkedArray) -> tuple[Indices, Mask]:
    """An order by user and rounded time, and which of its places are tied with a neighbour.

    User, time and row are packed into one integer, since NumPy sorts integers many times as fast
    as Arrow sorts by several columns. The time gets the bits that the other two leave.
    """
    row_bits, user_bits = len(users).bit_length(), int(users.max(initial=0)).bit_length()
    time_bits = min(64 - row_bits - user_bits, _MANTISSA_BITS)
    keys = users.astype(np.uint64) << np.uint64(time_bits) | _rounded(times, time_bits)
    order = grouping_order(users)
    keys = keys.take(order) << np.uint64(row_bits) | order.view(np.uint64)
    # Keys are now out of order only within each user. Sorting overlapping windows finishes the
    # short histories, and leaves little for the last sort, which merges sorted runs.
    for rest in (keys, keys[_WINDOW // 2 :]):
        rest[: len(rest) // _WINDOW * _WINDOW].reshape(-1, _WINDOW).sort()
    keys.sort(kind="stable")
    order, keys = keys & np.uint64(2**row_bits - 1), keys >> np.uint64(row_bits)
    is_tied = np.zeros(len(users), bool)
    is_tied[1:] = as_before = keys[1:] == keys[:-1]
    is_tied[:-1] |= as_before
    return order.view(np.int64), is_tied


def _rounded(times: pa.ChunkedArray, bits: int) -> np.ndarray:
    """The times scaled to integers of so many bits. A later time never gets a smaller one."""
    numbers = times.cast(pa.int64()) if pa.types.is_timestamp(times.type) else times
    values = numbers.to_numpy().astype(np.float64).clip(-1e300, 1e300)
    values -= values.min(initial=np.inf)
    return (values / max(values.max(initial=0), 1) * (2**bits - 1)).astype(np.uint64)
