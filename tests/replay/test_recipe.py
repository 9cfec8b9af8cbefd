"""How a model reads a log: its period, its caps, where the log ends, and what is a positive."""

import json
import logging

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import dien_batch
from dien_batch import DienError
from dien_batch._config import CLICK_DEFAULT, DAY, PRESETS
from dien_batch._storage import Location
from dien_batch.replay import Log
from dien_batch.runs import Run, TorchEngine
from dien_batch.scoring import Cohort, Scores
from dien_batch.tables import Clock, Scratch, to_arrow
from dien_batch.training import Dataset, Sampler, Sources, choose_task
from dien_batch.training.clicks._examples import ExampleMaker
from dien_batch.training.next_item._queries import make_queries

from helpers import ROOT, cli, model_files, rich_tables, shop_tables, write
from quick import limit_ranker

START = 19_800 * DAY
SMALL = {"model": {"embedding_size": 4, "state_width": 4, "max_history": 5, "head_sizes": [8]}}


@pytest.fixture(autouse=True)
def _quick_ranker(quick_training, monkeypatch):
    limit_ranker(monkeypatch, 5, linear_steps=2)


def visits(users=60, days=20, count=500):
    """Sessions of four events, a minute apart. Without `users`, each is of a new user."""
    rng = np.random.default_rng(0)
    owners = rng.integers(users, size=count) if users else np.arange(count)
    times = START + rng.integers(days * DAY - 300, size=(count, 1)) + 60 * np.arange(4)
    columns = {"user_id": owners.repeat(4), "item_id": rng.zipf(1.2, times.size) % 60}
    return pd.DataFrame({**columns, "timestamp": times.ravel()})


def labelled(log):
    return log.assign(label=np.random.default_rng(1).random(len(log)) < 0.3)


def read(events=None, samples=None, **changes):
    config = (PRESETS["default"] if samples is None else CLICK_DEFAULT).updated(changes, "the test")
    sources = Sources.open(config, events, None, None, samples)
    split = choose_task(config, samples is not None).split
    return Dataset.read(sources, sources.config, Clock(), split)


def train(folder, events=None, config=SMALL, **flags):
    dien_batch.train(events, folder, config=config, **{"epochs": 1} | flags)
    return Run.load(Location.parse(folder))


@pytest.fixture
def daily(built_once, caplog):
    """A `run` of daily lists on `visits()`, with what training returned and logged."""

    def build(folder):
        with caplog.at_level(logging.INFO, "dien_batch"):
            ndcg = dien_batch.train(visits(), folder / "run", config=SMALL, epochs=1)
        (folder / "ndcg").write_text(f"{ndcg:.4f}")
        (folder / "log").write_text(json.dumps(caplog.messages))

    return built_once("daily", build)


def scores(engine, rows, events, **options):
    cohort = Cohort(engine.encoders, dien_batch.Options(**options), to_arrow(events, "log"), None)
    return Scores.collect(engine, cohort, [to_arrow(rows, "rows")]).scored["score"].to_numpy()


@pytest.mark.parametrize(
    ("events", "period"),
    [
        (visits(), DAY),
        (visits(users=None), 0),
        (visits(days=1), 0),
        (visits(users=1000, days=2000, count=2000), 0),
        (visits().assign(timestamp=lambda log: log.timestamp.rank(method="first").astype(int)), 0),
    ],
    ids=["repeat users", "sessions", "one day", "a visit in years", "no clock"],
)
def test_lists_are_daily_only_if_users_come_back(events, period):
    data = read(events)
    assert data.encoders.spec.recipe.scored_every == period
    assert data.is_split_by_time == bool(period)


def test_a_stated_period_comes_first_and_must_suit_the_log(tmp_path):
    for stated, period in [("0", 0), ("6h", DAY / 4)]:
        assert read(visits(), training={"scored_every": stated}).log.recipe.scored_every == period
    assert read(samples=labelled(visits(users=200))).log.recipe.scored_every == DAY
    with pytest.raises(DienError, match="readings of a clock"):
        read(visits().assign(timestamp=range(2000)), training={"scored_every": "1d"})
    with pytest.raises(DienError, match="For anonymous sessions, give --scored-every 0"):
        train(
            tmp_path,
            visits(users=None).query("timestamp % 86400 // 3600 < 23 and timestamp % 86400 > 3600"),
            scored_every="1d",
        )


def test_a_click_model_takes_a_period_although_each_user_has_one_event():
    samples = labelled(visits()).assign(timestamp=lambda x: pd.to_datetime(x.timestamp, unit="s"))
    events = samples.sort_values("timestamp").groupby("user_id").head(1).drop(columns="label")
    data = read(events, samples, training={"scored_every": "1d"})
    assert 0 < data.rows.lengths.sum() < data.exact_rows.lengths.sum()


def test_times_at_which_plays_end_do_not_leak_the_label():
    """The labels are coin flips, but a skipped play ends sooner. The times count from 0."""
    rng = np.random.default_rng(0)
    labels = rng.random((150, 16)) < 0.6
    times = rng.integers(25_000_000, size=(150, 1)) + np.where(labels, 200, 20).cumsum(axis=1)
    plays = {"user_id": np.arange(labels.size) // 48, "item_id": rng.integers(99, size=labels.size)}
    plays = pd.DataFrame({**plays, "timestamp": times.ravel(), "label": labels.ravel()})

    def auc_of_the_wait(**training):
        data = read(samples=plays, training=training)
        rows, known = data.rows, data.rows.lengths > 0
        waits = rows.as_of - rows.events["time"][rows.ends - 1]
        return roc_auc_score(data.samples.labels[known, 0], waits[known])

    assert auc_of_the_wait(scored_every="0") > 0.9
    assert auc_of_the_wait() == pytest.approx(0.5, abs=0.05)


def test_the_recipe_is_stored_overridable_and_inherited(tmp_path):
    config = SMALL | {"training": {"daily_events": 7}}
    flags = {"scored_every": "2d", "time_unit": "s"}
    recipe = train(tmp_path / "first", visits(), config, **flags).encoders.spec.recipe
    assert (recipe.scored_every, recipe.daily_events, recipe.time_unit) == (2 * DAY, 7, "s")
    stored = json.loads((tmp_path / "first" / "run.json").read_text())["recipe"]
    assert stored == recipe.model_dump(mode="json")

    # By itself, this log would give other caps, another start and another period.
    later = visits(users=30, count=800).assign(item_id=lambda log: log.item_id % 9)
    later["timestamp"] += 20 * DAY
    assert read(later).log.recipe.daily_repeats > recipe.daily_repeats
    warm = {"init": tmp_path / "first", "events": later}
    assert train(tmp_path / "second", config={}, **warm).encoders.spec.recipe == recipe
    config = {"training": {"daily_repeats": 1}}
    changed = train(tmp_path / "third", config=config, scored_every="0", **warm)
    changed = changed.encoders.spec.recipe
    assert (changed.scored_every, changed.daily_events, changed.daily_repeats) == (0, 7, 1)


def test_a_daily_model_starts_one_on_lists_without_times(daily, tmp_path):
    lists = visits().sort_values("timestamp").groupby("user_id").item_id.agg(list)
    run = train(tmp_path / "run", lists.rename("history").reset_index(), init=daily / "run")
    assert run.encoders.spec.recipe.scored_every == 0


def test_caps_that_leave_nothing_to_validate_on_are_explained():
    with pytest.raises(DienError, match="Raise daily_events"):
        read(visits(users=None, days=1), training={"daily_events": 1})


def test_a_bots_other_events_are_capped_as_examples_too():
    log = labelled(visits())
    bot = log.assign(user_id=777, timestamp=START + log.index)
    data = read(pd.concat([log, bot]), log[-600:], features={"event": ["label"]})
    maker = ExampleMaker(Sampler(data, 64, "cpu"), data.counts_at_end, 1)
    examples = np.bincount(maker.of_events(maker.other_events, np.random.default_rng(0)).rows.users)
    assert 0 < examples[np.diff(data.histories.starts).argmax()] <= data.log.recipe.daily_events


def assert_strays_change_no_bit(clean, role, log, folder, caplog):
    strays = log[:4].assign(user_id=[1, 2, 2, 999], item_id=[1, 2, 999, 3])
    strays["timestamp"] = START + DAY * np.array([25, 90, 400, 9000])
    train(folder, **{role: pd.concat([strays, log])})
    assert "Left out 4 rows" in caplog.text
    expected, actual = model_files(clean), model_files(folder)
    assert [name for name in expected if expected[name] != actual[name]] == []


def test_a_few_events_from_the_future_change_no_bit_of_a_run(daily, tmp_path, caplog):
    assert "wrong clock" not in (daily / "log").read_text()
    assert_strays_change_no_bit(daily / "run", "events", visits(), tmp_path / "run", caplog)


def test_a_few_samples_from_the_future_change_no_bit_of_a_run(tmp_path, caplog):
    log = labelled(visits())
    train(tmp_path / "clean", samples=log)
    assert "wrong clock" not in caplog.text
    assert_strays_change_no_bit(tmp_path / "clean", "samples", log, tmp_path / "run", caplog)


def test_a_stray_time_in_a_users_list_is_left_out_too():
    lists = visits().sort_values("timestamp").groupby("user_id").agg(list)
    clean = read(lists.rename(columns={"item_id": "history"})).fingerprint()
    lists.loc[3, "item_id"].append(999)
    lists.loc[3, "timestamp"].append(START + 400 * DAY)
    assert read(lists.rename(columns={"item_id": "history"})).fingerprint() == clean


@pytest.mark.parametrize("period", ["0", "1d"])
def test_a_dislike_is_never_counted_and_never_a_target(period):
    log = visits()
    is_disliked = np.random.default_rng(0).random(len(log)) < 0.2
    log = log.assign(
        item_id=log.item_id.mask(is_disliked, 999), vote=np.where(is_disliked, "down", "up")
    )
    data = read(log, training={"target_weights": {"vote": {"down": 0}}, "scored_every": period})
    awful = np.bincount(data.histories.events, ~data.histories.positive).argmax()
    statistics = data.statistics()
    assert data.histories.items.decode(np.array([awful])).to_pylist() == [b"999"]
    assert statistics.counts.sum() > 0.98 * np.count_nonzero(~is_disliked)
    assert statistics.counts[awful] == statistics.trending[awful] == data.target_counts[awful] == 0
    for name in ("covisitation", "transitions", "together", "cooccurrence"):
        pairs = getattr(statistics, name).tocoo()
        assert len(pairs.col) > 0
        assert awful not in pairs.col
    for queries in make_queries(data):
        assert len(queries) > 0
        assert awful not in queries.targets.items
        assert queries.sizes.all()
    assert not data.weights[data.rows.items == awful].any()


def test_train_returns_the_ndcg_that_it_reports(daily):
    messages = json.loads((daily / "log").read_text())
    (line,) = (x for x in messages if x.split()[0].casefold() in ("model", "dien"))
    assert f"NDCG {(daily / 'ndcg').read_text()} ±" in line


@pytest.mark.parametrize("name", ["3", "3-clicks"])
def test_a_run_of_format_3_starts_a_new_one(name, tmp_path):
    stored, shop = ROOT / "tests" / "formats" / name, shop_tables() | rich_tables()
    roles = ["events", "items", "users", *(["samples"] if "clicks" in name else [])]
    tables, still = {role: shop[role] for role in roles}, {"training": {"learning_rate": 1e-12}}
    before = Run.load(Location.parse(stored / "run"))
    after = train(tmp_path / "run", config=still, init=stored / "run", **tables)
    old, new = (run.model.items.fields.tables[0].weight for run in (before, after))
    assert new.allclose(old, atol=1e-6)
    assert after.encoders.spec.recipe.scored_every == DAY
    # A click model's head reads its signals, and a model of lists gets a new ranker.
    assert (after.encoders.spec.signals == before.encoders.spec.signals) == ("clicks" in name)

    inputs = {x: stored / f"{x}.parquet" for x in ("candidates", "users")}
    inputs |= write(tmp_path, histories=shop["events"])
    cli("predict", tmp_path / "run", **inputs, output=tmp_path / "scored.parquet")
    assert np.ptp(pq.read_table(tmp_path / "scored.parquet")["score"]) > 0.01


def test_sampled_impressions_stay_calibrated_in_a_steady_world(tmp_path):
    """Only the clicks are the log, so every count of them grows with its age."""
    rng, size = np.random.default_rng(0), 180_000
    users, items = rng.integers(300, size=size), rng.integers(60, size=size)
    chances = 1 / (1 + np.exp(3.4 - 0.7 * rng.normal(size=300)[users] - rng.normal(size=60)[items]))
    log = {
        "user_id": users,
        "item_id": items,
        "timestamp": START + rng.integers(90 * DAY, size=size),
    }
    log = pd.DataFrame({**log, "label": rng.random(size) < chances})
    samples = log[log.label | (rng.random(size) < 0.1)]
    flags = {"negative_rate": 0.1, "until": START + 30 * DAY, "epochs": 10}
    engine, ratios = TorchEngine(train(tmp_path / "run", samples=samples, **flags)), []
    histories = Cohort(engine.encoders, dien_batch.Options(), to_arrow(log, "log"), None).histories
    for now in START + DAY * np.array([30, 44, 89]):
        statistics = engine.retriever.statistics.at(
            Log.for_model(histories, engine.encoders, Scratch()), now
        )
        engine = engine.with_statistics(statistics, engine.encoders)
        today = log.timestamp // DAY == now // DAY
        predicted = scores(engine, log.loc[today, ["user_id", "item_id"]], log, as_of=int(now))
        ratios.append(predicted.mean() / chances[today].mean())
    assert ratios == pytest.approx([1, 1, 1], abs=0.15)
    assert np.ptp(ratios) < 0.1
