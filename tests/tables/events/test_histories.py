"""Events are sorted into histories in an order that leaks nothing."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dien_batch import DienError
from dien_batch._config import Columns
from dien_batch.tables import (
    Clock,
    EventColumns,
    Histories,
    canonical_ids,
    hash_ids,
    scramble,
    windows,
)


def histories_of(events, **columns):
    table = pa.table(events)
    return Histories.read(
        table, EventColumns.find(table.schema, Columns(**columns), "events"), Clock()
    )


def sequence(histories):
    return [int(item) for item in histories.items.decode(histories.events).to_pylist()]


def test_further_columns_follow_their_events_in_any_row_order():
    table = pa.table(
        {
            "user_id": [2, 1, 1, None, 1],
            "item_id": [9, 8, 7, 7, 8],
            "timestamp": [1, 5, 3, 4, 5],
            "Action": ["buy", "view", "cart", "lost", "fav"],
        }
    )
    layout = EventColumns.find(table.schema, Columns(), "events", extras=["action"])
    for rows in (table, table.take([4, 3, 2, 1, 0])):
        histories = Histories.read(rows.select(layout.names), layout, Clock())
        assert sequence(histories) == [7, 8, 8, 9]
        assert histories.extras["Action"].to_pylist() == ["cart", "fav", "view", "buy"]


def test_tied_events_follow_neither_row_order_nor_id_order():
    items = np.arange(200)
    tied = {"user_id": [1] * 200, "timestamp": [5] * 200}
    order = sequence(histories_of({**tied, "item_id": items}))
    assert order == sequence(histories_of({**tied, "item_id": items[::-1].copy()}))
    assert order != sequence(histories_of({**tied, "user_id": [2] * 200, "item_id": items}))
    assert abs(np.corrcoef(order, items)[0, 1]) < 0.2


def test_a_named_column_orders_ties():
    events = {
        "user_id": [1] * 4,
        "item_id": [1, 2, 3, 4],
        "timestamp": [5, 5, 5, 1],
        "n": list("cabz"),
    }
    assert sequence(histories_of(events, tiebreak="n")) == [4, 2, 3, 1]


def test_events_with_a_gap_are_counted():
    events = {"user_id": [1, None, 1, 1], "item_id": [1, 2, None, 4], "timestamp": [1, 2, 3, None]}
    histories = histories_of(events)
    assert (sequence(histories), histories.skipped) == ([1], 3)


def test_two_lists_for_one_user_are_refused():
    with pytest.raises(DienError, match="User '1' has more than one"):
        histories_of({"user_id": [1, 1], "history": [[1], [2]]})


def test_windows_pad_on_the_right():
    events = np.array([11, 12, 13, 14])
    assert windows(events, np.array([3, 4]), np.array([2, 1])).tolist() == [[12, 13], [14, 0]]
    assert windows(events[:0], np.array([0]), np.array([0])).tolist() == [[0]]


# Neighbours beside values so far away that rounding cannot tell the neighbours apart.
CLOSE_TIMES = {
    pa.int64(): [-(2**63), -1, 0, 1, 2**62, 2**62 + 1, 2**63 - 1],
    pa.timestamp("ns"): [0, 1, 1_700_000_000 * 10**9, 1_700_000_000 * 10**9 + 1],
    pa.float64(): [-1.7e308, -0.5, 0.0, 5e-324, 0.5, 0.5 + 2**-53, 1e301, 1.7e308],
}


@given(st.data(), st.sampled_from(list(CLOSE_TIMES)))
def test_events_are_ordered_by_user_exact_time_tiebreak_and_hash(data, dtype):
    few, moments = st.integers(0, 2), st.sampled_from(CLOSE_TIMES[dtype])
    events = data.draw(st.lists(st.tuples(few, moments, few, few), min_size=1, max_size=30))
    users, moments, tiebreaks, items = zip(*events, strict=True)
    table = pa.table(
        {"user_id": users, "item_id": items, "timestamp": pa.array(moments, dtype), "n": tiebreaks}
    )
    layout = EventColumns.find(table.schema, Columns(tiebreak="n"), "log")
    histories = Histories.read(table, layout, Clock())

    user_hashes, item_hashes = (hash_ids(canonical_ids(pa.array(x), "id")) for x in (users, items))
    hashes = scramble(scramble(user_hashes) ^ item_hashes).tolist()
    expected = table.take(sorted(range(len(events)), key=lambda i: (*events[i][:3], hashes[i])))
    assert histories.times.values.equals(expected["timestamp"])
    assert histories.items.decode(histories.events) == canonical_ids(expected["item_id"], "id")


@pytest.mark.parametrize("users", [1, 7, 300, 70_000])
def test_histories_of_any_length_are_ordered(users):
    rng = np.random.default_rng(0)
    rows = 2 * users + 3000
    owners, moments = rng.integers(users, size=rows), rng.permutation(rows)
    table = pa.table({"user_id": owners + 10**5, "item_id": owners % 2, "timestamp": moments})
    histories = Histories.read(table, EventColumns.find(table.schema, Columns(), "log"), Clock())
    assert np.array_equal(histories.times.values, moments[np.lexsort((moments, owners))])
