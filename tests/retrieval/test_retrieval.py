"""Statistics, signals and sources of candidates, against plain Python."""

import math
from collections import Counter, defaultdict
from itertools import product
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_batch._config import Columns, Recipe
from dien_batch.evaluation.lists._baselines import Baselines
from dien_batch.retrieval import (
    COVISITATION,
    Favorites,
    Frequent,
    ItemStatistics,
    ItemVectors,
    Popular,
    Query,
    _cooccurrence,
    _groups,
    _statistics,
    _vectors,
)
from dien_batch.retrieval._sources import Nearest
from dien_batch.signals import Facts, _facts, count_signals
from dien_batch.tables import (
    Clock,
    EventColumns,
    Histories,
    Rows,
    Vocabulary,
    canonical_ids,
)

from helpers import log_of

CATALOG = 12  # items 1 to 11 have themselves as index; 12 and 13 are unknown to the catalog
NAMES = ["covisitation", "transition", "seen", "times_seen", "age", "is_latest", "history_length"]
logs = st.lists(st.lists(st.integers(1, 13), min_size=1, max_size=25), min_size=1, max_size=6)
seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def histories_of(log):
    """User u + 1 has the events `log[u]`."""
    users = [user for user, events in enumerate(log) for _ in events]
    items = [item for events in log for item in events]
    table = pa.table({"user_id": users, "item_id": items, "timestamp": range(len(items))})
    histories = Histories.read(table, EventColumns.find(table.schema, Columns(), "log"), Clock())
    return histories.indexed_by(catalog_of(range(1, CATALOG)))


def catalog_of(items):
    return Vocabulary(canonical_ids(pa.array(items), "id"))


def statistics_of(histories, as_of=None, **recipe):
    return ItemStatistics.count(log_of(histories, **recipe), catalog_of(range(1, CATALOG)), as_of)


def plain_pairs(log, reach, decay, backward):
    counts, pairs = Counter(item for events in log for item in events), defaultdict(float)
    for events in log:
        for i, first in enumerate(events):
            for distance, second in enumerate(events[i + 1 : i + 1 + reach], start=1):
                if first != second and max(first, second) < CATALOG:
                    pairs[first, second] += decay**distance
                    pairs[second, first] += backward * decay**distance
    return {
        (a, b): weight / (counts[a] + 5) ** 0.5 / (counts[b] + 5) ** 0.25
        for (a, b), weight in pairs.items()
    }


def plain_value(pairs, past, item, events, decay):
    return sum(
        decay**age * pairs.get((own, item), 0) for age, own in enumerate(past[::-1][:events])
    )


@seeded
@given(logs, st.integers(1, 30), st.integers(1, 5))
def test_signals_follow_their_formulas_and_see_no_later_event(log, block, at_once):
    histories = histories_of(log)
    moments = [(user, cut) for user, events in enumerate(log) for cut in {0, 1, len(events)}]
    cases = [(user, cut, item) for user, cut in moments for item in range(1, CATALOG)]
    users, cuts, items = np.array(cases).T
    none = np.empty((len(cases), 0), int)
    rows = Rows({}, users + 1, histories.starts[users + 1] + cuts, cuts, items, none, none)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_groups, "_BLOCK_PAIRS", 20 * block)
        patch.setattr(_facts, "_HISTORIES_AT_ONCE", at_once)
        encoders = SimpleNamespace(items=SimpleNamespace(size=CATALOG))
        signals = count_signals(Facts(rows, histories, statistics_of(histories), encoders), NAMES)

    covisitation, transitions = plain_pairs(log, 10, 0.8, 0.5), plain_pairs(log, 3, 0.3, 0.1)
    expected = []
    for user, cut, item in cases:
        past = log[user][:cut]
        age = past[::-1].index(item) if item in past else 0
        expected.append(
            [
                math.log1p(100 * plain_value(covisitation, past, item, 16, 0.6)),
                math.log1p(100 * plain_value(transitions, past, item, 4, 0.3)),
                item in past,
                math.log1p(past.count(item)),
                math.log1p(age),
                past[-1:] == [item],
                math.log1p(cut),
            ]
        )
    np.testing.assert_allclose(signals, expected, atol=1e-5)


@seeded
@given(logs, st.integers(1, 14), st.booleans(), st.sets(st.integers(1, CATALOG - 1)))
def test_baselines_are_the_best_allowed_items_and_come_out_full(log, k, exclude_seen, banned):
    histories = histories_of(log)
    statistics, users = statistics_of(histories), np.arange(1, len(log) + 1)
    eligible = np.array([item > 0 and item not in banned for item in range(CATALOG)])
    query = Query(histories, users, histories.starts[users + 1], eligible, exclude_seen)
    lists = Baselines((), {}).lists(statistics, query, k)

    counts = Counter(item for events in log for item in events)
    pairs = plain_pairs(log, 10, 0.8, 0.5)
    for row, events in enumerate(log):
        out = banned | (set(events) if exclude_seen else set())
        allowed = (counts.keys() & range(1, CATALOG)) - out
        popular = sorted(allowed, key=lambda item: (-counts[item], item))
        latest = [item for item in events[::-1] if item in popular]
        got = {name: found.items[found.rows == row].tolist() for name, found in lists.items()}
        assert got["popular"] == popular[:k]
        assert got["recent"] == list(dict.fromkeys(latest + popular))[:k]
        value = {item: plain_value(pairs, events, item, 16, 0.6) for item in popular}
        assert len(set(got["covisitation"])) == len(popular[:k])
        best = sorted(value.values(), reverse=True)[:k]
        assert [value[item] for item in got["covisitation"]] == pytest.approx(best, abs=1e-6)


def values_of(source, log):
    histories, users = histories_of(log), np.arange(1, len(log) + 1)
    pairs, values = source.values(Query(histories, users, histories.starts[users + 1]))
    return dict(zip(zip(*pairs, strict=True), values, strict=True))


def test_frequent_items_have_their_decayed_count_plus_a_little_popularity():
    found = values_of(Frequent(np.arange(CATALOG), 0.5, 0.11), [[1, 2, 1], [3]])
    assert found == pytest.approx({(0, 1): 1.25 + 0.01, (0, 2): 0.5 + 0.02, (1, 3): 1 + 0.03})


def test_favorites_sum_over_the_values_that_an_item_shares_with_the_history():
    tags = np.zeros((CATALOG, 2), int)
    tags[1:5] = [1, 0], [2, 0], [1, 2], [1, 0]
    source = Favorites.of(tags, np.arange(CATALOG, dtype=np.float32), items_per_value=2)
    first, second = 0.9 / 1.9, 1 / 1.9  # the shares of the two tags; item 1 is not among the top 2
    expected = {(0, 2): 2 * second, (0, 3): 3 * (first + second), (0, 4): 4 * first}
    assert values_of(source, [[1, 2], [5]]) == pytest.approx(expected)


def test_an_item_keeps_only_its_strongest_neighbors(monkeypatch):
    histories = histories_of([[1, 2, 3, 4, 5, 6]])
    two = COVISITATION.neighbors._replace(least=2, most=2)
    monkeypatch.setattr(_statistics, "COVISITATION", COVISITATION._replace(neighbors=two))
    assert statistics_of(histories).covisitation[[1]].indices.tolist() == [2, 3]


def test_a_boost_lifts_an_item_without_events_too():
    query = Query(None, np.array([1]), np.array([0]), boosts=np.array([0, 1, 0, 1000, 1]))
    assert Popular.of(np.float32([0, 0.9, 0.5, 0, 0.01]), query).order[:3].tolist() == [3, 1, 4]


def test_recent_counts_favor_the_end_of_the_log():
    statistics = statistics_of(histories_of([[1] * 20, [2] * 10]))
    assert statistics.counts[1:3].tolist() == [20, 10]
    assert statistics.recent_counts.sum() == pytest.approx(30)
    share = (1 - 0.5 ** (10 / 4)) / (1 - 0.5 ** (30 / 4))  # the half-life is 4 steps
    assert statistics.recent_counts[2] == pytest.approx(30 * share, abs=1e-3)


def plain_cooccurrence(log, as_of, half_life, day):
    """The events' times are their places in the whole log."""
    times, users, pairs = iter(range(10**6)), [], defaultdict(float)
    for items in log:
        ages = [(item, as_of - next(times)) for item in items]
        past = [(item, age) for item, age in ages if 0 < age < max(4 * half_life, 7 * day)]
        if any(age < 4 * half_life for _, age in past):
            users.append(past)
    counts = Counter(item for past in users for item, _ in past)
    for past in users:
        for (first, _), (second, age) in product(past, past):
            if first != second and max(first, second) < CATALOG and age < 4 * half_life:
                weight = 0.5 ** (age / half_life) / (len(past) + 5) / (counts[first] + 5)
                pairs[first, second] += weight
    return pairs


@seeded
@given(logs, st.floats(0.2, 1.1), st.sampled_from([1, 3, 20]))
def test_cooccurrence_follows_its_formula_and_sees_no_later_event(log, share, half_life):
    as_of = int(share * sum(map(len, log))) + 0.5
    found = statistics_of(histories_of(log), as_of, pair_half_life=half_life, day=2).cooccurrence
    expected = np.zeros((CATALOG, CATALOG))
    for pair, weight in plain_cooccurrence(log, as_of, half_life, day=2).items():
        expected[pair] = weight
    np.testing.assert_allclose(found.toarray(), expected, rtol=1e-4)


def test_cooccurrence_costs_no_more_than_its_bound(monkeypatch):
    histories = histories_of([[1, 2], [3, 4], [5, 6], [7, 8]])
    assert statistics_of(histories, pair_half_life=9).cooccurrence.nnz == 8
    monkeypatch.setattr(_cooccurrence, "_MOST_EVENTS", 2)
    monkeypatch.setattr(_cooccurrence, "_MOST_PRODUCTS", 8)  # each user has 2 x 2
    assert statistics_of(histories, pair_half_life=9).cooccurrence.nnz == 4


def clustered_vectors(items, rng):
    centers = rng.normal(size=(40, 8))
    vectors = centers[rng.integers(40, size=items)] + 0.3 * rng.normal(size=(items, 8))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("clustered", [False, True])
def test_the_index_finds_the_nearest_items_after_storing(clustered, monkeypatch):
    monkeypatch.setattr(_vectors, "_EXACT_ITEMS", 1000 if clustered else 10_000)
    monkeypatch.setattr(_vectors, "_ITEMS_ADDED_AT_ONCE", 700)
    vectors = clustered_vectors(5000, np.random.default_rng(0))
    stored = ItemVectors.from_files(ItemVectors.of(vectors, np.zeros(5000, np.float32)).to_files())
    assert bool(len(stored.centroids)) == clustered

    queries = np.pad(vectors[:50], [(0, 0), (0, 1)])
    found = stored.search(queries, 20)
    products = queries @ stored.vectors.astype(np.float32).T
    exact = 1 + np.argsort(-products[:, 1:])[:, :20]
    assert found.min() > 0
    assert np.mean([np.isin(*pair).mean() for pair in zip(found, exact, strict=True)]) > 0.98


def test_nearest_items_are_searched_past_all_that_are_excluded():
    vectors = np.linspace(1, 0.1, CATALOG, dtype=np.float32)[:, None]  # item 1 is nearest
    histories = histories_of([[1, 2, 3, 4, 5, 6, 7, 8], [2], list(range(1, 11))])
    users = np.arange(1, 4)
    query = Query(histories, users, histories.starts[users + 1], exclude_seen=True)
    stored = ItemVectors.of(vectors, np.zeros(CATALOG, np.float32))
    found = Nearest(stored, np.ones((3, 2), np.float32)).best(query, 2)
    assert list(zip(*found, strict=True)) == [(0, 9), (0, 10), (1, 1), (1, 3), (2, 11)]


def test_statistics_follow_their_items_into_a_larger_catalog():
    statistics = statistics_of(histories_of([[1, 2, 2, 3]]))
    larger = catalog_of([x for item in range(1, CATALOG) for x in (100 + item, item)])
    encoders = SimpleNamespace(items=larger, spec=SimpleNamespace(recipe=Recipe(half_lives=(4,))))
    moved = ItemStatistics.from_files(statistics.reindexed(larger).to_files(), encoders)
    assert moved.counts[:10:2].tolist() == [0, 1, 2, 1, 0]
    assert moved.covisitation[2, 6] == statistics.covisitation[1, 3] > 0
    assert moved.transitions[4, 2] == statistics.transitions[2, 1] > 0


@pytest.mark.parametrize(("new", "count"), [(1, 2), (20, 0.25)])
def test_new_items_count_as_typical_ones_but_cannot_swamp_the_rest(new, count):
    statistics = statistics_of(histories_of([[1, 2, 2, *[3] * 47]]))
    grown = statistics.reindexed(catalog_of(range(1, CATALOG + new)))
    grown = grown.with_typical_counts(np.arange(CATALOG + new) >= CATALOG)
    assert grown.counts.tolist() == [0, 1, 2, 47, *[0] * 8, *[count] * new]
