"""Inferring what kind of feature a column is: from the config, or its type, name or values."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Features
from dien_batch._errors import DienError
from dien_batch.tables import (
    Kind,
    find_separator,
    is_list,
    is_text,
    list_lengths,
    lists_of_numbers,
    plain_column,
    read_numbers,
)

_CODE_WORDS = re.compile(
    "id|uid|uuid|code|key|hash|index|idx|sku|ean|isbn|phone|zip|zipcode|postcode|type|kind|class|"
    "group|segment|cluster|category|cat|cate|genre|tag|topic|brand|author|artist|seller|shop|store|"
    "campaign|channel|city|region|country"
)
_QUANTITY_WORDS = re.compile(
    "price|cost|amount|cents|spend|revenue|income|age|year|years|days|hours|minutes|seconds|ms|"
    "duration|time|timestamp|date|at|length|width|height|weight|size|distance|count|cnt|total|"
    "quantity|qty|stock|score|rating|rank|position|views|clicks|likes|followers|orders|pages"
)
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# "..." is what NumPy leaves of a long vector. It is matched so that it can be refused.
_NUMBERS_IN_TEXT = rf"^[\[({{\s]*{_NUMBER}([,;|\s]+({_NUMBER}|\.\.\.)){{3,}}[\])}}\s]*$"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KindSettings:
    """The thresholds for telling a column's kind from its values."""

    numbered_codes: int = 100  # up to this many consecutive integers from 0 or 1 are codes
    long_tail: float = 10  # integers are a quantity if the 99th percentile is this many medians
    shortest_vector: int = 8  # lists of fewer integers than this are sets of codes
    sampled_texts: int = 1000  # for recognizing prose, or numbers written as text


SETTINGS = KindSettings()


class UnclearKindError(DienError):
    """Only the user can tell a column's kind. The message is the question, without the fix."""


def is_listed(name: str, names: Iterable[str] | None) -> bool:
    return name.casefold() in map(str.casefold, names or ())


def kind_of(
    name: str,
    column: pa.ChunkedArray,
    settings: Features,
    earlier: Kind | None = None,
    may_be_a_list: bool = False,
) -> Kind:
    """`earlier` is the kind that the column had in the run that training starts from."""
    if is_listed(name, settings.text):
        return "text"
    column = plain_column(column)
    if is_listed(name, settings.categorical):
        return "list" if is_list(column.type) else "category"
    in_text = _is_vector_text(column)
    if is_listed(name, settings.numeric):
        return "vector" if is_list(column.type) or in_text else "number"
    if earlier:
        return earlier
    if in_text and _are_vectors(name, lists_of_numbers(column, name)):
        return "vector"
    if may_be_a_list and (separator := find_separator(column)):
        _log.info(
            f"Reading {name!r} as sets of tags, parted by {separator!r}. To take each text as a "
            "whole, name it as `categorical` under [features]."
        )
        return "list"
    if is_list(column.type):
        return "vector" if _are_vectors(name, column) else "list"
    if not _holds_numbers(column.type):
        return "category"
    return "number" if _is_quantity(name, column, settings.number_buckets) else "category"


def is_prose(column: pa.ChunkedArray) -> bool:
    """Whether a column has many different texts, typically of three words or more."""
    if not is_text((column := plain_column(column)).type):
        return False
    texts = column.drop_null()[: SETTINGS.sampled_texts]
    distinct = texts.unique()
    if len(distinct) <= len(texts) / 4:
        return False
    return bool(np.median(pc.count_substring_regex(distinct, r"\S+").to_numpy()) >= 3)


def _is_quantity(name: str, column: pa.ChunkedArray, buckets: int) -> bool:
    """Whether numbers measure something, like a price, or are codes, like a brand's id."""
    numbers = read_numbers(column, name)
    values = np.unique(numbers[np.isfinite(numbers)])
    if not _are_whole(values):
        return True
    by_name = _named_as_quantity(name)
    # pandas turns integers into floats only when some are missing.
    is_float = pa.types.is_floating(column.type) or getattr(column.type, "scale", 0) > 0
    if by_name is None and is_float and not np.isnan(numbers).any():
        return True
    if len(values) <= buckets:  # each value gets a vector of its own either way
        return bool(by_name)

    low, high = values[0], values[-1]
    is_numbering = low in (0, 1) and high - low + 1 == len(values)
    if by_name is not None:
        is_quantity, reason = by_name, "its name says so"
    elif is_numbering and (len(values) <= SETTINGS.numbered_codes or len(values) == len(column)):
        is_quantity, reason = False, f"it holds every number from {low:.0f} to {high:.0f}"
    elif low >= 0 and np.quantile(values, 0.99) > SETTINGS.long_tail * np.median(values):
        is_quantity, reason = True, "its values have a long tail"
    elif is_float:  # so that one missing value changes nothing
        is_quantity, reason = True, "it is stored as floats"
    else:
        raise UnclearKindError(
            f"Feature {name!r} holds {len(values):,} different whole numbers from {low:,.0f} to "
            f"{high:,.0f}. Are they a quantity, like a price, or codes, like a brand's id?"
        )
    _log.info(
        f"Reading {name!r} as {'a quantity' if is_quantity else 'codes'}, since {reason}. If that "
        f"is wrong, name it as `{'categorical' if is_quantity else 'numeric'}` under [features]."
    )
    return is_quantity


def _named_as_quantity(name: str) -> bool | None:
    """The last known word decides: `price_id` is a code, and `brandCount` a quantity."""
    for word in reversed(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)):
        if _CODE_WORDS.fullmatch(word.lower()):
            return False
        if _QUANTITY_WORDS.fullmatch(word.lower()):
            return True
    return None


def _are_vectors(name: str, lists: pa.ChunkedArray) -> bool:
    """Whether lists are pretrained vectors, maybe quantized, and not sets of categories."""
    entries = pc.list_flatten(lists)
    if not _holds_numbers(entries.type):
        return False
    numbers = read_numbers(entries, name)
    if not _are_whole(numbers):
        return True
    lengths = list_lengths(lists)
    widths = np.unique(lengths[lengths > 0])
    if len(widths) != 1 or widths[0] < SETTINGS.shortest_vector:
        return False
    # Codes are never negative, except for -1 as padding, and are not all zeros and ones.
    if entries.type in (pa.int8(), pa.uint8()) or (numbers < -1).any() or not (numbers > 1).any():
        return True
    raise UnclearKindError(
        f"Every list of {name!r} holds {widths[0]} whole numbers. Are they a pretrained vector, or "
        "codes?"
    )


def _is_vector_text(column: pa.ChunkedArray) -> bool:
    """Whether the texts are lists of numbers, as vectors are after a trip through a CSV file."""
    if not is_text(column.type):
        return False
    texts = column.drop_null()[: SETTINGS.sampled_texts]
    texts = texts.filter(pc.match_substring_regex(texts, r"[^\[\](){}\s]"))
    return bool(pc.all(pc.match_substring_regex(texts, _NUMBERS_IN_TEXT)).as_py())


def _holds_numbers(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)


def _are_whole(numbers: np.ndarray) -> bool:
    return np.array_equal(numbers, numbers.round(), equal_nan=True)
