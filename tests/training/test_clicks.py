"""From one table of impressions to calibrated scores, on a site whose items live for hours."""

import json
import runpy
from dataclasses import replace as changed

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import dien_batch
from dien_batch import Options, Scorer
from dien_batch._config import CLICK_DEFAULT
from dien_batch._storage import Location
from dien_batch.options import TrainOptions
from dien_batch.replay import Log
from dien_batch.retrieval import ItemStatistics
from dien_batch.runs import Run, TorchEngine, build_model
from dien_batch.scoring import Bundle, Cohort, Scores
from dien_batch.signals import with_signals
from dien_batch.tables import Clock, Scratch
from dien_batch.training import Dataset, Sources, choose_task
from dien_batch.training._settings import choose_settings
from dien_batch.training._warm_start import copy_weights
from dien_batch.training.clicks._examples import ExampleMaker
from dien_batch.training.clicks._tasks import LabelledClicks
from dien_batch.training.data._batches import Sampler

from helpers import ROOT, cli, lively_run, read_dataset, refusal, replace, summary, write
from news import HOUR, START, news_tables
from quick import skip_report

LOG, ITEMS = news_tables()
TRAINED = 48  # hours
SMALL = {"embedding_size": 8, "state_width": 8, "max_history": 10, "head_sizes": [32]}
TRAINING = {"labels": ["label", "shared"], "scored_every": "1h"}
CONFIG = {"model": SMALL, "training": TRAINING | {"daily_repeats": 20}}  # so every event counts


def at(hour):
    return str(START + int(hour * 60) * (HOUR // 60))


def between(table, first, last):
    hours = (table["timestamp"].to_numpy() - START) / HOUR
    return table.filter((first <= hours) & (hours < last))


def fit(folder, samples, config, **flags):
    with pytest.MonkeyPatch.context() as patch:
        skip_report(patch)
        flags |= {"samples": samples, "config": config, "until": at(TRAINED), "epochs": 2}
        dien_batch.train(output=folder, **flags)
    return TorchEngine(Run.load(Location.parse(folder)))


def scored(engine, rows, events=LOG, **options):
    return Scores.collect(
        engine, Cohort(engine.encoders, Options(**options), events, None), [rows]
    ).scored


def hourly(engine, events=LOG):
    """The later rows, each scored at the start of its hour, just after a refresh."""
    histories = Cohort(engine.encoders, Options(), events, None).histories
    log, parts = Log.for_model(histories, engine.encoders, Scratch()), []
    for hour in range(TRAINED, 72):
        start = (START + hour * HOUR).astype(int) / 1000
        engine = engine.with_statistics(engine.retriever.statistics.at(log, start), engine.encoders)
        parts.append(scored(engine, between(LOG, hour, hour + 1), events, as_of=at(hour)))
    return pa.concat_tables(parts)


def auc(table, score="score", label="label"):
    return roc_auc_score(table[label], table[score])


def calibration(table, score="score", label="label"):
    return pc.mean(table[score]).as_py() / table[label].to_numpy().mean()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("news")
    fit(folder / "run", LOG, CONFIG, items=ITEMS)
    dien_batch.export(folder / "run", folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def engine(site):
    return TorchEngine(Run.load(Location.parse(site / "run")))


def test_hourly_refreshes_find_items_that_training_never_saw(engine):
    fresh, later = hourly(engine), between(LOG, TRAINED, 72)
    stale = scored(engine, later)
    assert np.isin(later["item_id"], between(LOG, 0, TRAINED)["item_id"]).mean() < 0.3
    assert auc(fresh, "chance") > auc(fresh) > max(auc(stale) + 0.05, auc(fresh, "chance") - 0.07)
    assert auc(fresh, "score_shared", "shared") > auc(fresh, "score", "shared")
    assert calibration(fresh) == pytest.approx(1, abs=0.1)
    assert calibration(fresh, "score_shared", "shared") == pytest.approx(1, abs=0.25)
    assert calibration(stale) == pytest.approx(1, abs=0.35)  # seeds give 1.0 to 1.3


def test_clicks_alone_are_enough_of_a_log_and_few_negatives_enough_samples(tmp_path):
    clicks = LOG.filter(pc.field("label") == 1).select(["user_id", "item_id", "timestamp"])
    is_kept = LOG["label"].to_numpy() | (np.random.default_rng(0).random(len(LOG)) < 0.25)
    flags = {"events": clicks, "negative_rate": 0.25, "scored_every": "1h"}
    fresh = hourly(
        fit(tmp_path / "run", LOG.filter(is_kept == 1), {"model": SMALL}, **flags), clicks
    )
    assert auc(fresh) > 0.65
    # Uncorrected it would be 2.5. In so young a log everybody's count of clicks is still growing.
    assert calibration(fresh) == pytest.approx(1, abs=0.25)

    flags = write(tmp_path / "tables", histories=LOG, candidates=between(LOG, 60, 61))
    assert "a log of clicks" in refusal(
        "predict", tmp_path / "run", **flags, output=tmp_path / "x.parquet"
    )
    again = write(tmp_path / "tables", events=clicks, samples=LOG) | {"init": tmp_path / "run"}
    assert "--negative-rate" in refusal("train", **again, output=tmp_path / "next")


def test_sampled_impressions_alone_give_true_probabilities_from_any_later_log(tmp_path):
    is_kept = LOG["label"].to_numpy() | (np.random.default_rng(0).random(len(LOG)) < 0.1)
    sampled, clicks = LOG.filter(is_kept == 1), LOG.filter(pc.field("label") == 1)
    engine = fit(tmp_path / "run", sampled, CONFIG, negative_rate=0.1)
    fresh = hourly(engine)
    assert auc(fresh) > 0.64
    assert calibration(fresh) == pytest.approx(1, abs=0.15)  # 0.55 if it counts the sampled log

    dien_batch.export(tmp_path / "run", bundle := tmp_path / "bundle")
    rows = between(LOG, 60, 61)
    for log in (LOG, sampled, clicks.drop_columns("label")):
        dien_batch.refresh(bundle, tmp_path / "new", events=log, as_of=at(60), overwrite=True)
        scorer = Scorer(tmp_path / "new", engine="onnxruntime")
        scores = scorer.score(rows, log, options=Options(as_of=at(60))).scored["score"]
        np.testing.assert_allclose(scores, between(fresh, 60, 61)["score"], atol=1e-5)
    judged = {"as_of": at(TRAINED), "until": at(52), "negative_rate": 0.1}
    assert dien_batch.backtest(bundle, samples=sampled, **judged)["trusted"]


def test_the_unsampled_log_gives_rates_but_its_dropped_negatives_are_no_examples(tmp_path):
    is_kept = LOG["label"].to_numpy() | (np.random.default_rng(0).random(len(LOG)) < 0.1)
    paths = write(tmp_path, events=LOG, samples=between(LOG.filter(is_kept == 1), 4, 72))
    config = choose_settings(TrainOptions(**paths, negative_rate=0.1), {}, None)
    data = read_dataset(paths, config)
    assert data.encoders.event_columns == ["label"]
    maker = ExampleMaker(Sampler(data, 512, "cpu"), data.counts_at_end, 0.1)
    assert 0 < maker.other_events <= len(between(LOG, 0, 4.1))


@pytest.mark.parametrize(("clicked", "actions"), [("view", (0, 1)), ("click", (1, 3))])
def test_a_warm_start_counts_an_action_that_is_new(clicked, actions, tmp_path):
    log = replace(LOG[::10], action=[np.where(LOG[::10]["label"], clicked, "view")])
    features = {"event": ["action"], "context": []}
    earlier = lively_run(write(tmp_path, events=log, samples=log), "clicks", features)
    today = replace(log, action=[np.where(log["shared"], "buy", log["action"])])
    sources = Sources.open(earlier.config, today, None, None, log)
    data = Dataset.read(sources, earlier.config, Clock(), LabelledClicks.split, earlier)
    assert (len(earlier.encoders.spec.actions), len(data.encoders.spec.actions)) == actions

    # The old signals keep their weights, so on the old log it starts with the old scores.
    model = build_model(earlier.config.model, data.catalog, data.encoders).eval()
    copy_weights(earlier, model, data)
    old = Dataset.read(
        Sources.open(earlier.config, log, None, None, log),
        earlier.config,
        Clock(),
        LabelledClicks.split,
        warm := changed(earlier, encoders=data.encoders, model=model),
    )
    warm, rows = changed(warm, statistics=old.counts_at_end), log[:100].drop_columns("timestamp")
    before, after = (scored(TorchEngine(run), rows, log)["score"] for run in (earlier, warm))
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_a_running_figure_is_no_item_feature(tmp_path):
    samples = write(tmp_path, samples=LOG[:2000])["samples"]
    with pytest.raises(dien_batch.DienError, match="List it as `context`"):
        fit(tmp_path / "run", samples, {"features": {"item": ["chance"]}})


def test_a_stray_time_does_not_hold_up_later_refreshes(site, tmp_path):
    stray = replace(LOG[-1:], timestamp=[np.array([START + 500 * HOUR])])
    for hours, source in [(60, site / "bundle"), (72, tmp_path / "60")]:
        events = pa.concat_tables([between(LOG, 0, hours), stray])
        added = dien_batch.refresh(source, tmp_path / str(hours), events=events)
        assert added == len(between(LOG, hours - 12, hours))


@pytest.mark.parametrize("as_of", [at(100), None])
def test_events_that_reach_the_log_after_a_refresh_count_in_the_next(as_of, site, tmp_path):
    bundle, lagging = site / "bundle", tmp_path / "lagging"
    late = {"as_of": at(100), "max_stale_days": 2}
    dien_batch.refresh(bundle, lagging, events=between(LOG, 0, 55), **late)
    added = dien_batch.refresh(lagging, tmp_path / "whole", events=LOG, **late | {"as_of": as_of})
    assert added == len(between(LOG, 55, 72))
    dien_batch.refresh(bundle, tmp_path / "once", events=LOG, **late)
    whole, once = (
        Bundle.load(Location.parse(tmp_path / x)).retriever.statistics.counters
        for x in ("whole", "once")
    )
    np.testing.assert_allclose(whole.read(once.items.ids).counts, once.counts, 1e-5, 1e-6)


def test_events_that_reach_the_log_out_of_order_count_too(site, tmp_path):
    is_late = (np.arange(len(LOG)) % 7 == 0) & (LOG["timestamp"].to_numpy() > START + 48 * HOUR)
    dien_batch.refresh(site / "bundle", tmp_path / "a", events=LOG.filter(~is_late), as_of=at(72))
    for source, output, added in [("a", "b", is_late.sum()), ("b", "c", 0)]:
        flags = {"events": between(LOG, 24, 72), "as_of": at(72)}
        assert dien_batch.refresh(tmp_path / source, tmp_path / output, **flags) == added


def test_training_meets_the_signals_that_a_refreshed_job_has(tmp_path):
    features = {"event": ["label", "shared"]}
    config = CLICK_DEFAULT.updated(CONFIG | {"features": features}, "the test")
    data = read_dataset(write(tmp_path, events=LOG, samples=LOG, items=ITEMS), config)
    task = choose_task(config, has_labels=True)(data, config, "cpu")
    maker, start = (
        ExampleMaker(task.sampler, data.counts_at_end, 1),
        (START + 30 * HOUR).astype(int) / 1000,
    )
    rows = maker.with_signals(maker.on_schedule(np.flatnonzero(data.rows.as_of == start))).rows
    assert len(rows) == len(between(LOG, 30, 31))
    assert (rows.events["time"][rows.ends - 1] < start)[rows.lengths > 0].all()

    log = Log.for_model(data.histories, data.encoders, Scratch())
    statistics = ItemStatistics.empty(data.catalog.items).at(log, start)
    in_a_job = with_signals(rows, data.histories, statistics, data.encoders)
    np.testing.assert_allclose(rows.signals, in_a_job.signals, atol=1e-4)


def test_validation_is_the_latest_time_whatever_the_seed(tmp_path):
    paths = write(tmp_path, events=LOG, samples=LOG)
    first, second = (
        read_dataset(paths, CLICK_DEFAULT.updated({"training": {"seed": seed}}, "the test"))
        for seed in (0, 1)
    )
    times = first.samples.times.floats()
    assert times[first.training].max() < times[first.validation].min()
    assert first.validation.tolist() == second.validation.tolist()

    at_once = replace(LOG, timestamp=[np.full(len(LOG), START + 100 * HOUR)])
    data = read_dataset(write(tmp_path, events=LOG, samples=at_once), CLICK_DEFAULT)
    assert 0.1 < len(data.validation) / len(LOG) < 0.2
    assert not np.isin(data.samples.users[data.validation], data.samples.users[data.training]).any()


@settings(max_examples=4)
@given(st.floats(TRAINED, 60), st.floats(60, 71))
def test_later_events_change_no_score_and_two_refreshes_equal_one(
    site, tmp_path_factory, first, cut
):
    folder, bundle = tmp_path_factory.mktemp("refreshed"), site / "bundle"
    past = LOG.filter(LOG["timestamp"].to_numpy() < np.datetime64(at(cut)))
    dien_batch.refresh(bundle, folder / "once", events=LOG, as_of=at(cut))
    dien_batch.refresh(bundle, folder / "twice", events=past, as_of=at(first))
    dien_batch.refresh(
        folder / "twice", folder / "twice", events=past, as_of=at(cut), overwrite=True
    )

    def scores(where, events):
        scorer, options = Scorer(where, engine="onnxruntime"), Options(as_of=at(cut))
        return (
            scorer.score(between(LOG, cut, cut + 1), events, options=options)
            .scored["score"]
            .to_numpy()
        )

    np.testing.assert_allclose(
        scores(folder / "twice", past), once := scores(folder / "once", LOG), atol=1e-6
    )
    assert np.abs(scores(bundle, LOG) - once).max() > 0.1


def test_a_row_from_before_the_watermark_is_scored_without_the_counters(site, tmp_path):
    paths = write(tmp_path, histories=LOG, candidates=between(LOG, 58, 62))
    cli("refresh", site / "bundle", events=paths["histories"], as_of=at(60), output=tmp_path / "a")
    cli("refresh", site / "bundle", events=paths["histories"], output=tmp_path / "b")
    cli("score", **paths, model=tmp_path / "a", output=tmp_path / "out")
    cli("predict", tmp_path / "b", **paths, output=tmp_path / "b.parquet")
    a, b = (between(pq.read_table(tmp_path / x), 0, 60) for x in ("out", "b.parquet"))
    assert summary(tmp_path / "out")["counts"]["rows_without_counters"] == len(a) > 0
    assert summary(tmp_path / "out")["engine"] == "fused"
    for name in ("score", "score_shared"):
        np.testing.assert_allclose(np.sort(a[name]), np.sort(b[name]), atol=1e-6)


@pytest.mark.parametrize(
    ("events", "as_of", "cause"),
    [
        (LOG, at(40), "cannot be taken back"),
        (LOG, at(5000), "--max-stale-days"),
        (replace(LOG, item_id=pc.add(LOG["item_id"], 1000)), None, "Spell ids"),
        (
            replace(LOG, label=[np.where(LOG["label"], "yes", "no")]),
            None,
            "'label' are missing or unknown",
        ),
        (replace(LOG, timestamp=pa.nulls(len(LOG), pa.timestamp("ms"))), None, "were skipped"),
        (LOG.drop_columns("shared"), None, "lacks the feature 'shared'"),
        (
            between(replace(LOG, timestamp=[LOG["timestamp"].to_numpy() + 24 * HOUR]), 80, 96),
            None,
            "never count",
        ),
        (LOG.filter(pc.field("label") == 1), None, "every kind of event"),
    ],
    ids=[
        "earlier",
        "stale",
        "other ids",
        "other actions",
        "no times",
        "no action",
        "gap",
        "clicks",
    ],
)
def test_a_refresh_that_would_spoil_the_counts_is_refused(events, as_of, cause, site, tmp_path):
    flags = {**write(tmp_path, events=events), "as_of": as_of, "output": tmp_path / "new"}
    assert cause in refusal("refresh", site / "bundle", **flags)
    assert not (tmp_path / "new").exists()


def test_a_refresh_moves_a_next_item_models_popularity(rich, tmp_path):
    events = pq.read_table(rich["events"])
    rush = replace(
        events,
        item_id=[np.full(len(events), 7)],
        timestamp=[events["timestamp"].to_numpy() + 300 * HOUR],
    )
    added = dien_batch.refresh(
        rich["bundle"], tmp_path / "new", events=pa.concat_tables([events, rush])
    )
    days = rush["timestamp"].to_numpy().astype("datetime64[D]").astype(int)
    repeats = np.unique(rush["user_id"].to_numpy() * 10**6 + days, return_counts=True)[1]
    cap = Bundle.load(Location.parse(rich["bundle"])).encoders.spec.recipe.daily_repeats
    assert added == repeats.clip(max=cap).sum() < len(events)
    before, after = (
        Bundle.load(Location.parse(bundle)).retriever.statistics
        for bundle in (rich["bundle"], tmp_path / "new")
    )
    item = after.catalog.encode(pa.array(["7"], pa.large_binary()))[0]
    assert before.by_popularity[0] != item == after.by_popularity[0]
    assert after.counts[item] == before.counts[item] + added
    old = ROOT / "tests/formats/2/bundle"
    assert "no counters" in refusal("refresh", old, events=rich["events"], output=tmp_path / "x")


def test_a_model_of_lists_does_not_take_impressions_for_clicks(rich, tmp_path):
    events = pq.read_table(rich["events"])
    shown = write(tmp_path, histories=replace(events, label=[np.arange(len(events)) % 2]))
    flags = {"top_k": 3, "output": tmp_path / "lists.parquet"}
    assert "Keep only the clicks" in refusal("predict", rich["bundle"], **shown, **flags)


@pytest.mark.parametrize(("user", "hour"), [(3, 50), (4, 20), (5, None), (999, 50)])
def test_the_example_gives_the_jobs_scores(user, hour, site):
    example = runpy.run_path(str(ROOT / "export" / "score_bundle.py"))
    # One event of each page, so that times alone give their order.
    own = between(LOG[::5], 0, hour or 72).filter(pc.field("user_id") == user)
    items = [*own["item_id"].to_pylist()[-2:], 90, 95, 100, 5000]
    history = example["History"](
        list(map(str, own["item_id"].to_pylist())),
        (own["timestamp"].cast(pa.int64()).to_numpy() / 1000).tolist(),
        {name: [str(int(x)) for x in own[name].to_pylist()] for name in ("label", "shared")},
        hour and (START + hour * HOUR).astype(int) / 1000,
    )
    actual = example["score"](site / "bundle", history, list(map(str, items)), {}, "probabilities")
    rows = pa.table({"user_id": [user] * len(items), "item_id": items})
    expected = scored(Scorer(site / "bundle")._engine, rows, own, as_of=hour and at(hour))
    np.testing.assert_allclose(actual.T, [expected["score"], expected["score_shared"]], atol=1e-5)
    with pytest.raises(SystemExit, match="--feature"):
        example["score"](site / "bundle", history, ["1"], {"contry": "FR"})


def test_the_manifest_names_the_task_and_the_signals(site):
    manifest = json.loads((site / "bundle" / "manifest.json").read_text())
    assert (manifest["task"], manifest["scored_every"]) == ("click", 3600)
    assert manifest["signals"]["item_rates"] == 8 * 2
    assert sum(manifest["signals"].values()) == manifest["inputs"]["signals"][2]


def test_rare_clicks_are_calibrated_too(tmp_path):
    past = between(LOG, 0, TRAINED)
    samples = replace(past, label=[np.isin(np.arange(len(past)), [10, 4000, 9000])])
    engine = fit(tmp_path, samples, {"model": SMALL}, events=past.drop_columns("label"))
    assert calibration(scored(engine, samples)) == pytest.approx(1, abs=0.6)


def test_lists_without_times_train_with_ignore_time(tmp_path):
    rng = np.random.default_rng(0)
    lists = {
        "user_id": np.arange(300),
        "history": [rng.integers(30, size=4).tolist() for _ in range(300)],
    }
    flags = write(tmp_path, events=lists, samples=LOG[:2000]) | {"output": tmp_path / "run"}
    assert "--ignore-time" in refusal("train", **flags)
    engine = fit(
        flags["output"], LOG[:2000], {"model": SMALL}, events=flags["events"], ignore_time=True
    )
    assert auc(scored(engine, LOG[:2000], pa.table(lists), ignore_time=True)) > 0.6


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"samples": True, "scored_every": "daily"}, "Write it as"),
        ({"samples": True, "scored_every": "1000w"}, "shorter --scored-every"),
        ({"samples": True, "negative_rate": 0}, "negative_rate"),
        ({"samples": True, "ignore_time": True}, "its own label"),
        ({"events": True, "negative_rate": 0.5}, "--samples"),
        ({}, "Give --events"),
    ],
)
def test_flags_that_cannot_be_used_are_explained(flags, cause, tmp_path):
    file = write(tmp_path, log=LOG[:3000])["log"]
    flags = flags | {name: file for name in ("events", "samples") if name in flags}
    assert cause in refusal("train", **flags, output=tmp_path / "run")
