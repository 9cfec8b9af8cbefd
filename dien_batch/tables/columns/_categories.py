"""A category is its text, like an id. But it may be a fraction or a boolean, in any spelling."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._ids import ID_TYPE, as_bytes, readable
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices, Vocabulary

_FRACTION = r"^-?(0|[1-9][0-9]*)(\.[0-9]+|(\.[0-9]+)?[eE][-+]?[0-9]{1,2})$"


def canonical_categories(column: pa.ChunkedArray, name: str) -> pa.Array:
    """As `canonical_ids`, with true as 1, and a fraction as its shortest text."""
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.int8())
    if column.type == pa.float16():
        column = column.cast(pa.float32())
    ids = as_bytes(column, name)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())
    if ids.null_count == 0 or not pa.types.is_floating(column.type):
        return ids
    fractions = pc.if_else(pc.is_nan(column), None, column).cast(pa.large_string())
    return pc.coalesce(ids, as_bytes(fractions, name))


def look_up(values: Vocabulary, categories: pa.Array) -> Indices:
    """By their text, or else as the same number or boolean in another spelling."""
    codes = values.encode(categories)
    missed = np.flatnonzero(
        (codes == UNKNOWN) & categories.is_valid().to_numpy(zero_copy_only=False)
    )
    if len(missed):
        others, places = Vocabulary.encoding(categories.take(missed))
        known, wanted = (usual_spelling(readable(x.ids)).cast(ID_TYPE) for x in (values, others))
        codes[missed] = (pc.index_in(wanted, known).fill_null(-1).to_numpy() + 1)[places - 1]
    return codes


def usual_spelling(texts: pa.Array) -> pa.Array:
    """1 for "True", 3 for "3.0", and 9.99 for the same in float32. "007" stays as it is."""
    if not pa.types.is_string(texts.type) and not pa.types.is_large_string(texts.type):
        return texts
    texts = pc.replace_substring_regex(texts, "^(true|True|TRUE)$", "1")
    texts = pc.replace_substring_regex(texts, "^(false|False|FALSE)$", "0")
    numbers = pc.if_else(pc.match_substring_regex(texts, _FRACTION), texts, None).cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), 2**53))
    whole = pc.if_else(is_whole, numbers, None).cast(pa.int64()).cast(texts.type)
    return pc.coalesce(whole, numbers.cast(pa.float32(), safe=False).cast(texts.type), texts)
