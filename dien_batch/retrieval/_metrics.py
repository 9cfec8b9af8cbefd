"""Ranking metrics. Training, the fitting of baselines and the backtest all use these."""

import numpy as np

from dien_batch.retrieval._pairs import Pairs
from dien_batch.tables import Indices, positions_in_groups


def list_metrics(ranks: np.ndarray, k: int, lists: Indices | None = None) -> dict[str, np.ndarray]:
    """The `hit_rate`, `recall`, `ndcg` and `mrr` at `k` of each list that has a relevant item.

    Args:
        ranks: [relevant items]: each one's place in its list, from 1; infinite if it is not there.
        lists: [relevant items]: the number of each one's list. By default each has its own.
    """
    lists = np.arange(len(ranks)) if lists is None else np.unique(lists, return_inverse=True)[1]
    relevant, ranks = np.bincount(lists), np.where(ranks <= k, ranks, np.inf)
    hits = np.bincount(lists, ranks <= k)
    ideal = np.cumsum(1 / np.log2(np.arange(min(k, relevant.max(initial=0))) + 2))
    reciprocal_rank = np.zeros(len(relevant))
    np.maximum.at(reciprocal_rank, lists, 1 / ranks)
    return {
        "hit_rate": hits > 0,
        "recall": hits / relevant,
        "ndcg": np.bincount(lists, 1 / np.log2(ranks + 1)) / ideal[relevant.clip(max=k) - 1],
        "mrr": reciprocal_rank,
    }


def judge_lists(lists: Pairs, truth: Pairs, k: int) -> dict[str, np.ndarray]:
    """`list_metrics` for each row that has any truth. Neither argument may repeat a pair."""
    hit, missed = lists.is_in(truth), truth.rows[~truth.is_in(lists)]
    ranks = np.append(positions_in_groups(lists.rows)[hit] + 1, np.full(len(missed), np.inf))
    return list_metrics(ranks, k, np.append(lists.rows[hit], missed))
