"""The size of a model of lists, and an extractor that reads more events than the AUGRU does."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch

import dien_batch
from dien_batch import Options, Scorer
from dien_batch._config import PRESETS, settings_of_size
from dien_batch.training._settings import size_for
from dien_batch.training.next_item import _loss
from dien_batch.training.next_item._task import NextItem

from helpers import lively_run, read_dataset, refusal, store, write


def test_the_size_follows_the_events_in_all_and_for_each_item():
    assert size_for(events=20_000, items=30) == size_for(events=1_000_000, items=60_000) == 1
    assert size_for(events=500_000, items=3_000) == 1.5
    assert size_for(events=1_000_000, items=3_400) == size_for(events=10**9, items=3_400) == 2
    assert PRESETS["default"].updated(settings_of_size(1), "the test") == PRESETS["default"]


def test_what_is_stated_wins_over_the_size_and_a_warm_start_keeps_both(
    paths, tmp_path, quick_training
):
    first, second, stated = tmp_path / "first", tmp_path / "second", {"model": {"dropout": 0.1}}
    dien_batch.train(paths["events"], first, size=0.25, config=stated, epochs=1)
    dien_batch.train(paths["events"], second, init=first)
    for run in (first, second):
        model = json.loads((run / "run.json").read_text())["config"]["model"]
        assert (model["embedding_size"], model["extractor_width"], model["dropout"]) == (16, 8, 0.1)
    for other in ({"init": first}, {"samples": paths["samples"]}, {"preset": "paper"}):
        flags = {"events": paths["events"], "size": 2, "output": tmp_path / "x", **other}
        assert "--size is for" in refusal("train", **flags)


def test_older_events_reach_the_score_and_only_the_latest_explain_it(paths, tmp_path):
    tables = {"events": paths["events"]}
    store(lively_run(tables, evolution_steps=2, extractor_width=6, max_history=5), tmp_path)
    histories = pa.table({"user_id": [1, 2, 3], "history": [[1, 2, 3, 4], [5, 6, 3, 4], [7]]})
    pairs = pa.table({"user_id": [1, 2, 3], "item_id": [9, 9, 9]})
    scored = Scorer(tmp_path / "bundle").score(pairs, histories, options=Options(explain=5)).scored
    assert abs(scored["score"][0].as_py() - scored["score"][1].as_py()) > 1e-4
    for entries, latest in zip(
        scored["explanation"].to_pylist(), [{3, 4}, {3, 4}, {7}], strict=True
    ):
        assert {entry["item_id"] for entry in entries} == latest
        assert sum(entry["weight"] for entry in entries) == pytest.approx(1)


def test_a_new_item_competes_with_none_that_its_user_had_however_long_ago(tmp_path):
    """Each user takes the items in order, so each had exactly those below the target."""
    user, item = np.divmod(np.arange(40 * 20), 20)
    paths = write(tmp_path, events={"user_id": user, "item_id": item, "timestamp": item})
    config = PRESETS["default"].updated({"model": {"max_history": 4}}, "the test")
    task = NextItem(data := read_dataset(paths, config), config, "cpu")
    for batch in task.batches(np.random.default_rng(0)):
        ids = data.encoders.items.decode(batch.items.numpy()).cast("string").cast("int64")
        ids = ids.fill_null(99).to_numpy()
        for group in batch.groups:
            expected = ids[batch.negatives] <= ids[group.targets.numpy(), None]
            is_known = ids[group.targets.numpy()] < 99
            actual = np.zeros_like(expected)
            actual[tuple(group.excluded.numpy())] = True
            np.testing.assert_array_equal(actual[is_known], expected[is_known])


@torch.no_grad()
def test_whole_sequences_in_training_give_what_scoring_gives_for_each_target(paths, monkeypatch):
    run = lively_run({"events": paths["events"]}, "default", evolution_steps=3, embedding_size=8)
    task = NextItem(read_dataset({"events": paths["events"]}, run.config), run.config, "cpu")
    model, interests, features = run.model, [], []
    monkeypatch.setattr(_loss, "_HEAD_TARGETS", 10**6)
    batch = max(task.batches(np.random.default_rng(0)), key=lambda x: x.groups[-1].seen.max())
    model.interest.register_forward_hook(lambda *call: interests.append(call[2]))
    model.head.register_forward_pre_hook(lambda _, inputs: features.extend(inputs[0][:, 0]))
    task.loss(model, batch)

    assert batch.groups[-1].seen.max() > 4
    for group, interest in zip(batch.groups, list(interests), strict=True):
        at = group.sequence, group.moment
        history, target = batch.items[group.history[at[0]]], batch.items[group.targets, None]
        times = {"gaps": group.gaps[at[0]], "ages": group.ages[at]}
        scored = model.encode(history, group.seen[at], target, **times)
        torch.testing.assert_close(interest[at], model.ranker_features(scored)[0])
        for own in scored.features[group.seen[at] > 0, 0]:
            torch.testing.assert_close(features.pop(0), own)
