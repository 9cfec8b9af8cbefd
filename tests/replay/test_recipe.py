"""How a model reads a log: its period, its caps, where the log ends, and what is a positive."""

import json
import logging

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import dien_batch
from dien_batch import DienError
from dien_batch._config import CLICK_DEFAULT, DAY, PRESETS
from dien_batch._storage import Location
from dien_batch.replay import Log, log_end
from dien_batch.replay._end import fit_silence
from dien_batch.runs import Run, TorchEngine
from dien_batch.scoring import Cohort, Scores
from dien_batch.tables import Clock, Scratch, to_arrow
from dien_batch.training import Dataset, Sampler, Sources, choose_task
from dien_batch.training.clicks._examples import ExampleMaker
from dien_batch.training.next_item import _ranking
from dien_batch.training.next_item._queries import make_queries

from helpers import ROOT, cli, model_files, rich_tables, shop_tables, write

START = 19_800 * DAY
SMALL = {"model": {"embedding_size": 4, "state_width": 4, "max_history": 5, "head_sizes": [8]}}


@pytest.fixture(autouse=True)
def _quick_ranker(quick_training, monkeypatch):
    monkeypatch.setattr(_ranking, "_MOST_STEPS", 20)
    monkeypatch.setattr(_ranking, "_LINEAR_STEPS", 5)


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
    changed = train(
        tmp_path / "third", config=config, scored_every="0", **warm
    ).encoders.spec.recipe
    assert (changed.scored_every, changed.daily_events, changed.daily_repeats) == (0, 7, 1)


def test_a_daily_model_starts_one_on_lists_without_times(tmp_path):
    train(tmp_path / "daily", visits())
    lists = visits().sort_values("timestamp").groupby("user_id").item_id.agg(list)
    lists = lists.rename("history").reset_index()
    assert (
        train(tmp_path / "run", lists, init=tmp_path / "daily").encoders.spec.recipe.scored_every
        == 0
    )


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


@example(seed=0, size=30_000, leads=[1.5] * 9, outage=50)
@given(
    st.integers(0, 1000),
    st.integers(200, 30_000),
    st.lists(st.floats(1.5, 1e6), max_size=9),
    st.floats(1.5, 50),
)
def test_strays_never_move_the_end_of_a_log_and_traffic_after_an_outage_does(
    seed, size, leads, outage
):
    """Leads and outages are in units of the silence."""
    rng, silence = np.random.default_rng(seed), 3600
    times = START + rng.uniform(0, 6, size).cumsum()
    with_strays = np.append(times, times[-1] + silence * np.sort(leads))
    assert log_end(with_strays, silence) == times[-1]
    assert log_end(with_strays[-100:], silence, total=len(with_strays)) == times[-1]

    back = times[-1] + outage * silence + rng.uniform(0, 6, 600).cumsum()
    assert log_end(np.append(times, back), silence) == back[-1]


@pytest.mark.parametrize("role", ["events", "samples"])
def test_a_few_events_from_the_future_change_no_bit_of_a_run(role, tmp_path, caplog):
    log = visits() if role == "events" else labelled(visits())
    strays = log[:4].assign(user_id=[1, 2, 2, 999], item_id=[1, 2, 999, 3])
    strays["timestamp"] = START + DAY * np.array([25, 90, 400, 9000])
    train(tmp_path / "clean", **{role: log})
    assert "wrong clock" not in caplog.text
    train(tmp_path / "strays", **{role: pd.concat([strays, log])})
    assert "Left out 4 rows" in caplog.text
    clean, other = map(model_files, tmp_path.iterdir())
    assert [name for name in clean if clean[name] != other[name]] == []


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
    awful, statistics = (
        np.bincount(data.histories.events, ~data.histories.positive).argmax(),
        data.statistics(),
    )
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


def test_train_returns_the_ndcg_that_it_reports(tmp_path, caplog):
    caplog.set_level(logging.INFO, "dien_batch")
    figure = dien_batch.train(visits(), tmp_path / "run", config=SMALL, epochs=1)
    (line,) = (x for x in caplog.messages if x.split()[0].casefold() in ("model", "dien"))
    assert f"NDCG {figure:.4f} ±" in line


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
        engine, today = (
            engine.with_statistics(statistics, engine.encoders),
            log.timestamp // DAY == now // DAY,
        )
        predicted = scores(engine, log.loc[today, ["user_id", "item_id"]], log, as_of=int(now))
        ratios.append(predicted.mean() / chances[today].mean())
    assert ratios == pytest.approx([1, 1, 1], abs=0.15)
    assert np.ptp(ratios) < 0.1


def test_a_log_that_tapers_off_keeps_its_last_events():
    pauses = np.append(np.full(2000, 10.0), np.geomspace(10, 50_000, 40))
    assert log_end(pauses.cumsum(), 3600) == pauses.sum()


def test_one_outage_does_not_lengthen_the_usual_pause():
    times = np.arange(0, 10 * 86400, 2400.0)
    assert fit_silence(np.delete(times, np.s_[150:165]), 86400) == 2 * 2400
