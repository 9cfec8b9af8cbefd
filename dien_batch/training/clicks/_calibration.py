"""Calibrating a click model, and fitting the baseline that it is compared with."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from dien_batch._terminal import without_warnings
from dien_batch.tables import Floats, Indices, parts, sample_places, sample_step, tally, where
from dien_batch.training.data._samples import Samples

_ENOUGH_SAMPLES = 1000  # of each outcome, for a rate that is accurate to about 3%
_MOST_SAMPLES = 100_000  # of each outcome, which bounds the memory


def latest_samples(samples: Samples) -> tuple[Indices, Floats]:
    """The samples to calibrate on, and how many samples each stands for.

    They are the later half, or as many more as it takes to have enough of each outcome. The
    rate of several days predicts next week's better than that of the last day does.
    """
    labels, times = samples.labels, samples.seconds
    assert labels is not None
    some, step = sample_places(len(times)), sample_step(len(times))
    some = some[np.argsort(-times[some], kind="stable")]
    rarest = np.minimum(*((labels[some] == value).cumsum(axis=0) for value in (0, 1))).min(axis=1)
    count = max(rarest.searchsorted(_ENOUGH_SAMPLES / step), len(some) // 2)
    start = times[some[: count + 1][-1]]
    latest = samples.scratch.array(where(part >= start for part in parts(times)))

    # Keep only some samples of a common outcome, such as no click.
    def outcomes(chosen: Indices) -> Indices:
        """0 for a sample without a positive label, and else the number of its last one."""
        return ((labels[chosen] == 1) * np.arange(1, labels.shape[1] + 1)).max(axis=1)

    counts = tally(map(outcomes, parts(latest)), labels.shape[1] + 1)
    chances, rng = np.minimum(_MOST_SAMPLES / counts.clip(min=1), 1), np.random.default_rng(0)
    kept = np.concatenate([x[rng.random(len(x)) < chances[outcomes(x)]] for x in parts(latest)])
    return kept, (1 / chances[outcomes(kept)]).astype(np.float32)


def calibrating_shift(logits: Floats, labels: Floats, weights: Floats) -> float:
    """What to add to the logits so that their mean probability is the rate of the known labels."""
    known = ~np.isnan(labels)
    exact, weights = logits[known].astype(np.float64), weights[known]
    rate = np.average(labels[known].astype(np.float64), weights=weights)
    reach = np.abs(exact).max() + 40
    return brentq(lambda x: np.average(expit(exact + x), weights=weights) - rate, -reach, reach)


def fit_baseline(signals: Floats, labels: Floats) -> Floats:
    """[signals]: the slopes of a logistic regression. Its bias comes from calibration."""
    if np.ptp(labels) == 0:
        return np.zeros(signals.shape[1], np.float32)
    scale = 1 / (signals.std(axis=0) + 0.3)
    with without_warnings():  # it may warn that it has not quite converged
        fitted = LogisticRegression(C=0.05).fit((signals - signals.mean(axis=0)) * scale, labels)
    return (fitted.coef_[0] * scale).astype(np.float32)
