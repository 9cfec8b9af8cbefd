"""Features of each kind get their indices."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from dien_batch._config import Features
from dien_batch.tables import (
    Field,
)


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


def test_a_tensor_is_a_vector():
    vectors = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
    tensors = pa.chunked_array([pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)])
    field = Field.fit("x", "vector", tensors, np.ones(5, int), Features())
    lists = pa.chunked_array([vectors.tolist()])
    assert np.array_equal(field.vectors(tensors), field.vectors(lists))


FRACTIONS = st.integers(-9999, 9999).map(lambda cents: cents / 100)


SPELLINGS = {
    FRACTIONS: [
        pa.array,
        lambda values: pa.array(values, pa.float32()),
        lambda values: pa.array(values, pa.float32()).cast(pa.float64()),
        lambda values: pa.array(Decimal(f"{value:.3f}") for value in values),
        lambda values: pa.array(map(str, values)),
    ],
    st.booleans(): [
        pa.array,
        lambda values: pa.array(map(int, values)),
        lambda values: pa.array(map(str, values)).dictionary_encode(),
        lambda values: pa.array(values).cast(pa.string()),
    ],
}


@given(st.data(), st.sampled_from(list(SPELLINGS)))
def test_a_category_is_the_same_in_every_spelling(data, kind):
    known, asked = (data.draw(st.lists(kind, min_size=1, max_size=6)) for _ in range(2))
    first, second = (data.draw(st.sampled_from(SPELLINGS[kind])) for _ in range(2))
    column = pa.chunked_array([first(known)])
    field = Field.fit("x", "category", column, np.ones(len(known), int), Features())
    code_of = dict(zip(known, field.encode(column)[:, 0], strict=True))
    assert sorted(code_of.values()) == list(range(1, len(code_of) + 1))
    codes = field.encode(pa.chunked_array([second(known + asked)]))[:, 0]
    assert codes.tolist() == [code_of.get(value, 0) for value in known + asked]


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=60), st.integers(2, 9))
def test_a_larger_number_never_has_a_lower_bucket(numbers, buckets):
    column, chosen = pa.chunked_array([sorted(numbers)]), Features(number_buckets=buckets)
    codes = Field.fit("x", "number", column, np.ones(len(numbers), int), chosen).encode(column)[
        :, 0
    ]
    assert codes[0] >= 1
    assert codes[-1] <= buckets
    assert (np.diff(codes) >= 0).all()
