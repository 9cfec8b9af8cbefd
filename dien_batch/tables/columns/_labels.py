"""Reads labels, which are 0 or 1 as numbers, booleans or text."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._features import normal_spelling
from dien_batch.tables.columns._types import is_list, plain_column

CLICK_COLUMNS = "click", "clicked", "is_click"
"""Usual names for the column that marks the clicks in a log of impressions."""


def read_labels(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Booleans; null where a label is missing."""
    fix = "Convert it, for ratings with a rule such as rating >= 4."
    try:
        numbers = normal_spelling(plain_column(column)).cast(pa.float64())
    except pa.ArrowException as error:
        raise DienError(f"Column {name!r} must hold 0 or 1, but is {column.type}. {fix}") from error
    numbers = pc.if_else(pc.is_nan(numbers), None, numbers)
    others = numbers.filter(pc.and_(pc.not_equal(numbers, 0), pc.not_equal(numbers, 1)))
    if len(others):
        raise DienError(f"Column {name!r} must hold 0 or 1, but holds {others[0].as_py():g}. {fix}")
    return pc.equal(numbers, 1)


def count_unclicked(parts: Iterable[pa.ChunkedArray]) -> int:
    """Counts the zeros of a column that comes in parts. It is 0 unless the column holds labels."""
    zeros = 0
    for part in parts:
        values = pc.list_flatten(part) if is_list(part.type) else part
        if pa.types.is_signed_integer(values.type):  # -1 is a common way to say no
            values = pc.max_element_wise(values, 0, skip_nulls=False)
        try:
            zeros += pc.sum(pc.invert(read_labels(values, "")), min_count=0).as_py()
        except DienError:
            return 0
    return zeros
