"""One form for ids of every type, and a hash of it that is the same everywhere.

An id is the bytes of its text. So 42, 42.0 and "42" are one id, and "007" is not 7.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dien_batch._errors import DienError
from dien_batch.tables.columns._types import (
    cast_column,
    is_bytes,
    is_list,
    is_text,
    plain_column,
    plain_type,
)

ID_TYPE = pa.large_binary()
MAX_ID_BYTES = 4096
# From there on, neighbouring integers share one float.
_EXACT_BELOW = {pa.float32(): 2.0**24, pa.float64(): 2.0**53}
_SHOWN_BYTES = 40
_HASHED_AT_ONCE = 32_768  # so that the many passes over them stay in the cache
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)


def canonical_ids(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """Ids as bytes; null where a value is missing, empty or not an exact whole number."""
    ids = as_bytes(column, name)
    # Results repeat an id many times, so one huge id could take all memory.
    if (is_long := pc.greater(pc.binary_length(ids), MAX_ID_BYTES)).true_count:
        raise DienError(
            f"Column {name!r} has an id of more than {MAX_ID_BYTES:,} bytes, which is the limit: "
            f"{example_ids(ids.filter(is_long), 1)}. Remove that row, or hash the ids."
        )
    return ids


def as_bytes(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """As `canonical_ids`, at any length."""
    column = plain_column(column)
    if isinstance(column.type, pa.BaseExtensionType):  # such as a UUID
        column = column.cast(column.type.storage_type)
    dtype = column.type

    if dtype in _EXACT_BELOW:
        is_small = pc.less(pc.abs(column), _EXACT_BELOW[dtype])
        exact = pc.and_(pc.equal(pc.floor(column), column), is_small)
        column = pc.if_else(exact, column, None).cast(pa.int64())
    elif pa.types.is_decimal(dtype):
        wide = column.cast(pa.decimal256(76, dtype.scale))
        whole = pc.if_else(pc.equal(pc.floor(wide), wide), wide, None)
        column = whole.cast(pa.decimal256(76, 0))
    elif not (
        pa.types.is_integer(dtype) or is_text(dtype) or is_bytes(dtype) or dtype == pa.null()
    ):
        fix = "Use integers or strings."
        fix += " If --nested wrote the table, make it without." if is_list(dtype) else ""
        raise DienError(f"Column {name!r} holds {dtype}, which cannot be an id. {fix}")

    if not is_bytes(column.type):
        column = column.cast(pa.large_string())
    ids = column.cast(ID_TYPE)
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.combine_chunks()
    filled = pc.greater(pc.binary_length(ids), 0)
    return pc.if_else(filled, ids, None) if filled.false_count else ids


def inexact_ids(column: pa.Array | pa.ChunkedArray, name: str) -> str | None:
    """The cause and the fix, as sentences, if floats in this column are too large to be ids."""
    column = plain_column(column)
    if column.type not in _EXACT_BELOW:
        return None
    is_large = pc.greater_equal(pc.abs(column), _EXACT_BELOW[column.type])
    large = column.filter(pc.and_(is_large, pc.is_finite(column)))
    if len(large) == 0:
        return None
    return (
        f"Column {name!r} holds ids such as {large[0].as_py():g} as float{column.type.bit_width}, "
        "which has lost their last digits. A join or a missing value turns integers into floats "
        "in pandas: write the table again from its source, with integers or text."
    )


def example_ids(ids: pa.Array | pa.ChunkedArray, count: int = 3) -> str:
    """The first few distinct canonical ids, quoted and cut short for a message: `'7', '007'`."""
    shown = [
        repr(value[:_SHOWN_BYTES].decode(errors="replace") + "..." * (len(value) > _SHOWN_BYTES))
        for value in ids.drop_null()[:10_000].unique()[:count].to_pylist()
    ]
    return ", ".join(shown) or "none"


def restore_ids(ids: pa.Array, like: pa.DataType) -> pa.Array:
    """Canonical ids in the type `like` if that holds them all exactly, or else `readable`."""
    dtype = plain_type(like)
    try:
        if isinstance(dtype, pa.BaseExtensionType):
            restored = ids.cast(dtype.storage_type).cast(dtype)
        else:
            restored = cast_column(ids if is_bytes(dtype) else ids.cast(pa.large_string()), dtype)
    except pa.ArrowException:
        return readable(ids)
    return restored if as_bytes(restored, "id").equals(ids) else readable(ids)


def readable(ids: pa.Array) -> pa.Array:
    """Canonical ids as strings, unless they are not text."""
    try:
        return ids.cast(pa.large_string())
    except pa.ArrowInvalid:
        return ids


def packed_ids(ids: pa.Array) -> pa.Array:
    """Canonical ids, without offsets if all have one length. Those are far quicker to gather."""
    shortest, longest = pc.min_max(pc.binary_length(ids)).as_py().values()
    return ids.cast(pa.binary(longest)) if longest and shortest == longest else ids


def hash_ids(ids: pa.Array) -> NDArray[np.uint64]:
    """A 64-bit hash of each canonical id; 0 for null.

    It orders tied events, so changing it would change the scores of stored models.
    """
    if ids.null_count == len(ids):
        return np.zeros(len(ids), np.uint64)
    _, offset_buffer, data_buffer = ids.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(ids) + 1, offset=8 * ids.offset)
    data = np.frombuffer(data_buffer, np.uint8, offsets[-1])[offsets[0] :]
    data, offsets = np.append(data, np.zeros(8, np.uint8)), offsets - offsets[0]
    # The eight bytes that start at each byte, so that all ids are hashed a word at a time.
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    hashes = np.empty(len(ids), np.uint64)
    for first in range(0, len(ids), _HASHED_AT_ONCE):
        part = slice(first, first + _HASHED_AT_ONCE)
        hashes[part] = _hash_words(words, offsets[:-1][part], offsets[1:][part])
    hashes[ids.is_null().to_numpy(zero_copy_only=False)] = 0
    return hashes


def _hash_words(words: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> NDArray[np.uint64]:
    left = ends - starts
    hashes, rows = left.astype(np.uint64), np.arange(len(left))
    if (size := int(left[0])) and (left == size).all():  # as most are: then words lie evenly
        hashes = hashes[:1]
        for offset in range(0, size, 8):
            word = words[starts[0] + offset : ends[-1] : size] & _FIRST_BYTES[min(size - offset, 8)]
            hashes = scramble(scramble(hashes) ^ word)
        return hashes
    while len(rows):
        word = words[starts] & _FIRST_BYTES[np.minimum(left, 8)]
        own = slice(None) if len(rows) == len(hashes) else rows
        hashes[own] = scramble(scramble(hashes[own]) ^ word)
        if not (more := left > 8).all():
            rows, starts, left = rows[more], starts[more], left[more]
        starts, left = starts + 8, left - 8
    return hashes


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: each input bit flips about half of the output bits."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
