"""Several methods' lists for the same users, as the figures that `backtest --json` prints."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from dien_batch.evaluation._intervals import Estimate, difference, share_interval
from dien_batch.evaluation._wording import METHODS, VERBS, with_interval
from dien_batch.evaluation.lists._past_and_future import PastAndFuture
from dien_batch.retrieval import Pairs, judge_lists
from dien_batch.tables import Mask

METRICS = {"hit_rate": "hit rate", "recall": "recall", "ndcg": "NDCG", "mrr": "MRR"}
NEW_ITEMS = {"to_the_user": "items new to the user", "to_the_log": "items with no event"}
_LENGTH_EDGES = (0, 1, 3, 6, 11, 21, 51)


def compare(
    data: PastAndFuture, lists: Mapping[str, Pairs], k: int, catalog: Mask, worth: np.ndarray | None
) -> dict[str, Any]:
    """`catalog` [items] marks what coverage is a share of, and `worth` is the truth's boosts."""

    def figures(chosen: Mask) -> dict[str, Any]:
        """Against some of the truth, for the users who have any of it."""
        truth = data.truth.where(chosen)
        users, found = np.unique(truth.rows), _figures(lists, truth, k, worth, chosen)
        for name, method in found["methods"].items():
            own = lists[name].where(np.isin(lists[name].rows, users))
            events = data.statistics.counts[own.items]
            method["coverage"] = int(catalog[np.unique(own.items)].sum()) / max(
                int(catalog.sum()), 1
            )
            method["median_events"] = float(np.median(events)) if len(events) else None
            method["users_without_list"] = len(users) - len(np.unique(own.rows))
        return {"users": len(users), **found}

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


def compare_audiences(
    data: PastAndFuture, lists: Mapping[str, Pairs], k: int, catalog: Mask, worth: np.ndarray | None
) -> dict[str, Any]:
    """The same figures with users and items swapped, over the items that anybody took."""
    chosen = catalog[data.truth.items]
    truth = Pairs(data.truth.items[chosen], data.truth.rows[chosen])
    return {
        "users": len(data.judged),
        "items_with_truth": len(np.unique(truth.rows)),
        **_figures(lists, truth, k, worth, chosen),
    }


def verdicts(result: Mapping[str, Any]) -> list[str]:
    """A sentence on the model beside each other method."""
    sentences, values = [], result.get("value_differences", {})
    on_new = result["new_items"]["to_the_user"]["ndcg_differences"] if "new_items" in result else {}
    for name, gain in result["ndcg_differences"].items():
        method, new = METHODS[name], on_new.get(name)
        verdict = f"The model {VERBS[gain['model']]} {method}: NDCG {with_interval(gain)}."
        if gain["model"] == "better" and new and new["mean"] < 0:
            verdict = (
                f"The model leads {method} only through items that users already had: NDCG "
                f"{with_interval(gain)}. On {NEW_ITEMS['to_the_user']}, it "
                f"{VERBS[new['model']]} {method}: {with_interval(new)}."
            )
        if value := values.get(name):
            verdict += f" By value, it {VERBS[value['model']]} {method}: {with_interval(value, 1)}."
        sentences.append(verdict)
    return sentences


def _figures(
    lists: Mapping[str, Pairs], truth: Pairs, k: int, worth: np.ndarray | None, chosen: Mask
) -> dict[str, Any]:
    """Over the lists that have any truth. `worth[chosen]` is that of each pair of the truth."""
    owners = np.unique(truth.rows, return_inverse=True)[1]
    methods, ndcg, value = {}, {}, {}
    for name, pairs in lists.items() if len(owners) else ():
        metrics, is_hit = judge_lists(pairs, truth, k), truth.is_in(pairs)
        ndcg[name] = Estimate.of_mean(metrics["ndcg"])
        methods[name] = {
            **{key: float(values.mean()) for key, values in metrics.items()},
            "intervals": {key: _interval(key, values) for key, values in metrics.items()},
            "hits": int(is_hit.sum()),
        }
        if worth is not None:
            each = np.bincount(owners, worth[chosen] * is_hit)
            value[name] = Estimate.of_mean(each * len(each))  # which is their total
            methods[name]["value"] = value[name].value

    def gains(figures: Mapping[str, Estimate], largest: float) -> dict[str, Any]:
        others = (name for name in figures if name != "model")
        return {name: difference(figures["model"], figures[name], largest) for name in others}

    values = (
        {} if worth is None else {"value_differences": gains(value, float(worth[chosen].sum()))}
    )
    return {"methods": methods, "ndcg_differences": gains(ndcg, 1), **values}


def _interval(metric: str, values: np.ndarray) -> list[float]:
    if metric == "hit_rate":
        return share_interval(values)
    return Estimate.of_mean(values).interval(0, 1)


def _span(low: float, above: float) -> str:
    if above == np.inf:
        return f"{low}+"
    return str(low) if above == low + 1 else f"{low}-{above - 1}"
