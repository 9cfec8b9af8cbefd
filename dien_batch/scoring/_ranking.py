"""Each user's best rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch.scoring._candidates import Candidates
from dien_batch.tables._vocabulary import Indices, Vocabulary


def top_rows(candidates: Candidates, scores: pa.ChunkedArray, k: int) -> tuple[Indices, Indices]:
    """The numbers of each user's best `k` rows, best first, and their ranks from 1.

    Equal scores go by the item id's text, and duplicates of one item by their order.
    """
    _, users = Vocabulary.encoding(candidates.users)
    keys = pa.table({"user": users, "score": scores, "item": candidates.items}).combine_chunks()
    directions = [("user", "ascending"), ("score", "descending"), ("item", "ascending")]
    order = pc.sort_indices(keys, directions).to_numpy().astype(np.int64)
    ranks = np.arange(1, len(order) + 1) - np.searchsorted(users[order], users[order])
    return order[ranks <= k], ranks[ranks <= k]
