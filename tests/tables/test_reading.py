"""Which files are a table, which are refused, and how its columns are read."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError
from dien_batch._config import Features
from dien_batch.tables import (
    Field,
    canonical_ids,
    example_ids,
    inexact_ids,
    open_table,
    require_column,
)
from dien_batch.tables.parquet import _splits


def lay_out(folder, *names):
    """A name that ends in .pq is a table that holds that name. Others are empty."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".pq"):
            pq.write_table(pa.table({"name": [name]}), folder / name)
        elif name.endswith("/"):
            (folder / name).mkdir()
        else:
            (folder / name).touch()


def names_in(path):
    return open_table(path, "events").read()["name"].to_pylist()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.pq", ["a.pq"]),
        ("**/c.pq", ["x/y/c.pq"]),
        ("**/[ab].pq", ["a.pq", "x/b.pq"]),
        ("?", ["x/b.pq", "x/y/c.pq"]),
        ("x/**", ["x/b.pq", "x/y/c.pq"]),
        ("x[!a]/*", ["xx/d.pq"]),
    ],
)
def test_globs(pattern, expected, tmp_path):
    lay_out(tmp_path, "a.pq", "x/b.pq", "x/y/c.pq", "x/_old/c.pq", "xx/d.pq")
    assert names_in(tmp_path / pattern) == expected


@pytest.mark.parametrize("path", ["t", "t/day=1", "t/*/*.pq", "t/day=1/*", "t/**/a.pq", "*"])
@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        ("t/_temporary/0/", "unfinished"),
        ("t/day=1/.spark-staging-7/b.pq", "unfinished"),
        ("t/_delta_log/0.json", "Delta table"),
        ("t/.hoodie/", "Hudi table"),
    ],
)
def test_files_that_are_not_their_table_are_refused_by_any_path(mark, cause, path, tmp_path):
    lay_out(tmp_path, "t/day=1/a.pq", mark)
    with pytest.raises(DienError, match=cause):
        names_in(tmp_path / path)


@pytest.mark.parametrize("path", ["t", "t/data", "t/data/day=1", "t/**/*.pq", "t/d*/*/*.pq"])
def test_a_damaged_iceberg_table_is_refused_by_any_path(path, tmp_path):
    lay_out(tmp_path, "t/data/day=1/a.pq", "t/metadata/v1.metadata.json")
    with pytest.raises(DienError, match="Iceberg table"):
        names_in(tmp_path / path)


@pytest.mark.parametrize("name", ["part-00001", "b.snappy.parquet", "events-000000000001"])
def test_a_part_of_no_bytes_is_named(name, tmp_path):
    lay_out(tmp_path, "a.pq", name, "_SUCCESS")
    with pytest.raises(DienError, match=f"{name} is empty"):
        names_in(tmp_path)


def test_an_append_is_unfinished_once_it_has_added_a_part(tmp_path):
    lay_out(tmp_path, "a.pq", "_SUCCESS", "_temporary/0/")
    for name in ("a.pq", "_SUCCESS"):
        os.utime(tmp_path / name, (1e9, 1e9))
    assert names_in(tmp_path) == ["a.pq"]
    lay_out(tmp_path, "b.pq")
    with pytest.raises(DienError, match="unfinished"):
        names_in(tmp_path)


@pytest.mark.parametrize("path", ["t/day=1", "t/day=[01]/*", "t/*=1"])
def test_the_marks_of_other_folders_do_not_matter(path, tmp_path):
    others = "_temporary/0/", "t/day=2/_temporary/0/", "t/other/_delta_log/", "t/day=1/DONE"
    lay_out(tmp_path, "t/day=1/a.pq", *others)
    assert names_in(tmp_path / path) == ["t/day=1/a.pq"]


@pytest.mark.parametrize("path", [".", "caf\udce9.parquet"])
def test_a_latin_1_name_is_explained(path, tmp_path):
    lay_out(tmp_path, "a.pq", "caf\udce9.parquet")
    with pytest.raises(DienError, match=r"(?=.*caf).*UTF-8") as refusal:
        names_in(tmp_path / path)
    assert str(refusal.value).isascii()


def test_escape_codes_in_a_name_are_spelled_out():
    with pytest.raises(DienError) as refusal:
        require_column(pa.schema({"\x1b[2J\x9bé": pa.int8()}), "user_id", "user_id", "events")
    assert r"it has \x1b[2J\x9bé." in str(refusal.value)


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


def test_a_frames_column_is_converted_only_if_it_is_read():
    frame = pd.DataFrame({"history": [[1], [2]], "note": ["a", 1], 7: [{}, 1j], "n": [1.5, 2]})
    table = open_table(frame.rename_axis("user_id"), "histories")
    assert table.schema.field("history").type == pa.list_(pa.int64())
    selected = table.select(["user_id", "history", "n"])
    assert selected.read().to_pylist()[1] == {"user_id": 1, "history": [2], "n": 2}
    assert selected.schema.types == [table.schema.field(n).type for n in selected.schema.names]
    with pytest.raises(DienError, match="note"):
        table.select(["note"]).read()


def test_a_tensor_is_a_vector():
    vectors = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)
    tensors = pa.chunked_array([pa.FixedShapeTensorArray.from_numpy_ndarray(vectors)])
    field = Field.fit("x", "vector", tensors, np.ones(5, int), Features())
    lists = pa.chunked_array([vectors.tolist()])
    assert np.array_equal(field.vectors(tensors), field.vectors(lists))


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
