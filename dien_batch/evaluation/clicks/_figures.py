"""Several methods' click probabilities for the same rows, as figures with paired intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dien_batch.evaluation._intervals import Estimate, difference
from dien_batch.evaluation._metrics import log_losses, pair_shares
from dien_batch.evaluation._wording import METHODS, VERBS, with_interval
from dien_batch.tables import Indices, Mask

CLICK_METRICS = {
    "auc": "AUC",
    "grouped_auc": "grouped AUC",
    "log_loss": "log loss",
    "calibration": "predicted / observed",
}
COMPARED = ("auc", "grouped_auc", "log_loss")
_LARGEST = {"auc": 1.0, "grouped_auc": 1.0, "log_loss": 1e9, "calibration": 1e9}  # JSON has no inf


def compare_clicks(
    labels: np.ndarray,
    scores: Mapping[str, np.ndarray],
    users: Indices,
    groups: Indices | None = None,
    weights: np.ndarray | None = None,
) -> dict[str, Any]:
    """Each method's `CLICK_METRICS`, and the first method's minus each other's.

    Args:
        labels: [rows]: 0 or 1.
        scores: each method's probabilities [rows], the model's first.
        users: [rows]: any integers that tell users apart. The intervals are over users.
        groups: [rows]: likewise for a user's requests. `grouped_auc` is the mean AUC within them,
            or else within users, weighted by their rows.
        weights: [rows]: how many impressions each stands for, in log loss and calibration.

    Returns:
        `rows`, `users` and `positives`; under `methods`, each one's figures and their `intervals`;
        under `differences`, each other method's `mean`, `interval` and verdict on the `model`, for
        each of `COMPARED`. A figure that these rows do not define is None, and has no difference.
    """
    labels = labels.astype(bool)
    distinct, users = np.unique(users, return_inverse=True)
    groups = users if groups is None else _pair_numbers(users, groups)
    weights = np.ones(len(labels)) if weights is None else weights
    estimates = {name: _estimates(labels, x, users, groups, weights) for name, x in scores.items()}
    model, *others = estimates
    return {
        "rows": len(labels),
        "users": len(distinct),
        "positives": int(labels.sum()),
        "methods": {name: _figures(each) for name, each in estimates.items()},
        "differences": {
            name: {
                key: difference(estimates[model][key], theirs, _LARGEST[key], key == "log_loss")
                for key, theirs in estimates[name].items()
                if key in COMPARED
            }
            for name in others
        },
    }


def click_verdicts(figures: Mapping[str, Any]) -> list[str]:
    """From `compare_clicks`, a sentence on the model beside each other method, in each figure."""
    return [
        f"The model {VERBS[gain['model']]} {METHODS[name]}: "
        f"{CLICK_METRICS[key]} {with_interval(gain)}."
        for name, gains in figures["differences"].items()
        for key, gain in gains.items()
    ]


def clearly_better_methods(figures: Mapping[str, Any]) -> list[str]:
    """From `compare_clicks`, those that the model clearly loses to in any figure."""
    gains = figures["differences"]
    return [name for name in gains if any(x["model"] == "worse" for x in gains[name].values())]


def _estimates(
    labels: Mask, scores: np.ndarray, users: Indices, groups: Indices, weights: np.ndarray
) -> dict[str, Estimate]:
    """The figures that are defined. Their errors are first-order, so nothing is resampled."""

    def ratio(tops: np.ndarray, bottoms: np.ndarray) -> Estimate:
        value = tops.sum(dtype=np.float64) / bottoms.sum()
        return Estimate(float(value), np.bincount(users, tops - value * bottoms) / bottoms.sum())

    estimates = {}
    if labels.any() and not labels.all():
        # DeLong's method: the AUC is both the positives' and the negatives' mean share.
        shares = pair_shares(labels, scores, np.zeros_like(users))
        positives, negatives = (ratio(shares * side, side) for side in (labels, ~labels))
        estimates["auc"] = Estimate(positives.value, positives.errors + negatives.errors)
        shares = pair_shares(labels, scores, groups)
        if (has_pairs := ~np.isnan(shares)).any():
            estimates["grouped_auc"] = ratio(np.nan_to_num(shares), has_pairs)
    if len(labels):
        estimates["log_loss"] = ratio(weights * log_losses(labels, scores), weights)
    if labels.any():
        estimates["calibration"] = ratio(weights * scores, weights * labels)
    return estimates


def _figures(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    values = {key: each.value for key, each in estimates.items()}
    intervals = {key: each.interval(0, _LARGEST[key]) for key, each in estimates.items()}
    undefined = dict.fromkeys(CLICK_METRICS)
    return {**undefined, **values, "intervals": undefined | intervals}


def _pair_numbers(users: Indices, groups: Indices) -> Indices:
    distinct, groups = np.unique(groups, return_inverse=True)
    return np.unique(users * len(distinct) + groups, return_inverse=True)[1]
