"""Times are read in the forms that logs have, and mixed units are refused."""

from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dien_batch import DienError
from dien_batch.tables import Clock, Timing, time_as_text


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["01/02/2024"], "'01/02/2024' is not a time"),
        (["2024-01-01T00:00:00Z", "2024-01-02T00:00:00"], "2024-01-02T00:00:00"),
        ([[1]], "list"),
    ],
)
def test_unreadable_times_are_named(values, cause):
    with pytest.raises(DienError, match=cause):
        Clock().read(pa.chunked_array([values]), "the times")


def test_far_dates_do_not_wrap_around():
    far, near = (
        Clock().read(pa.chunked_array([[text]]), "t") for text in ("9999-12-31", "2024-01-01")
    )
    late, early = far.comparable_with(near)
    assert late > early


def stamps(*texts):
    return pa.array(pd.to_datetime(list(texts), format="ISO8601").as_unit("ns"))


def parsed(values):
    return Clock().read(pa.chunked_array([values]), "the times").values.to_pylist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([20220331, 20240229, 99991231], ["2022-03-31", "2024-02-29", "9999-12-31"]),
        ([20220331.0, 20220401.0, np.nan], ["2022-03-31", "2022-04-01", None]),
        ([20220331, 20220401, 20220230, 0], ["2022-03-31", "2022-04-01", None, None]),
        (["20220331"], ["2022-03-31"]),
        ([2022033123], ["2022-03-31 23:00"]),
        (["202203312359"], ["2022-03-31 23:59"]),
        ([20220331235958], ["2022-03-31 23:59:58"]),
        (["20220331T235958", "20220401 00:00:01"], ["2022-03-31 23:59:58", "2022-04-01 00:00:01"]),
        (
            ["2024-03-09 10:00:00 -0500", "2024-03-11 10:00:00.5 +05:30"],
            ["2024-03-09 15:00Z", "2024-03-11 04:30:00.5Z"],
        ),
    ],
)
def test_a_time_is_read_in_each_spelling(values, expected):
    assert parsed(values) == [text and datetime.fromisoformat(text) for text in expected]


@pytest.mark.parametrize(
    "numbers",
    [
        np.arange(20_220_000, 20_230_000),
        np.arange(2_022_000_000, 2_023_000_000, 997),
        np.linspace(0, 4e9, 5000).astype(int),
        np.linspace(0, 4e12, 5000).astype(int),
        np.array([0, -1, 1_700_000_000, 9_999_999_999_999]),
    ],
)
def test_counters_and_stray_times_stay_numbers(numbers):
    assert parsed(numbers) == numbers.tolist()


@pytest.mark.parametrize(
    ("dtype", "other", "unit"),
    [
        (pa.int64(), 1_700_000_000_000, "milliseconds"),
        (pa.float64(), 1_700_000_000_000_000, "microseconds"),
        (pa.string(), 20231114, "dates as digits"),
        (pa.timestamp("ms"), 1_700_000_000_000, "milliseconds"),
    ],
)
def test_one_time_in_another_unit_is_refused(dtype, other, unit):
    with pytest.raises(DienError, match=f"different units.*{unit} such as {other}"):
        parsed(pa.array([1_700_000_000] * 500 + [other]).cast(dtype))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_placeholders_among_timestamps_are_no_other_unit(unit):
    old = "1970-01-01 00:00:01", "1970-01-01 01:00", "1970-01-01 05:30", "1976-06-01"
    times = stamps(*old, *["2024-03-09"] * 100).cast(pa.timestamp(unit))
    assert parsed(times) == times.to_pylist()


def test_a_model_that_took_dates_for_numbers_is_refused():
    timing = Timing(edges=(1,), typical_gap=1, typical_number=202203311200, seconds_per_unit=1e-3)
    with pytest.raises(DienError, match="Train it again"):
        timing.read(Clock().parse("202204011200", "--as-of"))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.int32(1_700_000_000), "1700000000"),
        (np.float32(2**30), "1073741824"),
        (np.datetime64("2024-03"), "2024-03-01"),
        (np.datetime64("2024-03-09T10:00:00.123456789"), "2024-03-09 10:00:00.123456789"),
        (pd.Timestamp("2024-03-09 10:00", tz="Asia/Tokyo"), "2024-03-09 01:00Z"),
        (pa.scalar(0, pa.timestamp("s", "Asia/Tokyo")), "1970-01-01 00:00Z"),
    ],
)
def test_a_cut_off_may_come_from_any_library(value, text):
    assert parsed([time_as_text(value)]) == parsed([text])
