"""Files as people really save them give the scores, and the training data, of clean ones."""

from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dien_batch._config import Config
from dien_batch.tables import ParquetTable

from helpers import assert_same_scores, cli, read_dataset, refusal, replace, write


def single(**options):
    def save(table, path):
        pq.write_table(table, path, **options)

    return save


def changed(change, **options):
    return lambda table, path: single(**options)(change(table), path)


def with_ids(convert):
    def change(table):
        names = {"user_id", "item_id"} & set(table.column_names)
        return replace(table, **{name: convert(table[name]) for name in names})

    return changed(change)


def with_times(convert, **options):
    def change(table):
        has_times = "timestamp" in table.column_names
        return replace(table, timestamp=convert(table["timestamp"])) if has_times else table

    return changed(change, **options)


def text(column):
    return column.cast(pa.string())


def seconds(column):
    return column.cast(pa.timestamp("s")).cast(pa.int64())


def spark(table, path):
    (path / "_temporary").mkdir(parents=True)
    pq.write_table(table, path / "_temporary" / "attempt.parquet")
    for number, part in enumerate([table[:7], table[:0], table[7:]]):
        name = f"part-0000{number}-c000.snappy.parquet"
        pq.write_table(part, path / name, flavor="spark", store_schema=False)
        (path / f".{name}.crc").write_bytes(b"crc")
    (path / "_SUCCESS").touch()
    (path / "day=20240101_$folder$").touch()


def bigquery(table, path):
    """Its exports have no extension, and store NUMERIC as decimal(38, 9)."""
    path.mkdir()
    numeric = pa.array(map(Decimal, table["item_id"].to_pylist()), pa.decimal128(38, 9))
    table = replace(table, item_id=numeric)
    pq.write_table(table[:5], path / "000000000000", store_schema=False)
    pq.write_table(table[5:], path / "000000000001", store_schema=False)


def duck(options=""):
    def save(rows, path):
        duckdb.sql(f"COPY (FROM rows) TO '{path}' (FORMAT parquet{options})")

    return save


def odd_names(table, path):
    path.mkdir()
    for number, name in enumerate(["x.parquet.gz", "a [1] *.pq", "é 100%.PARQUET"]):
        with (path / name).open("wb") as file:
            pq.write_table(table.take(np.arange(number, len(table), 3)), file)


def empty_row_groups(table, path):
    with pq.ParquetWriter(path, table.schema) as writer:
        for part in (table[:0], table[:9], table[:0], table[9:], table[:0]):
            writer.write_table(part)


def unlike_files(table, path):
    path.mkdir()
    pq.write_table(replace(table[:9], item_id=table["item_id"][:9].cast(pa.int16())), path / "a")
    pq.write_table(
        table[9:].rename_columns([name.upper() for name in table.column_names]), path / "b"
    )
    pq.write_table(pa.table(dict.fromkeys(table.column_names, pa.nulls(0))), path / "0-empty")


def pandas_range_index(table, path):
    frame = table.to_pandas()
    key = "row" if "row" in frame else "item_id"
    if frame[key].is_unique:
        frame = frame.drop(columns=key).set_axis(pd.RangeIndex(len(frame), name=key))
    frame.to_parquet(path, row_group_size=11)


FORMS = {
    "spark": spark,
    "bigquery": bigquery,
    "duckdb": duck(),
    "duckdb partitions": duck(", PARTITION_BY (item_id)"),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "polars categorical": lambda table, path: (
        pl.from_arrow(table)
        .with_columns(pl.col("item_id").cast(pl.String).cast(pl.Categorical))
        .write_parquet(path)
    ),
    "pandas": lambda table, path: table.to_pandas().sample(frac=1, random_state=0).to_parquet(path),
    "pandas index": lambda table, path: table.to_pandas().set_index("item_id").to_parquet(path),
    "pandas range index": pandas_range_index,
    "pandas categorical": lambda table, path: (
        table.to_pandas().astype({"item_id": str}).astype({"item_id": "category"}).to_parquet(path)
    ),
    "pandas partitions": lambda table, path: table.to_pandas().to_parquet(
        path, partition_cols=["item_id"]
    ),
    "odd names": odd_names,
    "empty row groups": empty_row_groups,
    "tiny row groups": single(row_group_size=3),
    "unlike files": unlike_files,
    "upper case": changed(
        lambda table: table.rename_columns([n.upper() for n in table.column_names])
    ),
    "reversed": changed(lambda table: table[::-1].select(table.column_names[::-1])),
    **{codec: single(compression=codec) for codec in ("none", "gzip", "brotli", "lz4", "zstd")},
    **{
        f"{dtype} ids": with_ids(lambda ids, dtype=dtype: ids.cast(dtype))
        for dtype in ("int8", "uint16", "uint64", "float32", "float64")
    },
    **{
        f"{dtype} ids": with_ids(lambda ids, dtype=dtype: text(ids).cast(dtype))
        for dtype in ("string", "large_string", "string_view", "binary", "binary_view")
    },
    "dictionary ids": with_ids(lambda ids: text(ids).dictionary_encode()),
    "decimal ids": with_ids(lambda ids: ids.cast(pa.decimal128(20, 0))),
    "milliseconds": with_times(lambda times: times.cast(pa.timestamp("ms"))),
    "zoned nanoseconds": with_times(lambda times: times.cast(pa.timestamp("ns", "Asia/Tokyo"))),
    "int96": single(use_deprecated_int96_timestamps=True, store_schema=False),
    "dates": with_times(lambda times: times.cast(pa.date32())),
    "iso text": with_times(lambda times: pc.strftime(times, "%Y-%m-%dT%H:%M:%S+02:00")),
    "bigquery text": with_times(lambda times: pc.strftime(times, "%Y-%m-%d %H:%M:%S UTC")),
    "shopify text": with_times(lambda times: pc.strftime(times, "%Y-%m-%d 02:00:00 +0200")),
    "dates as digits": with_times(lambda times: pc.strftime(times, "%Y%m%d").cast(pa.int32())),
    "epoch seconds": with_times(seconds),
    "epoch floats": with_times(lambda times: pc.add(seconds(times), 0.25)),
    "epoch text": with_times(lambda times: text(seconds(times))),
}


def read(path):
    return ParquetTable.open(path, "test").read()


def lower(table):
    return table.rename_columns([name.lower() for name in table.column_names])


# The job shuffles each type in a way of its own. The other forms differ only in how they are read.
SHUFFLED = [
    "spark",
    "bigquery",
    "polars categorical",
    "pandas range index",
    "pandas categorical",
    "uint64 ids",
    "float32 ids",
    "string_view ids",
    "binary_view ids",
    "zoned nanoseconds",
]


@pytest.mark.parametrize("form", FORMS)
def test_scores_and_candidate_columns_are_those_of_the_clean_files(
    form, shop, job, scorer, clean, tmp_path, many_buckets
):
    for role, table in [("candidates", shop["candidates"]), ("histories", shop["events"])]:
        job[role] = tmp_path / role
        FORMS[form](table, job[role])
    if form in SHUFFLED:
        cli("score", **job)
        scored = pq.read_table(job["output"])
    else:
        scored = scorer.score(read(job["candidates"]), read(job["histories"])).scored
    assert_same_scores(lower(scored).select(["row", "score"]), clean)
    if job["candidates"].is_file():
        saved = pq.read_schema(job["candidates"])
        assert [scored.schema.field(name).type for name in saved.names] == saved.types


def training_data(paths):
    names = "events", "items"
    of_events = read_dataset({name: paths[name] for name in names}, Config())
    of_samples = read_dataset({name: paths[name] for name in (*names, "samples")}, Config())
    return of_events.fingerprint(), of_events.catalog.items.ids, of_samples.samples.ends.tolist()


@pytest.fixture(scope="module")
def clean_training_data(paths):
    return training_data(paths)


@pytest.mark.parametrize("form", FORMS)
def test_training_sees_the_same_data(form, shop, clean_training_data, tmp_path):
    saved = {name: tmp_path / name for name in ("events", "items", "samples")}
    for name, path in saved.items():
        FORMS[form](shop[name], path)
    assert training_data(saved) == clean_training_data


def test_integers_in_one_table_meet_strings_in_the_other(shop, job, clean, tmp_path, many_buckets):
    with_ids(text)(shop["events"], tmp_path / "events")
    cli("score", **{**job, "histories": tmp_path / "events"})
    assert_same_scores(job["output"], clean)


def test_ids_that_only_look_alike_stay_apart(job, tmp_path):
    big = 2**53
    users = ["7", "007", str(big), str(big + 1)]
    events = pa.table({"user_id": pa.array([7, big + 1]), "item_id": [1, 1], "timestamp": [0, 0]})
    pq.write_to_dataset(
        pa.table({"row": range(4), "user_id": users, "item_id": [2] * 4}),
        tmp_path / "c",
        ["user_id"],
    )
    cli("score", **{**job, "candidates": tmp_path / "c", **write(tmp_path, histories=events)})
    scored = pq.read_table(job["output"]).sort_by("row")
    warm, cold, cold_big, warm_big = scored["score"].to_pylist()
    assert scored["user_id"].to_pylist() == users
    assert (warm, cold) == pytest.approx((warm_big, cold_big), abs=1e-6)
    assert abs(warm - cold) > 1e-3


@pytest.mark.parametrize("library", ["duckdb", "polars", "pandas"])
def test_histories_as_lists(library, shop, job, scorer, tmp_path, many_buckets):
    events = replace(shop["events"], timestamp=pa.array(np.arange(len(shop["events"]))))
    file = tmp_path / "lists.parquet"
    if library == "duckdb":
        duckdb.sql(
            "SELECT user_id, list(item_id ORDER BY timestamp) history FROM events GROUP BY ALL"
        ).write_parquet(str(file))
    elif library == "polars":
        pl.from_arrow(events).group_by("user_id").agg(
            history=pl.col("item_id").cast(pl.String)
        ).write_parquet(file)
    else:
        events.to_pandas().groupby("user_id").agg(history=("item_id", list)).to_parquet(file)
    cli("score", **{**job, "histories": file})
    assert_same_scores(job["output"], scorer.score(shop["candidates"], events).scored)
    rows = write(tmp_path, events=events)
    assert (
        read_dataset({"events": file}, Config()).fingerprint()
        == read_dataset(rows, Config()).fingerprint()
    )


@pytest.mark.parametrize("pattern", ["day=*/*.parquet", "day=[12]", "**/*.parquet", "."])
def test_globs_and_partition_columns(pattern, shop, scorer, clean, tmp_path):
    candidates = replace(shop["candidates"], day=pa.array(np.arange(len(clean)) % 2 + 1))
    pq.write_to_dataset(candidates, tmp_path / "c", ["day"])
    scored = scorer.score(read(f"{tmp_path}/c/{pattern}"), shop["events"]).scored
    assert_same_scores(scored, clean)
    assert scored.sort_by("row")["day"].equals(candidates["day"])


def test_other_columns_keep_their_types_and_values(shop, job, tmp_path, many_buckets):
    rows = len(shop["candidates"])
    words = pa.array(np.resize(["low", "high", None], rows), pa.string())
    extras = {
        "view": words.cast(pa.string_view()),
        "views": pa.ListArray.from_arrays(np.arange(rows + 1), words.cast(pa.string_view())),
        "ordered": pa.array(pd.Categorical(words.to_pylist(), ["low", "high"], ordered=True)),
        "record": pa.StructArray.from_arrays([words], ["word"]),
        "mapping": pa.array([{"k": 1}] * rows, pa.map_(pa.string(), pa.int8())),
        "vector": pa.FixedSizeListArray.from_arrays(np.arange(2.0 * rows, dtype=np.float32), 2),
        "key": pa.array([bytes(16)] * rows, pa.uuid()),
        "nothing": pa.nulls(rows),
        "": pa.array(range(rows)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((rows, 2, 2))),
        "seen at": pa.array(range(rows), pa.timestamp("ns", "Europe/Paris")),
    }
    job |= write(tmp_path, candidates=replace(shop["candidates"], **extras))
    cli("score", **job)
    given, scored = pq.read_table(job["candidates"]), pq.read_table(job["output"])
    assert scored.schema.equals(given.schema.append(pa.field("score", pa.float32())))
    frames = [
        table.drop_columns(["seen at"]).to_pylist()
        for table in (given, scored.drop_columns(["score"]))
    ]
    assert frames[0] == sorted(frames[1], key=lambda row: row["row"])


def test_files_that_disagree_on_a_type_or_a_column_are_named(shop, job, tmp_path):
    table = shop["candidates"]
    write(tmp_path / "types", a=table, b=replace(table, item_id=pa.repeat([1], len(table))))
    write(tmp_path / "columns", a=table, b=table.drop_columns(["item_id"]))
    assert "'item_id' is list<element: int64> in" in refusal(
        "score", **{**job, "candidates": tmp_path / "types"}
    )
    assert "b.parquet has no column 'item_id'" in refusal(
        "score", **{**job, "candidates": tmp_path / "columns"}
    )


def test_a_csv_and_a_delta_table_are_explained(shop, job, tmp_path):
    shop["candidates"].to_pandas().to_csv(tmp_path / "c.parquet")
    message = refusal("score", **{**job, "candidates": tmp_path / "c.parquet"})
    assert "c.parquet is not a Parquet file. If it is a CSV, convert it" in message
    write(tmp_path / "delta", a=shop["candidates"])
    (tmp_path / "delta" / "_delta_log").mkdir()
    assert "Delta table" in refusal("score", **{**job, "candidates": tmp_path / "delta"})
