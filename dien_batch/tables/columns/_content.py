"""What an item is about: the words of its text, and pretrained vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._types import is_list, is_text, list_lengths, plain_column
from dien_batch.tables.columns._vocabulary import Floats, Mask

_MAX_CHARACTERS = 1000
_MAX_WIDTH = 8192
_WRITTEN_WITHOUT_SPACES = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"


def words(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """A list for each text: its runs of letters and digits, in lower case, and empty strings."""
    column = plain_column(column)
    if is_list(column.type) and is_text(column.type.value_type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    if not (is_text(column.type) or column.null_count == len(column)):
        raise DienError(f"Feature {name!r} holds {column.type}. Take it out of `text`.")
    text = pc.utf8_slice_codeunits(column.cast(pa.large_string()), 0, _MAX_CHARACTERS)
    # Decomposed, so that an accent is read alike however it was typed.
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKD"))
    text = pc.replace_substring_regex(text, _WRITTEN_WITHOUT_SPACES, r" \1 ")
    return pc.split_pattern_regex(text, r"[^\pL\pM\pN]+")


def read_vectors(column: pa.ChunkedArray, name: str, width: int | None) -> tuple[Mask, Floats]:
    """Which rows have a vector, and [those rows, width]. A null or empty list is no vector."""
    column = plain_column(column)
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
    if width > _MAX_WIDTH:
        raise DienError(
            f"The vectors of {name!r} have {width:,} numbers; the limit is {_MAX_WIDTH:,}."
        )
    if not np.isfinite(values).all():
        raise DienError(
            f"A vector of {name!r} has a missing or infinite number. Make that whole vector null."
        )
    return present, values.reshape(-1, width)
