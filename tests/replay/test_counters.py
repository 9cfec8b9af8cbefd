"""The decayed counters, against sums over one event at a time."""

from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_batch._config import Columns, Recipe
from dien_batch.replay import CounterHistory, Counters, Log
from dien_batch.tables import Clock, EventColumns, Histories, Scratch
from dien_batch.tables.shards import _parts

RECIPE = Recipe(half_lives=(3, 20), day=10, daily_events=3)
seeded = settings(max_examples=60)
event = st.tuples(st.integers(0, 2), st.integers(0, 4), st.integers(0, 40), st.booleans())
logs = st.lists(event, min_size=1, max_size=30, unique_by=lambda each: (each[0], each[2]))
moments = st.integers(0, 45)


def log_of(events, recipe=RECIPE):
    names = "user_id", "item_id", "timestamp", "clicked"
    table = pa.table(dict(zip(names, zip(*events, strict=True), strict=True)))
    layout = EventColumns.find(table.schema, Columns(), "events", ["clicked"])
    histories = Histories.read(table, layout, Clock())
    clicked = histories.extras["clicked"].to_numpy()[:, None]
    return Log(histories, histories.times.floats(), None, recipe, Scratch(), clicked).events


def stored(counters):
    return Counters.from_files(counters.to_files(), RECIPE)


def ids(*items):
    return pa.array([str(item) for item in items], pa.large_binary())


def by_hand(events, item, watermark):
    """[half-lives, 2], and the times of the events that count."""
    counts, times = np.zeros((3, 2)), []
    for user, own, time, clicked in events:
        rank = sum(u == user and t // 10 == time // 10 and t < time for u, _, t, _ in events)
        if item in (own, None) and time < watermark and rank < 3:
            left = 0.5 ** ((watermark - time) / np.array([3, 20, np.inf]))
            counts += np.outer(left, [1, clicked])
            times.append(time)
    return counts, times


def assert_right(reading, place, events, item, watermark):
    counts, times = by_hand(events, item, watermark)
    np.testing.assert_allclose(reading.counts[place], counts, atol=1e-5)
    totals = reading.totals[min(place, len(reading.totals) - 1)]
    np.testing.assert_allclose(totals, by_hand(events, None, watermark)[0], atol=1e-5)
    assert reading.first[place] == pytest.approx(min(times, default=np.inf))
    assert reading.latest[place] == pytest.approx(max(times, default=-np.inf))


@seeded
@given(
    logs,
    st.lists(st.tuples(st.integers(0, 5), moments), min_size=1, max_size=25),
    st.sampled_from([0, 1, 7]),
    st.sampled_from([3, 1000]),
)
def test_a_replay_sees_only_the_events_before_each_watermark(events, asked, period, part):
    asked = [(item, time // period * period if period else time) for item, time in asked]
    log, (items, watermarks) = log_of(events), zip(*asked, strict=True)
    with patch.object(_parts, "SHARD_EVENTS", part):
        history = CounterHistory.replay(RECIPE, log, period, Scratch())
    reading = history.read(log.item_ids.encode(ids(*items)), np.array(watermarks, float))
    for place, (item, watermark) in enumerate(asked):
        assert_right(reading, place, events, item, watermark)


@seeded
@given(logs, st.lists(moments, min_size=2, max_size=4).map(sorted))
def test_refreshing_many_times_equals_counting_once(events, watermarks):
    counters = Counters.count(RECIPE, log_of(events), watermarks[0])
    for watermark in watermarks[1:]:
        # Each refresh gets only what the cap needs: the events from the last one's day on.
        start = max(counters.last_counted, 0) // 10 * 10
        if later := [each for each in events if each[2] >= start]:
            counters = stored(counters.advanced(log_of(later), watermark))
    reading = counters.read(ids(*range(6)))
    for item in range(6):
        assert_right(reading, item, events, item, counters.watermark)


@seeded
@given(logs, st.lists(moments, min_size=2, max_size=4).map(sorted), st.data())
def test_events_count_in_whatever_order_they_reach_the_log(events, watermarks, data):
    sizes = data.draw(st.lists(st.integers(1, len(events)), min_size=4, max_size=4).map(sorted))
    counters = Counters.count(RECIPE, log_of(events[: sizes[0]]), watermarks[0])
    for watermark, size in zip(watermarks[1:], sizes[1:], strict=False):
        log = log_of(events[:size])
        counters = stored(counters.advanced(log, watermark))
    once = Counters.count(RECIPE, log, watermark)
    actual, expected = (each.read(ids(*range(5))).counts for each in (counters, once))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@seeded
@given(logs, moments)
def test_the_counters_of_shards_add_up(events, watermark):
    shards = [[each for each in events if each[0] == user] for user in range(3)]
    first, *others = (Counters.count(RECIPE, log_of(x), watermark) for x in shards if x)
    reading = sum(others, first).read(ids(*range(5)))
    for item in range(5):
        assert_right(reading, item, events, item, watermark)


def test_an_event_with_only_a_date_counts_once_its_day_is_over():
    days = 86_400 * np.arange(19_000, 19_010).repeat(2)
    recipe = Recipe(resolution=86_400)
    log = log_of([(0, 1, int(day), True) for day in days], recipe)
    at_noon, at_midnight = (Counters.count(recipe, log, days[0] + x) for x in (43_200, 86_400))
    assert (at_noon.counts[:, -1, 0].sum(), at_midnight.counts[0, -1, 0]) == (0, 2)
