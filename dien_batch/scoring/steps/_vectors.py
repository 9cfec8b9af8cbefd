"""Items and users as the vectors that retrieval searches with."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dien_batch._config import Columns
from dien_batch._errors import DienError
from dien_batch.retrieval import ItemVectors, Retriever
from dien_batch.scoring.engines._base import Engine
from dien_batch.scoring.rules._available import Stock
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.scoring.steps._output import user_ids
from dien_batch.tables import Encoders, Rows, readable, restore_ids

VECTOR = "vector"
_BLOCK_ROWS = 50_000


def require_vectors(retriever: Retriever | None) -> ItemVectors:
    if retriever is None or retriever.vectors is None:
        raise DienError(
            "The model has no interest vector. Only a model of lists has one: train the default "
            "preset on --events alone."
        )
    return retriever.vectors


def item_vectors(
    encoders: Encoders, retriever: Retriever | None, columns: Columns
) -> Iterator[pa.Table]:
    """The vectors of the items that a list may hold. A cold item without features has none."""
    stored = require_vectors(retriever)
    items = np.flatnonzero(Stock.whole(encoders).eligible[: len(stored.vectors)])
    ids = encoders.items.decode(items)
    ids = restore_ids(ids, encoders.item_type) if encoders.item_type else readable(ids)
    blocks = (slice(at, at + _BLOCK_ROWS) for at in range(0, max(len(items), 1), _BLOCK_ROWS))
    return (
        pa.table({columns.item_id: ids[block], VECTOR: _as_lists(stored.vectors[items[block]])})
        for block in blocks
    )


def user_vectors(engine: Engine, cohort: Cohort, rows: Rows) -> pa.Table:
    """The interest vectors, from one row for each user."""
    width = require_vectors(engine.retriever).width
    found = engine.user_vectors(rows, cohort.histories, not cohort.options.without_popularity)
    vectors = np.zeros((len(rows), width)) if found is None else found  # in a dry run
    return pa.table({cohort.columns.user_id: user_ids(cohort, rows), VECTOR: _as_lists(vectors)})


def _as_lists(vectors: np.ndarray) -> pa.Array:
    offsets = np.arange(len(vectors) + 1, dtype=np.int32) * vectors.shape[1]
    return pa.ListArray.from_arrays(offsets, vectors.astype(np.float32).ravel())
