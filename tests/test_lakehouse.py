"""Reading Delta and Iceberg tables."""

import json
import shutil
import sys
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake
from pyiceberg import catalog as catalogs
from pyiceberg.types import LongType, StringType

import dien_batch
from dien_batch import DienError
from dien_batch.pipeline._reads import _READS, Read
from dien_batch.tables import open_table

from cloud import BUCKET, upload
from helpers import replace, scores_by_row, write
from lakehouse import (
    add_delete_file,
    add_deletion_vector,
    commit,
    first_action,
    rows_in,
    sqlite_catalog,
)

SMALL = pa.table({"n": [0, 1, 2, 3], "a": list("wxyz"), "b": list("WXYZ")})
NESTED = pa.table({"n": [0], "s": [[{"a": 1, "b": 2}]]})
MAPPED = "delta.columnMapping.mode"


@pytest.fixture
def catalog(tmp_path):
    return sqlite_catalog(tmp_path)


def iceberg(catalog, rows, name="t"):
    table = catalog.create_table(f"shop.{name}", rows.schema)
    table.append(rows)
    return table


def with_mistakes(rows):
    """User 3's items are wrong, and user 4's rows are there again under the id 1000."""
    wrong = replace(rows, item_id=pc.if_else(pc.equal(rows["user_id"], 3), -1, 1))
    wrong = replace(rows, item_id=pc.multiply(wrong["item_id"], rows["item_id"]))
    extra = rows.filter(pc.field("user_id") == 4)
    return pa.concat_tables([wrong, replace(extra, user_id=pa.repeat(1000, len(extra)))])


def worn_delta(rows, name, folder, _):
    path, half = folder / name, len(rows) // 2
    write_deltalake(path, with_mistakes(rows[:half])[:9])
    write_deltalake(path, with_mistakes(rows[:half])[9:], mode="append")
    DeltaTable(path).update({"item_id": "-item_id"}, predicate="user_id = 3")
    DeltaTable(path).delete("user_id = 1000")
    write_deltalake(path, rows[half : half + 5], mode="append")
    assert DeltaTable(path).optimize.compact()["numFilesRemoved"] > 1
    later = rows[half + 5 :]
    later = later.append_column("note", pa.repeat("new", len(later)))
    write_deltalake(path, later, mode="append", schema_mode="merge")
    return path


def worn_iceberg(rows, name, folder, catalog):
    half = len(rows) // 2
    table = iceberg(catalog, with_mistakes(rows[:half]), name)
    table.overwrite(rows.filter(pc.field("user_id") == 3), "user_id = 3")
    table.delete("user_id = 1000")
    table.overwrite(table.scan().to_arrow())  # pyiceberg has no other compaction
    with table.update_schema() as schema:
        schema.add_column("note", StringType())
    table.append(rows[half:].append_column("note", pa.repeat("new", len(rows) - half)))
    return folder / "shop" / name


@pytest.mark.parametrize("worn", [worn_delta, worn_iceberg])
def test_after_every_kind_of_change_the_scores_are_those_of_plain_parquet(
    worn, job, shop, catalog, tmp_path
):
    tables = {"candidates": shop["candidates"], "histories": shop["events"]}
    tables = {role: worn(rows, role, tmp_path, catalog) for role, rows in tables.items()}
    plain = dien_batch.score(**job | {"output": tmp_path / "plain"})
    assert dien_batch.score(**job | tables)["counts"] == plain["counts"]
    assert scores_by_row(job["output"]).tolist() == scores_by_row(tmp_path / "plain").tolist()
    assert set(pq.read_table(job["output"])["note"].to_pylist()) == {None, "new"}


def test_no_path_into_a_table_reads_its_files(catalog, tmp_path):
    write_deltalake(tmp_path / "delta", SMALL, partition_by="n")
    iceberg(catalog, SMALL)
    files = [str(next((tmp_path / name).rglob("*.parquet"))) for name in ("delta", "shop")]
    for path in ("delta/*/*.parquet", "delta/n=1", "del*", "shop/t/data", "shop", *files):
        with pytest.raises(DienError, match=r"give the table's own folder, \S*/(delta|shop/t),"):
            open_table(tmp_path / path, "events")


def test_partitions_have_the_values_and_types_of_the_log(tmp_path):
    rows = {
        "n": [0, 1],
        "id": ["007", "x y/%é"],
        "day": [date(2024, 1, 31), None],
        "at": [datetime(2024, 1, 31, 9, tzinfo=UTC)] * 2,
    }
    write_deltalake(tmp_path / "a b", pa.table(rows), partition_by=["id", "day", "at"])
    (tmp_path / "link").symlink_to(tmp_path / "a b")
    assert rows_in(tmp_path / "a b") == rows_in(tmp_path / "link") == rows


def test_a_version_can_be_named_until_it_is_vacuumed(tmp_path):
    write_deltalake(tmp_path / "t", SMALL)
    DeltaTable(tmp_path / "t").delete()
    assert rows_in(tmp_path / "t") == SMALL[:0].to_pydict()
    assert rows_in(tmp_path / "t@v0") == SMALL.to_pydict()
    with pytest.raises(DienError, match="Cannot use the Delta table"):
        rows_in(tmp_path / "t@v7")
    DeltaTable(tmp_path / "t").vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(DienError, match="vacuumed"):
        rows_in(tmp_path / "t@v0")


def test_a_deletion_vector_is_applied_in_each_split(tmp_path):
    folder, deleted = tmp_path / "a b", [0, 7, *range(9000, 18_000), 26_200, 26_999]
    write_deltalake(
        folder,
        pa.table({"n": range(30_000)}),
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=WriterProperties(max_row_group_size=9000),
    )
    add_deletion_vector(folder, deleted)
    expected, table = sorted(set(range(30_000)) - set(deleted)), open_table(folder, "events")
    assert rows_in(folder)["n"] == expected
    (read,) = _READS.validate_json(_READS.dump_json([Read("events", list(table.splits(1)))]))
    batches = [batch for split in read.splits for batch in split.read(table.schema)]
    assert pa.concat_tables(batches)["n"].to_pylist() == expected


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_that_swapped_names(mode, tmp_path):
    write_deltalake(tmp_path, SMALL, partition_by="n", configuration={MAPPED: mode})
    metadata = first_action(tmp_path, "metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"][1]["name"], schema["fields"][2]["name"] = "b", "a"
    commit(tmp_path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert rows_in(tmp_path) == SMALL.rename_columns(["n", "b", "a"]).to_pydict()


def test_iceberg_columns_that_were_renamed_widened_or_added_again(catalog, tmp_path):
    table = iceberg(catalog, replace(SMALL, n=SMALL["n"].cast("int32")))
    with table.update_schema() as schema:
        schema.delete_column("a").update_column("n", LongType())
    with table.update_schema() as schema:
        schema.rename_column("b", "c").add_column("a", StringType())
    assert rows_in(tmp_path / "shop/t") == {"n": [0, 1, 2, 3], "c": list("WXYZ"), "a": [None] * 4}


def test_iceberg_files_without_ids_and_partitions(catalog, tmp_path):
    rows = SMALL.append_column("day", pa.repeat(date(2024, 1, 31), 4))
    table = catalog.create_table("shop.t", rows.schema)
    with table.update_spec() as spec:
        spec.add_identity("day")
    file = write(tmp_path / "plain", file=rows)["file"]
    table.add_files([str(file)])
    pq.write_table(SMALL, file)  # as Hive wrote it
    with table.update_schema() as schema:
        schema.rename_column("a", "c")
    assert rows_in(tmp_path / "shop/t") == rows.rename_columns({"a": "c"}).to_pydict()


def test_a_mapping_inside_a_column_is_refused_only_if_that_is_read(catalog, tmp_path):
    write_deltalake(tmp_path / "delta", NESTED, configuration={MAPPED: "name"})
    table = iceberg(catalog, NESTED)
    assert rows_in(tmp_path / "shop/t") == NESTED.to_pydict()
    with table.update_schema() as schema:
        schema.rename_column("s.element.a", "c")
    for path in ("delta", "shop/t"):
        assert rows_in(tmp_path / path, "n") == {"n": [0]}
        with pytest.raises(DienError, match="fields inside column 's'"):
            rows_in(tmp_path / path)


def test_position_deletes_are_applied(catalog, tmp_path):
    add_delete_file(iceberg(catalog, SMALL), [2, 0, 2], "POSITION_DELETES")
    assert rows_in(tmp_path / "shop/t") == SMALL.take([1, 3]).to_pydict()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(["EQUALITY_DELETES"], "equality deletes"), (["POSITION_DELETES", "PUFFIN"], "PUFFIN")],
)
def test_other_deletes_are_refused(kind, cause, catalog, tmp_path):
    add_delete_file(iceberg(catalog, SMALL), [0], *kind)
    with pytest.raises(DienError, match=f"{cause}.*rewrite_data_files"):
        rows_in(tmp_path / "shop/t")


def test_where_the_folder_leaves_doubt_the_catalog_decides(catalog, tmp_path, monkeypatch):
    iceberg(catalog, SMALL).append(SMALL)
    catalog.drop_table("shop.t")
    table = iceberg(catalog, SMALL[:1])
    with pytest.raises(DienError, match="Only its catalog knows"):
        rows_in(tmp_path / "shop/t")
    monkeypatch.setattr(catalogs._ENV_CONFIG, "config", {"catalog": {"lake": catalog.properties}})
    for name in ("iceberg://lake/shop.t", table.metadata_location):
        assert rows_in(name) == SMALL[:1].to_pydict()
    for name in ("iceberg://lake/shop.none", "iceberg://none/shop.t"):
        with pytest.raises(DienError, match="CATALOG/NAMESPACE"):
            rows_in(name)


def test_a_commit_that_is_under_way_is_not_read(catalog, tmp_path):
    iceberg(catalog, SMALL)
    (tmp_path / "shop/t/metadata/12345678-aaaa-bbbb-cccc-0123456789ab.metadata.json").touch()
    with pytest.raises(DienError, match="Only its catalog knows"):
        rows_in(tmp_path / "shop/t")


def test_a_copy_of_an_iceberg_table_does_not_read_the_original(catalog, tmp_path):
    iceberg(catalog, SMALL)
    with pytest.raises(DienError, match="copied or moved"):
        rows_in(shutil.copytree(tmp_path / "shop/t", tmp_path / "copy"))


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    write_deltalake(tmp_path, SMALL)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(DienError, match="`delta` extra"):
        rows_in(tmp_path)


def test_a_delta_table_on_s3(object_stores, tmp_path):
    write_deltalake(tmp_path, SMALL, partition_by="n")
    DeltaTable(tmp_path).delete("a = 'z'")
    assert rows_in(upload(tmp_path, f"s3://{BUCKET}/lake/a b")) == SMALL[:3].to_pydict()
