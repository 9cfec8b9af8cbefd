"""Reads a feature's column as numbers, categories, tags, words or pretrained vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._ids import ID_TYPE, as_bytes, canonical_ids, readable
from dien_batch.tables.columns._types import (
    is_list,
    is_text,
    list_lengths,
    plain_column,
    whole_numbers,
)
from dien_batch.tables.columns._vocabulary import UNKNOWN, Floats, Indices, Mask, Vocabulary

CHOOSE_FEATURES = "list the features to use under [features] in a --config file."
_FRACTION = r"^-?(0|[1-9][0-9]*)(\.[0-9]+|(\.[0-9]+)?[eE][-+]?[0-9]{1,2})$"
_MIN_JOINED_SHARE = 0.05  # a separator of tags occurs in more of the distinct cells than this
_MAX_CHARACTERS = 1000
_WRITTEN_WITHOUT_SPACES = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"
_MAX_VECTOR_WIDTH = 8192


def read_numbers(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Floats, with NaN where a value is missing."""
    try:
        return plain_column(column).cast(pa.float64(), safe=False).fill_null(np.nan).to_numpy()
    except pa.ArrowException as error:
        raise DienError(
            f"Feature {name!r} must hold numbers: {error}. Convert it, or {CHOOSE_FEATURES}"
        ) from error


def feature_categories(column: pa.ChunkedArray, name: str, kind: str = "category") -> pa.Array:
    """Categories as canonical ids. Unlike an id, a category may be a boolean or a fraction."""
    try:
        return canonical_ids(column, name) if kind == "id" else _category_bytes(column, name)
    except DienError:
        raise DienError(
            f"Feature {name!r} holds {column.type}, which is no category. "
            f"Convert it, or {CHOOSE_FEATURES}"
        ) from None


def _category_bytes(column: pa.ChunkedArray, name: str) -> pa.Array:
    """True becomes 1, and a fraction its shortest text."""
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
    """Like `values.encode`, but it also finds a number or a boolean in another spelling."""
    codes = values.encode(categories)
    is_missed = (codes == UNKNOWN) & categories.is_valid().to_numpy(zero_copy_only=False)
    if is_missed.any():
        missed, places = Vocabulary.encoding(categories.filter(is_missed))
        known, wanted = (normal_spelling(readable(x.ids)).cast(ID_TYPE) for x in (values, missed))
        codes[is_missed] = (pc.index_in(wanted, known).fill_null(-1).to_numpy() + 1)[places - 1]
    return codes


def normal_spelling(texts: pa.Array) -> pa.Array:
    """Spells "True" as 1, "3.0" as 3, and a fraction as float32 does. "007" stays as it is."""
    if not is_text(texts.type):
        return texts
    texts = pc.replace_substring_regex(texts, "^(true|True|TRUE)$", "1")
    texts = pc.replace_substring_regex(texts, "^(false|False|FALSE)$", "0")
    numbers = pc.if_else(pc.match_substring_regex(texts, _FRACTION), texts, None).cast(pa.float64())
    fractions = numbers.cast(pa.float32(), safe=False).cast(texts.type)
    return pc.coalesce(whole_numbers(numbers).cast(texts.type), fractions, texts)


def find_separator(column: pa.ChunkedArray) -> str | None:
    """The separator, if cells hold tags joined as in `Action|Comedy` or `['red', 'sale']`.

    The parts of a cell count as tags if they mostly occur in other cells too.
    """
    column = plain_column(column)
    if not is_text(column.type):
        return None
    cells = column.drop_null().unique()
    for separator in "|;,":
        if pc.match_substring(cells, separator).true_count <= _MIN_JOINED_SHARE * len(cells):
            continue
        lists = split_tags(cells, separator)
        # Commas also occur in prices, dates, names and places, but a fixed number of times.
        if separator == "," and np.sum(np.unique(list_lengths(lists)) > 1) <= 1:
            are_bracketed = pc.match_substring_regex(cells, r"^[\[{].*[\]}]$")
            if are_bracketed.false_count:
                continue
        uses = pc.list_flatten(lists).value_counts().field("counts").to_numpy()
        if 2 * np.sum(uses[uses > 1]) > np.sum(uses):
            return separator
    return None


def split_tags(texts: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    """A list of tags for each text, without brackets, quotes or spaces around them."""
    inner = pc.utf8_trim(texts, f"[]{{}} \t\"'{separator}")
    return pc.split_pattern_regex(inner, rf"""[\s"']*[{separator}][\s"']*""")


def split_words(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """A list for each text: its runs of letters and digits, in lower case. Some may be empty."""
    if is_list(column.type) and is_text(column.type.value_type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    if not (is_text(column.type) or column.null_count == len(column)):
        raise DienError(f"Feature {name!r} holds {column.type}. Take it out of `text`.")
    text = pc.utf8_slice_codeunits(column.cast(pa.large_string()), 0, _MAX_CHARACTERS)
    # Decomposed, so that an accent is read alike however it was typed.
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))
    text = pc.replace_substring_regex(text, _WRITTEN_WITHOUT_SPACES, r" \1 ")
    return pc.split_pattern_regex(text, r"[^\pL\pM\pN]+")


def lists_of_numbers(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Parses texts such as "[0.5, 1.5]" as lists. Any other column is only made plain."""
    column = plain_column(column)
    if not is_text(column.type):
        return column
    texts = pc.utf8_trim(column, "[](){} \t\r\n")
    lists = pc.split_pattern_regex(pc.if_else(pc.equal(texts, ""), None, texts), r"[,;|\s]+")
    try:
        return lists.cast(pa.large_list(pa.float64()))
    except pa.ArrowInvalid as error:
        raise DienError(
            f"Feature {name!r} holds vectors as text, and one cannot be read: {error}. "
            "Write every vector in full, best as a list of floats."
        ) from error


def read_vectors(column: pa.ChunkedArray, name: str, width: int = 0) -> tuple[Mask, Floats]:
    """Which rows have a vector, and the vectors [those rows, width]. An empty list is no vector.

    Without a `width`, the longest list sets it.
    """
    column = lists_of_numbers(column, name)
    if column.null_count == len(column):
        return np.zeros(len(column), bool), np.empty((0, width or 1), np.float32)
    try:
        lengths = list_lengths(column)
        values = pc.list_flatten(column).cast(pa.float32(), safe=False).to_numpy()
    except pa.ArrowException as error:
        raise DienError(
            f"Feature {name!r} holds {column.type}. Give vectors as lists of floats."
        ) from error
    present, width = lengths > 0, width or max(int(lengths.max()), 1)
    if len(others := lengths[present & (lengths != width)]):
        raise DienError(
            f"Feature {name!r} has lists of {others[0]} floats and of {width}. A pretrained vector "
            "has one length for all items. If they are categories, name it under `categorical`."
        )
    if width > _MAX_VECTOR_WIDTH:
        raise DienError(
            f"The vectors of {name!r} have {width:,} numbers; the limit is {_MAX_VECTOR_WIDTH:,}."
        )
    if not np.isfinite(values).all():
        raise DienError(
            f"A vector of {name!r} has a missing or infinite number. Make that whole vector null."
        )
    return present, values.reshape(-1, width)
