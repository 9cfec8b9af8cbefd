"""How a model sees time: the gaps between events, and their age at the moment of scoring.

That moment is a row's cut-off: its own timestamp, or `--as-of`. A row without one has no moment,
and ages then count from its user's latest event. The wall clock plays no part.
"""

import numpy as np

from dien_batch._config import Settings
from dien_batch._errors import DienError
from dien_batch.tables.columns._time_forms import digits_as_dates
from dien_batch.tables.columns._times import Clock, Times, differ_in_unit, seconds_per_unit
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices
from dien_batch.tables.events._histories import Histories

NO_AS_OF = -np.inf
_BUCKET_RATIO = 3
_MAX_EDGES = 24


class Timing(Settings):
    """What training learned about its log's clock. Durations are in seconds, or in plain numbers
    if those are no readings of a clock.
    """

    edges: tuple[float, ...]
    """Of the buckets of a duration."""
    typical_gap: float
    typical_number: float
    """A typical time as a plain number, which tells the unit that such numbers must have."""
    seconds_per_unit: float | None
    """Of plain numbers. None if they only count, as positions or days since a start do."""

    @classmethod
    def fit(cls, histories: Histories, clock: Clock) -> "Timing | None":
        """None if the events have no times, or no two of one user differ."""
        if histories.times is None or len(histories.events) == 0:
            return None
        times = histories.times.floats()
        # 0 and -1 often stand in for a time that is not known.
        typical = float(np.median(times[times > 0])) if (times > 0).any() else 0.0
        if histories.times.are_numbers:
            unit = seconds_per_unit(typical)
            times = times * (unit or 1)
        else:
            typical, unit = typical * clock.units_per_second, 1 / clock.units_per_second

        gaps = gaps_between(times, histories)
        gaps = gaps[gaps > 0]
        if len(gaps) == 0:
            return None
        # Only durations that training often meets get buckets of their own.
        spans = times[histories.starts[2:] - 1] - times[histories.starts[1:-1]]
        shortest = np.quantile(gaps, 0.02, method="lower") / 2
        longest = max(np.quantile(spans[spans > 0], 0.75, method="lower") / 2, shortest)
        count = min(1 + int(np.log(longest / shortest) / np.log(_BUCKET_RATIO)), _MAX_EDGES)
        return cls(
            # A hair above round numbers, so that rounding moves no duration across an edge.
            edges=tuple((1.001 * np.geomspace(shortest, longest, count)).tolist()),
            typical_gap=float(np.median(gaps)),
            typical_number=typical,
            seconds_per_unit=unit,
        )

    @property
    def gap_size(self) -> int:
        """The number of indices that a gap may have."""
        return len(self.edges) + 2

    @property
    def age_size(self) -> int:
        return 2 * self.gap_size - 1

    def read(self, times: Times) -> np.ndarray:
        """As floats on the scale of training. Times in another unit are refused."""
        numbers = times.floats()
        if len(numbers) and digits_as_dates(np.array([self.typical_number // 1])) is not None:
            raise DienError(
                f"The model took dates such as {self.typical_number:.0f} for plain numbers when it "
                "was trained, so the gaps that it learned are wrong. Train it again."
            )
        if not times.are_numbers:
            if self.seconds_per_unit is None and len(numbers):
                raise DienError(
                    f"The model was trained on times that are plain numbers, such as "
                    f"{self.typical_number:g}, but {times.name} holds dates. Give such numbers "
                    "here too, or train again on dates or with --time-unit."
                )
            return numbers
        known = numbers[numbers > 0]
        if len(known):
            # The nearest, so that a few stray times never fail a small cohort.
            nearest = float(known[np.abs(known - self.typical_number).argmin()])
            if differ_in_unit(nearest, self.typical_number):
                fix = "State its unit with --time-unit" if self.seconds_per_unit else "Convert it"
                raise DienError(
                    f"The model was trained on times such as {self.typical_number:.0f}, but "
                    f"{times.name} holds {nearest:.0f}, which is in another unit. {fix}."
                )
        return numbers * (self.seconds_per_unit or 1)

    def show(self, time: float) -> str:
        """For messages: a time on the scale of training."""
        if self.seconds_per_unit is None:
            return f"{time:g}"
        return str(np.datetime64(round(time * 1000), "ms")).removesuffix(".000")

    def buckets(self, durations: np.ndarray) -> Indices:
        """From 1, and UNKNOWN for NaN."""
        return np.where(np.isnan(durations), UNKNOWN, np.searchsorted(self.edges, durations) + 1)

    def ages(self, times: np.ndarray, latest: np.ndarray, moments: np.ndarray) -> Indices:
        """[..., steps] indices, from events' times [..., steps] and two times [...].

        An age without a moment means something else, so it has a second set of buckets.
        """
        has_moment = (moments != NO_AS_OF)[..., None]
        buckets = self.buckets(np.where(has_moment, moments[..., None], latest[..., None]) - times)
        return np.where(has_moment | (buckets == UNKNOWN), buckets, buckets + self.gap_size - 1)


def gaps_between(times: np.ndarray, histories: Histories) -> np.ndarray:
    """[events]: the time since the same user's event before. NaN for a user's first."""
    is_first = np.diff(histories.owners, prepend=-1) != 0
    return np.where(is_first, np.nan, np.diff(times, prepend=np.nan))
