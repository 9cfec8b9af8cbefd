"""Which events a cut-off keeps, and times in the forms that logs have."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dien_batch._config import Columns
from dien_batch.tables import Clock, EventColumns, Histories, surely_before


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


def test_numbers_that_only_count_have_no_tick():
    assert kept([60, 3600, 86_400], [61, 86_400.5]) == [1, 3]


def test_training_until_noon_leaves_out_what_is_dated_that_day():
    noon = Clock().parse("2024-03-09 12:00", "--until")
    dates = stamps("2024-03-09", "2024-03-10", "2024-03-08", "2024-03-09")
    histories = read(dates, users=[1, 2, 2, 2], until=noon)
    assert histories.users.ids.to_pylist() == histories.items.ids.to_pylist() == [b"2"]
    times = Clock().read(pa.chunked_array([dates]), "the samples")
    assert surely_before(times, noon).tolist() == [False, False, True, False]
