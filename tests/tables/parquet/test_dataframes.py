"""Tables that come as pandas or Polars DataFrames."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dien_batch import DienError, Options
from dien_batch.tables import open_table


def test_a_frames_column_is_converted_only_if_it_is_read():
    frame = pd.DataFrame({"history": [[1], [2]], "note": ["a", 1], 7: [{}, 1j], "n": [1.5, 2]})
    table = open_table(frame.rename_axis("user_id"), "histories")
    assert table.schema.field("history").type == pa.list_(pa.int64())
    selected = table.select(["user_id", "history", "n"])
    assert selected.read().to_pylist()[1] == {"user_id": 1, "history": [2], "n": 2}
    assert selected.schema.types == [table.schema.field(n).type for n in selected.schema.names]
    with pytest.raises(DienError, match="note"):
        table.select(["note"]).read()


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
