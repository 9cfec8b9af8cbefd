"""Seeded properties of ids, fields, cut-offs, and of how a table is laid out in files."""

from datetime import datetime, timedelta
from decimal import Decimal
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_batch import Options, Scorer
from dien_batch._config import Columns, Features
from dien_batch.tables import (
    Clock,
    EventColumns,
    Field,
    Histories,
    ParquetTable,
    Times,
    Vocabulary,
    canonical_ids,
    hash_ids,
    restore_ids,
)
from dien_batch.tables.columns import _vocabulary
from dien_batch.tables.columns._ids import scramble

from helpers import assert_same_scores, replace, write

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


@st.composite
def times(draw):
    """A unit, and a way to draw times that it can hold, many of them equal or nearly so."""
    unit = draw(st.sampled_from(["s", "us", "ns"]))
    years = [1969, 2024] if unit == "ns" else [1500, 2024, 2300, 9999]
    steps = {"s": [0, 10**6], "us": [0, 1, 10**6], "ns": [0, 1, 10**6]}[unit]
    moments = [datetime(year, 1, 1) + timedelta(microseconds=n) for year in years for n in steps]
    return pa.timestamp(unit), st.sampled_from(moments)


@given(st.data(), times(), times())
def test_a_cut_off_keeps_exactly_the_events_that_are_surely_earlier(data, of_events, of_cutoffs):
    events, cutoffs = (
        data.draw(st.lists(st.tuples(st.integers(0, 2), moments), min_size=1, max_size=12))
        for _, moments in (of_events, of_cutoffs)
    )
    users, moments = zip(*events, strict=True)
    table = pa.table(
        {"user_id": users, "item_id": users, "timestamp": pa.array(moments, of_events[0])}
    )
    histories = Histories.read(table, EventColumns.find(table.schema, Columns(), "log"), Clock())
    users, moments = zip(*cutoffs, strict=True)
    owners = histories.users.encode(canonical_ids(pa.array(users), "user"))
    ends = histories.ends_before(owners, Times("cut", pa.chunked_array([moments], of_cutoffs[0])))
    expected = [
        count_sure([when for who, when in events if who == user], cut) for user, cut in cutoffs
    ]
    assert (ends - histories.starts[owners]).tolist() == expected


def count_sure(moments, cut):
    earlier = sorted({when for when in moments if when < cut})
    if not earlier or not 1677 < earlier[-1].year < 2262:
        return sum(when < cut for when in moments)
    ticks = [timedelta(seconds=seconds) for seconds in (1e-6, 1e-3, 1, 60, 3600, 86_400)]
    since = [when - datetime(1970, 1, 1) for when in earlier[-3:] if when.year > 1677]
    tick = max(tick for tick in ticks if not any(each % tick for each in since))
    return sum(when < (earlier[-1] if cut < earlier[-1] + tick else cut) for when in moments)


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


def as_text(column):
    return column.cast(pa.string())


ID_FORMS = [
    lambda ids: ids,
    lambda ids: ids.cast(pa.int16()),
    lambda ids: ids.cast(pa.uint64()),
    lambda ids: ids.cast(pa.float64()),
    as_text,
    lambda ids: as_text(ids).cast(pa.dictionary(pa.int8(), pa.string())),
]
TIME_FORMS = [
    lambda times, form=form: times.cast(pa.timestamp(*form))
    for form in [("ms", "UTC"), ("us", "Etc/UTC"), ("ns", "Asia/Tokyo")]
]
NUMBER_FORMS = [lambda numbers: numbers, lambda numbers: numbers.cast(pa.float32())]
FORMS = {"user_id": ID_FORMS, "item_id": ID_FORMS, "timestamp": TIME_FORMS, "dwell": NUMBER_FORMS}


def lay_out(data, table, folder, keys):
    """As files with columns of any order and type, under Hive folders of one of the `keys`."""
    key = data.draw(st.sampled_from([None, *keys]))
    table = table.take(np.random.default_rng(data.draw(st.integers(0, 9))).permutation(len(table)))
    for number, rows in enumerate(
        np.array_split(np.arange(len(table)), data.draw(st.integers(1, 3)))
    ):
        part = table.take(rows)
        forms = {
            name: data.draw(st.sampled_from(FORMS[name]))
            for name in FORMS
            if name in part.column_names and name != key
        }
        part = replace(part, **{name: form(part[name]) for name, form in forms.items()})
        part = part.select(data.draw(st.permutations(part.column_names)))
        for value in part[key].unique() if key else [None]:
            own = part.filter(pc.equal(part[key], value)).drop_columns([key]) if key else part
            write(
                folder / (f"{key}={quote(str(value.as_py()))}" if key else ""),
                **{f"p{number}": own},
            )
    return folder


@pytest.fixture(scope="module")
def score_rich(rich):
    scorer, options = Scorer(rich["bundle"], device="cpu"), Options(without_popularity=True)
    return lambda candidates, events: scorer.score(candidates, events, options=options).scored


@settings(max_examples=30)
@given(data=st.data())
def test_any_split_into_files_partitions_and_types_gives_the_same_scores(
    data, rich, score_rich, shop, tmp_path_factory
):
    folder, events = tmp_path_factory.mktemp("layout"), pq.read_table(rich["events"])
    events = replace(events, dwell=pc.round(events["dwell"], 1))
    split = [
        lay_out(data, shop["candidates"], folder / "c", ["user_id"]),
        lay_out(data, events, folder / "h", ["action", "dwell", "item_id"]),
    ]
    tables = (ParquetTable.open(path, "test").read() for path in split)
    assert_same_scores(score_rich(*tables), score_rich(shop["candidates"], events))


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
