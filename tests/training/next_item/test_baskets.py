"""Baskets are sets, and lists for a shop's repeat users beat their own most frequent items."""

import runpy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import dien_batch
from dien_batch import DienError, Options
from dien_batch._config import PRESETS, Columns, Recipe
from dien_batch._storage import Location
from dien_batch.evaluation import Baselines
from dien_batch.replay import Log
from dien_batch.retrieval import (
    COVISITATION,
    TRANSITIONS,
    ItemStatistics,
    Query,
    Retriever,
)
from dien_batch.retrieval._covisitation import Baskets, ShardEvents
from dien_batch.runs import Run
from dien_batch.tables import NO_AS_OF, Clock, EventColumns, Histories, Scratch
from dien_batch.training.data._batches import Sampler
from dien_batch.training.next_item._queries import held_out_start, make_queries
from dien_batch.training.next_item._sequences import SequenceSampler

from helpers import ROOT, read_dataset, write
from quick import limit_queries, limit_ranker

DAY, FIRST_DAY, DAYS, CUT_DAY = 86_400, 19_000, 140, 120
CUT = (FIRST_DAY + CUT_DAY) * DAY
SMALL = {"embedding_size": 8, "state_width": 8, "max_history": 12, "head_sizes": [8]}
CONFIG = {"model": SMALL, "training": {"scored_every": "1w"}}


def orders(users=300, items=120):
    """Each customer has eight staples. An item sells in its own season, and hardly otherwise."""
    rng = np.random.default_rng(0)
    user, day = np.nonzero(rng.random((users, DAYS)) < 0.07)
    staples = np.argsort(rng.random((users, items)), axis=1) < 8
    in_season = np.abs(day[:, None] - rng.uniform(-20, DAYS + 20, items)) < 45
    chances = (0.02 + 0.7 * staples[user]) * np.where(in_season, 1, 0.02)
    order, item = np.nonzero(rng.random(chances.shape) < chances)
    times = (FIRST_DAY + day) * DAY + rng.integers(DAY, size=len(day))
    return pa.table({"user_id": user[order], "item_id": item, "timestamp": times[order]})


def histories_of(events, **columns):
    table = pa.table(events)
    return Histories.read(table, EventColumns.find(table.schema, Columns(**columns), ""), Clock())


def log_of(histories):
    recipe = Recipe(half_lives=(5, 50), daily_events=10_000)
    return Log(histories, histories.times.floats(), None, recipe, Scratch())


@pytest.fixture(scope="module")
def log():
    return orders()


@pytest.fixture(scope="module")
def data(log, tmp_path_factory):
    paths = write(tmp_path_factory.mktemp("orders"), events=log)
    return read_dataset(paths, PRESETS["default"].updated(CONFIG, "the test"))


@pytest.fixture(scope="module")
def model(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baskets")
    with pytest.MonkeyPatch.context() as patch:
        limit_ranker(patch, 200)
        limit_queries(patch, 1500)
        dien_batch.train(log, folder / "run", until=CUT, config=CONFIG, epochs=1)
    dien_batch.export(folder / "run", folder / "bundle")
    return folder


def test_equal_times_are_one_basket_unless_a_tiebreak_orders_them():
    events = {
        "user_id": [1, 1, 1, 1, 2],
        "item_id": [1, 2, 3, 4, 1],
        "timestamp": [5, 5, 5, 6, 6],
        "order": ["a", "b", "b", "b", "b"],
    }
    assert histories_of(events).baskets.tolist() == [0, 0, 0, 1, 2, 3]
    assert histories_of(events, tiebreak="order").baskets.tolist() == [0, 1, 1, 2, 3, 4]
    assert replace(histories_of(events), has_baskets=False).baskets.tolist() == [*range(6)]


def test_a_log_of_one_basket_each_is_refused(tmp_path):
    events = {"user_id": np.arange(90) // 3, "item_id": np.arange(90) % 7, "timestamp": [4] * 90}
    with pytest.raises(DienError, match=r"one after the other.*--column tiebreak=NAME"):
        dien_batch.train(pa.table(events), tmp_path / "run")


@pytest.mark.parametrize("weighting", [COVISITATION, TRANSITIONS])
def test_pairs_are_counted_by_baskets_apart(weighting):
    rng = np.random.default_rng(0)
    baskets, items = np.sort(rng.integers(40, size=120)), rng.integers(1, 9, size=120)
    baskets = np.unique(baskets, return_inverse=True)[1]
    users, counts = baskets // 14, np.bincount(items).astype(np.float32)
    apart, sizes = baskets - baskets[:, None], np.bincount(baskets)[baskets]
    shares = np.choose(np.sign(apart) + 1, [weighting.backward, weighting.together, 1])
    weights = shares * weighting.decay ** np.abs(apart) / np.sqrt(np.outer(sizes, sizes))
    weights *= (users == users[:, None]) & (np.abs(apart) <= weighting.reach)
    has_item = items[:, None] == np.arange(9)
    expected = (
        has_item.T @ weights @ has_item * np.outer((counts + 5) ** -0.5, (counts + 5) ** -0.25)
    )
    np.fill_diagonal(expected, 0)
    counted = Baskets.of(lambda: [ShardEvents(users, baskets, items)], 9, Scratch()).count_pairs(
        counts, weighting
    )
    np.testing.assert_allclose(counted.toarray(), expected, rtol=1e-5)


def test_each_event_is_a_target_once_and_sees_only_earlier_baskets(data):
    events, seen = data.histories.events, []
    sampler = SequenceSampler(Sampler(data, 256, "cpu"), data.training, data.counts, 1024)
    for batch in sampler.batches(np.random.default_rng(0)):
        for group in batch.groups:
            assert group.history.shape[1] <= data.encoders.spec.max_history
            steps = group.steps_before[group.sequence, group.basket]
            latest = batch.items[group.history[group.sequence, steps - 1]] * (steps > 0)
            seen += zip(latest.tolist(), batch.items[group.targets].tolist(), strict=True)
    times, users = data.rows.events["time"], data.histories.owners
    ends = data.histories.first_from(users, times, times)
    latest = events[ends - 1] * (ends > data.histories.starts[users])
    assert sorted(seen) == sorted(zip(latest[data.training], events[data.training], strict=True))


def test_no_count_or_history_at_a_cut_off_holds_an_answer(data):
    times, start = data.log.times, held_out_start(data)
    assert times[data.training].max() < start <= times[data.validation].min()
    judged, further = make_queries(data)
    assert judged.cut_offs.min() == start
    assert len(np.unique(further.cut_offs[further.cut_offs < start])) > 3
    for queries in (judged, further):
        for statistics, numbers in queries.replay(
            ItemStatistics.empty(data.catalog.items), data.log
        ):
            some, cut_off = queries[numbers], queries.cut_offs[numbers[0]]
            assert statistics.counts.sum() == (times < cut_off).sum()
            some = some[(some.as_of != NO_AS_OF) & (some.ends > data.histories.starts[some.users])]
            assert (times[some.ends - 1] < some.as_of).all()
            assert (cut_off <= some.as_of).all()


@pytest.mark.parametrize(("keeps", "decays"), [(1, (0.9, 1)), (0.1, (0.5, 0.7))])
def test_the_frequent_baseline_fits_its_decay(keeps, decays):
    """Users take a favorite item half of the time. Some keep it, and others often change it."""
    rng = np.random.default_rng(0)
    favorite = (rng.random((300, 20)) > keeps**0.3).cumsum(axis=1) + rng.integers(99, size=(300, 1))
    items = np.where(rng.random((300, 20)) < 0.5, favorite % 99, rng.integers(99, size=(300, 20)))
    user, step = np.divmod(np.arange(items.size), 20)
    histories = histories_of({"user_id": user, "item_id": items.ravel(), "timestamp": step})
    baselines = Baselines.fit(log_of(histories), histories.items, [], None, 1, exclude_seen=False)
    assert decays[0] <= baselines.settings["frequent"][0] <= decays[1]


def test_retrieval_finds_a_staple_behind_a_huge_last_basket():
    items, times = [*[7] * 9, *range(1000, 1600)], [*range(9), *[9] * 600]
    others = {
        "user_id": [2] * 5000,
        "item_id": np.arange(5000) % 100 + 100,
        "timestamp": [0] * 5000,
    }
    events = {"user_id": [1] * len(items), "item_id": items, "timestamp": times}
    histories = histories_of({name: np.append(x, others[name]) for name, x in events.items()})
    statistics = ItemStatistics.count(log_of(histories).hiding(np.arange(609)), histories.items)
    query = Query(histories, np.array([1]), np.array([609]))
    assert histories.events[0] in Retriever(statistics, None).retrieve(query, 10, None).items


def test_the_model_beats_frequent_in_training_and_in_the_backtest(model, log):
    assert "No baseline has a clearly better NDCG" in (model / "run" / "report.html").read_text()
    assert "most frequent" in (model / "run" / "report.html").read_text()
    result = dien_batch.backtest(model / "bundle", histories=log, as_of=CUT)
    ndcg = {name: method["ndcg"] for name, method in result["methods"].items()}
    assert ndcg["frequent"] > max(ndcg["recent"], ndcg["popular"])
    assert result["ndcg_differences"]["frequent"]["model"] == "better"


def test_lists_are_much_the_same_without_as_of(model, log):
    past, scorer = log.filter(pc.field("timestamp") < CUT), dien_batch.Scorer(model / "bundle")
    end = pc.max(past["timestamp"]).as_py() + 1
    plain, dated = (
        scorer.score(None, past, options=Options(top_k=5, as_of=as_of)).scored
        for as_of in (None, end)
    )
    shared = plain.join(dated, ["user_id", "item_id"], join_type="left semi")
    assert len(shared) > 0.85 * len(dated)
    assert pc.sum(plain["score"]).as_py() == pytest.approx(pc.sum(dated["score"]).as_py(), rel=0.15)


def test_a_warm_start_with_few_new_orders_keeps_its_ranker(model, log, tmp_path, quick_training):
    dien_batch.train(log, tmp_path / "run", init=model / "run", until=CUT + 2 * DAY, epochs=1)
    before, after = (Run.load(Location.parse(x / "run")) for x in (model, tmp_path))
    assert after.encoders.spec.recipe.scored_every == 7 * DAY
    assert after.model.ranker.hidden.weight.allclose(before.model.ranker.hidden.weight)
    assert not after.model.head.output.weight.allclose(before.model.head.output.weight)


def test_a_bot_is_capped_beside_a_tiebreak_and_weights_lose_no_answer(log, tmp_path):
    bot = {"user_id": [-1] * 80, "item_id": [1] * 80, "timestamp": CUT - np.arange(1, 81)}
    events = pa.concat_tables([log, pa.table(bot)])
    events = events.append_column("order", events["timestamp"])
    events = events.append_column("kind", [np.where(np.arange(len(events)) % 50, "usual", "gift")])
    weights = {"target_weights": {"kind": {"gift": 1.001}}}
    changes = {"columns": {"tiebreak": "order"}, "training": weights}
    data = read_dataset(write(tmp_path, events=events), PRESETS["default"].updated(changes, "it"))
    assert len(data.training) + len(data.validation) == len(log) + 1
    weighted, plain = (make_queries(x)[0] for x in (data, replace(data, weights=None)))
    np.testing.assert_equal(weighted.targets, plain.targets)
    assert len(np.unique(weighted.weights)) == 2


@pytest.mark.parametrize("until", [CUT, CUT + 30 * DAY])
def test_the_example_scores_baskets_as_the_package_does(until, model, log):
    user = log.filter(pc.field("timestamp") > CUT)["user_id"][0].as_py()
    own = log.filter((pc.field("user_id") == user) & (pc.field("timestamp") < until))
    assert (pc.max(own["timestamp"]).as_py() > CUT) == (until > CUT)
    scorer, items = dien_batch.Scorer(model / "bundle"), np.arange(121)
    expected = scorer.score(pa.table({"user_id": [user] * 121, "item_id": items}), own).scored[
        "score"
    ]

    histories = histories_of(own)  # in the package's order within each basket
    ids = histories.items.decode(histories.events).cast(pa.large_string()).to_pylist()
    example = runpy.run_path(str(ROOT / "export" / "score_bundle.py"))
    history = example["History"](ids, histories.times.floats().tolist())
    scores = example["score"](model / "bundle", history, items.astype(str).tolist(), {})
    np.testing.assert_allclose(scores, expected, rtol=1e-4)
