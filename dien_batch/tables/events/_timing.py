"""How a model sees time: the gaps between events, and their ages at a row's as-of time.

The as-of time is the row's cut-off: its own timestamp, or `--as-of`. If a row has none, ages count
from its user's latest event. The wall clock plays no part.
"""

from dataclasses import dataclass

import numpy as np

from dien_batch._config import Settings
from dien_batch._errors import DienError
from dien_batch.tables._legacy import require_parsed_dates
from dien_batch.tables.columns._groups import starts_a_group
from dien_batch.tables.columns._time_forms import NANOSECONDS
from dien_batch.tables.columns._times import Clock, Times, differ_in_unit, seconds_per_unit
from dien_batch.tables.columns._vocabulary import UNKNOWN, Indices
from dien_batch.tables.events._histories import Histories

NO_AS_OF = -np.inf


@dataclass(frozen=True)
class _DurationBuckets:
    """Log-spaced buckets, over only the durations that training meets often enough to learn."""

    gap_quantile: float = 0.02
    """The first edge is half of this quantile of the gaps between a user's events."""
    span_quantile: float = 0.75
    """The last edge is half of this quantile of the times from a user's first event to the last."""
    ratio: float = 3
    """Each edge is at least so many times the one before it."""
    max_edges: int = 24

    def edges(self, gaps: np.ndarray, spans: np.ndarray) -> tuple[float, ...]:
        shortest = np.quantile(gaps, self.gap_quantile, method="lower") / 2
        longest = max(np.quantile(spans, self.span_quantile, method="lower") / 2, shortest)
        count = min(1 + int(np.log(longest / shortest) / np.log(self.ratio)), self.max_edges)
        # Just above round numbers, so that rounding moves no duration across an edge.
        return tuple((1.001 * np.geomspace(shortest, longest, count)).tolist())


class Timing(Settings):
    """What training learned about its log's times. Durations are in seconds if it has a unit."""

    edges: tuple[float, ...]
    """The edges of the buckets of a duration."""
    typical_gap: float
    typical_number: float
    """A typical time as a plain number, which tells the unit that such numbers must have."""
    seconds_per_unit: float | None
    """The unit of plain numbers. None if they only count, as positions or days since a start do."""

    @classmethod
    def fit(cls, histories: Histories, clock: Clock) -> "Timing | None":
        """None if the events have no times, or no user has two different times."""
        if histories.times is None or len(histories.events) == 0:
            return None
        times = histories.times.floats()
        # 0 and -1 often stand in for a time that is not known.
        typical = float(np.median(times[times > 0])) if (times > 0).any() else 0.0
        if histories.times.are_numbers:
            unit = seconds_per_unit(typical)
            times = times * (unit or 1)
        else:
            per_second = 1e9 / NANOSECONDS[clock.unit or "s"]
            typical, unit = typical * per_second, 1 / per_second

        gaps = gaps_between(times, histories)
        gaps = gaps[gaps > 0]
        if len(gaps) == 0:
            return None
        spans = times[histories.starts[2:] - 1] - times[histories.starts[1:-1]]
        return cls(
            edges=_DurationBuckets().edges(gaps, spans[spans > 0]),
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
        if len(numbers) == 0:
            return numbers
        require_parsed_dates(self.typical_number)
        if not times.are_numbers:
            if self.seconds_per_unit is None:
                raise DienError(
                    f"The model was trained on times that are plain numbers, such as "
                    f"{self.typical_number:g}, but {times.name} holds dates. Give such numbers "
                    "here too, or train again on dates or with --time-unit."
                )
            return numbers
        if len(known := numbers[numbers > 0]):
            # Only the nearest is checked, so that stray times never fail a small group of users.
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
        """The bucket of each duration, from 1, and UNKNOWN for NaN."""
        return np.where(np.isnan(durations), UNKNOWN, np.searchsorted(self.edges, durations) + 1)

    def ages(self, times: np.ndarray, latest: np.ndarray, as_of: np.ndarray) -> Indices:
        """[rows, steps]: the bucket of each event's age, from the events' `times` [rows, steps].

        Where `as_of` [rows] is NO_AS_OF, ages count from `latest` [rows]. They then mean something
        else, so they have a second set of buckets.
        """
        has_as_of = (as_of != NO_AS_OF)[..., None]
        buckets = self.buckets(np.where(has_as_of, as_of[..., None], latest[..., None]) - times)
        return np.where(has_as_of | (buckets == UNKNOWN), buckets, buckets + self.gap_size - 1)


def gaps_between(times: np.ndarray, histories: Histories) -> np.ndarray:
    """[events]: the time since the same user's previous event. NaN for a user's first."""
    return np.where(starts_a_group(histories.owners), np.nan, np.diff(times, prepend=np.nan))
