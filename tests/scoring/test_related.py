"""`related`: substitutes and complements, their rules, and how they are published."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dien_batch
from dien_batch._config import Columns
from dien_batch._storage import Location
from dien_batch.output import writing_model
from dien_batch.retrieval import ItemStatistics, ItemVectors, _vectors, count_together
from dien_batch.scoring import Bundle, BundleManifest
from dien_batch.scoring.related import _kinds
from dien_batch.tables import Clock, EventColumns, Histories, Timing

from helpers import DAY, ROOT, START, cli, log_of, refusal, summary, visible, write

ITEMS = np.arange(1200)


@pytest.fixture(scope="module")
def loaded(aisles):
    return Bundle.load(Location.parse(aisles["bundle"]))


@pytest.fixture
def related(aisles, tmp_path):
    def lists(kind, top_k, **flags):
        output = tmp_path / "out"
        dien_batch.related(
            aisles["bundle"], output, kind=kind, top_k=top_k, overwrite=True, **flags
        )
        return pd.read_parquet(output)

    return lists


def pretend(monkeypatch, bundle, **retriever):
    changed = dataclasses.replace(
        bundle, retriever=dataclasses.replace(bundle.retriever, **retriever)
    )
    monkeypatch.setattr(Bundle, "load", lambda _: changed)


def test_similar_items_have_the_largest_cosines_among_those_in_stock(related, loaded):
    lists = related("similar", 3, available={"item_id": ITEMS[::2]})
    assert lists.columns.tolist() == ["item_id", "related_id", "score", "rank"]
    ids = np.array(loaded.encoders.items.ids.to_pylist()).astype(int)
    vectors = loaded.retriever.vectors.vectors[1:, :-1].astype(float)[np.argsort(ids)]
    cosines = vectors @ vectors.T - 9 * np.eye(1200) - 9 * (ITEMS % 2)
    lists = lists.sort_values(["item_id", "rank"])
    np.testing.assert_allclose(lists.score, -np.sort(-cosines)[:, :3].ravel(), atol=1e-3)
    np.testing.assert_allclose(lists.score, cosines[lists.item_id, lists.related_id], atol=1e-3)


def test_a_large_catalog_is_searched_by_clusters(related, loaded, monkeypatch):
    stock = {"item_id": ITEMS[::2]}
    exact = related("similar", 3, available=stock)
    monkeypatch.setattr(_vectors, "_EXACT_ITEMS", 100)
    monkeypatch.setattr(_kinds, "_COMPARED_ITEMS", 150)
    directions = loaded.retriever.vectors.vectors[:, :-1].astype(np.float32)
    pretend(
        monkeypatch, loaded, vectors=ItemVectors.of(directions, loaded.retriever.statistics.counts)
    )
    found = related("similar", 3, available=stock)
    assert len(found.merge(exact, on=["item_id", "related_id"])) > 0.95 * len(exact)


def test_an_item_without_events_is_similar_to_those_of_its_aisle(related, aisles):
    new = np.setdiff1d(ITEMS, pd.read_parquet(aisles["events"]).item_id)
    lists = related("similar", 5).astype({"item_id": int, "related_id": int})
    lists = lists[lists.item_id.isin(new)]
    assert len(lists) == 5 * len(new) > 0
    assert np.mean(lists.item_id // 20 == lists.related_id // 20) > 0.9


def test_items_that_nothing_describes_are_no_substitutes(related, loaded, monkeypatch):
    vectors = loaded.retriever.vectors.vectors.copy()
    vectors[1:3] = vectors[0]  # the items "0" and "1"
    pretend(
        monkeypatch, loaded, vectors=dataclasses.replace(loaded.retriever.vectors, vectors=vectors)
    )
    lists = related("similar", 2)
    assert len(lists) == 2 * 1198
    assert not {"0", "1"} & {*lists.item_id, *lists.related_id}


@pytest.mark.parametrize("seconds_apart", [0, 60])
def test_together_is_a_complement_and_not_what_everybody_takes(
    seconds_apart, related, loaded, monkeypatch
):
    """Every order has a bag, item 0. Each lamp comes with its bulb in every third order, and a day
    later its buyer orders something else.
    """
    orders = np.arange(600)
    lamps = 1 + orders % 20
    rows = [(orders, 0 * orders, 0), (orders, lamps, 1), (orders[::3], 100 + lamps[::3], 2)]
    times = START + np.timedelta64(seconds_apart, "s") * np.arange(3)
    parts = [pd.DataFrame({"user_id": u, "item_id": i, "timestamp": times[t]}) for u, i, t in rows]
    later = [part.assign(timestamp=START + DAY) for part in (parts[0], parts[1])]
    events = pa.table(pd.concat([*parts, later[0], later[1].assign(item_id=200 + lamps)]))
    log = Histories.read(events, EventColumns.find(events.schema, Columns(), "events"), Clock())
    catalog = loaded.encoders.items
    log = log_of(log.indexed_by(catalog), Timing.fit(log, Clock()), half_lives=(86_400,))
    statistics = ItemStatistics.count(log, catalog)
    statistics = dataclasses.replace(statistics, together=count_together(log, catalog.size))
    stored = ItemStatistics.from_files(statistics.to_files(), loaded.encoders)
    pretend(monkeypatch, loaded, statistics=stored)

    best = related("together", 1).astype({"item_id": int, "related_id": int}).set_index("item_id")
    assert best.related_id[range(1, 21)].tolist() == list(range(101, 121))
    np.testing.assert_allclose(best.score[range(1, 21)], 0.2, atol=0.1)


@pytest.mark.parametrize("kind", ["similar", "together"])
@pytest.mark.parametrize(("caps", "length"), [({}, 6), ({"aisle": 1}, 6), ({"side": 2}, 4)])
def test_lists_obey_stock_and_caps_and_are_full(kind, caps, length, related, tmp_path):
    stock = pd.DataFrame({"item_id": ITEMS, "aisle": ITEMS // 20, "side": ITEMS // 600})[::7]
    lists = related(kind, 6, available=stock, max_per=caps)
    assert len(lists.drop_duplicates(["item_id", "related_id"])) == 1200 * length
    assert summary(tmp_path / "out")["counts"]["short_lists"] == 1200 * (length < 6)
    assert lists.groupby("item_id").score.is_monotonic_decreasing.all()
    listed = lists.merge(stock.rename(columns={"item_id": "related_id"}))
    assert len(listed.query("item_id != related_id")) == len(lists)
    for name, limit in caps.items():
        assert listed.groupby(["item_id", name]).size().max() == limit


def test_it_publishes_as_score_does(aisles, tmp_path):
    output = tmp_path / "out"
    flags = {"model": aisles["bundle"], "kind": "together", "top_k": 5, "output": output}
    assert "6,000" in cli("related", **flags).output
    before = visible(output)
    assert {"_SUCCESS", "_summary.json"} < set(before)
    assert "Add --overwrite" in refusal("related", **flags)
    flags |= write(tmp_path, available={"item_id": [1]}) | {"overwrite": True}
    assert "--max-shrinkage" in refusal("related", **flags)
    assert visible(output) == before
    cli("related", **flags, max_shrinkage=1)
    assert len(pd.read_parquet(output)) == 1199
    assert not (output / "_unfinished").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": ROOT / "tests/formats/1/bundle"}, "no item vectors"),
        ({"model": ROOT / "tests/formats/1/bundle", "kind": "together"}, "has not counted"),
        ({"max_per": "shelf=1"}, "no feature of the model"),
        ({"available": {"item_id": ["sku-1"]}}, "knows none"),
    ],
)
def test_what_cannot_be_listed_is_explained(changes, message, aisles, tmp_path):
    flags = {"model": aisles["bundle"], "kind": "similar", "top_k": 5, "output": tmp_path / "out"}
    tables = write(tmp_path, **{name: x for name, x in changes.items() if isinstance(x, dict)})
    assert message in refusal("related", **flags | changes | tables)


@pytest.mark.parametrize(
    "dtype", [pa.int16(), pa.uint64(), pa.string(), pa.decimal128(9, 0)], ids=str
)
def test_ids_come_back_in_the_type_of_the_items_table(dtype, aisles, tmp_path):
    bundle = Bundle.load(Location.parse(aisles["bundle"]))
    assert bundle.encoders.item_type == pa.int64()
    encoders = dataclasses.replace(bundle.encoders, item_type=dtype)
    with writing_model(BundleManifest, Location.parse(tmp_path / "bundle"), False) as writer:
        writer.publish(dataclasses.replace(bundle, encoders=encoders).to_files())
    dien_batch.related(tmp_path / "bundle", tmp_path / "out", kind="similar", top_k=1)
    assert pq.read_table(tmp_path / "out").schema.types[:2] == [dtype, dtype]
