"""95% confidence intervals. Users are independent of each other, and one user's rows are not."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A figure, and each user's share of its error."""

    value: float
    errors: np.ndarray
    """[users]: how far the figure would fall, to first order, if that user were left out."""

    @classmethod
    def of_mean(cls, values: np.ndarray, users: np.ndarray) -> "Estimate":
        """`users` [values] numbers from 0 whose each value is."""
        return cls(float(values.mean()), np.bincount(users, values - values.mean()) / len(values))

    def __sub__(self, other: "Estimate") -> "Estimate":
        """For the same users. What both figures owe to the choice of users cancels out."""
        return Estimate(self.value - other.value, self.errors - other.errors)

    def interval(self, lowest: float, highest: float) -> list[float]:
        """Student's interval, within the values that the figure can have."""
        users, margin = len(self.errors), np.inf
        if users > 1:
            variance = np.square(self.errors).sum() * users / (users - 1)
            margin = float(stats.t.ppf((1 + _CONFIDENCE) / 2, users - 1) * np.sqrt(variance))
        return [max(self.value - margin, lowest), min(self.value + margin, highest)]


def share_interval(values: np.ndarray) -> list[float]:
    """Wilson's interval, for a 0 or 1 from each user. Unlike Student's, it holds with few 1s."""
    test = stats.binomtest(int(values.sum()), len(values))
    return list(map(float, test.proportion_ci(_CONFIDENCE, "wilson")))


def difference(
    model: Estimate, other: Estimate, largest: float = 1, lower_is_better: bool = False
) -> dict[str, Any]:
    """The model's figure minus another method's, and which of the two is clearly better."""
    gain = model - other
    low, high = gain.interval(-largest, largest)
    above, below = ("worse", "better") if lower_is_better else ("better", "worse")
    verdict = above if low > 0 else below if high < 0 else "unclear"
    return {"mean": gain.value, "interval": [low, high], "model": verdict}
