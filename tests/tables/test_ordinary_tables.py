"""Tables that drift from file to file or come from DataFrames."""

from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError, Options
from dien_batch.tables import ParquetTable, open_table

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


@pytest.mark.parametrize("top_k", [None, 2])
def test_a_scorer_keeps_the_columns_of_dataframes(top_k, scorer, shop):
    pairs = {"user_id": [1, 2], "item_id": [3, 4]}
    extras = {
        "lists": pl.Series([["a"], ["b"]], dtype=pl.List(pl.Categorical)),
        "record": pl.Series([{"x": "a"}, {"x": "b"}], dtype=pl.Struct({"x": pl.Categorical})),
        "array": pl.Series([["a"], ["b"]], dtype=pl.Array(pl.String, 1)),
    }
    for frame in (pl.DataFrame(pairs | extras), pd.DataFrame(pairs | {"band": pd.cut([1, 5], 2)})):
        scored, given = (
            scorer.score(frame, shop["events"], options=Options(top_k=top_k)).scored,
            pa.table(frame),
        )
        assert scored.select(given.column_names).schema.types == given.schema.types
        assert scored.select(given.column_names).to_pylist() == given.to_pylist()


def test_ids_of_mixed_types_are_named(scorer, shop):
    with pytest.raises(DienError, match=r"candidates table.*column item_id"):
        scorer.score(pd.DataFrame({"user_id": [1, 2], "item_id": [3, "a"]}), shop["events"])


def test_a_scorer_converts_only_the_columns_that_it_reads(scorer, shop):
    def with_note(table):
        return table.to_pandas().assign(note=([1, "a"] * len(table))[: len(table)])

    tables = {"histories": shop["events"], "available": shop["items"]}
    frames, options = {name: with_note(table) for name, table in tables.items()}, Options(top_k=3)
    expected = scorer.score(None, **tables, options=options).scored
    assert scorer.score(None, **frames, options=options).scored.equals(expected)


def test_a_huge_id_is_refused_before_it_is_copied_into_explanations(scorer):
    histories = {"user_id": [1], "history": [["x" * 10**6]]}
    with pytest.raises(DienError, match="bytes, which is the limit"):
        scorer.score(None, histories, options=Options(top_k=9, explain=1))


def test_escape_codes_in_a_name_do_not_reach_the_terminal(job, shop, tmp_path):
    name = "id\x1b[2J"
    ids = [None, *shop["candidates"]["item_id"].to_pylist()[1:]]
    candidates = replace(shop["candidates"], item_id=[ids]).rename_columns({"item_id": name})
    job |= write(
        tmp_path, candidates=candidates, histories=shop["events"].rename_columns({"item_id": name})
    )
    shown = cli("predict", job.pop("model"), **job, column=f"item_id={name}").output
    assert r"missing id\x1b[2J" in shown


def test_ids_of_128_bits_are_refused_with_their_fix(tmp_path):
    frame = pl.DataFrame({"user_id": pl.Series([1, 2**100], dtype=pl.Int128)})
    frame.write_parquet(tmp_path / "events.parquet")
    for source in (frame, tmp_path / "events.parquet"):
        with pytest.raises(DienError, match=r"Int128.* text"):
            open_table(source, "events")
