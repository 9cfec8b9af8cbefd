"""Which events a cut-off keeps, at each resolution of timestamps."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dien_batch import DienError
from dien_batch._config import Columns
from dien_batch.tables import (
    Clock,
    EventColumns,
    Histories,
    Times,
    canonical_ids,
    surely_before,
)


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
@pytest.mark.parametrize("step", ["1ms", "1s", "1min", "1h", "1D"])
def test_an_event_counts_once_its_timestamps_resolution_has_passed(form, step):
    start, step = pd.Timestamp("2024-03-09").as_unit("ns"), pd.Timedelta(step)
    events = pa.array(pd.DatetimeIndex([start + n * step for n in (1, 2, 7, 7)]))
    cutoffs = pa.array(pd.DatetimeIndex([start + n * step for n in (1.5, 2, 7, 7.25, 7.75, 8)]))
    assert kept(FORMS[form](events), FORMS[form](cutoffs)) == [0, 1, 2, 2, 2, 4]


def test_a_round_time_among_finer_ones_hides_nothing():
    events = stamps("2024-03-08 17:21:09.123", "2024-03-09", "2024-03-09", "2024-03-09")
    assert kept(events, stamps("2024-03-09 00:00:00.001", "2024-03-09 12:00")) == [4, 4]


def test_neither_other_users_nor_later_events_change_the_resolution():
    dates, noon = ["2024-03-08", "2024-03-09"], stamps("2024-03-09 12:00")
    assert kept(stamps(*dates), noon) == [1]
    assert kept(stamps(*dates, "2024-03-09 01:02:03.456"), noon, users=[1, 1, 2]) == [1]
    assert kept(stamps(*dates, "2024-03-09 13:02:03.456"), noon) == [1]


def test_a_log_that_became_coarser_is_judged_by_its_latest_times():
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


def test_numbers_that_only_count_are_exact():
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


def test_an_event_without_a_time_has_still_been_seen():
    histories, users = read([5, None, None], users=[2, 2, 1]).with_untimed()
    asked = users.encode(pa.array([b"2", b"2", b"2", b"1", b"1"], users.ids.type))
    items = histories.items.encode(pa.array([b"0", b"1", b"2", b"1", b"2"], users.ids.type))
    ends = histories.starts[histories.known_users(asked) + 1]
    assert histories.has_seen(asked, items, ends).tolist() == [True, True, False, False, True]


@st.composite
def times(draw):
    """A unit, and a way to draw times that it can hold, many of them equal or nearly so."""
    unit = draw(st.sampled_from(["s", "us", "ns"]))
    years = [1969, 2024] if unit == "ns" else [1500, 2024, 2300, 9999]
    steps = {"s": [0, 10**6], "us": [0, 1, 10**6], "ns": [0, 1, 10**6]}[unit]
    moments = [datetime(year, 1, 1) + timedelta(microseconds=n) for year in years for n in steps]
    return pa.timestamp(unit), st.sampled_from(moments)


@given(st.data(), times(), times())
def test_a_cut_off_keeps_exactly_the_events_that_are_surely_earlier(data, of_events, of_cutoffs):
    events, cutoffs = (
        data.draw(st.lists(st.tuples(st.integers(0, 2), moments), min_size=1, max_size=12))
        for _, moments in (of_events, of_cutoffs)
    )
    users, moments = zip(*events, strict=True)
    table = pa.table(
        {"user_id": users, "item_id": users, "timestamp": pa.array(moments, of_events[0])}
    )
    histories = Histories.read(table, EventColumns.find(table.schema, Columns(), "log"), Clock())
    users, moments = zip(*cutoffs, strict=True)
    owners = histories.users.encode(canonical_ids(pa.array(users), "user"))
    ends = histories.ends_before(owners, Times("cut", pa.chunked_array([moments], of_cutoffs[0])))
    expected = [
        count_sure([when for who, when in events if who == user], cut) for user, cut in cutoffs
    ]
    assert (ends - histories.starts[owners]).tolist() == expected


def count_sure(moments, cut):
    earlier = sorted({when for when in moments if when < cut})
    if not earlier or not 1677 < earlier[-1].year < 2262:
        return sum(when < cut for when in moments)
    steps = [timedelta(seconds=seconds) for seconds in (1e-6, 1e-3, 1, 60, 3600, 86_400)]
    since = [when - datetime(1970, 1, 1) for when in earlier[-3:] if when.year > 1677]
    step = max(step for step in steps if not any(each % step for each in since))
    return sum(when < (earlier[-1] if cut < earlier[-1] + step else cut) for when in moments)
