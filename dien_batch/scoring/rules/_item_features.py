"""`--max-per` and `--boost` by a feature of the model's items, if no table has that column."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError, did_you_mean
from dien_batch.options import Options
from dien_batch.retrieval import Cap
from dien_batch.scoring.rules._available import Available, Stock, read_boosts
from dien_batch.tables import (
    UNKNOWN,
    Encoders,
    Indices,
    Vocabulary,
    find_column,
    number_values,
    readable,
)


def capped_values(encoders: Encoders, items: Vocabulary, name: str) -> Indices:
    """[items.size]: a number for each item's value of the feature, or UNKNOWN."""
    return number_values(_column(encoders, items, name, "--max-per"), name)


def boosts(encoders: Encoders, items: Vocabulary, name: str) -> np.ndarray:
    """[items.size]. An item without a value, such as one that `refresh` added, gets the median."""
    column = _column(encoders, encoders.items, name, "--boost")
    known = np.flatnonzero(~column.is_null(nan_is_null=True).to_numpy())
    values = read_boosts(
        pa.table({name: column.take(known)}), name, lambda x: encoders.items.decode(known[x])
    )
    result = np.full(len(column), np.median(values) if len(values) else 1.0)
    result[known] = values
    return result[items.translation_to(encoders.items)]


def with_model_features(
    stock: Stock, encoders: Encoders, options: Options, available: Available | None
) -> Stock:
    """Add the caps and the boosts whose column is not in `available`, from the item features."""
    caps = [
        Cap(capped_values(encoders, encoders.items, name), limit)
        for name, limit in options.max_per.items()
        if not (available and name in available.values)
    ]
    if options.boost and stock.boosts is None:
        stock = replace(stock, boosts=boosts(encoders, encoders.items, options.boost))
    return replace(stock, caps=[*stock.caps, *caps])


def available_with_model_features(
    available: Available, encoders: Encoders, options: Options
) -> Available:
    """As `with_model_features`, but for the offers of all stores, which the backtest needs."""
    items, offered = available.items, available.keys % available.items.size
    lacking = options.max_per.keys() - available.values.keys()
    values = {name: capped_values(encoders, items, name)[offered] for name in lacking}
    if options.boost and available.boosts is None:
        own = boosts(encoders, items, options.boost)[offered] * (offered != UNKNOWN)
        available = replace(available, boosts=own)
    return replace(available, values=available.values | values)


def _column(encoders: Encoders, items: Vocabulary, name: str, flag: str) -> pa.ChunkedArray:
    """[items.size], null where the model has no value."""
    values = encoders.item_values
    features = pa.schema([]) if values is None else values.schema.remove(0)  # column 0 is the id
    if (found := find_column(features, name)) is None:
        raise DienError(
            f"{flag} names {name!r}, which is a column of neither --available nor the candidates, "
            "and no feature of the model with one value for each item. A model from before 0.3.0 "
            "stores no such values."
            f"{did_you_mean(name, features.names)} Check its spelling, or give --available a table "
            "of item_id and that column."
        )
    assert values is not None
    rows = np.full(items.size, -1)
    rows[items.encode(values.column(0).combine_chunks())] = np.arange(len(values))
    rows[UNKNOWN] = -1
    column = values[found].take(pa.array(rows, mask=rows < 0))
    return column if pa.types.is_floating(column.type) else readable(column)
