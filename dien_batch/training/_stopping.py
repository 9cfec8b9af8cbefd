"""When training stops, and when it is likely to."""

from collections.abc import Sequence
from dataclasses import dataclass

_HORIZON = 200  # epochs


@dataclass(frozen=True)
class Stopping:
    """Training stops once `patience` epochs together have added no more merit than `least_gain`."""

    least_epochs: int
    most_epochs: int
    patience: int
    least_gain: float

    def is_due(self, merits: Sequence[float]) -> bool:
        """`merits` are those of the epochs so far."""
        if len(merits) >= self.most_epochs:
            return True
        if len(merits) <= self.patience or len(merits) < self.least_epochs:
            return False
        return max(merits[-self.patience :]) <= max(merits[: -self.patience]) + self.least_gain

    def expected_epochs(self, merits: Sequence[float]) -> int:
        """In all, if the best merit goes on like a - b / sqrt(epoch), as it does on real logs."""
        if (done := len(merits)) < 2:  # no curve yet
            return min(max(2 * (self.patience + 1), self.least_epochs), self.most_epochs)
        best, half, forecast = max(merits), done // 2, list(merits)
        b = (best - max(merits[:half])) / (half**-0.5 - done**-0.5)
        while not self.is_due(forecast) and len(forecast) < done + _HORIZON:
            forecast.append(best + b * (done**-0.5 - (len(forecast) + 1) ** -0.5))
        return len(forecast)
