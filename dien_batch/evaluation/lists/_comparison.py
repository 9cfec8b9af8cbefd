"""Several methods' lists for the same users, as the figures that `backtest --json` prints."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from dien_batch.evaluation._intervals import Estimate, difference, share_interval
from dien_batch.evaluation._wording import METHODS, VERBS, with_interval
from dien_batch.evaluation.lists._trial import Trial
from dien_batch.retrieval import Pairs, judge_lists
from dien_batch.tables import Indices, Mask

METRICS = {"hit_rate": "hit rate", "recall": "recall", "ndcg": "NDCG", "mrr": "MRR"}
NEW_ITEMS = {"to_the_user": "items new to the user", "to_the_log": "items with no event"}
_LENGTH_EDGES = (1, 3, 6, 11, 21, 51)


def compare_lists(
    lists: Mapping[str, Pairs],
    targets: Pairs,
    users: Indices,
    k: int,
    boosts: np.ndarray | None = None,
) -> dict[str, Any]:
    """Each method's figures over the lists that have a target, and the model's lead over it.

    Args:
        users: [lists]: whose each is. The intervals are over them.
        boosts: [targets], if hits are also to be valued.
    """
    judged, owners = np.unique(targets.rows, return_inverse=True)
    distinct, users = np.unique(users[judged], return_inverse=True)
    methods, ndcg, value = {}, {}, {}
    for name, pairs in lists.items() if len(judged) else ():
        metrics, is_hit = judge_lists(pairs, targets, k), targets.is_in(pairs)
        estimates = {key: Estimate.of_mean(values, users) for key, values in metrics.items()}
        intervals = {key: each.interval(0, 1) for key, each in estimates.items()}
        if len(distinct) == len(judged):
            intervals["hit_rate"] = share_interval(metrics["hit_rate"])
        means, ndcg[name] = {key: each.value for key, each in estimates.items()}, estimates["ndcg"]
        methods[name] = {**means, "intervals": intervals, "hits": int(is_hit.sum())}
        if boosts is not None:
            each = np.bincount(owners, boosts * is_hit)
            value[name] = Estimate.of_mean(each * len(each), users)  # which is their total
            methods[name]["value"] = value[name].value

    def gains(figures: Mapping[str, Estimate], largest: float) -> dict[str, Any]:
        others = (name for name in figures if name != "model")
        return {name: difference(figures["model"], figures[name], largest) for name in others}

    values = {} if boosts is None else {"value_differences": gains(value, float(boosts.sum()))}
    counts = {"users": len(distinct), "lists": len(judged)}
    return {**counts, "methods": methods, "ndcg_differences": gains(ndcg, 1), **values}


def compare_in_detail(
    trial: Trial, lists: Mapping[str, Pairs], k: int, catalog: Mask, boosts: np.ndarray | None
) -> dict[str, Any]:
    """Also for parts of the targets. `catalog` [items] marks what coverage is a share of."""
    queries, counts = trial.queries, trial.statistics.counts

    def figures(chosen: Mask) -> dict[str, Any]:
        targets = queries.targets.where(chosen)
        found = compare_lists(
            lists, targets, queries.users, k, None if boosts is None else boosts[chosen]
        )
        has_target = np.bincount(targets.rows, minlength=len(queries)) > 0
        for name, method in found["methods"].items():
            rows, items = lists[name].where(has_target[lists[name].rows])
            method["coverage"] = int(catalog[np.unique(items)].sum()) / max(int(catalog.sum()), 1)
            method["median_events"] = float(np.median(counts[items])) if len(items) else None
            method["users_without_list"] = found["lists"] - len(np.unique(rows))
        return found

    rows, items = queries.targets
    lengths = trial.lengths[rows]
    by_length = {
        _span(low, above): figures((low <= lengths) & (lengths < above))
        for low, above in pairwise([*_LENGTH_EDGES, np.inf])
    }
    is_seen = trial.log.histories.has_seen(queries.users[rows], items, queries.ends[rows])
    return {
        **figures(np.ones(len(rows), bool)),
        "truth_median_events": float(np.median(counts[items])),
        "by_history_length": {span: part for span, part in by_length.items() if part["users"]},
        "new_items": {"to_the_user": figures(~is_seen), "to_the_log": figures(counts[items] == 0)},
    }


def distinct_methods(lists: Mapping[str, Pairs]) -> tuple[dict[str, Pairs], dict[str, str]]:
    """The methods whose lists differ from all before them, and whom each of the others equals."""
    first = {
        name: next(x for x in lists if all(map(np.array_equal, lists[x], own)))
        for name, own in lists.items()
    }
    same_as = {name: other for name, other in first.items() if name != other}
    return {name: own for name, own in lists.items() if name not in same_as}, same_as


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
    same_as = result.get("same_as", {}).items()
    return sentences + [
        f"{METHODS[x].capitalize()} gives the lists of {METHODS[y]}." for x, y in same_as
    ]


def _span(low: float, above: float) -> str:
    if above == np.inf:
        return f"{low}+"
    return str(low) if above == low + 1 else f"{low}-{above - 1}"
