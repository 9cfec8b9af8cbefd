"""The size of a next-item network follows the log, unless the user states it."""

import json

import pyarrow as pa
import pytest

import dien_batch
from dien_batch import Options, Scorer
from dien_batch._config import PRESETS, settings_of_size
from dien_batch.training._settings import size_for

from helpers import (
    lively_run,
    refusal,
    store,
)
from quick import limit_ranker


def test_the_size_follows_the_events_in_all_and_for_each_item():
    assert size_for(events=20_000, items=30) == size_for(events=1_000_000, items=60_000) == 1
    assert size_for(events=500_000, items=3_000) == 1.5
    assert size_for(events=1_000_000, items=3_400) == size_for(events=10**9, items=3_400) == 2
    assert PRESETS["default"].updated(settings_of_size(1), "the test") == PRESETS["default"]


def test_what_is_stated_wins_over_the_size_and_a_warm_start_keeps_both(
    paths, tmp_path, quick_training, monkeypatch
):
    limit_ranker(monkeypatch, 5, linear_steps=5)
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
