"""Training people can rely on: samples, repeatability, resuming, warm starts and the report."""

import dataclasses
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import dien_batch
from dien_batch._config import PRESETS
from dien_batch._storage import Location
from dien_batch.runs._run import Run
from dien_batch.tables import Clock
from dien_batch.training import Dataset, Sources, Trainer
from dien_batch.training._checkpoint import Checkpoint
from dien_batch.training._hardware import few_threads
from dien_batch.training.data._batches import Popularity, Sampler
from dien_batch.training.next_item import _ranking
from dien_batch.training.next_item._held_out import HeldOut
from dien_batch.training.next_item._task import NextItem

from helpers import (
    DAY,
    ITEMS,
    START,
    aisle_tables,
    cli,
    lively_run,
    read_dataset,
    refusal,
    replace,
    write,
)

SMALL = "[model]\nembedding_size = 4\nhead_sizes = [8]\nmax_history = 6\n"


@pytest.fixture
def training(paths, tmp_path, quick_training, monkeypatch):
    """The flags of a quick run, which skips the report's charts and hardly fits the ranker."""
    monkeypatch.setattr(_ranking, "_MOST_STEPS", 5)
    monkeypatch.setattr(_ranking, "_LINEAR_STEPS", 5)
    (tmp_path / "small.toml").write_text(SMALL)
    tables = {name: paths[name] for name in ("events", "items")}
    return {**tables, "config": tmp_path / "small.toml", "epochs": 2, "output": tmp_path / "run"}


def load(folder):
    return Run.load(Location.parse(folder))


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def test_a_seed_repeats_a_run_and_spares_the_callers_random_state(training, tmp_path):
    state = torch.get_rng_state()
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        cli("train", **{**training, "output": tmp_path / name}, seed=seed)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("labelled", [False, True])
def test_a_resumed_run_equals_one_that_never_stopped(
    labelled, training, paths, tmp_path, monkeypatch
):
    training |= {"epochs": 3, "samples": paths["samples"] if labelled else None}
    cli("train", **{**training, "output": tmp_path / "whole"})

    def save_and_stop(self, trainer, save=Checkpoint.save):
        save(self, trainer)
        raise OSError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_stop)
        assert "power cut" in refusal("train", **training)
    assert "changed" in refusal("train", **training, seed=9)
    assert "after epoch 1" in cli("train", **training).output
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert not (tmp_path / "run" / "checkpoint.pt").exists()
    assert "--overwrite" in refusal("train", **training)


def test_overwrite_goes_on_only_from_a_checkpoint_that_fits(training, tmp_path, monkeypatch):
    def kill(**flags):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(Run, "to_files", lambda *_: open(tmp_path))  # noqa: SIM115
            refusal("train", **flags)

    training |= {"preset": "paper", "epochs": 1}
    cli("train", **training | {"output": tmp_path / "init"})
    warm = training | {"init": tmp_path / "init"}
    kill(**warm)
    cli("train", **training | {"output": tmp_path / "init"}, seed=5, overwrite=True)
    assert "--init have changed" in refusal("train", **warm)
    assert "starts again" in cli("train", **warm, overwrite=True).output

    kill(**warm | {"epochs": 2})
    assert "past epoch 1" in refusal("train", **warm)
    assert "after epoch 2" in cli("train", **warm | {"epochs": 2}, overwrite=True).output
    kill(**warm)
    (tmp_path / "run" / "checkpoint.pt").write_bytes(
        b"cos\nmkdir\n(V%b\ntR." % bytes(tmp_path / "x")
    )
    assert "is damaged" in refusal("train", **warm)
    assert not (tmp_path / "x").exists()


def test_what_would_fail_after_training_is_refused_before_it(training, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", None)
    under_a_file = {"output": training["config"] / "run"}
    assert "Cannot write" in refusal("train", **training | under_a_file)


def test_a_warm_start_keeps_the_features_of_a_run_that_listed_none(paths, tmp_path):
    """As in the first releases, when every column of the samples was context."""
    earlier = lively_run(paths, features={"categorical": ["price"]})
    config = earlier.config.updated({"features": {"context": None, "categorical": []}}, "the test")
    dataclasses.replace(earlier, config=config).save(Location.parse(tmp_path / "old"))
    tables = {name: paths[name] for name in ("events", "items", "users", "samples")}
    shown = cli("train", **tables, init=tmp_path / "old", epochs=1, output=tmp_path / "new").output
    assert "price (category" in shown
    assert "Context features: device (category, 2 values), hour (number" in shown


def test_yesterdays_run_starts_todays_with_a_grown_vocabulary(training, shop, tmp_path):
    cli("train", **training)
    yesterday = load(tmp_path / "run")
    # The new ids sort among the old ones, so indices shift.
    events = replace(shop["events"], item_id=pc.add(shop["events"]["item_id"], 10))
    items = replace(shop["items"], item_id=pc.add(shop["items"]["item_id"], 10))
    (tmp_path / "still.toml").write_text("[training]\nlearning_rate = 1e-12\n")
    options = {"init": tmp_path / "run", "config": tmp_path / "still.toml", "epochs": 1}
    tables = write(tmp_path / "today", events=events, items=items)
    cli("train", **tables, **options, output=tmp_path / "next")

    today = load(tmp_path / "next")
    assert today.catalog.items.size == 1 + ITEMS + 10
    assert today.config.model == yesterday.config.model
    places = yesterday.catalog.fields[0].translation_to(today.catalog.fields[0])
    old, new = (run.model.items.fields.tables[0].weight for run in (yesterday, today))
    assert (places != np.arange(len(places))).any()
    torch.testing.assert_close(new[places], old)

    other = {**options, "output": tmp_path / "other"}
    assert "embedding_size" in refusal("train", **tables, **other, preset="paper")
    assert "same features" in refusal("train", events=tables["events"], **other)


@pytest.mark.parametrize("labelled", [False, True])
def test_until_trains_as_if_the_log_ended_there(labelled, training, shop, tmp_path):
    tables = {name: shop[name] for name in ("events", "samples")[: 1 + labelled]}
    cli("train", **training | write(tmp_path / "all", **tables), until="2024-01-09")
    cutoff = pa.scalar(START + 8 * DAY)
    cut = {name: t.filter(pc.less(t["timestamp"], cutoff)) for name, t in tables.items()}
    cli("train", **training | write(tmp_path / "cut", **cut) | {"output": tmp_path / "other"})
    assert weights(tmp_path / "run") == weights(tmp_path / "other")
    assert load(tmp_path / "run").latest_event.startswith("2024-01-08 00:00:00")


def test_an_until_that_cannot_be_used_is_explained(training, tmp_path):
    assert "Give a later time" in refusal("train", **training, until="2020-01-01")
    assert "--time-zone" in refusal("train", **training, until="2024-01-09T00:00Z")
    assert "--until" in refusal("train", **training, until="yesterday")
    lists = write(tmp_path, events={"user_id": [1], "history": [[1, 2, 3]]})
    assert "lists have no times" in refusal("train", **training | lists, until="2024-01-09")


def test_a_next_item_run_starts_one_on_labels(training, shop, tmp_path):
    cli("train", **training)
    paths = write(tmp_path, samples=shop["samples"].drop_columns(["device", "hour"]))
    cli(
        "train",
        **training | {"output": tmp_path / "next"},
        samples=paths["samples"],
        init=tmp_path / "run",
    )
    assert load(tmp_path / "next").config.model.auxiliary == "softmax"
    training["config"].write_text('[model]\nauxiliary = "next_item"')
    assert "events alone" in refusal("train", **training, samples=paths["samples"], overwrite=True)


def test_a_warm_start_is_validated_on_events_that_it_has_not_learned(tmp_path):
    paths = write(tmp_path, events=aisle_tables()["events"])
    config = PRESETS["default"]
    earlier = dataclasses.replace(lively_run(paths, "default"), latest_event="6")
    sources = Sources.open(config, paths["events"], None, None, None)
    data = Dataset.read(sources, config, Clock(), NextItem.split, earlier)
    assert data.samples.earlier[data.validation].tolist() == [7] * 500
    assert data.latest_event == "7"


def test_held_out_events_are_counted_only_after_validation(paths):
    data = read_dataset({"events": paths["events"]}, PRESETS["default"])
    assert HeldOut(data)._statistics.counts.sum() == len(data.training)
    assert data.statistics().counts.sum() == len(data.training) + len(data.validation)


def test_training_says_plainly_when_the_model_loses(tmp_path):
    """The paper's model leaves popularity out, and here there is nothing else to learn."""
    rng = np.random.default_rng(0)
    user, step = np.divmod(np.arange(3000), 5)
    events = {"user_id": user, "item_id": rng.zipf(1.3, len(user)) % 200, "timestamp": step}
    tables = write(tmp_path, events=events)
    output = cli("train", **tables, preset="paper", epochs=1, output=tmp_path / "run").output
    assert "The model loses to most popular" in output
    assert "The model loses to most popular" in (tmp_path / "run" / "report.html").read_text()


def test_a_loss_that_is_not_finite_stops_with_a_message(training, tmp_path):
    training["config"].write_text(SMALL + "[training]\nlearning_rate = 1e30\n")
    assert "Lower learning_rate" in refusal("train", **training)
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[model]\nembeding_size = 4", "Did you mean 'embedding_size'?"),
        ("[trainig]", "Did you mean 'training'?"),
        ("[model]\nevolution = 'lstm'", "model.evolution"),
        ("[model]\nmax_history = 5000", "less than or equal to 1000"),
        ("[features]\nitem = ['categroy']", "Did you mean 'category'?"),
        ("[features]\nnumeric = ['prize']", "Did you mean 'price'?"),
        ("[features]\nuser = ['age']", "Give --users"),
        ("[features]\nmin_count = 9999", "Lower it"),
        ("[model", "TOML"),
    ],
)
def test_a_fault_in_the_config_is_named(text, cause, training):
    training["config"].write_text(text)
    assert cause in refusal("train", **training)


def test_a_config_from_windows_names_columns(training, shop, tmp_path):
    events = shop["events"].rename_columns(["客户", "item_id", "timestamp"])
    text = SMALL + '[columns]\nuser_id = "客户"\n'
    training["config"].write_text(text, encoding="utf-8-sig", newline="\r\n")
    cli("train", **training | write(tmp_path, events=events))
    assert load(tmp_path / "run").config.columns.user_id == "客户"


def test_rare_items_share_the_unknown_id_and_keep_their_features(paths):
    config = PRESETS["paper"].updated({"features": {"min_count": 10}}, "the test")
    data = read_dataset({name: paths[name] for name in ("events", "items")}, config)
    ids, categories = data.catalog.codes[0][1:, 0], data.catalog.codes[1][1:, 0]
    assert 0 < (ids == 0).sum() < ITEMS
    assert ((ids == 0) == (data.counts[1:] < 10)).all()
    assert categories.all()


def test_a_held_out_item_may_be_too_rare_for_the_catalog(training, tmp_path):
    user, step = np.divmod(np.arange(300), 5)
    items = np.where((step == 4) & (user % 2 == 0), 100 + user, (user + step) % 7)
    events = write(tmp_path, events={"user_id": user, "item_id": items, "timestamp": step})
    training["config"].write_text(SMALL + "[features]\nmin_count = 2\n")
    cli("train", **training | events | {"items": None})
    assert len(load(tmp_path / "run").catalog.items.ids) == 7


@pytest.mark.parametrize("labelled", [False, True])
def test_no_future_event_reaches_a_sample(labelled, tmp_path):
    """An item's id is its day, so a history shows when its events happened."""
    rng = np.random.default_rng(0)
    user, day = np.nonzero(rng.random((20, 30)) < 0.5)
    order = rng.permutation(len(user))
    tables = {"events": {"user_id": user[order], "item_id": day[order]}}
    if labelled:
        shown = rng.integers([[22], [30], [2]], size=(3, 400))
        tables["samples"] = dict(zip(["user_id", "item_id", "label"], shown, strict=True))
    for table in tables.values():
        table["timestamp"] = START + DAY * table["item_id"]
    tables["items"] = {"item_id": np.arange(30), "category": np.arange(30) % 2}
    config = PRESETS["paper"].updated({"training": {"daily_repeats": 9}}, "the test")
    data = read_dataset(write(tmp_path, **tables), config)
    days = np.append(-1, data.catalog.items.ids.cast(pa.string()).cast(pa.int64()))
    users = np.append(-1, data.samples.user_ids.ids.cast(pa.string()).cast(pa.int64()))

    rows = np.arange(len(data.rows.items))
    assert len(rows) == (400 if labelled else len(user))
    inputs = Sampler(data, 64, "cpu").group(rows, 1, rng).inputs
    for row in rows:
        now, own = days[inputs["candidates"][row, 0]], day[user == users[data.samples.users[row]]]
        history = inputs["history"][row, : inputs["lengths"][row]].numpy()
        assert days[history].tolist() == own[own < now].tolist()

    owners, times = data.samples.users, days[data.rows.items]
    for row in data.validation:
        assert (times[data.training][owners[data.training] == owners[row]] < times[row]).all()


def test_negatives_follow_popularity_and_are_never_the_positive():
    drawn = Popularity(np.array([0, 10, 30, 0, 60])).other_than(
        np.full(20_000, 2), np.random.default_rng(0)
    )
    shares = np.bincount(drawn) / len(drawn)
    np.testing.assert_allclose(shares, [0, 1 / 7, 0, 0, 6 / 7], atol=0.01)
    assert shares[[0, 2, 3]].sum() == 0


@pytest.mark.parametrize(
    ("users", "items", "cause"),
    [([1, 2, 3], [1, 2, 3], "two usable events"), ([1] * 30, [5] * 30, "only one item")],
)
def test_a_log_with_nothing_to_learn_is_explained(users, items, cause, tmp_path):
    events = {"user_id": users, "item_id": items, "timestamp": np.arange(len(users))}
    assert cause in refusal("train", **write(tmp_path, events=events), output=tmp_path / "run")


def test_ratings_as_labels_are_refused(training, shop, tmp_path):
    samples = replace(shop["samples"], label=pc.multiply(shop["samples"]["label"], 5))
    assert "rating >= 4" in refusal("train", **training, **write(tmp_path, samples=samples))


def test_the_report_stands_alone_and_escapes_ids(shop, tmp_path):
    def hostile(column):
        return pc.binary_join_element_wise("<script>", column.cast(pa.string()), "")

    events = shop["events"]
    events = replace(events, user_id=hostile(events["user_id"]), item_id=hostile(events["item_id"]))
    items = {"item_id": hostile(shop["items"]["item_id"]), "<script>": ["<script>"] * ITEMS}
    tables = write(tmp_path, events=events, items=items)
    assert 0 < dien_batch.train(**tables, output=tmp_path / "run", epochs=1) < 1
    report = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "<script" not in report
    assert "&lt;script&gt;" in report
    assert report.count("<svg") == 6
    assert not re.search(r'(src|href)="[^#]', report)


@pytest.mark.parametrize(("variable", "threads"), [("", 1), ("3", 3)])
def test_training_takes_one_thread_unless_told(variable, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    torch.set_num_threads(3)
    try:
        with few_threads():
            assert torch.get_num_threads() == threads
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
