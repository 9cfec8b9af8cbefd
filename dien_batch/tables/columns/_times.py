"""Times of any type, in a form that sorts, and that compares across tables when it is safe."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._time_forms import parse_times

TimeUnit = Literal["s", "ms", "us", "ns"]
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_LAST_NANOSECOND = np.iinfo(np.int64).max - 10**9
_TWO_DAYS = 2 * 86_400 * 10**9  # room for a tick and a zone's offset
_EPOCH_LIKE = 1e8  # 1973 in seconds; smaller numbers are counters, not clock readings


class _Kind(Enum):
    """Only times of one kind can be compared. The values are for messages."""

    ZONED = "times with a zone"
    LOCAL = "times without a zone"
    NUMBER = "plain numbers"


@dataclass(frozen=True)
class Times:
    """A column of times, parsed."""

    name: str
    """What messages call them."""
    values: pa.ChunkedArray
    """Timestamps, int64 or float64; null where a time is missing."""

    @property
    def kind(self) -> _Kind:
        if not pa.types.is_timestamp(self.values.type):
            return _Kind.NUMBER
        return _Kind.ZONED if self.values.type.tz else _Kind.LOCAL

    @property
    def are_numbers(self) -> bool:
        return self.kind is _Kind.NUMBER

    @property
    def zone(self) -> str | None:
        return getattr(self.values.type, "tz", None)

    def nanoseconds(self) -> np.ndarray:
        """Since 1970; 0 for a number that only counts, or a time too far. None may be missing."""
        counts = self._counts()
        instants = np.zeros(len(counts), np.int64)
        for unit in _NANOSECONDS if self.are_numbers else [self.values.type.unit]:
            scale = _NANOSECONDS[unit]
            least = _EPOCH_LIKE * 10**9 if self.are_numbers else -_LAST_NANOSECOND
            fits = (counts > least // scale) & (counts < (_LAST_NANOSECOND - _TWO_DAYS) // scale)
            instants[fits] = _nanoseconds(counts[fits], unit)
        return instants

    def floats(self) -> np.ndarray:
        """Seconds since 1970, or else the plain numbers. None may be missing."""
        if self.are_numbers:
            return self.values.to_numpy() / 1
        return self._counts() / (10**9 // _NANOSECONDS[self.values.type.unit])

    def take(self, rows: np.ndarray) -> "Times":
        return Times(self.name, self.values.take(rows))

    def earliest(self) -> str | None:
        return self._as_text(pc.min(self.values))

    def latest(self) -> str | None:
        return self._as_text(pc.max(self.values))

    def _as_text(self, time: pa.Scalar) -> str | None:
        """Such as `Clock.parse` reads back."""
        if self.kind is _Kind.ZONED:
            time = time.cast(pa.timestamp(time.type.unit, "UTC"))
        return time.cast(pa.string()).as_py()

    def before(self, cutoff: "Times") -> np.ndarray:
        """Whether each is strictly before one time, as written. A missing time is not."""
        known = self.values.is_valid().to_numpy().copy()
        times, limit = Times(self.name, self.values.drop_null()).comparable_with(cutoff)
        known[known] = times < limit
        return known

    def after(self, cutoff: "Times") -> np.ndarray:
        """Whether each is strictly after one time. None may be missing."""
        times, limit = self.comparable_with(cutoff)
        return times > limit

    def comparable_with(self, other: "Times") -> tuple[np.ndarray, np.ndarray]:
        """Both, without nulls, as numbers on one scale."""
        if len(self.values) and len(other.values):
            _check_comparable(self, other)
        if self.are_numbers or other.are_numbers:
            return self._counts(), other._counts()
        # Nanoseconds end in 2262. Rounding outwards keeps "strictly before" true in microseconds.
        unit = "ns" if self._fits_nanoseconds() and other._fits_nanoseconds() else "us"
        return self._counts_in(unit), -other._counts_in(unit, sign=-1)

    def _counts(self) -> np.ndarray:
        return (self.values if self.are_numbers else self.values.cast(pa.int64())).to_numpy()

    def _fits_nanoseconds(self) -> bool:
        largest = int(np.abs(self._counts()).max(initial=0))
        return largest * _NANOSECONDS[self.values.type.unit] <= _LAST_NANOSECOND

    def _counts_in(self, unit: str, sign: int = 1) -> np.ndarray:
        """Rounded down."""
        counts, own, wanted = (
            sign * self._counts(),
            _NANOSECONDS[self.values.type.unit],
            _NANOSECONDS[unit],
        )
        if own < wanted:
            return counts // (wanted // own)
        limit = _LAST_NANOSECOND // (own // wanted)
        return counts.clip(-limit, limit) * (own // wanted)


@dataclass(frozen=True)
class Clock:
    """What the user has said about times that do not explain themselves."""

    unit: TimeUnit | None = None
    """Of plain numbers, counted from 1970 UTC."""
    zone: str | None = None
    """Of times without one. Those in UTC are shown in it, so that their days start there."""

    def __post_init__(self) -> None:
        if self.unit not in (None, *_NANOSECONDS):
            raise DienError(f"There is no time unit {self.unit!r}. Choose s, ms, us or ns.")

    @property
    def units_per_second(self) -> float:
        return 1e9 / _NANOSECONDS[self.unit or "s"]

    def parse(self, text: str, name: str) -> Times:
        """One time, such as a flag's."""
        time = self.read(pa.chunked_array([[text]]), name)
        if time.values.null_count:
            raise DienError(f"{name} is not a time. Write it as 2024-01-31T12:00:00Z.")
        return time

    def read(self, column: pa.ChunkedArray, name: str) -> Times:
        times = Times(name, parse_times(column, name))
        if times.kind is _Kind.NUMBER and self.unit:
            _check_unit(times, self.unit)
            counts = _nanoseconds(times.values.fill_null(0).to_numpy(), self.unit)
            missing = times.values.is_null().to_numpy()
            instants = pa.array(counts, pa.timestamp("ns", "UTC"), missing)
            times = Times(name, pa.chunked_array([instants]))
        if not self.zone or times.are_numbers or times.zone not in (None, "UTC"):
            return times
        # Writers store any instant in UTC, a local midnight too. Its zone shows that it is a date.
        try:
            if times.zone:
                zoned = times.values.cast(pa.timestamp(times.values.type.unit, self.zone))
                pc.local_timestamp(zoned[:1])  # a cast takes any name for a zone
            else:
                zoned = pc.assume_timezone(
                    times.values, self.zone, ambiguous="latest", nonexistent="latest"
                )
        except pa.ArrowInvalid as error:
            raise DienError(
                f"Cannot read {name} in the zone {self.zone!r}. "
                "Give --time-zone a name such as UTC or Europe/Paris."
            ) from error
        return Times(name, zoned)


def seconds_per_unit(number: float) -> float | None:
    """Of the one unit in which a number is a time between 1973 and 2262, if there is one."""
    fitting = (scale for scale in _NANOSECONDS.values() if _is_a_time(number, scale))
    return next((scale / 1e9 for scale in fitting), None)


def differ_in_unit(first: float, second: float) -> bool:
    """Whether two typical numbers are too far apart to be readings of one clock."""
    small, large = sorted([first, second])
    return small > 0 and large > max(_EPOCH_LIKE, 30 * small)


def _is_a_time(number: float, nanoseconds: int) -> bool:
    return _EPOCH_LIKE * 10**9 < number * nanoseconds < _LAST_NANOSECOND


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


def _check_unit(times: Times, unit: TimeUnit) -> None:
    typical = _typical(times)
    if typical and not _is_a_time(typical, _NANOSECONDS[unit]):
        raise DienError(
            f"In the unit {unit!r}, {typical:.0f} of {times.name} is no time between 1973 and "
            "2262. Check --time-unit."
        )


def _typical(times: Times) -> float | None:
    # 0 and -1 often stand in for a time that is not known.
    return pc.approximate_median(times.values.filter(pc.greater(times.values, 0))).as_py()


def _check_comparable(first: Times, second: Times) -> None:
    if first.kind is not second.kind:
        fixes = {
            _Kind.NUMBER: "the numbers' unit with --time-unit",
            _Kind.LOCAL: "the missing zone with --time-zone",
        }
        needed = [fix for kind, fix in fixes.items() if kind in (first.kind, second.kind)]
        raise DienError(
            f"Cannot safely compare {first.name} ({first.kind.value}) with {second.name} "
            f"({second.kind.value}). State {' and '.join(needed)}."
        )
    if first.kind is _Kind.NUMBER:
        small, large = sorted(_typical(times) or 0 for times in (first, second))
        if differ_in_unit(small, large):
            raise DienError(
                f"Cannot safely compare {first.name} with {second.name}: numbers such as "
                f"{small:.0f} and {large:.0f} seem to be in different units. Convert one."
            )


def _nanoseconds(counts: np.ndarray, unit: str) -> np.ndarray:
    """Times outside 1677 to 2262, such as 9999-12-31, become the first or the last."""
    scale = _NANOSECONDS[unit]
    counts = np.clip(counts, -(_LAST_NANOSECOND // scale), _LAST_NANOSECOND // scale)
    whole = counts.astype(np.int64)
    if counts.dtype.kind != "f":
        return whole * scale
    # A float of today's time is good to a microsecond, and no finer.
    return whole * scale + np.round((counts - whole) * scale, -3).astype(np.int64)
