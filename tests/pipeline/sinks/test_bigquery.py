"""The load job's request, against a loopback server that keeps a few of BigQuery's rules."""

from contextlib import nullcontext
from decimal import Decimal
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dien_batch._storage import Location
from dien_batch.pipeline.sinks import BigQueryTable

from cached_models import cache_models
from cloud import json_api, names, read_remote, upload
from helpers import ROOT, cli, refusal, replace, write

TABLE = "my-project:recs.scores"


@pytest.fixture
def bigquery(monkeypatch):
    """`tables` has what the service would say of each table, or partition, by its name."""
    state = SimpleNamespace(jobs={}, trials=[], tables={}, fail=False)
    dataset = {"projectId": "my-project", "datasetId": "recs"}

    def done(job, error):
        errors = {"errorResult": {"reason": "invalid", "message": error}} if error else {}
        return job | {"status": {"state": "DONE", **errors}}

    def trial(job, load, name):
        columns = pq.read_schema(pa.BufferReader(job.pop("file")))
        twin = state.tables.setdefault(name.partition("$")[0], {})
        state.trials.append(SimpleNamespace(load=load, columns=columns, twin=twin))
        has = {field["name"]: field["type"] for field in twin.get("schema", {}).get("fields", [])}
        return done(job, has.get("score") == "STRING" and "Field score has changed type")

    def answer(method, path, body):
        name = path.rpartition("/")[2]
        if method == "POST" and name == "jobs":
            load, job = body["configuration"]["load"], body["jobReference"]["jobId"]
            if "file" in body:
                return 200, trial(body, load, load["destinationTable"]["tableId"])
            if job in state.jobs:
                return 409, {"error": {"code": 409, "message": "Already Exists"}}
            state.jobs[job] = done(body, state.fail and "bad schema")
            if not state.fail:
                state.tables[load["destinationTable"]["tableId"]] = {"numRows": 1}
            return 200, state.jobs[job]
        if method == "POST":
            state.tables[body["tableReference"]["tableId"]] = body
            return 200, body
        if "/jobs/" in path:
            return 200, state.jobs[name]
        if path.endswith("/projects/my-project/datasets/recs"):
            return 200, {"datasetReference": dataset, "location": "EU"}
        if "/recs/tables/" in path and name in state.tables:
            table = state.tables.pop(name) if method == "DELETE" else state.tables[name]
            return 200, {"tableReference": dataset | {"tableId": name}, "type": "TABLE", **table}
        return 404, {"error": {"code": 404, "message": "Not found"}}

    with json_api(answer) as port:
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        yield state


@pytest.mark.parametrize(
    ("overwrite", "mode"), [(None, "WRITE_EMPTY"), (True, "WRITE_TRUNCATE_DATA")]
)
def test_one_load_job_takes_exactly_the_parts(gcs_job, bigquery, overwrite, mode, monkeypatch):
    if overwrite:
        cache_models(monkeypatch)
    there, load = [], BigQueryTable._load
    monkeypatch.setattr(
        BigQueryTable, "_load", lambda *x: (there.extend(names(gcs_job["output"])), load(*x))
    )
    cli("score", **gcs_job, bigquery_table=TABLE, overwrite=overwrite, buckets=2)
    [job] = bigquery.jobs.values()
    load = job["configuration"]["load"]
    [pattern] = load.pop("sourceUris")
    [trial] = bigquery.trials
    assert trial.load | {"destinationTable": load["destinationTable"]} == load
    assert trial.columns == read_remote(gcs_job["output"]).schema
    assert list(bigquery.tables) == ["scores"]
    assert sorted(load.pop("decimalTargetTypes")) == ["BIGNUMERIC", "NUMERIC", "STRING"]
    may_change = ["ALLOW_FIELD_ADDITION", "ALLOW_FIELD_RELAXATION"]
    assert load.pop("schemaUpdateOptions", None) == (overwrite and may_change)
    assert load == {
        "sourceFormat": "PARQUET",
        "writeDisposition": mode,
        "parquetOptions": {"enableListInference": True},
        "destinationTable": {"projectId": "my-project", "datasetId": "recs", "tableId": "scores"},
    }
    assert job["jobReference"]["location"] == "EU"
    assert pattern.count("*") == 1  # as many as BigQuery allows
    folder = gcs_job["output"]
    loaded = [name for name in there if fnmatchcase(f"{folder}/{name}", pattern)]
    assert [name[:17] for name in loaded] == ["_unfinished/00000", "_unfinished/00001"]
    assert len(names(folder)) == len(loaded) + 2


def test_a_retry_does_not_load_again(gcs_job, bigquery, monkeypatch):
    cache_models(monkeypatch)

    def die(*arguments, load=BigQueryTable._load):
        load(*arguments)
        raise OSError("the worker died")

    with monkeypatch.context() as patch:
        patch.setattr(BigQueryTable, "_load", die)
        refusal("score", **gcs_job, bigquery_table=TABLE)
    cli("score", **gcs_job, bigquery_table=TABLE)
    assert len(bigquery.jobs) == 1
    cli("score", **gcs_job, bigquery_table=TABLE, overwrite=True)
    assert len(bigquery.jobs) == 2


def test_a_failed_load_is_tried_again_without_scoring_again(gcs_job, bigquery, monkeypatch):
    cache_models(monkeypatch)
    bigquery.fail = True
    assert "bad schema" in refusal("score", **gcs_job, bigquery_table=TABLE)
    assert "_SUCCESS" not in names(gcs_job["output"])
    bigquery.fail = False
    assert "reused parts" in cli("score", **gcs_job, bigquery_table=TABLE).output
    assert ["errorResult" in job["status"] for job in bigquery.jobs.values()] == [True, False]


def test_a_failed_load_leaves_the_earlier_folder(gcs_job, bigquery, monkeypatch):
    cache_models(monkeypatch)
    upload(ROOT / "tests/formats/2/scored", gcs_job["output"])
    before, bigquery.fail = names(gcs_job["output"]), True
    assert "bad schema" in refusal("score", **gcs_job, bigquery_table=TABLE, overwrite=True)
    assert [name for name in names(gcs_job["output"]) if "_unfinished/" not in name] == before


def test_a_few_rows_do_not_replace_many_through_a_new_folder(gcs_job, bigquery, monkeypatch):
    cache_models(monkeypatch)
    bigquery.tables["scores"] = {"numRows": 100_000}
    assert "would be lost" in refusal("score", **gcs_job, bigquery_table=TABLE, overwrite=True)
    assert bigquery.jobs == {}


def test_a_day_is_loaded_beside_the_others(gcs_job, bigquery, monkeypatch):
    cache_models(monkeypatch)
    cli("score", **gcs_job, bigquery_table=f"{TABLE}$20240130")
    bigquery.tables["scores"] = {"numRows": 100_000, "timePartitioning": {"type": "DAY"}}
    gcs_job["output"] += "-next"
    assert "$20240130 already holds" in refusal(
        "score", **gcs_job, bigquery_table=f"{TABLE}$20240130"
    )
    cli("score", **gcs_job, bigquery_table=f"{TABLE}$20240131")

    loads = [job["configuration"]["load"] for job in bigquery.jobs.values()]
    targets = [load["destinationTable"]["tableId"] for load in loads]
    assert targets == ["scores$20240130", "scores$20240131"]
    assert [load.get("timePartitioning") for load in loads] == [{"type": "DAY"}, None]
    assert bigquery.trials[-1].twin["timePartitioning"] == {"type": "DAY"}


SCORE_AS_TEXT = {"name": "score", "type": "STRING", "policyTags": {"names": ["secret"]}}


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("scores", {}, "project:dataset.table"),
        ("my-project:typo.scores", {}, "Not found"),
        (TABLE, {"numRows": 5}, "--overwrite"),
        (TABLE, {"schema": {"fields": [SCORE_AS_TEXT]}}, "score has changed type"),
        (TABLE, {"type": "VIEW"}, "Name a plain table"),
        (TABLE, {"timePartitioning": {"type": "DAY"}}, "would replace them all"),
        (f"{TABLE}$20240230", {}, "is no day"),
        (f"{TABLE}$20240131", {}, "no daily partitions"),
        (f"{TABLE}$20240131", {"timePartitioning": {"type": "HOUR"}}, "no daily"),
        (f"{TABLE}$20240131", {"timePartitioning": {"type": "DAY", "field": "at"}}, "no daily"),
    ],
)
def test_faults_are_found_before_any_work(gcs_job, bigquery, name, table, message, monkeypatch):
    cache_models(monkeypatch)
    bigquery.tables["scores"] = table
    assert message in refusal("score", **gcs_job, bigquery_table=name)
    assert names(gcs_job["output"]) == []
    assert (bigquery.jobs, bigquery.tables) == ({}, {"scores": table})
    assert "secret" not in str(bigquery.trials)


def test_a_local_folder_and_a_dot_in_a_name_are_refused(job, gcs_job, bigquery):
    assert "gs://" in refusal("score", **job, bigquery_table=TABLE)
    assert "no '.'" in refusal("score", **gcs_job, bigquery_table=TABLE, column="score=p.click")
    assert names(gcs_job["output"]) == []


def with_columns(gcs_job, shop, tmp_path, nanoseconds):
    rows, users = len(shop["candidates"]), shop["candidates"]["user_id"].cast(pa.uint64())
    times = pa.array([nanoseconds] * rows, pa.timestamp("ns", "Europe/Paris"))
    visit = pa.struct({"at": times.type, "hash": pa.uint64()})
    nested = pa.array([[{"at": nanoseconds, "hash": 2**64 - 1}]] * rows, pa.list_(visit))
    items = shop["candidates"]["item_id"].cast(pa.uint64())
    table = replace(shop["candidates"], user_id=users, item_id=items, sent=times, visits=nested)
    file = write(tmp_path, timed=table)["timed"]
    return {**gcs_job, "candidates": upload(file, f"{gcs_job['output']}-timed")}


@pytest.mark.parametrize("top_users", [None, 2])
def test_types_that_bigquery_lacks_keep_their_values(gcs_job, bigquery, shop, tmp_path, top_users):
    job = with_columns(gcs_job, shop, tmp_path, 1_700_000_000_123_456_000)
    said = cli("score", **job, bigquery_table=TABLE, top_users=top_users).output
    assert "'sent' as timestamp[us" in said
    table = read_remote(job["output"])
    for time in (table["sent"][0], table["visits"][0][0]["at"]):
        assert time.type == pa.timestamp("us", "Europe/Paris")
        assert time.value == 1_700_000_000_123_456
    assert table["visits"][0][0]["hash"] == pa.scalar(Decimal(2**64 - 1))
    given = shop["candidates"].take(table["row"])
    assert table["user_id"] == given["user_id"].cast(pa.decimal128(20, 0))


def test_a_time_is_never_rounded(gcs_job, bigquery, shop, tmp_path, monkeypatch):
    cache_models(monkeypatch)
    job = with_columns(gcs_job, shop, tmp_path, 1_700_000_000_123_456_789)
    assert "Round it" in refusal("score", **job, bigquery_table=TABLE)
    assert "_SUCCESS" not in names(job["output"])
    assert bigquery.jobs == {}
    cli("score", **job)
    assert read_remote(job["output"])["sent"][0].value == 1_700_000_000_123_456_789


@pytest.mark.parametrize("failing", [(BigQueryTable, "_load"), (Location, "copy_to")])
def test_a_publish_that_fails_is_repaired_without_a_launcher(
    failing, gcs_job, bigquery, monkeypatch
):
    def forbidden(*_):
        raise PermissionError(403)

    cache_models(monkeypatch)
    folder = upload(ROOT / "tests/formats/2/scored", gcs_job["output"])
    before, rows = names(folder), len(read_remote(folder))
    monkeypatch.setattr(BigQueryTable, "claimed", lambda _, claim, **__: nullcontext(claim.take()))
    monkeypatch.setattr(*failing, forbidden)
    refusal("score", **gcs_job, bigquery_table=TABLE, overwrite=True)
    assert [name for name in names(folder) if "_unfinished/" not in name] == before
    assert len(read_remote(folder)) == rows
