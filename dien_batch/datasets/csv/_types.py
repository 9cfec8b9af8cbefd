"""Inferring a column's type. Only a type that fits every value is taken, so nothing is lost."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dien_batch._errors import DienError
from dien_batch.datasets._duckdb import database
from dien_batch.options import CsvOptions

ID_NAME = re.compile(r"(?i:(^|[_\W]|user|item)id$)|[a-z]I[dD]$")
TIME_NAME = re.compile("time|date", re.IGNORECASE)
# In a column of text only these words are missing values, since NA may be Namibia.
_NULLS = ("NULL", "null", "\\N")
# Among ids, numbers and times, all of these are.
MISSING = (
    *(*_NULLS, "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "Null"),
    *("None", "none", "NONE", "-", "0000-00-00", "0000-00-00 00:00:00"),
)

_WHOLE = r"-?(0|[1-9]\d*)"
_NUMBER = r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?|[-+]?(?i:inf|infinity)"
_GROUPED = r"[-+]?[1-9]\d{0,2}([,\pZ]\d{3})+(\.\d+)?"  # as in 1,200.50
_COMMA = r"[-+]?([1-9]\d{0,2}([.\pZ]\d{3})+|0|[1-9]\d*)(,\d+)?([eE][-+]?\d+)?"  # as in 1.200,50
_ISO = r"\d{4}-\d\d-\d\d([T ]\d\d?:\d\d(:\d\d(\.\d+)?)?)?"
_ZONE = r" ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)"
_DATES = (
    *(f"%{a}{mark}%{b}{mark}%Y" for mark in "/.-" for a, b in ("dm", "md")),
    *("%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
)
_CLOCKS = (" %H:%M:%S", "", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p", "T%H:%M:%S")
_LIKE_A_DATE = r"(\d{1,4}[-/. ]\w{1,9}[-/. ]|\pL{3,9} \d\d?, )\d{1,4}([T ]\d\d?:.*)?"
_SAMPLE_ROWS = 100
_Transform = Callable[[pa.Array], pa.Array]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextColumn:
    """A column of the temporary file, and the steps to apply whenever it is read."""

    cells: pq.ParquetFile
    name: str
    steps: tuple[_Transform, ...] = ()

    def then(self, *steps: _Transform) -> "TextColumn":
        return replace(self, steps=self.steps + steps)

    def read(self, group: int) -> pa.DictionaryArray:
        """One row group. The steps run on its distinct values only."""
        stored = self.cells.read_row_group(group, [self.name])[self.name].combine_chunks()
        values = stored.dictionary
        for step in self.steps:
            values = step(values)
        return pa.DictionaryArray.from_arrays(stored.indices, values)

    def parts(self) -> Iterator[pa.Array]:
        """Each row group's distinct values, without nulls."""
        groups = range(self.cells.num_row_groups)
        return (self.read(group).dictionary.drop_null() for group in groups)

    def first(self, test: _Transform) -> str | None:
        """The first value in the whole column that passes the test."""
        found = (values.filter(test(values)) for values in self.parts())
        return next((values[0].as_py() for values in found if len(values)), None)

    def first_like(self, pattern: str) -> str | None:
        return self.first(_like(pattern))

    def first_unlike(self, pattern: str) -> str | None:
        return self.first(lambda values: pc.invert(_like(pattern)(values)))

    @cached_property
    def sample(self) -> pa.Array:
        return next(filter(len, self.parts()), pa.array([], pa.string()))[:_SAMPLE_ROWS]

    def usually(self, test: _Transform) -> bool:
        """Whether most of the first few distinct values pass the test."""
        return 2 * test(self.sample).true_count > len(self.sample)

    def stays_text(self, reason: str) -> None:
        _log.warning(f"Column {self.name!r} stays text: {reason}")


def typed(column: TextColumn, options: CsvOptions, has_semicolons: bool) -> TextColumn:
    """The column with the steps that make it ids, integers, floats, times, or else text."""
    text = column.then(partial(_null_if_in, options.null or _NULLS))
    values = column.then(partial(_null_if_in, options.null or MISSING))
    if column.name in options.text:
        return text
    if column.name in options.number:
        return _numbers(values, options, has_semicolons) or text
    if ID_NAME.search(column.name):
        return _ids(values)
    is_numbers = values.usually(_like(rf"\p{{Sc}}? ?({_NUMBER}|{_GROUPED}|{_COMMA}) ?[%\p{{Sc}}]?"))
    # Digits are a date only under a --date-format such as %Y%m%d, and a name that says so.
    if is_numbers and not (
        TIME_NAME.search(column.name) and _usually_fits(values, options.date_format)
    ):
        return _numbers(values, options, has_semicolons) or text
    return _times(values, options.date_format) or text


def _ids(column: TextColumn) -> TextColumn:
    _refuse_rounded(column, r"-?\d(\.\d+[eE]\+?|[eE]\+)\d+|-?(9\d{15}|[1-9]\d{16,})\.0")
    if column.first_like(r"-?\d+\.\d*[1-9]\d*"):  # then 1.0 is a code, as 1.1 is
        return column
    # pandas writes 17850 as 17850.0 if its column has a missing value.
    return column.then(_replacing(rf"^({_WHOLE})\.0+$", r"\1"))


def _refuse_rounded(column: TextColumn, pattern: str) -> None:
    if value := column.first_like(pattern):
        raise DienError(
            f"Column {column.name!r} holds {value!r}: a spreadsheet or a float has rounded its "
            "digits, so different ids or times may now be one. Export the column again as text, "
            "or take it as it is with --text or --number."
        )


def _numbers(column: TextColumn, options: CsvOptions, has_semicolons: bool) -> TextColumn | None:
    """The column as integers or floats, or None if it must stay text."""
    is_stated = column.name in options.number
    if TIME_NAME.search(column.name) and column.usually(_like(r"[34]\d{4}([.,]\d+)?")):
        _log.warning(
            f"Column {column.name!r} stays numbers, though {column.sample[0]} looks like a "
            "spreadsheet's count of days. If it is, format the cells as dates and save again."
        )
    if not column.first_unlike(_WHOLE) and not column.first_like(r"-?\d{19,}"):
        return column.then(partial(pc.cast, target_type=pa.int64()))
    if not is_stated:
        _refuse_rounded(column, r"\d([.,]\d{1,5})?E\+[1-9]\d")
    column = _with_points(column, options.decimal, has_semicolons and not is_stated)

    if other := column.first_unlike(f"{_NUMBER}|\\d+" if is_stated else _NUMBER):
        if is_stated:
            raise DienError(f"--number names {column.name!r}, which holds {other!r}. Fix it.")
        column.stays_text(f"{other!r} is not a number.")
        return None
    if not column.first_unlike(_WHOLE) and (whole := _cast(column, pa.int64())):
        return whole
    if not is_stated and (code := column.first(_too_long) or _spelled_twice(column)):
        column.stays_text(f"a float would change {code!r}. --number accepts that.")
        return None
    return _cast(column, pa.float64())


def _with_points(column: TextColumn, decimal: str | None, has_semicolons: bool) -> TextColumn:
    """Rewrite the numbers without thousands separators, and with a decimal point.

    If they can be read in two ways, ask for --decimal. Semicolons between values hint at commas.
    """
    # For each decimal mark: the first value that does not fit it, and the steps that it needs.
    readings = {
        ".": (column.first_unlike(f"{_NUMBER}|{_GROUPED}"), [_replacing(r"[,\pZ]", "")]),
        ",": (column.first_unlike(_COMMA), [_replacing(r"[.\pZ]", ""), _replacing(",", ".")]),
    }
    fitting = [mark for mark, (misfit, _) in readings.items() if misfit is None]
    if decimal in fitting or (not decimal and len(fitting) == 1):
        return column.then(*readings[decimal or fitting[0]][1])
    if column.first_unlike(f"{_NUMBER}|{_GROUPED}|{_COMMA}"):
        return column
    unclear = column.first_unlike(_NUMBER)
    if not decimal and fitting:
        # Both marks fit. If 1.200 were a fraction, its writer would give 950 as 950.000.
        is_mixed = column.first_like(_WHOLE) and column.first_like(r".*\.\d\d0")
        unclear = column.first_like(".*[,.].*" if has_semicolons or is_mixed else ".*,.*")
        column = column.then(*readings["."][1])
    if unclear:
        raise DienError(
            f"Column {column.name!r} holds {unclear!r}, a number that can be read in two ways. "
            "Give the one mark that all its fractions have, with --decimal , or --decimal . "
            "or keep it with --text."
        )
    return column


def _too_long(values: pa.Array) -> pa.Array:
    """Which values have over 17 significant digits, or a whole part that a float rounds."""
    digits = _replacing(r"^[-+0.]+|\.|0+$|.*[eE].*", "")(values)
    is_large = _like(r"[-+]?(9\d{15}|\d{17,})(\.\d*)?")(values)
    return pc.or_(pc.greater(pc.binary_length(digits), 17), is_large)


def _spelled_twice(column: TextColumn) -> str | None:
    """A value such as 1.1 whose column also has 1.10, which shows that these are codes."""
    padded = pa.array([], pa.string())
    for values in column.parts():
        found = values.filter(_like(r".*\.\d*[1-9]0+")(values))
        # Codes are few, so the first ones are enough, and memory stays bounded.
        padded = pa.concat_arrays([padded, pc.utf8_rtrim(found, "0")]).unique()[:100_000]
    return column.first(partial(pc.is_in, value_set=padded)) if len(padded) else None


def _times(column: TextColumn, date_format: str | None) -> TextColumn | None:
    """The column as ISO 8601 times, or as dates of one format, or None if it must stay text."""
    is_stated = (
        date_format
        and _usually_fits(column, date_format)
        and not _first_misfit(column, date_format)
    )
    for pattern, zone in [(_ISO, None), (_ISO + _ZONE, "UTC")]:
        if column.usually(_like(pattern)) and not is_stated:
            if other := column.first_unlike(pattern):
                column.stays_text(f"{other!r} is not a time like {column.sample[0]}.")
                return None
            unit = "ns" if column.first_like(r".*\.\d{7}.*") else "us"
            tidy = [(r"([T ])(\d:)", r"\10\2"), (" ?(Z|UTC|GMT)$", "Z"), (" ([-+])", r"\1")]
            times = column.then(*(_replacing(*change) for change in tidy))
            return _cast(times, pa.timestamp(unit, zone))

    is_like_dates = column.usually(_like(_LIKE_A_DATE))
    dates = [date_format] if date_format else _DATES * is_like_dates
    misfits = {date: _first_misfit(column, date) for date in dates if _usually_fits(column, date)}
    fits = [date for date, misfit in misfits.items() if misfit is None]
    if len(fits) > 1 and (
        value := column.first(lambda v: pc.not_equal(_parse(fits[0], v), _parse(fits[1], v)))
    ):
        raise DienError(
            f"In column {column.name!r}, {value!r} may have the day or the month first. "
            f"Give --date-format '{fits[0]}' or '{fits[1]}'."
        )
    if fits:
        return column.then(partial(_parse, fits[0]))
    if misfits or is_like_dates:
        values = dict.fromkeys(misfits.values() or [str(column.sample[0])])
        examples = " and ".join(map(repr, values))
        column.stays_text(
            f"no single format fits all its dates, such as {examples}. "
            "Fix them, or give one such as --date-format '%d/%m/%y'."
        )
    return None


def _usually_fits(column: TextColumn, date: str | None) -> bool:
    return date is not None and column.usually(lambda values: _parse(date, values).is_valid())


def _first_misfit(column: TextColumn, date: str) -> str | None:
    return column.first(lambda values: _parse(date, values).is_null())


def _parse(date: str, values: pa.Array) -> pa.Array:
    """Null where a value does not fit. Arrow's `strptime` would take 31 February for March."""
    clocks = ("",) if re.search("%-?[HI]", date) else _CLOCKS
    # The year 24 would be a misreading of "31/01/24".
    query = "SELECT if(year(t) > 999, t, NULL) FROM (SELECT try_strptime(v, $formats) t FROM texts)"
    database().register("texts", pa.table({"v": values}))
    try:
        times = database().sql(query, params={"formats": [date + clock for clock in clocks]})
        return times.to_arrow_table()[0].combine_chunks()
    except duckdb.Error as error:
        raise DienError(f"Cannot use --date-format: {error}") from error
    except RuntimeError as error:  # DuckDB's form of Ctrl-C has the interrupt as its cause
        raise error.__cause__ or error from None


def _cast(column: TextColumn, dtype: pa.DataType) -> TextColumn | None:
    try:
        for values in column.parts():
            values.cast(dtype)
    except pa.ArrowInvalid as error:
        if dtype != pa.int64():  # a float is tried next
            column.stays_text(f"{error}.")
        return None
    return column.then(partial(pc.cast, target_type=dtype))


def _null_if_in(words: Sequence[str], values: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(values, pa.array(words)), None, values)


def _like(pattern: str) -> _Transform:
    return partial(pc.match_substring_regex, pattern=f"^(?:{pattern})$")


def _replacing(pattern: str, replacement: str) -> _Transform:
    return partial(pc.replace_substring_regex, pattern=pattern, replacement=replacement)
