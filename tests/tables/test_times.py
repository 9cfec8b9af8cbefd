"""Which events a cut-off keeps, and times in the forms that logs have."""

from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dien_batch import DienError
from dien_batch._config import Columns
from dien_batch.tables import Clock, EventColumns, Histories, Timing, surely_before, time_as_text


def stamps(*texts):
    return pa.array(pd.to_datetime(list(texts), format="ISO8601").as_unit("ns"))


def read(times, users=None, clock=None, until=None):
    users = [1] * len(times) if users is None else users
    table = pa.table({"user_id": users, "item_id": range(len(times)), "timestamp": times})
    layout = EventColumns.find(table.schema, Columns(), "events")
    return Histories.read(table, layout, clock or Clock(), until)


def kept(times, cutoffs, users=None, clock=None):
    """How many of user 1's events each cut-off keeps."""
    cutoffs = (clock or Clock()).read(pa.chunked_array([cutoffs]), "the cut-offs")
    histories = read(times, users, clock)
    return histories.ends_before(np.ones(len(cutoffs.values), int), cutoffs).tolist()


FORMS = {
    "timestamps": lambda times: times,
    "zoned": lambda times: times.cast(pa.timestamp("ns", "Asia/Kolkata")),
    "text": lambda times: times.cast(pa.string()),
    "nanoseconds": lambda times: times.cast(pa.int64()),
    "microseconds": lambda times: pa.array(times.cast(pa.int64()).to_numpy() // 1000),
    "float seconds": lambda times: pa.array(times.cast(pa.int64()).to_numpy() // 1000 / 1e6),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tick", ["1ms", "1s", "1min", "1h", "1D"])
def test_an_event_counts_once_its_whole_tick_has_passed(form, tick):
    start, tick = pd.Timestamp("2024-03-09").as_unit("ns"), pd.Timedelta(tick)
    events = pa.array(pd.DatetimeIndex([start + n * tick for n in (1, 2, 7, 7)]))
    cutoffs = pa.array(pd.DatetimeIndex([start + n * tick for n in (1.5, 2, 7, 7.25, 7.75, 8)]))
    assert kept(FORMS[form](events), FORMS[form](cutoffs)) == [0, 1, 2, 2, 2, 4]


def test_a_round_time_among_finer_ones_hides_nothing():
    events = stamps("2024-03-08 17:21:09.123", "2024-03-09", "2024-03-09", "2024-03-09")
    assert kept(events, stamps("2024-03-09 00:00:00.001", "2024-03-09 12:00")) == [4, 4]


def test_neither_other_users_nor_later_events_change_the_tick():
    dates, noon = ["2024-03-08", "2024-03-09"], stamps("2024-03-09 12:00")
    assert kept(stamps(*dates), noon) == [1]
    assert kept(stamps(*dates, "2024-03-09 01:02:03.456"), noon, users=[1, 1, 2]) == [1]
    assert kept(stamps(*dates, "2024-03-09 13:02:03.456"), noon) == [1]


def test_a_log_that_became_rougher_is_judged_by_its_latest_times():
    events = stamps("2024-03-01 01:02:03.456", "2024-03-07", "2024-03-08", "2024-03-09")
    assert kept(events, stamps("2024-03-09 12:00")) == [3]


@pytest.mark.parametrize("day", ["2024-03-31", "2024-10-27"])
def test_dates_end_at_their_own_zones_midnight_when_the_clocks_change(day):
    tomorrow = str(np.datetime64(day) + 1)
    cutoffs = stamps(f"{day} 23:30", tomorrow)
    assert kept(stamps(day).cast(pa.date32()), cutoffs, clock=Clock(zone="Europe/Paris")) == [0, 1]


@pytest.mark.parametrize("form", ["timestamps", "seconds"])
def test_local_midnights_stored_in_utc_are_dates_once_their_zone_is_named(form):
    dates = stamps("2024-03-07 23:00Z", "2024-03-08 23:00Z")
    dates = dates if form == "timestamps" else dates.cast(pa.timestamp("s")).cast(pa.int64())
    cutoffs = stamps("2024-03-09 12:00Z", "2024-03-09 23:00Z")
    assert kept(dates, cutoffs, clock=Clock("s", "Europe/Paris")) == [1, 2]
    with pytest.raises(DienError, match="such as UTC or"):
        kept(dates, cutoffs, clock=Clock("s", "Paris"))


def test_numbers_that_only_count_have_no_tick():
    assert kept([60, 3600, 86_400], [61, 86_400.5]) == [1, 3]


def test_training_until_noon_leaves_out_what_is_dated_that_day():
    noon = Clock().parse("2024-03-09 12:00", "--until")
    dates = stamps("2024-03-09", "2024-03-10", "2024-03-08", "2024-03-09")
    histories = read(dates, users=[1, 2, 2, 2], until=noon)
    assert histories.users.ids.to_pylist() == histories.items.ids.to_pylist() == [b"2"]
    times = Clock().read(pa.chunked_array([dates]), "the samples")
    assert surely_before(times, noon).tolist() == [False, False, True, False]


def test_a_later_event_is_not_counted_as_skipped():
    assert read([1, 9, None], users=[None, None, 1], until=Clock().parse("5", "t")).skipped == 2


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
def test_spellings_of_a_time(values, expected):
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


def test_an_event_without_a_time_has_still_been_seen():
    histories, users = read([5, None, None], users=[2, 2, 1]).with_untimed()
    asked = users.encode(pa.array([b"2", b"2", b"2", b"1", b"1"], users.ids.type))
    items = histories.items.encode(pa.array([b"0", b"1", b"2", b"1", b"2"], users.ids.type))
    ends = histories.starts[histories.known_users(asked) + 1]
    assert histories.has_seen(asked, items, ends).tolist() == [True, True, False, False, True]
