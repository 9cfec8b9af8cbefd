"""Early stopping, and a forecast of it for the progress bar."""

from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST_FORECAST = 200  # epochs


@dataclass(frozen=True)
class Stopping:
    """Stop once `patience` epochs together have raised the best score by at most `least_gain`."""

    least_epochs: int
    most_epochs: int
    patience: int
    least_gain: float

    def is_due(self, scores: Sequence[float]) -> bool:
        """`scores` are the validation scores of the epochs so far."""
        if len(scores) >= self.most_epochs:
            return True
        if len(scores) <= self.patience or len(scores) < self.least_epochs:
            return False
        return max(scores[-self.patience :]) <= max(scores[: -self.patience]) + self.least_gain

    def expected_epochs(self, scores: Sequence[float]) -> int:
        """The total, if the best score keeps following a - b / sqrt(epoch), as on real logs."""
        if (done := len(scores)) < 2:  # too few to fit the curve
            return min(max(2 * (self.patience + 1), self.least_epochs), self.most_epochs)
        best, half, forecast = max(scores), done // 2, list(scores)
        b = (best - max(scores[:half])) / (half**-0.5 - done**-0.5)
        while not self.is_due(forecast) and len(forecast) < done + _LONGEST_FORECAST:
            forecast.append(best + b * (done**-0.5 - (len(forecast) + 1) ** -0.5))
        return len(forecast)
