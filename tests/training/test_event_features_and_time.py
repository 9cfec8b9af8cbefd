"""Event features and time: that they are learned, and mean the same wherever they are read."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dien_batch
from dien_batch import DienError, Options
from dien_batch._storage import Location
from dien_batch.runs import Run, TorchEngine
from dien_batch.scoring import Cohort, Scores
from dien_batch.scoring.steps._given import read_candidates
from dien_batch.signals import with_signals
from dien_batch.tables import encode_inputs

from helpers import DAY, ITEMS, ROOT, START, cli, read_dataset, refusal, replace, write
from quick import limit_ranker

CUTOFF = START + 8 * DAY
SMALL = {"embedding_size": 16, "state_width": 16, "dropout": 0.3}


@pytest.fixture(autouse=True)
def _quick_ranker(quick_training, monkeypatch):
    limit_ranker(monkeypatch, 50, linear_steps=20)


@pytest.fixture(scope="module")
def events(rich):
    return pq.read_table(rich["events"])


@pytest.fixture(scope="module")
def lift(rich, shop):
    scorer = dien_batch.Scorer(rich["bundle"])

    def compute(histories, candidates=shop["candidates"], **options):
        options = Options(without_popularity=True, **options)
        return scorer.score(candidates, histories, options=options).scored["score"].to_numpy()

    return compute


def as_lists(events):
    in_order = events.sort_by("timestamp").group_by("user_id", use_threads=False)
    names = events.column_names[1:]
    lists = in_order.aggregate([(name, "list") for name in names])
    return lists.rename_columns({f"{name}_list": name for name in names})


def seconds(events, scale=1):
    times = events["timestamp"].cast(pa.timestamp("s")).cast(pa.int64())
    return replace(events, timestamp=pc.multiply(times, scale))


def share_of_last_items_found(folder, log, config, last_step):
    """Train on 500 users, and see whether each other user's last item is at the top."""
    paths = write(folder, events=log.filter(pc.field("user_id") < 500).drop_columns("step"))
    config = {**config, "model": SMALL | config.get("model", {})}
    config["training"] = {"learning_rate": 0.02, "averaging": 0, "scored_every": 0}
    dien_batch.train(paths["events"], folder / "run", config=config, epochs=3)
    engine, others = (
        TorchEngine(Run.load(Location.parse(folder / "run"))),
        pc.field("user_id") >= 500,
    )
    past = log.filter(others & (pc.field("step") < last_step))
    best = Scores.collect(engine, Cohort(engine.encoders, Options(top_k=1), past, None), None)
    truth = log.filter(others & (pc.field("step") == last_step))
    return len(truth.join(best.scored, ["user_id", "item_id"], join_type="left semi")) / len(truth)


def ring_log(**how):
    """On a ring of 12 items, a user moves on by 1 after a "quick" event, and by 5 after others."""
    rng = np.random.default_rng(0)
    quick = rng.random((700, 8)) < 0.5
    moves = np.where(quick, 1, 5)
    items = (rng.integers(12, size=(700, 1)) + moves.cumsum(axis=1) - moves) % 12
    user, step = np.divmod(np.arange(items.size), 8)
    columns = {name: tell(quick).ravel() for name, tell in how.items()}
    return pa.table(
        {"user_id": user, "item_id": items.ravel(), "timestamp": step, "step": step, **columns}
    )


def test_an_action_is_learned(tmp_path):
    log = ring_log(action=lambda quick: np.where(quick, "view", "buy"))
    assert share_of_last_items_found(tmp_path, log, {"features": {"event": ["action"]}}, 7) > 0.9
    assert share_of_last_items_found(tmp_path / "blind", log, {}, 7) < 0.7


def test_a_gap_is_learned(tmp_path):
    log = ring_log(timestamp=lambda quick: 10**9 + np.where(quick, 60, 90_000).cumsum(axis=1))
    assert share_of_last_items_found(tmp_path, log, {}, 7) > 0.8
    assert share_of_last_items_found(tmp_path / "blind", log, {"model": {"time": False}}, 7) < 0.7


def test_target_weights_make_purchases_count_for_more(tmp_path):
    """After item 0, three users in four view item 1, and the fourth buys item 2."""
    buys = np.arange(800) % 4 == 0
    log = {
        "user_id": np.arange(800).repeat(2),
        "item_id": np.column_stack([np.zeros(800, int), 1 + buys]).ravel(),
        "timestamp": np.tile([0, 1], 800),
        "action": np.where(np.column_stack([buys & False, buys]).ravel(), "buy", "view"),
    }
    paths = write(tmp_path, events=log, histories={"user_id": [1], "history": [[0]]})
    for weight, best in [(1, 1), (10, 2)]:
        config = {"model": SMALL, "training": {"target_weights": {"action": {"buy": weight}}}}
        run, output = tmp_path / f"run{weight}", tmp_path / f"{weight}.parquet"
        dien_batch.train(paths["events"], run, config=config, epochs=2)
        cli("predict", run, histories=paths["histories"], top_k=1, output=output)
        assert pq.read_table(output)["item_id"].to_pylist() == [best]

    config = {"training": {"target_weights": {"action": {"bye": 3}}}}
    with pytest.raises(DienError, match="Did you mean 'buy'"):
        dien_batch.train(paths["events"], tmp_path / "typo", config=config)


def test_training_says_which_columns_it_leaves_out(rich, tmp_path):
    shown = cli("train", events=rich["events"], epochs=1, output=tmp_path / "run").output
    assert "Not using action, dwell of the events table" in shown


def test_training_and_scoring_compute_the_same_inputs(rich, events):
    """Each event of the log, as a training sample and as a candidate at its own time."""
    run = Run.load(Location.parse(rich["run"]))
    data, in_order = read_dataset(rich, run.config), events.sort_by("timestamp")
    in_order = in_order.take(np.argsort(in_order["user_id"].to_numpy().astype(str), kind="stable"))
    cohort = Cohort(run.encoders, Options(), events, None)
    sides = (
        (data.rows, data.histories),
        (read_candidates(cohort, in_order)[0].rows, cohort.histories),
    )
    trained, scored = (
        encode_inputs(
            run.encoders.inputs,
            with_signals(rows, histories, run.statistics, run.encoders),
            np.arange(len(events))[:, None],
        )
        for rows, histories in sides
    )
    assert {"events", "gaps", "ages", "signals"} < set(trained)
    for name, values in trained.items():
        assert len(np.unique(values)) > 2
        np.testing.assert_array_equal(scored[name], values)


def test_actions_gaps_and_the_as_of_time_each_change_scores(lift, events):
    plain = lift(events, as_of="2024-01-14")
    spread = START + (events["timestamp"].to_numpy() - START) // 20 + 11 * DAY
    others = [
        lift(replace(events, action=pa.repeat("buy", len(events))), as_of="2024-01-14"),
        lift(replace(events, timestamp=[spread]), as_of="2024-01-14"),
        lift(events, as_of="2024-02-09"),
    ]
    assert all(np.abs(other - plain).max() > 0.01 for other in others)


def test_without_a_cut_off_the_date_only_tells_how_far_the_counts_are(rich, events, shop):
    run = Run.load(Location.parse(rich["run"]))

    def inputs(days):
        log = replace(events, timestamp=[events["timestamp"].to_numpy() - days * DAY])
        cohort = Cohort(run.encoders, Options(), log, None)
        rows = read_candidates(cohort, shop["candidates"])[0].rows
        rows = with_signals(rows, cohort.histories, run.statistics, run.encoders)
        return encode_inputs(run.encoders.inputs, rows, np.arange(len(rows))[:, None])

    now, earlier = inputs(0), inputs(365)
    differ = (np.abs(now.pop("signals") - earlier.pop("signals")) > 1e-5).any(axis=(0, 1))
    assert np.array(run.encoders.spec.signal_columns)[differ].tolist() == ["counts_distance"]
    np.testing.assert_equal(earlier, now)


@pytest.mark.parametrize("form", [lambda table: table, as_lists], ids=["rows", "lists"])
def test_no_event_at_or_after_the_cut_off_changes_a_score(form, lift, events, shop):
    past = events.filter(pc.field("timestamp") < CUTOFF)
    at_the_cut = replace(events[:60], timestamp=[np.full(60, CUTOFF)])
    expected, log = lift(past, as_of="2024-01-09"), form(pa.concat_tables([events, at_the_cut]))
    np.testing.assert_allclose(lift(log, as_of="2024-01-09"), expected, atol=1e-6)
    timed = replace(shop["candidates"], timestamp=[np.full(len(expected), CUTOFF)])
    np.testing.assert_allclose(lift(log, timed), expected, atol=1e-6)


def test_parallel_lists_must_be_equally_long(lift):
    lists = {"user_id": [7], "history": [[1, 2]], "action": [["buy"]], "dwell": [[0.5, 0.5]]}
    with pytest.raises(DienError, match="'history' and 'action' of user '7' differ in length"):
        lift(lists)


def test_a_missing_event_feature_is_named(rich, job):
    assert "lacks the feature 'action'" in refusal("score", **{**job, "model": rich["bundle"]})


def test_plain_numbers_mean_what_dates_do_and_another_unit_is_caught(lift, events):
    np.testing.assert_allclose(lift(seconds(events)), lift(events), atol=1e-6)
    with pytest.raises(DienError, match="State its unit with --time-unit"):
        lift(seconds(events, 1000))
    np.testing.assert_allclose(lift(seconds(events, 1000), time_unit="ms"), lift(events), atol=1e-6)


def test_a_model_of_counted_steps_refuses_dates(aisles, events):
    with pytest.raises(DienError, match="trained on times that are plain numbers"):
        dien_batch.Scorer(aisles["bundle"]).score(events, events, options=Options(ignore_time=True))


@pytest.mark.parametrize("known", ["nothing", "times", "times and as-of"])
def test_the_example_computes_time_and_events_as_the_package_does(known, rich, lift, events):
    own = seconds(events.sort_by("timestamp")[::6])
    own = replace(own, user_id=[[1] * len(own)], item_id=[np.arange(len(own)) % 7 % 2 * 4])
    items, as_of = [0, 4, 9, ITEMS + 5], None
    command = [sys.executable, ROOT / "export" / "score_bundle.py", rich["bundle"]]
    command += ["--history", *own["item_id"], "--candidates", *items, "--without-popularity"]
    for name in ("action", "dwell"):
        command += ["--event", f"{name}={','.join(map(str, own[name].to_pylist()))}"]
    histories = as_lists(own)
    if known == "nothing":
        histories = histories.drop_columns("timestamp")
    else:
        command += ["--times", *own["timestamp"]]
    if known == "times and as-of":
        as_of = own["timestamp"][-1].as_py() + 200_000
        command += ["--as-of", as_of]
    lines = subprocess.check_output(list(map(str, command)), text=True).splitlines()
    expected = lift(histories, {"user_id": [1] * 4, "item_id": items}, as_of=as_of)
    np.testing.assert_allclose([float(line.split()[1]) for line in lines], expected, rtol=1e-4)
