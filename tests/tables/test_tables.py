"""Ids, times, histories, fields and grids."""

import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from dien_batch import DienError
from dien_batch._config import Columns, Features
from dien_batch.tables.columns._ids import canonical_ids, hash_ids, restore_ids
from dien_batch.tables.columns._times import Clock
from dien_batch.tables.columns._vocabulary import Vocabulary
from dien_batch.tables.encoding._fields import Field
from dien_batch.tables.encoding._grids import pack_grids
from dien_batch.tables.events._histories import Histories, windows
from dien_batch.tables.events._layout import EventColumns


def ids(values, dtype=None):
    return canonical_ids(pa.chunked_array([pa.array(values, dtype)]), "id")


def histories_of(events, **columns):
    table = pa.table(events)
    return Histories.read(
        table, EventColumns.find(table.schema, Columns(**columns), "events"), Clock()
    )


def sequence(histories):
    return [int(item) for item in histories.items.decode(histories.events).to_pylist()]


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([42, -1, None], pa.int8(), [b"42", b"-1", None]),
        ([2**64 - 1], pa.uint64(), [b"18446744073709551615"]),
        (["42", "007", "", " 7", "é"], None, [b"42", b"007", None, b" 7", "é".encode()]),
        ([42.0, -0.0, 1.5, np.nan, np.inf, 2.0**53], None, [b"42", b"0", None, None, None, None]),
        ([2.0**24 - 1, 2.0**24], pa.float32(), [b"16777215", None]),
        ([Decimal("42.00"), Decimal("0.00"), Decimal("4.50")], None, [b"42", b"0", None]),
        ([Decimal(10**37 + 1)], pa.decimal128(38, 0), [str(10**37 + 1).encode()]),
        ([b"\xff\x00"], pa.binary(2), [b"\xff\x00"]),
        ([uuid.UUID(int=1).bytes], pa.uuid(), [uuid.UUID(int=1).bytes]),
        ([None], pa.null(), [None]),
    ],
)
def test_canonical_ids(values, dtype, expected):
    assert ids(values, dtype).to_pylist() == expected


def test_an_id_of_a_wrong_type_is_named():
    with pytest.raises(DienError, match="'id' holds bool"):
        ids([True])


def test_ids_get_their_type_back_only_if_it_holds_them_exactly():
    assert restore_ids(ids(["7", "8"]), pa.int32()).equals(pa.array([7, 8], pa.int32()))
    assert restore_ids(ids(["007", "8"]), pa.int32()).to_pylist() == ["007", "8"]
    assert restore_ids(ids(["a", "300"]), pa.int8()).to_pylist() == ["a", "300"]


def test_a_vocabulary_of_bytes_survives_storage():
    vocabulary = Vocabulary.of(ids([b"\xff", b"a"]))
    assert Vocabulary.from_parquet(vocabulary.to_parquet()).ids.equals(vocabulary.ids)
    assert vocabulary.encode(ids([b"\xff", b"z", None, b"a"])).tolist() == [2, 0, 0, 1]


# Tied events are ordered by these, so they are part of what every stored model means.
GOLDEN_HASHES = {
    "7": 0x66E8FDAB7DCED5E6,
    "42": 0xA99F12210AAB97F1,
    "user-0001": 0xF90734C44F404958,
    "user-0002": 0x58E8523851F77685,
    "exactly8": 0x79E7BD8A7E0D03CF,
    "a-long-id-of-more-than-sixteen-bytes-1": 0xEC9511739E38A48D,
    "a-long-id-of-more-than-sixteen-bytes-2": 0x583A310B1B19E515,
    "é": 0xA97DB34DF00033E7,
    "客户-三号": 0x720B129A2BFCD5AF,
    "🛒": 0xE6917E0DC3434ACD,
}


def test_the_hash_never_changes():
    assert hash_ids(ids([*GOLDEN_HASHES, None])).tolist() == [*GOLDEN_HASHES.values(), 0]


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


def test_the_hash_ignores_neighbours_and_spreads_evenly():
    values = ids(np.arange(64_000))
    hashes = hash_ids(values)
    assert hash_ids(values[777:779]).tolist() == hashes[777:779].tolist()
    assert len(set(hashes.tolist())) == len(values)
    assert np.abs(np.bincount((hashes % 64).astype(int)) - 1000).max() < 130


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


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["01/02/2024"], "'01/02/2024' is not a time"),
        (["2024-01-01T00:00:00Z", "2024-01-02T00:00:00"], "2024-01-02T00:00:00"),
        ([[1]], "list"),
    ],
)
def test_unreadable_times_are_named(values, cause):
    with pytest.raises(DienError, match=cause):
        Clock().read(pa.chunked_array([values]), "the times")


def test_far_dates_do_not_wrap_around():
    far, near = (
        Clock().read(pa.chunked_array([[text]]), "t") for text in ("9999-12-31", "2024-01-01")
    )
    late, early = far.comparable_with(near)
    assert late > early


def fit(kind, values, uses=None, **settings):
    uses = np.ones(len(values), int) if uses is None else np.array(uses)
    field = Field.fit("x", kind, pa.chunked_array([values]), uses, Features(**settings))
    return lambda new: field.encode(pa.chunked_array([new])).tolist()


def test_numbers_fall_into_equally_full_buckets():
    encode = fit("number", np.arange(100.0) ** 3, number_buckets=4)
    assert np.bincount(np.ravel(encode(np.arange(100.0) ** 3))).tolist() == [0, 25, 25, 25, 25]
    assert encode([-5.0, 1e30, np.nan, None]) == [[1], [4], [0], [0]]


def test_a_list_is_a_set_of_known_categories():
    encode = fit("list", [["a", "b"], ["c"]])
    assert encode([["c", "a", "c"], ["new", "b"], [], None]) == [[1, 3], [2, 0], [0, 0], [0, 0]]


def test_rare_and_unused_categories_are_unknown():
    encode = fit("category", ["a", "a", "b", "c"], uses=[1, 1, 1, 0], min_count=2)
    assert encode(["a", "b", "c"]) == [[1], [0], [0]]


@pytest.mark.parametrize("seed", range(10))
def test_grids_hold_every_row_once_with_little_padding(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, rng.choice([3, 40, 500]), size=200)
    groups, lengths = np.arange(200).repeat(counts), rng.integers(50, size=200).repeat(counts)
    grids = list(pack_grids(groups, lengths, 300))
    held = np.concatenate([np.unique(grid) for grid in grids])
    assert np.array_equal(np.sort(held), np.arange(len(groups)))
    assert all(grid.size <= 300 and (groups[grid] == groups[grid[:, :1]]).all() for grid in grids)
    assert sum(grid.size for grid in grids) <= 1.2 * len(groups)


def test_grids_are_sorted_by_history_length():
    lengths = np.random.default_rng(0).permutation(40).repeat(10)
    grids = pack_grids(np.arange(40).repeat(10), lengths, 100)
    assert [lengths[grid].max() for grid in grids] == [9, 19, 29, 39]
