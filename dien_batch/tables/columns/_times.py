"""Columns of times, which are compared with each other only where that is safe.

Times are of three kinds: timestamps with a zone, timestamps without one, and plain numbers. Two
kinds can be compared once the user's `Clock` has said what the numbers' unit or the zone is.
"""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._time_forms import NANOSECONDS, parse_times

TimeUnit = Literal["s", "ms", "us", "ns"]
_ZONED, _LOCAL, _NUMBERS = "times with a zone", "times without a zone", "plain numbers"
_LAST_NANOSECOND = np.iinfo(np.int64).max - 10**9  # in the year 2262
_TWO_DAYS = 2 * 86_400 * 10**9  # room to add a timestamp's resolution and a zone's offset
_FIRST_SECOND = 1e8  # in 1973; smaller numbers are taken for counters, and not for Unix times


@dataclass(frozen=True)
class Times:
    """A parsed column of times. Only `before`, `earliest` and `latest` allow missing ones."""

    name: str
    """What messages call the column."""
    values: pa.ChunkedArray
    """Timestamps, int64 or float64; null where a time is missing."""

    @property
    def are_numbers(self) -> bool:
        return not pa.types.is_timestamp(self.values.type)

    @property
    def zone(self) -> str | None:
        return getattr(self.values.type, "tz", None)

    @property
    def kind(self) -> str:
        return _NUMBERS if self.are_numbers else _ZONED if self.zone else _LOCAL

    def nanoseconds(self) -> np.ndarray:
        """Since 1970. It is 0 for a number that is no Unix time, and for a time beyond int64."""
        counts = self._counts()
        instants = np.zeros(len(counts), np.int64)
        least = _FIRST_SECOND * 10**9 if self.are_numbers else -_LAST_NANOSECOND
        for unit in NANOSECONDS if self.are_numbers else [self.values.type.unit]:
            scale = NANOSECONDS[unit]
            fits = (counts > least // scale) & (counts < (_LAST_NANOSECOND - _TWO_DAYS) // scale)
            instants[fits] = _nanoseconds(counts[fits], unit)
        return instants

    def floats(self) -> np.ndarray:
        """Seconds since 1970, or else the plain numbers."""
        per_second = 1 if self.are_numbers else 10**9 // NANOSECONDS[self.values.type.unit]
        return self._counts() / per_second

    def take(self, rows: np.ndarray) -> "Times":
        return Times(self.name, self.values.take(rows))

    def earliest(self) -> str | None:
        return self._as_text(pc.min(self.values))

    def latest(self) -> str | None:
        return self._as_text(pc.max(self.values))

    def _as_text(self, time: pa.Scalar) -> str | None:
        """In a form that `Clock.parse` reads back."""
        if self.zone:
            time = time.cast(pa.timestamp(time.type.unit, "UTC"))
        return time.cast(pa.string()).as_py()

    def before(self, cutoff: "Times") -> np.ndarray:
        """Whether each time is strictly before a single cut-off. A missing time is not."""
        known = self.values.is_valid().to_numpy().copy()
        times, limit = Times(self.name, self.values.drop_null()).comparable_with(cutoff)
        known[known] = times < limit
        return known

    def after(self, cutoff: "Times") -> np.ndarray:
        """Whether each time is strictly after a single cut-off."""
        times, limit = self.comparable_with(cutoff)
        return times > limit

    def comparable_with(self, other: "Times") -> tuple[np.ndarray, np.ndarray]:
        """These times and the others, as numbers on one scale."""
        if len(self.values) and len(other.values):
            _require_comparable(self, other)
        if self.are_numbers or other.are_numbers:
            return self._counts(), other._counts()
        # Times beyond 2262 need microseconds. These are then rounded down and the others up, so
        # that a time which was strictly earlier stays so.
        unit = "ns" if self._fits_nanoseconds() and other._fits_nanoseconds() else "us"
        own = _floor_to(self._counts(), self.values.type.unit, unit)
        return own, -_floor_to(-other._counts(), other.values.type.unit, unit)

    def _counts(self) -> np.ndarray:
        return (self.values if self.are_numbers else self.values.cast(pa.int64())).to_numpy()

    def _fits_nanoseconds(self) -> bool:
        largest = int(np.abs(self._counts()).max(initial=0))
        return largest * NANOSECONDS[self.values.type.unit] <= _LAST_NANOSECOND


@dataclass(frozen=True)
class Clock:
    """Reads times by the user's --time-unit and --time-zone."""

    unit: TimeUnit | None = None
    """The unit of plain numbers, which then count from 1970 UTC."""
    zone: str | None = None
    """The zone of times that have none. Times in UTC get it too, so that their days start there."""

    def __post_init__(self) -> None:
        if self.unit not in (None, *NANOSECONDS):
            raise DienError(f"There is no time unit {self.unit!r}. Choose s, ms, us or ns.")

    def parse(self, text: str, name: str) -> Times:
        """A single time, such as a flag's."""
        time = self.read(pa.chunked_array([[text]]), name)
        if time.values.null_count:
            raise DienError(f"{name} is not a time. Write it as 2024-01-31T12:00:00Z.")
        return time

    def read(self, column: pa.ChunkedArray, name: str) -> Times:
        times = Times(name, parse_times(column, name))
        if self.unit and times.are_numbers:
            times = _as_timestamps(times, self.unit)
        if self.zone and not times.are_numbers and times.zone in (None, "UTC"):
            times = _in_zone(times, self.zone)
        return times


def seconds_per_unit(number: float) -> float | None:
    """The length of the one unit in which a number is a time between 1973 and 2262, if any."""
    for scale in NANOSECONDS.values():
        if _FIRST_SECOND * 10**9 < number * scale < _LAST_NANOSECOND:
            return scale / 1e9
    return None


def differ_in_unit(first: float, second: float) -> bool:
    """Whether two typical numbers are too far apart to be times in the same unit."""
    small, large = sorted([first, second])
    return small > 0 and large > max(_FIRST_SECOND, 30 * small)


def time_as_text(value: object) -> object:
    """A date, a datetime or a number of Python, NumPy, pandas or Arrow, as a flag would give it."""
    if isinstance(value, pa.Scalar):
        return str(value.cast(pa.string()))
    if isinstance(value, np.datetime64):
        return str(value + np.timedelta64(0, "s"))  # a month or a year gains its day
    if isinstance(value, date):
        return value.isoformat()
    value = value.item() if isinstance(value, np.number) else value
    return str(value) if isinstance(value, int | float | Decimal) else value


def _as_timestamps(numbers: Times, unit: TimeUnit) -> Times:
    typical = _typical(numbers)
    if typical and seconds_per_unit(typical) != NANOSECONDS[unit] / 1e9:
        raise DienError(
            f"In the unit {unit!r}, {typical:.0f} of {numbers.name} is no time between 1973 and "
            "2262. Check --time-unit."
        )
    counts = _nanoseconds(numbers.values.fill_null(0).to_numpy(), unit)
    instants = pa.array(counts, pa.timestamp("ns", "UTC"), numbers.values.is_null().to_numpy())
    return Times(numbers.name, pa.chunked_array([instants]))


def _in_zone(times: Times, zone: str) -> Times:
    try:
        if times.zone:  # a local midnight that was stored in UTC is a date only in its own zone
            zoned = times.values.cast(pa.timestamp(times.values.type.unit, zone))
            pc.local_timestamp(zoned[:1])  # checks the zone's name, which the cast does not
        else:
            zoned = pc.assume_timezone(times.values, zone, ambiguous="latest", nonexistent="latest")
    except pa.ArrowInvalid as error:
        raise DienError(
            f"Cannot read {times.name} in the zone {zone!r}. "
            "Give --time-zone a name such as UTC or Europe/Paris."
        ) from error
    return Times(times.name, zoned)


def _typical(numbers: Times) -> float:
    """The median, leaving out 0 and -1, which often stand for a time that is not known."""
    return pc.approximate_median(numbers.values.filter(pc.greater(numbers.values, 0))).as_py() or 0


def _require_comparable(first: Times, second: Times) -> None:
    if first.kind != second.kind:
        fixes = {
            _NUMBERS: "the numbers' unit with --time-unit",
            _LOCAL: "the missing zone with --time-zone",
        }
        needed = [fix for kind, fix in fixes.items() if kind in (first.kind, second.kind)]
        raise DienError(
            f"Cannot safely compare {first.name} ({first.kind}) with {second.name} "
            f"({second.kind}). State {' and '.join(needed)}."
        )
    if first.are_numbers:
        small, large = sorted([_typical(first), _typical(second)])
        if differ_in_unit(small, large):
            raise DienError(
                f"Cannot safely compare {first.name} with {second.name}: numbers such as "
                f"{small:.0f} and {large:.0f} seem to be in different units. Convert one."
            )


def _floor_to(counts: np.ndarray, unit: str, wanted: str) -> np.ndarray:
    """Converts integers to another unit. They are rounded down, and clipped to fit int64."""
    if NANOSECONDS[unit] < NANOSECONDS[wanted]:
        return counts // (NANOSECONDS[wanted] // NANOSECONDS[unit])
    factor = NANOSECONDS[unit] // NANOSECONDS[wanted]
    return counts.clip(-(_LAST_NANOSECOND // factor), _LAST_NANOSECOND // factor) * factor


def _nanoseconds(counts: np.ndarray, unit: str) -> np.ndarray:
    """Converts integers or floats. Times outside 1677 to 2262, such as 9999-12-31, are clipped."""
    scale = NANOSECONDS[unit]
    counts = np.clip(counts, -(_LAST_NANOSECOND // scale), _LAST_NANOSECOND // scale)
    whole = counts.astype(np.int64)
    if counts.dtype.kind != "f":
        return whole * scale
    # A float of today's time is good to a microsecond, and no finer.
    return whole * scale + np.round((counts - whole) * scale, -3).astype(np.int64)
