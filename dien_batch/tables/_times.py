"""Times of any type as int64 ticks that sort, and that compare across tables when it is safe."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import combinations
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables._schemas import is_text, plain_column

TimeUnit = Literal["s", "ms", "us", "ns"]
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_LAST_TICK = np.iinfo(np.int64).max
_EPOCH_LIKE = 1e8  # 1973 in seconds; smaller numbers are counters, not clock readings


class _Kind(Enum):
    ZONED = "times with a zone"
    LOCAL = "times without a zone"
    NUMBER = "plain numbers"


@dataclass(frozen=True)
class Clock:
    """What the user has said about times that do not explain themselves."""

    unit: TimeUnit | None = None
    """Of plain numbers, counted from 1970 UTC."""
    zone: str | None = None
    """Of times without one."""

    def ticks(self, columns: Mapping[str, pa.ChunkedArray]) -> list[pa.ChunkedArray]:
        """Each column as int64 on one common scale, null where a time is missing.

        The keys say what each column is, for messages.
        """
        times = {
            name: self._resolve(_parse(column, name), name) for name, column in columns.items()
        }
        present = {name: time for name, time in times.items() if time.null_count < len(time)}
        for first, second in combinations(present.items(), 2):
            _check_comparable(*first, *second)
        fractional = any(pa.types.is_floating(time.type) for time in present.values())
        return [_to_ticks(time, fractional) for time in times.values()]

    def _resolve(self, time: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        if _kind(time) is _Kind.NUMBER and self.unit:
            return _to_nanoseconds(time, self.unit).cast(pa.timestamp("ns", "UTC"))
        if _kind(time) is _Kind.LOCAL and self.zone:
            try:
                return pc.assume_timezone(time, self.zone, ambiguous="latest", nonexistent="latest")
            except pa.ArrowInvalid as error:
                raise DienError(
                    f"Cannot read {name} in the zone {self.zone!r}. "
                    "Give --time-zone a name such as UTC or Europe/Paris."
                ) from error
        return time


def _parse(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """A column as timestamps, int64 or float64."""
    column = plain_column(column)
    dtype = column.type
    if is_text(dtype):
        return _parse_text(column, name)
    if pa.types.is_timestamp(dtype):
        return column
    if pa.types.is_date(dtype):
        return column.cast(pa.timestamp("ms"))
    if pa.types.is_floating(dtype) or (pa.types.is_decimal(dtype) and dtype.scale > 0):
        column = column.cast(pa.float64())
        return pc.if_else(pc.is_finite(column), column, None)
    if pa.types.is_integer(dtype) or pa.types.is_decimal(dtype) or pa.types.is_null(dtype):
        try:
            return column.cast(pa.int64())
        except pa.ArrowInvalid as error:
            raise DienError(f"A value of {name} is too large for a time: {error}.") from error
    raise DienError(f"The type of {name} is {dtype}. Use timestamps, dates, ISO text or numbers.")


def _parse_text(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    # BigQuery writes "2024-01-31 12:00:00 UTC".
    text = pc.replace_substring(pc.utf8_trim_whitespace(column), " UTC", "Z")
    text = pc.if_else(pc.equal(text, ""), None, text)
    first = text.drop_null()[:1]
    stamps = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")]
    problem = f"{first.to_pylist()[0]!r} is not a time" if len(first) else ""
    for dtype in (pa.int64(), pa.float64(), *stamps):
        # Trying one value first keeps a wrong guess cheap, and the message on the right form.
        try:
            first.cast(dtype)
        except pa.ArrowInvalid:
            continue
        try:
            return _parse(text.cast(dtype), name)
        except pa.ArrowInvalid as error:
            problem = str(error).partition(" as a scalar")[0]
    raise DienError(
        f"Cannot read {name}: {problem}. Write every value as ISO 8601, such as "
        "2024-01-31T12:00:00Z, and either all of them with a zone or none."
    )


def _kind(time: pa.ChunkedArray) -> _Kind:
    if not pa.types.is_timestamp(time.type):
        return _Kind.NUMBER
    return _Kind.ZONED if time.type.tz else _Kind.LOCAL


def _check_comparable(
    name: str, time: pa.ChunkedArray, other_name: str, other: pa.ChunkedArray
) -> None:
    kinds = _kind(time), _kind(other)
    if kinds[0] is not kinds[1]:
        fixes = ["the numbers' unit with --time-unit"] * (_Kind.NUMBER in kinds)
        fixes += ["the missing zone with --time-zone"] * (_Kind.LOCAL in kinds)
        raise DienError(
            f"Cannot safely compare {name} ({kinds[0].value}) with {other_name} "
            f"({kinds[1].value}). State {' and '.join(fixes)}."
        )
    if kinds[0] is _Kind.NUMBER:
        # The largest values, because 0 and -1 often stand in for a time that is not known.
        small, large = sorted(pc.max(column).as_py() for column in (time, other))
        if large > _EPOCH_LIKE and large > 30 * small:
            raise DienError(
                f"Cannot safely compare {name} with {other_name}: numbers such as {small} and "
                f"{large} seem to be in different units. Convert them to one unit."
            )


def _to_ticks(time: pa.ChunkedArray, fractional: bool) -> pa.ChunkedArray:
    if pa.types.is_timestamp(time.type):
        return _to_nanoseconds(time.cast(pa.int64()), time.type.unit)
    if not fractional:
        return time.cast(pa.int64(), safe=False)
    # The bits of a float's magnitude sort as the magnitude does.
    values = time.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
    ticks = np.abs(values).view(np.int64) * np.sign(values).astype(np.int64)
    return pa.chunked_array([pa.array(ticks, mask=time.is_null().to_numpy())])


def _to_nanoseconds(counts: pa.ChunkedArray, unit: str) -> pa.ChunkedArray:
    """Times outside 1677 to 2262, such as 9999-12-31, become the first or last tick."""
    scale = _NANOSECONDS[unit]
    values = counts.fill_null(0).to_numpy()
    limit = (_LAST_TICK - 10**9) // scale
    values = np.clip(values, -limit, limit)
    whole = values.astype(np.int64)
    ticks = whole * scale
    if values.dtype.kind == "f":
        # A float of today's seconds is good to a microsecond, and no finer.
        ticks += np.round((values - whole) * scale, -3).astype(np.int64)
    return pa.chunked_array([pa.array(ticks, mask=counts.is_null().to_numpy())])
