"""Tables that training must refuse, healthy ones that look like them, and baseline rates."""

import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dien_batch import DienError
from dien_batch._config import PRESETS
from dien_batch.options import TrainLimits
from dien_batch.tables import Clock
from dien_batch.training import Dataset, Sources
from dien_batch.training._settings import choose_task

from helpers import refusal, write

START = pd.Timestamp("2024-03-01")
KEYS = ["user_id", "item_id", "timestamp"]


def impressions(users=100, each=30, items=200, rate=0.3):
    """About an hour apart, with coin flips as labels."""
    rng, rows = np.random.default_rng(0), users * each
    hours = np.tile(np.arange(each), users) + rng.random(rows) / 2
    columns = {
        "user_id": np.arange(users).repeat(each),
        "item_id": rng.integers(items, size=rows),
        "timestamp": START + pd.to_timedelta(hours, unit="h"),
        "label": rng.random(rows) < rate,
    }
    return pd.DataFrame(columns)


def clicks(samples):
    return samples.loc[samples.label, KEYS]


def early(events, seconds):
    return events.assign(timestamp=events.timestamp - pd.to_timedelta(seconds, unit="s"))


def read(events, samples=None, items=None, users=None, limits=None, **settings):
    config = PRESETS["paper"].updated({"model": {"time": True}, **settings}, "the test")
    sources = Sources.open(config, events, items, users, samples)
    split = choose_task(config, samples is not None).split
    return Dataset.read(sources, config, Clock(), split, limits=TrainLimits(**limits or {}))


SAMPLES = impressions()
EVENTS = clicks(SAMPLES)
NOISE = np.random.default_rng(1).random(len(SAMPLES))


@pytest.mark.parametrize(
    "column",
    [
        ~SAMPLES.label,
        SAMPLES.label & (NOISE < 0.7),
        SAMPLES.label * NOISE,
        pd.Series(NOISE).map("order {}".format).where(SAMPLES.label),
    ],
    ids=["not clicked", "long view", "watch time", "order id"],
)
def test_a_feature_that_gives_the_label_away_is_refused(column):
    tables = {"events": EVENTS, "samples": SAMPLES.assign(x=column), "features": {"context": ["x"]}}
    with pytest.raises(DienError, match=r"given away by 'x'.*--max-leaked-labels"):
        read(**tables)
    read(**tables, limits={"max_leaked_labels": 1})


@pytest.mark.parametrize(
    "column",
    [SAMPLES.label ^ (NOISE < 0.1), SAMPLES.label & (NOISE < 0.1), SAMPLES.index.astype(str)],
    ids=["strong", "sure for a few", "an id"],
)
def test_a_feature_that_only_helps_is_accepted(column):
    data = read(EVENTS, SAMPLES.assign(x=column), features={"context": ["x"]})
    assert [field.spec.name for field in data.encoders.context] == ["x"]


@pytest.mark.parametrize(
    "seconds", [0.2, 30, 8 * 3600, 4 * NOISE[: len(EVENTS)] - 2], ids=["0.2", "30", "zone", "±2"]
)
def test_clicks_logged_before_their_impressions_stop_training(seconds):
    with pytest.raises(DienError, match="their own click in their history"):
        read(early(EVENTS, seconds), SAMPLES)


def test_clicks_dated_at_a_local_midnight_in_utc_stop_training():
    samples = SAMPLES.assign(timestamp=SAMPLES.timestamp.dt.tz_localize("Asia/Tokyo"))
    dates = clicks(samples).timestamp.dt.normalize().dt.tz_convert("UTC")
    with pytest.raises(DienError, match=r"their own click.*--time-zone"):
        read(clicks(samples).assign(timestamp=dates), samples)


@pytest.mark.parametrize("form", ["%y%m%d", "%y%m%d%H", "%y%m%d%H%M", "%y%m%d%H%M%S"])
def test_dates_without_their_century_are_refused(form):
    times = START + 50 * (EVENTS.timestamp - START)
    with pytest.raises(DienError, match="a year of two digits"):
        read(EVENTS.assign(timestamp=times.dt.strftime(form).astype(int)))


@pytest.mark.parametrize(
    ("first", "step"), [(240_101, 1), (1_701_010_000, 1), (1_701_010_800, 3600)]
)
def test_counters_and_seconds_that_pass_through_such_digits_are_accepted(first, step):
    read(SAMPLES[KEYS].assign(timestamp=first + step * (SAMPLES.index % 31)))


def test_impressions_logged_early_with_their_action_stop_training():
    events = early(SAMPLES.rename(columns={"label": "action"}), 1.5)
    with pytest.raises(DienError, match="their own click in their history"):
        read(events, SAMPLES, features={"event": ["action"]})


def test_histories_that_cover_the_samples_stop_training_when_time_is_ignored():
    with pytest.raises(DienError, match="only events from before the samples"):
        read(EVENTS, SAMPLES, training={"ignore_time": True})
    is_late = SAMPLES.timestamp > START + pd.Timedelta(hours=15)
    read(clicks(SAMPLES[~is_late]), SAMPLES[is_late], training={"ignore_time": True})


@pytest.mark.parametrize("delay", [0, 20])
def test_users_who_click_their_last_item_again_are_healthy(delay):
    favorite = SAMPLES.item_id.where(~SAMPLES.label, SAMPLES.user_id + SAMPLES.index % 30 // 10)
    samples = SAMPLES.assign(item_id=favorite)
    rows = read(early(clicks(samples), -delay), samples).exact_rows
    is_repeat = (rows.events["item"][rows.ends - 1] == rows.items) & (rows.lengths > 0)
    assert is_repeat.sum() > 0.6 * samples.label.sum()


def test_views_that_often_lead_to_a_click_are_healthy():
    viewed = SAMPLES.item_id.where(SAMPLES.label & (NOISE < 0.6), SAMPLES.item_id[::-1].to_numpy())
    assert read(early(SAMPLES[KEYS].assign(item_id=viewed), 60), SAMPLES).samples.earlier.all()


def respelled(table, column, kept=0.1):
    ids = table[column]
    return table.assign(
        **{column: ids.astype(str).where(ids % 100 < 100 * kept, ids.map("{:06}".format))}
    )


ITEMS = pd.DataFrame({"item_id": range(200), "shelf": ["a", "b"] * 100})
USERS = pd.DataFrame({"user_id": range(100), "country": ["DE", "FR"] * 50})
MOSTLY = NOISE < 0.9


@pytest.mark.parametrize(
    ("changes", "message", "flag"),
    [
        ({"events": respelled(EVENTS, "item_id")}, r"items: '10'.*'000010'", "unknown_items"),
        ({"events": respelled(EVENTS, "user_id")}, r"users: '10'.*'000010'", "cold_users"),
        ({"items": respelled(ITEMS, "item_id")}, "items table: '000010'", "unknown_values"),
        ({"items": ITEMS[:20], "samples": None}, "not in the items table", "unknown_values"),
        ({"users": respelled(USERS, "user_id")}, "users table: '000010'", "unknown_values"),
        (
            {"events": respelled(EVENTS, "item_id"), "items": ITEMS},
            "events' items are not in the items table",
            "unknown_values",
        ),
        (
            {"events": SAMPLES[KEYS].assign(timestamp=SAMPLES.timestamp.mask(MOSTLY))},
            "events were skipped.*nulls in 'timestamp'",
            "skipped_events",
        ),
        (
            {"samples": SAMPLES.assign(label=SAMPLES.label.astype(float).mask(MOSTLY))},
            "samples were skipped.*nulls in 'label'",
            "rejected",
        ),
    ],
)
def test_tables_that_hardly_fit_are_refused_unless_one_flag_accepts(changes, message, flag):
    tables = {"events": EVENTS, "samples": SAMPLES} | changes
    with pytest.raises(DienError, match=f"{message}.*--max-{flag.replace('_', '-')}"):
        read(**tables)
    read(**tables, limits={f"max_{flag}": 1})


def test_the_command_refuses_tables_that_hardly_fit(tmp_path):
    events = respelled(EVENTS, "item_id").to_dict("list")
    paths = write(tmp_path, events=events, samples=SAMPLES.to_dict("list"))
    assert "no event has" in refusal("train", **paths, output=tmp_path / "run")
    assert "--max-unknown-items 0.9" in refusal(
        "train", **paths, output=tmp_path / "run", max_unknown_items=0.8
    )


def test_rare_clicks_a_partial_users_table_and_fresh_news_are_healthy():
    rare = impressions(users=400, items=2000, rate=0.003)
    assert read(clicks(rare), rare).encoders.seen.unknown_rates["cold_users"] > 0.85
    rates = read(EVENTS, SAMPLES, users=USERS[:40]).encoders.seen.unknown_rates
    assert rates["missing_users"] == pytest.approx(0.6)
    items = pd.DataFrame({"item_id": range(400), "topic": ["a", "b"] * 200})
    old_news = EVENTS.assign(item_id=EVENTS.item_id + 200)
    assert read(old_news, SAMPLES, items=items).catalog.items.size == 401


def test_baseline_rates_are_those_that_a_later_job_would_meet():
    """Of 30 hours, the last 3 are the latest period. Each has its own items and campaign."""
    hour = SAMPLES.index % 30
    samples = SAMPLES.assign(
        item_id=np.where(NOISE < 0.8, 1000 * hour + SAMPLES.item_id % 3, 0),
        campaign=np.where(NOISE < 0.5, hour.astype(str), "always"),
        user_id=np.where(
            (hour >= 27) & (SAMPLES.user_id < 25), -1 - SAMPLES.user_id, SAMPLES.user_id
        ),
        action=np.where(SAMPLES.label, "click", "skip"),
    )
    events = samples[[*KEYS, "action"]]
    rates = read(
        events, samples, features={"context": ["campaign"], "event": ["action"]}
    ).encoders.seen.unknown_rates
    expected = {
        "unknown_items": 0.8,
        "history": 0.8,
        "cold_users": 0.25,
        "context.campaign": 0.5,
        "event.action": 0,
        "action\t'click'": 0.3,
        "action\t'skip'": 0.7,
        "skipped_events": 0,
        "rejected": 0,
        "longest_pause": 0.5 / 24,
        "lasting_items": 0.2,
    }
    assert rates == pytest.approx(expected | {"positives": 0.3}, rel=0.1)


def with_a_bot(table):
    """It makes half of all rows, on five items of its own."""
    return pd.concat([table, table.assign(user_id=777, item_id=900 + table.item_id % 5)])


@pytest.mark.parametrize("labelled", [False, True])
def test_a_bot_is_named_and_hardly_counts(labelled, caplog):
    caplog.set_level(logging.INFO, "dien_batch")
    clean = read(EVENTS, SAMPLES if labelled else None)
    assert "'777'" not in caplog.text
    data = read(with_a_bot(EVENTS), with_a_bot(SAMPLES) if labelled else None)
    counted = np.bincount(data.histories.owners, data.log.counted).astype(int)
    bot = data.histories.users.encode(pa.array(["777"], pa.large_binary()))[0]
    assert f"'777' ({len(EVENTS) - counted[bot]:,} of {len(EVENTS):,})" in caplog.text
    assert counted.sum() - counted[bot] == clean.log.counted.sum()
    learned = np.bincount(data.rows.users[np.append(data.training, data.validation)])
    for weights in (counted, learned):
        assert 0 < weights[bot] <= 2 * np.delete(weights, bot).max()


def test_a_bot_does_not_lead_the_counts():
    statistics = read(with_a_bot(EVENTS)).statistics()
    leaders = statistics.catalog.decode(np.argsort(-statistics.counts)[:20])
    assert max(map(int, leaders.to_pylist())) < 900
