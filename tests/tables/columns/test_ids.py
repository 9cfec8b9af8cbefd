"""Ids of any type have one form, one hash and one index."""

import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_batch import DienError, Options
from dien_batch.tables import (
    Vocabulary,
    canonical_ids,
    example_ids,
    hash_ids,
    inexact_ids,
    restore_ids,
)
from dien_batch.tables.columns import _vocabulary


def ids(values, dtype=None):
    return canonical_ids(pa.chunked_array([pa.array(values, dtype)]), "id")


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
def test_an_id_of_any_type_is_the_bytes_of_its_text(values, dtype, expected):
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


def test_the_hash_ignores_neighbours_and_spreads_evenly():
    values = ids(np.arange(64_000))
    hashes = hash_ids(values)
    assert hash_ids(values[777:779]).tolist() == hashes[777:779].tolist()
    assert len(set(hashes.tolist())) == len(values)
    assert np.abs(np.bincount((hashes % 64).astype(int)) - 1000).max() < 130


def test_a_huge_id_is_refused_with_a_short_message():
    assert canonical_ids(pa.array(["x" * 4096]), "item_id").null_count == 0
    with pytest.raises(DienError, match=r"'item_id' .* 4,096 bytes.*'x{40}\.\.\.'"):
        canonical_ids(pa.array(["a", "x" * 4097]), "item_id")


def test_examples_are_distinct_and_safe():
    ids = canonical_ids(pa.array([None, b"7", b"7", b"\x1b\xff", b"007", b"8"]), "id")
    assert (example_ids(ids), example_ids(ids[:1])) == ("'7', '\\x1b\ufffd', '007'", "none")


def test_floats_that_lost_digits_are_named():
    assert "float32" in inexact_ids(pa.array([1, 2**24], pa.float32()), "user_id")
    assert inexact_ids(pa.array([2.0**24, np.nan, np.inf, None]), "user_id") is None


def test_a_huge_id_is_refused_before_it_is_copied_into_explanations(scorer):
    histories = {"user_id": [1], "history": [["x" * 10**6]]}
    with pytest.raises(DienError, match="bytes, which is the limit"):
        scorer.score(None, histories, options=Options(top_k=9, explain=1))


ID_TYPES = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float64(): st.integers(-(2**53) + 1, 2**53 - 1).map(float),
    pa.decimal128(30, 2): st.integers(-(10**27), 10**27).map(Decimal),
    pa.string(): st.text(min_size=1),
    pa.string_view(): st.text(min_size=1),
    pa.binary(): st.binary(min_size=1),
}


@settings(max_examples=50)
@given(st.data(), st.sampled_from(list(ID_TYPES)), st.sampled_from([0, 5000]))
def test_an_id_comes_back_as_it_went_in(data, dtype, others):
    values = data.draw(st.lists(st.none() | ID_TYPES[dtype], max_size=20))
    ids = canonical_ids(pa.array(values, dtype), "id")
    catalog = Vocabulary.of(ids, canonical_ids(pa.array(np.arange(others)), "id"))
    indices = Vocabulary.from_parquet(catalog.to_parquet()).encode(ids)
    assert restore_ids(catalog.decode(indices), dtype).to_pylist() == values


@given(st.lists(st.lists(st.integers(-50, 3000) | st.none(), max_size=30), max_size=4))
def test_a_large_vocabulary_grows_as_a_plain_list_does(additions):
    def ids_of(numbers):
        return canonical_ids(pa.array(numbers, pa.int64()), "id")

    vocabulary = Vocabulary.of(ids_of(range(0, 3000, 2)))
    plain = [None, *vocabulary.ids.to_pylist()]
    for numbers in additions:
        wanted = ids_of(numbers).to_pylist()
        known = [plain.index(id_) if id_ in plain else 0 for id_ in wanted]
        assert vocabulary.encode(ids_of(numbers)).tolist() == known
        vocabulary, indices = vocabulary.extended(ids_of(numbers))
        plain += sorted(set(wanted) - set(plain))
        assert [plain[index] for index in indices] == wanted
        assert vocabulary.decode(np.arange(vocabulary.size)).to_pylist() == plain
        assert vocabulary.ids.to_pylist() == plain[1:]


def test_ids_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(_vocabulary, "hash_ids", lambda ids: np.zeros(len(ids), np.uint64))
    vocabulary = Vocabulary(canonical_ids(pa.array(range(2000)), "id"))
    assert vocabulary.encode(canonical_ids(pa.array([7, 1999, -1]), "id")).tolist() == [8, 2000, 0]
