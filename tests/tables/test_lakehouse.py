"""Reading Delta and Iceberg tables."""

import json
import shutil
import sys
import uuid
from contextlib import nullcontext
from datetime import UTC, date, datetime
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg import catalog as catalogs
from pyiceberg.types import LongType, StringType

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.tables import open_table, using_delta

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


@pytest.fixture(scope="module")
def plain(bundle, paths, tmp_path_factory):
    """The counts and the scores of a job over plain Parquet files."""
    output = tmp_path_factory.mktemp("plain") / "out"
    tables = {"candidates": paths["candidates"], "histories": paths["events"]}
    summary = dien_batch.score(model=bundle, **tables, output=output, device="cpu")
    return summary["counts"], scores_by_row(output).tolist()


@pytest.mark.parametrize("worn", [worn_delta, worn_iceberg])
def test_after_every_kind_of_change_the_scores_are_those_of_plain_parquet(
    worn, job, plain, shop, catalog, tmp_path
):
    tables = {"candidates": shop["candidates"], "histories": shop["events"]}
    tables = {role: worn(rows, role, tmp_path, catalog) for role, rows in tables.items()}
    counts = dien_batch.score(**job | tables)["counts"]
    assert (counts, scores_by_row(job["output"]).tolist()) == plain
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
        with pytest.raises(DienError, match="Fields inside column 's'"):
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


@pytest.mark.parametrize("moved", ["data", "metadata"])
def test_an_iceberg_data_file_is_known_wherever_it_lies(moved, catalog, tmp_path):
    properties = {f"write.{moved}.path": str(tmp_path / "elsewhere")}
    table = catalog.create_table("shop.events", SMALL.schema, properties=properties)
    table.append(SMALL)
    table.delete("n = 1")
    (task,) = table.scan().plan_files()
    file = Path(task.file.file_path.removeprefix("file://"))
    for path in (file.parent, shutil.copy(file, tmp_path / "copy.parquet")):
        with pytest.raises(DienError, match="data file of an Iceberg table"):
            open_table(path, "events")
    assert rows_in(table.metadata_location)["n"] == [0, 2, 3]
    export = write(tmp_path, export=table.scan().to_arrow())["export"]
    assert rows_in(export)["n"] == [0, 2, 3]


@pytest.mark.parametrize(
    ("note", "is_refused"), [("iceberg.schema", True), ("parquet.proto.class", False)]
)
def test_field_ids_of_other_writers_are_no_sign_of_iceberg(note, is_refused, tmp_path):
    schema = pa.schema([pa.field("n", pa.int64(), metadata={"PARQUET:field_id": "1"})])
    with pq.ParquetWriter(tmp_path / "a", schema, store_schema=False) as writer:
        writer.write_table(SMALL.select(["n"]).cast(schema))
        writer.add_key_value_metadata({note: "{}"})
    with pytest.raises(DienError, match="Iceberg") if is_refused else nullcontext():
        assert rows_in(tmp_path / "a") == {"n": [0, 1, 2, 3]}


def with_fields(table, change):
    """The path of the table's metadata, after `change` to its schema's list of fields."""
    file = Path(table.metadata_location.removeprefix("file://"))
    metadata = json.loads(file.read_text())
    change(metadata["schemas"][-1]["fields"])
    file.write_text(json.dumps(metadata))
    return file


def test_a_default_inside_an_iceberg_struct_never_becomes_null(catalog):
    rows = pa.table({"n": [0], "s": [{"a": 1}]})
    (table := catalog.create_table("shop.events", rows.schema)).append(rows)
    added = {"id": 9, "name": "b", "type": "long", "required": False, "initial-default": 5}
    path = with_fields(table, lambda fields: fields[1]["type"]["fields"].append(added))
    assert rows_in(path, "n") == {"n": [0]}
    with pytest.raises(DienError, match="have a default"):
        rows_in(path)


def test_bytes_and_uuids_of_an_iceberg_table_keep_their_values(catalog):
    key = uuid.UUID(int=2**127 + 255)
    inner = pa.StructArray.from_arrays([pa.array([key.bytes], pa.uuid())], ["key"])
    rows = pa.table({"n": [0], "s": inner})
    (table := catalog.create_table("shop.events", rows.schema)).append(rows)
    added = [
        {"id": 8, "name": "raw", "type": "binary", "required": False, "initial-default": "FF00"},
        {"id": 9, "name": "key", "type": "uuid", "required": False, "initial-default": str(key)},
    ]
    path = with_fields(table, lambda fields: fields.extend(added))
    assert rows_in(path) == {"n": [0], "s": [{"key": key}], "raw": [b"\xff\x00"], "key": [key]}


def rewrite_log(folder, old, new, version=0):
    file = folder / f"_delta_log/{version:020d}.json"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_a_delta_partition_without_a_zone_has_none(tmp_path):
    times = [datetime(2024, 1, day, 9, tzinfo=UTC) for day in (1, 2)]
    write_deltalake(tmp_path, pa.table({"n": [0, 1], "at": times}), partition_by="at")
    assert rows_in(tmp_path)["at"] == times
    rewrite_log(tmp_path, '"2024-01-01T09:00:00.000000Z"', '"2024-01-01 09:00:00"')
    assert rows_in(tmp_path, "n") == {"n": [0, 1]}
    with pytest.raises(DienError, match="in their writer's"):
        rows_in(tmp_path)
    rewrite_log(tmp_path, '"2024-01-02T09:00:00.000000Z"', '"2024-01-02 09:00:00"')
    assert rows_in(tmp_path)["at"] == [time.replace(tzinfo=None) for time in times]


@pytest.mark.parametrize("storage", ["p", "u", "i"])
def test_a_widened_delta_table_with_each_kind_of_deletion_vector(storage, tmp_path):
    narrow = SMALL.cast(SMALL.schema.set(0, pa.field("n", pa.int32())))
    write_deltalake(tmp_path, narrow, configuration={"delta.enableDeletionVectors": "true"})
    add_deletion_vector(tmp_path, [1, 2], storage)
    assert pa.table(DeltaTable(tmp_path).scan())["n"].to_pylist() == [0, 3]
    rewrite_log(tmp_path, '"deletionVectors"', '"deletionVectors","typeWidening"')
    rewrite_log(tmp_path, r"\"integer\"", r"\"long\"")
    assert open_table(tmp_path, "events").schema.field("n").type == pa.int64()
    assert rows_in(tmp_path)["n"] == [0, 3]
    rewrite_log(tmp_path, '"cardinality": 2', '"cardinality": 1', version=1)
    with pytest.raises(DienError, match=r"deletion vector .* is damaged"):
        rows_in(tmp_path)


def test_a_delta_file_at_an_absolute_path(tmp_path):
    write_deltalake(tmp_path / "clone", SMALL)
    name = first_action(tmp_path / "clone", "add")["path"]
    (tmp_path / "clone" / name).rename(tmp_path / name)
    rewrite_log(tmp_path / "clone", name, str(tmp_path / name))
    assert rows_in(tmp_path / "clone") == SMALL.to_pydict()


def test_delta_gets_the_region_that_arrow_found(object_stores, monkeypatch):
    store = SimpleNamespace(region="eu-north-1")
    root = Location.parse(f"s3://{BUCKET}/table")
    monkeypatch.setattr(Location, "filesystem", store)
    with using_delta(root) as (_, options):
        assert options["aws_region"] == "eu-north-1"
