"""Parses times in the forms that logs have: timestamps, dates, text, and numbers in any unit."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._errors import DienError
from dien_batch.tables.columns._types import is_text, plain_column

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# The range of the times from 1989 to 2099 in each unit, and of those from 1970 on as digits.
_UNITS = {
    "seconds": (6e8, 41e8),
    "milliseconds": (6e11, 41e11),
    "microseconds": (6e14, 41e14),
    "nanoseconds": (6e17, 41e17),
}
_DATES = {
    "dates as digits": (1970e4, 2100e4),
    "dates and minutes as digits": (1970e8, 2100e8),
    "dates and seconds as digits": (1970e10, 2100e10),
}
_MOSTLY = 0.9  # a counter that spans two of these ranges has more than a tenth outside them
_SAMPLE_SIZE = 10_000
_MIN_DISTINCT_DATES = 30  # fewer numbers may look like dates by chance


def parse_times(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """As timestamps, or else as int64 or float64; null where a time is missing."""
    times = _parse_by_type(plain_column(column), name)
    if pa.types.is_timestamp(times.type):
        # Seconds that a writer took for a finer unit land in 1970. So do placeholders, but those
        # are whole seconds of its first day (1970-01-01 01:00 is zero in Paris), and are allowed.
        counts = times.drop_null().cast(pa.int64()).to_numpy()
        second = np.timedelta64(1, "s") // np.timedelta64(1, times.type.unit)
        _require_one_unit(counts[(counts > 86_400 * second) | (counts % second != 0)], name, _UNITS)
        return times
    numbers = times.fill_null(0).to_numpy()
    _require_one_unit(numbers, name, _UNITS | _DATES)
    dates = digits_as_dates(numbers)
    return times if dates is None else pa.chunked_array([dates])


def digits_as_dates(numbers: np.ndarray) -> pa.Array | None:
    """Timestamps, if most numbers spell a date as 20240131 or 2024013112 do. The rest are null."""
    half = np.count_nonzero(numbers > 0) / 2  # 0 and -1 often stand in for a time that is not known
    for digits in (8, 10, 12, 14):  # YYYYMMDD, and then HH, MM and SS
        year = 10 ** (digits - 4)
        is_recent = (numbers >= 1970 * year) & (numbers < 2100 * year)
        if np.count_nonzero(is_recent) > half:
            break
    else:
        return None
    is_date = (numbers >= 1000 * year) & (numbers < 10_000 * year) & (numbers % 1 == 0)
    padded = np.where(is_date, numbers, 0).astype(np.int64) * 10 ** (14 - digits)
    month, day, hour, minute, second = (padded // 10**place % 100 for place in (8, 6, 4, 2, 0))
    months = ((padded // 10**10 - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    is_date &= (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    is_date &= (hour < 24) & (minute < 60) & (second < 60)
    if np.count_nonzero(is_date & is_recent) <= half:
        return None
    stamps = days.astype("datetime64[s]") + (3600 * hour + 60 * minute + second)
    return pa.array(stamps, mask=~is_date)


def require_century(column: pa.ChunkedArray, name: str) -> None:
    """Refuses a log of dates such as 240131, whose gaps would be wrong if read as numbers.

    A few such numbers could come from a counter, so only training checks this, on the whole log.
    They cannot be read as dates either, since the year may come first or last.
    """
    numbers = column.drop_null().to_numpy()
    numbers = np.unique(numbers[:: len(numbers) // _SAMPLE_SIZE + 1])
    numbers = numbers[numbers > 0]
    if len(numbers) < _MIN_DISTINCT_DATES or not 1e5 <= numbers[-1] < 1e12:
        return
    scale = 100 ** np.ceil(np.log10(numbers[-1] + 1) / 2)

    def share_of_dates(values: np.ndarray) -> float:
        dates = digits_as_dates(20 * scale + values)
        return 0 if dates is None else 1 - dates.null_count / len(dates)

    # A counter also fills the holes between one month's end and the next one's start.
    between = np.linspace(numbers[0], numbers[-1], _SAMPLE_SIZE).round()
    if share_of_dates(numbers) == 1 and share_of_dates(between) < _MOSTLY:
        raise DienError(
            f"The times in {name} seem to be dates with a year of two digits, such as "
            f"{numbers[-1]:.0f}. Write them as timestamps, or with the whole year first: 20240131."
        )


def _require_one_unit(numbers: np.ndarray, name: str, ranges: dict[str, tuple]) -> None:
    """Refuses mixed units, by which some times would seem to be in 1970 or in the far future."""
    known = numbers[numbers > 0]
    if len(known) == 0 or known.max() / 2 < known.min():
        return
    found = {form: known[(known >= low) & (known < high)] for form, (low, high) in ranges.items()}
    found = {form: values for form, values in found.items() if len(values)}
    if len(found) > 1 and sum(map(len, found.values())) >= _MOSTLY * len(known):
        forms = " and ".join(f"{form} such as {values[0]:.0f}" for form, values in found.items())
        raise DienError(
            f"The times in {name} were written in different units: {forms}. "
            "Convert them all to one."
        )


def _parse_by_type(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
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
    text = pc.utf8_trim_whitespace(column)
    # BigQuery writes "2024-01-31 12:00:00 UTC", and Shopify "2024-01-31 12:00:00 -0500".
    for spaced, zone in [(" UTC", "Z"), (" -", "-"), (" +", "+")]:
        text = pc.replace_substring(text, spaced, zone)
    text = pc.if_else(pc.equal(text, ""), None, text)
    first = text.drop_null()[:1]
    # A compact form such as 20240131T120000 is read as digits.
    if pc.any(pc.match_substring_regex(first, r"^\d{8}[T _-]\d\d(:?\d\d){0,2}$")).as_py():
        return _parse_text(pc.replace_substring_regex(text, "[T _:-]", ""), name)
    stamps = [pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")]
    problem = f"{first.to_pylist()[0][:100]!r} is not a time" if len(first) else ""
    for dtype in (pa.int64(), pa.float64(), *stamps):
        # Trying one value first keeps a wrong guess cheap, and the message on the right form.
        try:
            first.cast(dtype)
        except pa.ArrowInvalid:
            continue
        try:
            return _parse_by_type(text.cast(dtype), name)
        except pa.ArrowInvalid as error:
            problem = str(error).partition(" as a scalar")[0][:200]
    raise DienError(
        f"Cannot read {name}: {problem}. Write every value as ISO 8601, such as "
        "2024-01-31T12:00:00Z, and either all of them with a zone or none."
    )
