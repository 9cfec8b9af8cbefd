"""Sets of tags that are joined in one cell, as in `Action|Comedy` or `['red', 'sale']`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.tables.columns._types import is_text, list_lengths, plain_column

MAX_TAGS = 64
_SEPARATORS = "|", ";", ","
_AROUND_A_TAG = r"""[\s"']*"""
_JOINED_SHARE = 0.05  # of the different cells


def find_separator(column: pa.ChunkedArray) -> str | None:
    """That by which a column's texts fall into parts that mostly occur in other texts too.

    A comma also parts prices, dates, names and places. Those have one number of parts, if several.
    """
    column = plain_column(column)
    if not is_text(column.type):
        return None
    cells = pa.chunked_array([column.drop_null().unique()])
    for separator in _SEPARATORS:
        if pc.match_substring(cells, separator).combine_chunks().true_count <= _JOINED_SHARE * len(
            cells
        ):
            continue
        lists = split_tags(cells, separator)
        uses = pc.list_flatten(lists).value_counts().field("counts").to_numpy()
        lengths = np.unique(list_lengths(lists))
        is_sure = separator != "," or np.sum(lengths > 1) > 1 or _are_bracketed(cells)
        if is_sure and 2 * np.sum(uses[uses > 1]) > np.sum(uses):
            return separator
    return None


def _are_bracketed(texts: pa.ChunkedArray) -> bool:
    return pc.all(pc.match_substring_regex(texts, r"^[\[{].*[\]}]$")).as_py()


def split_tags(texts: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    inner = pc.utf8_trim(texts, f"[]{{}} \t\"'{separator}")
    return pc.split_pattern_regex(inner, f"{_AROUND_A_TAG}[{separator}]{_AROUND_A_TAG}")
