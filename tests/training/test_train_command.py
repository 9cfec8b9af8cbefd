"""What `train` refuses, what it says, and what its report holds."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import dien_batch
from dien_batch._storage import Location
from dien_batch.runs._run import Run
from dien_batch.training import Trainer
from dien_batch.training._hardware import few_threads

from helpers import (
    DAY,
    ITEMS,
    START,
    cli,
    refusal,
    replace,
    write,
)
from quick import limit_ranker


def load(folder):
    return Run.load(Location.parse(folder))


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def test_what_would_fail_after_training_is_refused_before_it(training, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", None)
    under_a_file = {"output": training["config"] / "run"}
    assert "Cannot write" in refusal("train", **training | under_a_file)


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
    training["config"].write_text(
        training["config"].read_text() + "[training]\nlearning_rate = 1e30\n"
    )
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
    text = training["config"].read_text() + '[columns]\nuser_id = "客户"\n'
    training["config"].write_text(text, encoding="utf-8-sig", newline="\r\n")
    cli("train", **training | write(tmp_path, events=events))
    assert load(tmp_path / "run").config.columns.user_id == "客户"


def test_a_held_out_item_may_be_too_rare_for_the_catalog(training, tmp_path):
    user, step = np.divmod(np.arange(300), 5)
    items = np.where((step == 4) & (user % 2 == 0), 100 + user, (user + step) % 7)
    events = write(tmp_path, events={"user_id": user, "item_id": items, "timestamp": step})
    training["config"].write_text(training["config"].read_text() + "[features]\nmin_count = 2\n")
    cli("train", **training | events | {"items": None})
    assert len(load(tmp_path / "run").catalog.items.ids) == 7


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


def test_the_report_stands_alone_and_escapes_ids(shop, tmp_path, monkeypatch):
    limit_ranker(monkeypatch, 5, linear_steps=5)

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
