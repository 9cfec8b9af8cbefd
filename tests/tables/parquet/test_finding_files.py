"""Which files make a table, and which folders are refused."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError
from dien_batch.tables import open_table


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
def test_a_glob_takes_the_files_and_folders_that_it_matches(pattern, expected, tmp_path):
    lay_out(tmp_path, "a.pq", "x/b.pq", "x/y/c.pq", "x/_old/c.pq", "xx/d.pq")
    assert names_in(tmp_path / pattern) == expected


def test_two_stars_inside_a_name_are_refused(tmp_path):
    lay_out(tmp_path, "a.pq")
    with pytest.raises(DienError, match="must be a whole part"):
        names_in(tmp_path / "a**")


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
def test_the_markers_of_other_folders_do_not_matter(path, tmp_path):
    others = "_temporary/0/", "t/day=2/_temporary/0/", "t/other/_delta_log/", "t/day=1/DONE"
    lay_out(tmp_path, "t/day=1/a.pq", *others)
    assert names_in(tmp_path / path) == ["t/day=1/a.pq"]


@pytest.mark.parametrize("path", [".", "caf\udce9.parquet"])
def test_a_latin_1_name_is_explained(path, tmp_path):
    lay_out(tmp_path, "a.pq", "caf\udce9.parquet")
    with pytest.raises(DienError, match=r"(?=.*caf).*UTF-8") as refusal:
        names_in(tmp_path / path)
    assert str(refusal.value).isascii()
