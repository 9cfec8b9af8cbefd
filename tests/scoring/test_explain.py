"""Explanations: which items of a history they name, and what they credit."""

import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import sparse

from dien_batch import Options
from dien_batch._storage import Location
from dien_batch.runs import Run, TorchEngine
from dien_batch.scoring import Cohort, Scores

from helpers import MAX_HISTORY, START, cli, lively_run, write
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


def explained(run, signal, candidates, history, weight=3, **options):
    """By a model in which only one signal counts."""
    model = copy.deepcopy(run.model)
    for weights in model.parameters():
        torch.nn.init.zeros_(weights)
    ranker = model.ranker
    ranker.center.zero_(), ranker.scale.fill_(1), ranker.low.fill_(-99), ranker.high.fill_(99)
    last_column = max(i for i, name in enumerate(ranker.names) if name == signal)
    torch.nn.init.constant_(ranker.linear.weight[0, last_column], weight)
    histories = pa.table({"user_id": [1], "history": pa.array([history], pa.list_(pa.int64()))})
    cohort = Cohort(run.encoders, Options(explain=5, **options), histories, None)
    given = pa.table({"user_id": [1] * len(candidates), "item_id": candidates})
    scores = Scores.collect(TorchEngine(replace(run, model=model)), cohort, [given])
    return scores.scored["explanation"].to_pylist()


def reasons(*args, **options):
    return [[entry["reason"] for entry in row] for row in explained(*args, **options)]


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


def test_an_item_is_explained_as_seen_only_if_having_seen_it_raises_the_score(aisles):
    run = Run.load(Location.parse(aisles["run"]))
    item = int(run.catalog.items.ids[0].as_py())
    assert reasons(run, "times_seen", [item], [item]) == [["seen"]]
    assert reasons(run, "times_seen", [item], [item], weight=-3) != [["seen"]]
    assert reasons(run, "favorites", [item], [item]) != [["seen"]]  # any item of its aisle gains


HOT, LEFT, STEADY, RARE, UNREAD = range(5)


@pytest.fixture(scope="module")
def news_run(tmp_path_factory):
    """A day of reads. From 19:00 to 22:00 a third are of the article LEFT, and in the last half
    hour a third are of HOT. A fifth are always of STEADY.
    """
    rng, seconds = np.random.default_rng(0), np.arange(0, 86_400, 10)
    items = np.where(rng.random(len(seconds)) < 0.2, STEADY, rng.integers(10, 40, len(seconds)))
    is_drawn = rng.random(len(seconds)) < 1 / 3
    items[is_drawn & (seconds > 19 * 3600) & (seconds < 22 * 3600)] = LEFT
    items[is_drawn & (seconds > 23.5 * 3600)], items[0] = HOT, RARE
    events = {
        "user_id": rng.integers(900, size=len(seconds)),
        "item_id": items,
        "timestamp": START + seconds.astype("timedelta64[s]"),
    }
    paths = write(tmp_path_factory.mktemp("news"), events=events)
    return lively_run(paths, "default", embedding_size=4)


def test_the_article_that_is_hot_now_is_trending_and_not_one_that_readers_have_left(news_run):
    articles = [HOT, LEFT, STEADY, RARE]
    expected = [["trending"], ["popular"], ["popular"]]
    assert reasons(news_run, "seen", articles, [10]) == [*expected, ["attention"]]
    assert reasons(news_run, "seen", articles, []) == [*expected, []]
    without = reasons(news_run, "seen", articles, [10], without_popularity=True)
    assert without == [["attention"]] * 4


def test_an_item_about_which_nothing_is_known_has_no_reason(news_run):
    assert reasons(news_run, "seen", [UNREAD], [10]) == [[]]


def test_covisitation_is_no_reason_for_an_item_that_goes_with_none_of_the_users(news_run):
    """Its co-occurrence is then below the usual, which a ranker is free to reward."""
    pairs = news_run.statistics.cooccurrence.toarray()
    own, steady = news_run.catalog.items.encode(pa.array([b"10", b"%d" % STEADY], "large_binary"))
    pairs[own, steady], none = 0, sparse.csr_array(pairs.shape, dtype=np.float32)
    pairs = {"cooccurrence": sparse.csr_array(pairs), "covisitation": none, "transitions": none}
    run = replace(news_run, statistics=replace(news_run.statistics, **pairs))
    assert reasons(run, "cooccurrence", [STEADY], [10], weight=-1) == [["popular"]]


def test_an_event_feature_may_be_named_like_a_field(rich, tmp_path):
    events = pq.read_table(rich["events"]).rename_columns({"dwell": "weight"})
    run = lively_run(write(tmp_path, events=events), features={"event": ["weight"]})
    cohort = Cohort(run.encoders, Options(top_k=1, explain=1), events, None)
    schema = Scores.collect(TorchEngine(run), cohort, None).scored.schema
    names = [field.name for field in schema.field("explanation").type.value_type]
    assert names == ["item_id", "weight", "reason", "event_weight", "timestamp"]
