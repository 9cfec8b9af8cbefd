"""Columns whose types differ from file to file keep their values."""

from datetime import UTC, datetime
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dien_batch import DienError, Options, Scorer
from dien_batch.tables import ParquetTable

from helpers import assert_same_scores, cli, replace, write

NOON, FAR = datetime(2024, 1, 1, 12, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


GAINED = pa.struct([("a", pa.int64()), pa.field("b", pa.string(), nullable=False)])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([2**60 + 1], [1e15, None], [str(2**60 + 1), "1" + "0" * 15, None]),
        ([7], [2.5], [7.0, 2.5]),
        ([-1], pa.array([2**63], pa.uint64()), ["-1", str(2**63)]),
        ([7], ["007"], ["7", "007"]),
        ([True], [2], [1, 2]),
        (pa.array([NOON], pa.timestamp("ns", "UTC")), [FAR], [NOON, FAR]),
        (pa.array([NOON], pa.timestamp("ms", "Etc/UTC")), [NOON], [NOON, NOON]),
        (
            [{"a": 1}],
            pa.array([{"a": 2, "b": "x"}], GAINED),
            [{"a": 1, "b": None}, {"a": 2, "b": "x"}],
        ),
    ],
)
def test_a_type_that_drifts_keeps_every_value(first, second, expected, tmp_path):
    write(tmp_path, a={"x": first}, b={"x": second})
    assert ParquetTable.open(tmp_path, "test").read()["x"].to_pylist() == expected


def test_a_value_that_cannot_be_kept_is_named_with_its_file_and_column(tmp_path):
    write(tmp_path, a={"seen": pa.array([1], pa.timestamp("ns", "UTC"))}, b={"seen": [FAR]})
    with pytest.raises(DienError, match=r"Column 'seen' is timestamp\[ns, tz=UTC\] in .*a.parquet"):
        ParquetTable.open(tmp_path, "test").read()


def test_a_column_that_is_not_read_may_be_anything(job, shop, clean, tmp_path):
    first, second = shop["events"][:99], shop["events"][99:]
    days = {
        "a": replace(first, note=first["timestamp"]),
        "b": replace(second, note=pa.repeat([1], len(second))),
    }
    write(tmp_path / "days", **days)
    cli("score", **job | {"histories": tmp_path / "days"})
    assert_same_scores(job["output"], clean)


def test_categories_that_differ_by_file(job, scorer, shop, tmp_path):
    names = [[f"{day}-{n}" for n in range(100)] for day in range(2)]
    frames = [pd.DataFrame({"user_id": 1, "item_id": 3, "ad": pd.Categorical(x)}) for x in names]
    tables = list(map(pa.Table.from_pandas, frames))
    write(tmp_path / "c", a=tables[0], b=tables[1])
    cli("score", **job | {"candidates": tmp_path / "c"})
    in_memory = scorer.score(
        pa.concat_tables(tables), shop["events"], options=Options(top_k=500, group_by="ad")
    )
    for scored in (pq.read_table(job["output"]), in_memory.scored):
        assert sorted(scored["ad"].to_pylist()) == sorted(names[0] + names[1])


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
