"""Explanations: which items of a history they name, and what they credit."""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dien_batch import Options
from dien_batch._storage import Location
from dien_batch.runs import Run, TorchEngine
from dien_batch.scoring import Cohort, Scores

from helpers import MAX_HISTORY, cli, lively_run, write
from numpy_dien import NumpyDIEN


@pytest.mark.parametrize("top_k", [None, 2])
def test_explanations_are_the_distinct_items_with_most_attention(
    top_k, job, plain_model, tmp_path, many_buckets
):
    lists = {1: [3, 999, 5, 7, 9, 11, 2, 5, 6, 2], 2: [4, 999, 4], 3: []}
    candidates = {"user_id": [1, 1, 1, 2, 3], "item_id": [5, 6, 7, 5, 5]}
    job |= write(
        tmp_path,
        candidates=candidates,
        histories={"user_id": list(lists), "history": list(lists.values())},
    )
    cli("score", **job, explain=3, top_k=top_k)

    run = Run.load(Location.parse(plain_model / "run"))
    index = {int(item): i for i, item in enumerate(run.catalog.items.ids.to_pylist(), start=1)}
    rows = pq.read_table(job["output"]).to_pylist()
    assert len(rows) == (4 if top_k else 5)
    for row in rows:
        items = lists[row["user_id"]][-MAX_HISTORY:]
        history = np.array([[index.get(item, 0) for item in items]], int)
        truth = NumpyDIEN(run).grid(history, [len(items)], np.array([[index[row["item_id"]]]]))
        summed = Counter()
        for item, weight in zip(items, truth["attention"][0, 0], strict=True):
            summed[item] += weight
        assert row["score"] == pytest.approx(truth["scores"][0, 0], abs=1e-5)
        assert row["explanation"] == [
            {"item_id": item, "weight": pytest.approx(weight, abs=1e-5), "reason": "attention"}
            for item, weight in summed.most_common(3)
        ]


def test_an_item_comes_with_its_latest_event_before_the_cut_off(rich, tmp_path, many_buckets):
    flags = {"histories": rich["events"], "as_of": "2024-01-09", "top_k": 3, "explain": 1000}
    cli("score", model=rich["bundle"], **flags, output=tmp_path)
    events = pq.read_table(rich["events"]).sort_by("timestamp").to_pylist()
    past = (event for event in events if event["timestamp"].day < 9)
    latest = {(event.pop("user_id"), event["item_id"]): event for event in past}
    rows = [row for row in pq.read_table(tmp_path).to_pylist() if row["explanation"]]
    assert len(rows) > 50
    for row in rows:
        assert sum(entry.pop("weight") for entry in row["explanation"]) == pytest.approx(
            1, abs=1e-5
        )
        for entry in (entry for entry in row["explanation"] if entry["item_id"] is not None):
            assert entry == latest[row["user_id"], entry["item_id"]] | {"reason": entry["reason"]}


def explained(run, signal, candidates, history):
    """By a model in which only popularity and one signal count."""
    model = copy.deepcopy(run.model)
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    model.blend.center.zero_(), model.blend.scale.fill_(1)
    torch.nn.init.constant_(
        model.blend.linear.weight[0, 2 + run.encoders.signal_columns.index(signal)], 3
    )
    engine, histories = (
        TorchEngine(replace(run, model=model)),
        pa.table({"user_id": [1], "history": [history]}),
    )
    cohort = Cohort(run.encoders, Options(explain=5), histories, None)
    given = pa.table({"user_id": [1] * len(candidates), "item_id": candidates})
    return Scores.collect(engine, cohort, [given]).scored["explanation"].to_pylist()


def test_attention_gets_no_credit_for_what_the_counts_did(aisles):
    run = Run.load(Location.parse(aisles["run"]))
    ids = np.array([-1, *map(int, run.catalog.items.ids.to_pylist())])
    pairs, popular = run.statistics.covisitation, run.statistics.by_popularity[0]
    sources = pairs[:, [popular]].toarray()[:, 0]
    related, unrelated = ids[sources.argmax()], ids[1 + sources[1:].argmin()]

    best, history = ids[popular], [related, unrelated]
    assert explained(run, "covisitation", [best], history) == [
        [{"item_id": related, "weight": 1, "reason": "covisitation"}]
    ]
    assert explained(run, "seen", [best, related], history) == [
        [{"item_id": None, "weight": 1, "reason": "popular"}],
        [{"item_id": related, "weight": 1, "reason": "seen"}],
    ]


def test_an_item_is_called_popular_or_trending_only_if_it_is(aisles):
    run = Run.load(Location.parse(aisles["run"]))
    counts = np.append(0, np.arange(1200, 0, -1)).astype(np.float32)
    recent = np.where(np.arange(1201) == 900, 1000, counts)
    run = replace(run, statistics=replace(run.statistics, counts=counts, recent_counts=recent))
    items = [int(item) for item in run.catalog.items.decode(np.array([1, 900, 500, 7])).to_pylist()]

    def reasons(history):
        rows = explained(run, "seen", items[:3], pa.scalar(history, pa.list_(pa.int64())))
        return [[entry["reason"] for entry in row] for row in rows]

    assert reasons(items[3:]) == [["popular"], ["trending"], ["attention"]]
    assert reasons([]) == [["popular"], ["trending"], []]


def test_an_event_feature_may_be_named_like_a_field(rich, tmp_path):
    events = pq.read_table(rich["events"]).rename_columns({"dwell": "weight"})
    run = lively_run(write(tmp_path, events=events), features={"event": ["weight"]})
    cohort = Cohort(run.encoders, Options(top_k=1, explain=1), events, None)
    schema = Scores.collect(TorchEngine(run), cohort, None).scored.schema
    names = [field.name for field in schema.field("explanation").type.value_type]
    assert names == ["item_id", "weight", "reason", "event_weight", "timestamp"]
