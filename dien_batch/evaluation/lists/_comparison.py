"""Several methods' lists for the same users, as the figures that `backtest --json` prints."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from dien_batch.evaluation._intervals import Estimate, difference, share_interval
from dien_batch.evaluation._metrics import list_metrics
from dien_batch.evaluation._wording import METHODS, VERBS, with_interval
from dien_batch.evaluation.lists._past_and_future import PastAndFuture
from dien_batch.retrieval import Pairs
from dien_batch.tables import Mask, positions_in_groups

METRICS = {"hit_rate": "hit rate", "recall": "recall", "ndcg": "NDCG", "mrr": "MRR"}
NEW_ITEMS = {"to_the_user": "items new to the user", "to_the_log": "items with no event"}
_LENGTH_EDGES = (0, 1, 3, 6, 11, 21, 51)


def compare(
    data: PastAndFuture, lists: Mapping[str, Pairs], k: int, catalog: Mask
) -> dict[str, Any]:
    """`catalog` [items] marks what coverage is a share of."""

    def figures(chosen: Mask) -> dict[str, Any]:
        """Against some of the truth, for the users who have any of it."""
        truth = data.truth.where(chosen)
        users = np.unique(truth.rows)
        methods, ndcg = {}, {}
        for name, pairs in lists.items() if len(users) else ():
            own = pairs.where(np.isin(pairs.rows, users))
            metrics, events = _user_metrics(own, truth, k), data.statistics.counts[own.items]
            ndcg[name] = Estimate.of_mean(metrics["ndcg"])
            methods[name] = {
                **{key: float(values.mean()) for key, values in metrics.items()},
                "intervals": {key: _interval(key, values) for key, values in metrics.items()},
                "coverage": len(np.unique(own.items)) / max(int(catalog.sum()), 1),
                "median_events": float(np.median(events)) if len(events) else None,
                "users_without_list": len(users) - len(np.unique(own.rows)),
            }
        gains = {name: difference(ndcg["model"], ndcg[name]) for name in ndcg if name != "model"}
        return {"users": len(users), "methods": methods, "ndcg_differences": gains}

    rows, items = data.truth
    lengths = data.lengths[rows]
    by_length = {
        _span(low, above): figures((low <= lengths) & (lengths < above))
        for low, above in pairwise([*_LENGTH_EDGES, np.inf])
    }
    new_items = {
        "to_the_user": figures(~data.histories.has_seen(data.judged[rows], items, data.ends[rows])),
        "to_the_log": figures(data.statistics.counts[items] == 0),
    }
    return {
        **figures(np.ones(len(rows), bool)),
        "truth_median_events": float(np.median(data.statistics.counts[items])),
        "by_history_length": {span: part for span, part in by_length.items() if part["users"]},
        "new_items": new_items,
    }


def verdicts(result: Mapping[str, Any]) -> list[str]:
    """A sentence on the model beside each other method."""
    sentences, on_new = [], result["new_items"]["to_the_user"]["ndcg_differences"]
    for name, gain in result["ndcg_differences"].items():
        method, new = METHODS[name], on_new.get(name)
        verdict = f"The model {VERBS[gain['model']]} {method}: NDCG {with_interval(gain)}."
        if gain["model"] == "better" and new and new["mean"] < 0:
            verdict = (
                f"The model leads {method} only through items that users already had: NDCG "
                f"{with_interval(gain)}. On {NEW_ITEMS['to_the_user']}, it "
                f"{VERBS[new['model']]} {method}: {with_interval(new)}."
            )
        sentences.append(verdict)
    return sentences


def _user_metrics(lists: Pairs, truth: Pairs, k: int) -> dict[str, np.ndarray]:
    """For each user who has any truth. Neither lists nor the truth repeat a user's item."""
    hit, missed = lists.is_in(truth), truth.rows[~truth.is_in(lists)]
    ranks = np.append(positions_in_groups(lists.rows)[hit] + 1, np.full(len(missed), np.inf))
    return list_metrics(ranks, k, np.append(lists.rows[hit], missed))


def _interval(metric: str, values: np.ndarray) -> list[float]:
    if metric == "hit_rate":
        return share_interval(values)
    return Estimate.of_mean(values).interval(0, 1)


def _span(low: float, above: float) -> str:
    if above == np.inf:
        return f"{low}+"
    return str(low) if above == low + 1 else f"{low}-{above - 1}"
