"""Canonical ids: one form for ids of every type, and a hash of it that never changes.

A canonical id is the bytes of its text. So 42, 42.0 and "42" are one id, and "007" is not 7.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dien_batch._errors import DienError
from dien_batch.tables.columns import _types
from dien_batch.tables.columns._types import Column, is_bytes, is_list, is_text, plain_column

ID_TYPE = pa.large_binary()
MAX_ID_BYTES = 4096  # results repeat an id many times, so one huge id could take all memory
Hashes = NDArray[np.uint64]
_SHOWN_BYTES = 40
_HASHED_AT_ONCE = 32_768  # so that the many passes over them stay in the cache
_MASK_OF_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)
# How GA4, JavaScript, SQL and pandas write a missing value as text.
_MISSING_AS_TEXT = (
    r"^((?i:\((not set|not provided|none|other|null)\)|undefined|null|#?n/a|none)"
    r"|nan|NaN|<NA>|\\N|\[object Object\])$"
)
_HAS_DIGITS = "[0-9]|^[a-fA-F]{6,}$"  # by chance, a hexadecimal hash may have only letters


def canonical_ids(column: Column, name: str) -> pa.Array:
    """Ids as bytes; null where a value is missing, empty or not an exact whole number."""
    ids = as_bytes(column, name)
    if (is_long := pc.greater(pc.binary_length(ids), MAX_ID_BYTES)).true_count:
        raise DienError(
            f"Column {name!r} has an id of more than {MAX_ID_BYTES:,} bytes, which is the limit: "
            f"{example_ids(ids.filter(is_long), 1)}. Remove that row, or hash the ids."
        )
    return ids


def as_bytes(column: Column, name: str) -> pa.Array:
    """Like `canonical_ids`, without the limit on their length."""
    column = plain_column(column)
    if isinstance(column.type, pa.BaseExtensionType):  # such as a UUID
        column = column.cast(column.type.storage_type)
    dtype = column.type

    if dtype in _types.EXACT_BELOW:
        column = _types.whole_numbers(column)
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


def inexact_ids(column: Column, name: str) -> str | None:
    """A message with the cause and the fix, if the column has floats too large to be exact ids."""
    column = plain_column(column)
    if column.type not in _types.EXACT_BELOW:
        return None
    is_large = pc.greater_equal(pc.abs(column), _types.EXACT_BELOW[column.type])
    large = column.filter(pc.and_(is_large, pc.is_finite(column)))
    if len(large) == 0:
        return None
    return (
        f"Column {name!r} holds ids such as {large[0].as_py():g} as float{column.type.bit_width}, "
        "which has lost their last digits. A join or a missing value turns integers into floats "
        "in pandas: write the table again from its source, with integers or text."
    )


def are_placeholders(ids: pa.Array, catalog: pa.Array | None = None) -> NDArray[np.bool_]:
    """Whether each canonical id stands for "no item", as "(not set)" does. No list may hold one.

    Args:
        catalog: the ids of an items table, which are real items however they are spelled. Of the
            other ids, 0 and -1 are then placeholders too, and so is an id without digits if all
            of the catalog's have some.
    """
    found = pc.match_substring_regex(ids, _MISSING_AS_TEXT)
    if catalog is not None:
        found = pc.or_(found, pc.match_substring_regex(ids, "^(0|-1)$"))
        if pc.all(pc.match_substring_regex(catalog, _HAS_DIGITS)).as_py():
            found = pc.or_(found, pc.invert(pc.match_substring_regex(ids, _HAS_DIGITS)))
        found = pc.and_not(found, pc.is_in(ids, catalog))
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def example_ids(ids: Column, count: int = 3) -> str:
    """The first few distinct canonical ids, quoted and cut short for a message: `'7', '007'`."""
    shown = [
        repr(value[:_SHOWN_BYTES].decode(errors="replace") + "..." * (len(value) > _SHOWN_BYTES))
        for value in ids.drop_null()[:10_000].unique()[:count].to_pylist()
    ]
    return ", ".join(shown) or "none"


def restore_ids(ids: pa.Array, like: pa.DataType) -> pa.Array:
    """Canonical ids in the type `like` if that holds them all exactly, or else as `readable`."""
    dtype = _types.plain_type(like)
    try:
        if isinstance(dtype, pa.BaseExtensionType):
            restored = ids.cast(dtype.storage_type).cast(dtype)
        else:
            spelled = ids if is_bytes(dtype) else ids.cast(pa.large_string())
            restored = _types.cast_column(spelled, dtype)
    except pa.ArrowException:
        return readable(ids)
    return restored if as_bytes(restored, "id").equals(ids) else readable(ids)


def readable(ids: pa.Array) -> pa.Array:
    """Canonical ids as strings, or as bytes if any is not UTF-8."""
    try:
        return ids.cast(pa.large_string())
    except pa.ArrowInvalid:
        return ids


def hash_ids(ids: pa.Array) -> Hashes:
    """A 64-bit hash of each canonical id; 0 for null.

    It orders events with equal times, so changing it would change the scores of stored models.
    """
    if ids.null_count == len(ids):
        return np.zeros(len(ids), np.uint64)
    _, offset_buffer, data_buffer = ids.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(ids) + 1, offset=8 * ids.offset)
    data = np.frombuffer(data_buffer, np.uint8, offsets[-1])[offsets[0] :]
    data, offsets = np.append(data, np.zeros(8, np.uint8)), offsets - offsets[0]
    # `words[i]` is the eight bytes from byte i on, so that ids are hashed a word at a time.
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    hashes = np.empty(len(ids), np.uint64)
    for first in range(0, len(ids), _HASHED_AT_ONCE):
        part = slice(first, first + _HASHED_AT_ONCE)
        hashes[part] = _hash_words(words, offsets[:-1][part], offsets[1:][part])
    hashes[ids.is_null().to_numpy(zero_copy_only=False)] = 0
    return hashes


def _hash_words(words: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Hashes:
    """Each id's hash starts as its length, and then mixes in each of its words."""
    left = ends - starts
    hashes, rows = left.astype(np.uint64), np.arange(len(left))
    # Ids mostly have one length. A strided slice then finds their words faster than a gather.
    if (size := int(left[0])) and (left == size).all():
        hashes = hashes[:1]
        for offset in range(0, size, 8):
            word = words[starts[0] + offset : ends[-1] : size]
            hashes = mix_hashes(hashes, word & _MASK_OF_BYTES[min(size - offset, 8)])
        return hashes
    while len(rows):
        unfinished = slice(None) if len(rows) == len(hashes) else rows
        word = words[starts] & _MASK_OF_BYTES[np.minimum(left, 8)]
        hashes[unfinished] = mix_hashes(hashes[unfinished], word)
        if not (more := left > 8).all():
            rows, starts, left = rows[more], starts[more], left[more]
        starts, left = starts + 8, left - 8
    return hashes


def mix_hashes(first: Hashes, second: Hashes) -> Hashes:
    """One hash of each ordered pair."""
    return scramble(scramble(first) ^ second)


def scramble(values: Hashes) -> Hashes:
    """SplitMix64's output function: each input bit flips about half of the output bits."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values
