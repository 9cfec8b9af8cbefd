"""Several methods' lists or click scores for the same users, as metrics with paired intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dien_batch.evaluation._intervals import Estimate, difference, wilson_interval
from dien_batch.evaluation._metrics import log_losses, row_aucs
from dien_batch.retrieval import Pairs, judge_lists
from dien_batch.tables import Indices, Mask

COMPARED = ("auc", "grouped_auc", "log_loss")
_LARGEST = {"auc": 1.0, "grouped_auc": 1.0, "log_loss": 1e9, "calibration": 1e9}  # JSON has no inf


def compare_lists(
    lists: Mapping[str, Pairs],
    targets: Pairs,
    users: Indices,
    k: int,
    boosts: np.ndarray | None = None,
) -> dict[str, Any]:
    """Each method's mean metrics over the lists that have a target, and the model's lead over it.

    Args:
        lists: by method, one of which is "model".
        users: [lists]: each list's user. The intervals are over users.
        boosts: [targets]: if given, a method's `value` is the sum of the boosts of its hits.
    """
    judged, list_of_target = np.unique(targets.rows, return_inverse=True)
    distinct, users = np.unique(users[judged], return_inverse=True)
    methods, ndcg, value, ones = {}, {}, {}, np.ones(len(judged))
    for name, pairs in lists.items() if len(judged) else ():
        metrics, is_hit = judge_lists(pairs, targets, k), targets.is_in(pairs)
        estimates = {key: Estimate.of_ratio(values, ones, users) for key, values in metrics.items()}
        methods[name] = _with_intervals(estimates)
        methods[name]["hits"] = int(is_hit.sum())
        ndcg[name] = estimates["ndcg"]
        if len(distinct) == len(judged):
            methods[name]["intervals"]["hit_rate"] = wilson_interval(metrics["hit_rate"])
        if boosts is not None:
            earned = np.bincount(list_of_target, boosts * is_hit)
            value[name] = Estimate.of_ratio(earned * len(earned), ones, users)  # the total
            methods[name]["value"] = value[name].value

    def leads(estimates: Mapping[str, Estimate], largest: float) -> dict[str, Any]:
        others = (name for name in estimates if name != "model")
        return {name: difference(estimates["model"], estimates[name], largest) for name in others}

    result = {"users": len(distinct), "lists": len(judged), "methods": methods}
    result["ndcg_differences"] = leads(ndcg, 1)
    if boosts is not None:
        result["value_differences"] = leads(value, float(boosts.sum()))
    return result


def distinct_methods(lists: Mapping[str, Pairs]) -> tuple[dict[str, Pairs], dict[str, str]]:
    """Drop each method whose lists equal an earlier one's. Also return which one that is."""
    first = {
        name: next(x for x in lists if all(map(np.array_equal, lists[x], own)))
        for name, own in lists.items()
    }
    same_as = {name: other for name, other in first.items() if name != other}
    return {name: own for name, own in lists.items() if name not in same_as}, same_as


def compare_clicks(
    labels: np.ndarray,
    scores: Mapping[str, np.ndarray],
    users: Indices,
    groups: Indices | None = None,
    weights: np.ndarray | None = None,
) -> dict[str, Any]:
    """Each method's click metrics, and the first method's minus each other's.

    `calibration` is the predicted clicks over the observed ones, so 1 is right.

    Args:
        labels: [rows]: 0 or 1.
        scores: each method's probabilities [rows], the model's first.
        users: [rows]: any integers that tell users apart. The intervals are over users.
        groups: [rows]: likewise for a user's requests. `grouped_auc` is the mean AUC within them,
            or else within users, weighted by their rows. Groups with only one label are left out.
        weights: [rows]: how many impressions each stands for, in log loss and calibration.

    Returns:
        `rows`, `users` and `positives`; under `methods`, each one's metrics and their `intervals`;
        under `differences`, each other method's `difference` in each of `COMPARED`. A metric that
        these rows do not define is None, and has no difference.
    """
    labels = labels.astype(bool)
    distinct, users = np.unique(users, return_inverse=True)
    if groups is None:
        groups = users
    else:
        names, groups = np.unique(groups, return_inverse=True)
        groups = np.unique(users * len(names) + groups, return_inverse=True)[1]
    weights = np.ones(len(labels)) if weights is None else weights
    found = {name: _click_metrics(labels, x, users, groups, weights) for name, x in scores.items()}
    model, *others = found
    return {
        "rows": len(labels),
        "users": len(distinct),
        "positives": int(labels.sum()),
        "methods": {name: _with_intervals(each) for name, each in found.items()},
        "differences": {
            name: {
                key: difference(ours, theirs, _LARGEST[key], lower_is_better=key == "log_loss")
                for key in COMPARED
                if (ours := found[model][key]) and (theirs := found[name][key])
            }
            for name in others
        },
    }


def clearly_better_methods(figures: Mapping[str, Any]) -> list[str]:
    """From `compare_clicks`, the methods that clearly beat the model in any metric."""
    gains = figures["differences"]
    return [name for name in gains if any(x["model"] == "worse" for x in gains[name].values())]


def _click_metrics(
    labels: Mask, scores: np.ndarray, users: Indices, groups: Indices, weights: np.ndarray
) -> dict[str, Estimate | None]:
    found: dict[str, Estimate | None] = dict.fromkeys(_LARGEST)
    if labels.any() and not labels.all():
        # DeLong's method: the AUC is the mean of `row_aucs` over the positives, and also over the
        # negatives. Its error is the sum of the errors of those two means.
        aucs = row_aucs(labels, scores, np.zeros_like(users))
        positives, negatives = (Estimate.of_ratio(aucs * x, x, users) for x in (labels, ~labels))
        found["auc"] = Estimate(positives.value, positives.errors + negatives.errors)
        aucs = row_aucs(labels, scores, groups)
        if (is_defined := ~np.isnan(aucs)).any():
            found["grouped_auc"] = Estimate.of_ratio(np.nan_to_num(aucs), is_defined, users)
    if len(labels):
        found["log_loss"] = Estimate.of_ratio(weights * log_losses(labels, scores), weights, users)
    if labels.any():
        found["calibration"] = Estimate.of_ratio(weights * scores, weights * labels, users)
    return found


def _with_intervals(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    intervals = {key: x and x.interval(0, _LARGEST.get(key, 1)) for key, x in estimates.items()}
    return {key: x and x.value for key, x in estimates.items()} | {"intervals": intervals}
