"""95% confidence intervals, clustered by user: one user's rows are correlated."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A metric with its standard error, by the delta method, so nothing is resampled."""

    value: float
    errors: np.ndarray
    """[users]: how far the metric would fall, to first order, if that user were left out."""

    @classmethod
    def of_ratio(cls, tops: np.ndarray, bottoms: np.ndarray, users: np.ndarray) -> "Estimate":
        """sum(tops) / sum(bottoms). Each array is [rows], and users are numbered from 0."""
        value = tops.sum(dtype=np.float64) / bottoms.sum()
        return cls(float(value), np.bincount(users, tops - value * bottoms) / bottoms.sum())

    def interval(self, lowest: float, highest: float) -> list[float]:
        """Student's interval, clipped to the values that the metric can have."""
        users, margin = len(self.errors), np.inf
        if users > 1:
            variance = np.square(self.errors).sum() * users / (users - 1)
            margin = float(stats.t.ppf((1 + _CONFIDENCE) / 2, users - 1) * np.sqrt(variance))
        return [max(self.value - margin, lowest), min(self.value + margin, highest)]


def wilson_interval(values: np.ndarray) -> list[float]:
    """For one 0 or 1 from each user. Unlike Student's interval, it holds with few 1s."""
    test = stats.binomtest(int(values.sum()), len(values))
    return list(map(float, test.proportion_ci(_CONFIDENCE, "wilson")))


def difference(
    model: Estimate, other: Estimate, largest: float, lower_is_better: bool = False
) -> dict[str, Any]:
    """The model's metric minus another method's. It is clear if its interval excludes zero.

    It is paired by user, so it can be clear even where the two methods' own intervals overlap.
    """
    gain = Estimate(model.value - other.value, model.errors - other.errors)
    low, high = gain.interval(-largest, largest)
    above, below = ("worse", "better") if lower_is_better else ("better", "worse")
    verdict = above if low > 0 else below if high < 0 else "unclear"
    return {"mean": gain.value, "interval": [low, high], "model": verdict}
