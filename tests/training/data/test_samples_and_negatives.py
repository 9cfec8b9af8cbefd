"""What a sample sees, which items are counted, and how negatives are drawn."""

import numpy as np
import pyarrow as pa
import pytest

from dien_batch._config import PRESETS
from dien_batch.training.data._batches import Popularity, Sampler
from dien_batch.training.next_item._held_out import HeldOut

from helpers import (
    DAY,
    ITEMS,
    START,
    read_dataset,
    write,
)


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


def test_rare_items_share_the_unknown_id_and_keep_their_features(paths):
    config = PRESETS["paper"].updated({"features": {"min_count": 10}}, "the test")
    data = read_dataset({name: paths[name] for name in ("events", "items")}, config)
    ids, categories = data.catalog.codes[0][1:, 0], data.catalog.codes[1][1:, 0]
    assert 0 < (ids == 0).sum() < ITEMS
    assert ((ids == 0) == (data.counts[1:] < 10)).all()
    assert categories.all()


def test_held_out_events_are_counted_only_after_validation(paths):
    data = read_dataset({"events": paths["events"]}, PRESETS["default"])
    assert HeldOut(data).statistics.counts.sum() == len(data.training)
    assert data.statistics().counts.sum() == len(data.training) + len(data.validation)


def test_negatives_follow_popularity_and_are_never_the_positive():
    drawn = Popularity(np.array([0, 10, 30, 0, 60])).other_than(
        np.full(20_000, 2), np.random.default_rng(0)
    )
    shares = np.bincount(drawn) / len(drawn)
    np.testing.assert_allclose(shares, [0, 1 / 7, 0, 0, 6 / 7], atol=0.01)
    assert shares[[0, 2, 3]].sum() == 0
