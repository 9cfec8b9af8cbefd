"""Metrics of scores against labels. One that is not defined for the data is None."""

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from dien_batch.retrieval import list_metrics
from dien_batch.tables import Indices, earlier_in_groups, positions_in_groups

Metrics = dict[str, float | int | None]


def auc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    return float(roc_auc_score(labels, scores)) if 0 < labels.sum() < len(labels) else None


def probability_metrics(labels: NDArray[np.bool_], scores: np.ndarray) -> Metrics:
    predicted, observed, shares = calibration_curve(labels, scores)
    return {
        "auc": auc(labels, scores),
        "log_loss": float(log_losses(labels, scores).mean()),
        "mean_score": float(scores.mean(dtype=np.float64)),
        "positive_rate": float(labels.mean()),
        "calibration_error": float(np.abs(predicted - observed) @ shares),
    }


def calibration_curve(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None, bins: int = 10
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean score, the positive rate and the share of the weight in bins of equal weight."""
    weights = np.ones(len(scores)) if weights is None else weights
    edges = np.quantile(scores, np.arange(1, bins) / bins, weights=weights, method="inverted_cdf")
    bin_of = np.searchsorted(edges, scores)
    mass, predicted, observed = (
        np.bincount(bin_of, weights * values) for values in (1, scores, labels)
    )
    used = mass > 0
    return predicted[used] / mass[used], observed[used] / mass[used], mass[used] / mass.sum()


def log_losses(labels: NDArray[np.bool_], scores: np.ndarray) -> np.ndarray:
    """[rows]: minus the log of the probability that was given to the row's label."""
    scores = scores.astype(np.float64)
    return -np.log(np.where(labels, scores, 1 - scores).clip(min=np.finfo(np.float64).eps))


def row_aucs(labels: NDArray[np.bool_], scores: np.ndarray, groups: Indices) -> np.ndarray:
    """[rows]: the share of the row's pairs that the scores order correctly.

    A pair is a positive and a negative of one group, and a tie counts half. So the mean over a
    group's rows is its AUC. NaN in a group that has only one label.
    """
    order = np.lexsort((scores, groups))
    labels, scores, groups = labels[order], scores[order], groups[order]
    starts_tie = np.append(True, (np.diff(groups) != 0) | (np.diff(scores) != 0))[: len(order)]
    ties, firsts = starts_tie.cumsum() - 1, np.flatnonzero(starts_tie)

    def share_below(chosen: NDArray[np.bool_]) -> np.ndarray:
        below = earlier_in_groups(groups, chosen)[firsts] + np.bincount(ties, chosen) / 2
        total = np.bincount(groups, chosen)[groups]
        return below[ties] / np.where(total > 0, total, np.nan)

    shares = np.empty(len(order))
    shares[order] = np.where(labels, share_below(~labels), 1 - share_below(labels))
    return shares


def ranking_metrics(
    users: Indices, labels: NDArray[np.bool_], scores: np.ndarray, k: int
) -> Metrics:
    """Means over users. scikit-learn has these only for one user, or for lists of one length."""
    aucs = np.bincount(users, row_aucs(labels, scores, users)) / np.bincount(users)
    # Among equal scores the positives come last, so a constant score earns no hits.
    order = np.lexsort((labels, -scores, users))
    users, labels = users[order], labels[order]
    lists = list_metrics(positions_in_groups(users)[labels] + 1, k, users[labels])
    return {
        "user_auc": _mean(aucs[~np.isnan(aucs)]),
        f"hit_rate_at_{k}": _mean(lists["hit_rate"]),
        f"ndcg_at_{k}": _mean(lists["ndcg"]),
    }


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
