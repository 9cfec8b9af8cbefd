"""Making mean scores equal observed rates, and the baseline that a click model is judged by."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from dien_batch._terminal import without_warnings
from dien_batch.tables import Floats, Indices
from dien_batch.training.data._dataset import Dataset

_ENOUGH_OF_EACH = 1000  # outcome, for a rate that is good to about 3%
_MOST_SAMPLES = 100_000


def latest_samples(data: Dataset, population: Floats) -> tuple[Indices, Floats]:
    """The samples to calibrate on, and how many impressions each stands for.

    They are the later half, or as many more as it takes to have enough of each outcome. One day's
    rate is further from next week's than several days' is.
    """
    labels, times = data.samples.labels, data.samples.times
    assert labels is not None
    moments = times.floats() if times else np.zeros(len(labels))
    order = np.append(data.validation, data.training)
    order = order[np.argsort(-moments[order], kind="stable")]
    rarest = np.minimum(*((labels[order] == value).cumsum(axis=0) for value in (0, 1))).min(axis=1)
    earliest = order[: max(rarest.searchsorted(_ENOUGH_OF_EACH), len(order) // 2) + 1][-1]
    samples = np.sort(order[moments[order] >= moments[earliest]])
    # Where clicks are rare, some of the negatives can stand for them all.
    is_negative = ~(labels[samples] == 1).any(axis=1)
    chances = np.where(is_negative, min(_MOST_SAMPLES / max(is_negative.sum(), 1), 1), 1)
    kept = np.random.default_rng(0).random(len(samples)) < chances
    return samples[kept], (population[samples] / chances)[kept].astype(np.float32)


def calibrating_shift(logits: Floats, labels: Floats, weights: Floats) -> float:
    """What to add to the logits, for their mean probability to be the rate. A label may be NaN."""
    known = ~np.isnan(labels)
    exact, weights = logits[known].astype(np.float64), weights[known]
    rate = np.average(labels[known].astype(np.float64), weights=weights)
    reach = np.abs(exact).max() + 40
    return brentq(lambda x: np.average(expit(exact + x), weights=weights) - rate, -reach, reach)


def fit_rates(signals: Floats, labels: Floats) -> Floats:
    """[signals]: the slopes of a logistic regression. Its bias comes from calibration."""
    if np.ptp(labels) == 0:
        return np.zeros(signals.shape[1], np.float32)
    scale = 1 / (signals.std(axis=0) + 0.3)
    with without_warnings():  # that it has not quite converged
        fitted = LogisticRegression(C=0.05).fit((signals - signals.mean(axis=0)) * scale, labels)
    return (fitted.coef_[0] * scale).astype(np.float32)
