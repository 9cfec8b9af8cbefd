"""How a file's columns are read, in batches of bounded size."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError
from dien_batch.tables import open_table
from dien_batch.tables.parquet import _splits


@pytest.mark.parametrize(
    ("zone", "store_schema", "expected"),
    [(None, False, "UTC"), ("Asia/Tokyo", True, "UTC"), (None, True, None)],
)
def test_int96_times_are_instants_unless_the_file_says_not(zone, store_schema, expected, tmp_path):
    times = pa.array([7], pa.timestamp("us", zone))
    table = pa.table({"at": times, "each": pa.ListArray.from_arrays([0, 1], times)})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    pq.write_table(table, tmp_path / "t", **options)
    read = open_table(tmp_path / "t", "events").read().combine_chunks()
    wanted = pa.array([7], pa.timestamp("us", expected))
    assert read["at"].chunk(0) == read["each"].chunk(0).flatten() == wanted


NESTINGS = {
    "plain": lambda text: text,
    "list": lambda text: pa.ListArray.from_arrays(np.arange(len(text) + 1), text),
    "struct": lambda text: pa.StructArray.from_arrays([np.arange(len(text)), text], ["n", "text"]),
    "map": lambda text: pa.MapArray.from_arrays(np.arange(len(text) + 1), ["k"] * len(text), text),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("store_schema", [False, True])
def test_batches_are_sized_by_their_decoded_bytes(nesting, store_schema, tmp_path, monkeypatch):
    monkeypatch.setattr(_splits, "_BATCH_BYTES", 100_000)
    monkeypatch.setattr(_splits, "_SMALL_CHUNK", 0)
    text = pa.array([None] + ["short"] * 1200 + ["long" * 500] * 799)
    table = pa.table({"text": NESTINGS[nesting](text)})
    pq.write_table(table, tmp_path / "t", row_group_size=1000, store_schema=store_schema)
    batches = list(open_table(tmp_path / "t", "candidates").batches())
    assert pa.concat_tables(batches).to_pylist() == table.to_pylist()
    assert len(batches[0]) == 1000
    assert max(batch.nbytes for batch in batches) < 110_000


def test_ids_of_128_bits_are_refused_with_their_fix(tmp_path):
    frame = pl.DataFrame({"user_id": pl.Series([1, 2**100], dtype=pl.Int128)})
    frame.write_parquet(tmp_path / "events.parquet")
    for source in (frame, tmp_path / "events.parquet"):
        with pytest.raises(DienError, match=r"Int128.* text"):
            open_table(source, "events")
