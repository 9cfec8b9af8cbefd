"""The load job's request, against a loopback server that keeps BigQuery's rule on job ids."""

from fnmatch import fnmatchcase
from types import SimpleNamespace

import pyarrow as pa
import pytest
from without_beam import skip_beam

from dien_batch.pipeline.sinks import BigQueryTable

from cloud import json_api, names, read_remote, upload
from helpers import ROOT, cli, refusal, replace, write

TABLE = "my-project:recs.scores"


@pytest.fixture
def bigquery(monkeypatch):
    state = SimpleNamespace(jobs={}, rows=None, fail=False)

    def answer(method, path, body):
        if method == "POST":
            name = body["jobReference"]["jobId"]
            if name in state.jobs:
                return 409, {"error": {"code": 409, "message": "Already Exists"}}
            error = {"errorResult": {"reason": "invalid", "message": "bad schema"}}
            state.jobs[name] = {
                **body,
                "status": {"state": "DONE", **(error if state.fail else {})},
            }
            state.rows = state.rows if state.fail else 1
            return 200, state.jobs[name]
        if "/jobs/" in path:
            return 200, state.jobs[path.rpartition("/")[2]]
        names = {"projectId": "my-project", "datasetId": "recs"}
        if path.endswith("/projects/my-project/datasets/recs"):
            return 200, {"datasetReference": names, "location": "EU"}
        if path.endswith("/recs/tables/scores") and state.rows:
            return 200, {"tableReference": {**names, "tableId": "scores"}, "numRows": state.rows}
        return 404, {"error": {"code": 404, "message": "Not found"}}

    with json_api(answer) as port:
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        yield state


@pytest.mark.parametrize(
    ("overwrite", "mode"), [(None, "WRITE_EMPTY"), (True, "WRITE_TRUNCATE_DATA")]
)
def test_one_load_job_takes_exactly_the_parts(gcs_job, bigquery, overwrite, mode):
    cli("score", **gcs_job, bigquery_table=TABLE, overwrite=overwrite, buckets=2)
    [job] = bigquery.jobs.values()
    load = job["configuration"]["load"]
    [pattern] = load.pop("sourceUris")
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
    left_out = [name for name in names(folder) if not fnmatchcase(f"{folder}/{name}", pattern)]
    assert left_out == ["_SUCCESS", "_summary.json"]


def test_a_retry_does_not_load_again(gcs_job, bigquery, monkeypatch):
    skip_beam(monkeypatch)

    def die(*arguments, load=BigQueryTable.before_commit):
        load(*arguments)
        raise OSError("the worker died")

    with monkeypatch.context() as patch:
        patch.setattr(BigQueryTable, "before_commit", die)
        refusal("score", **gcs_job, bigquery_table=TABLE)
    cli("score", **gcs_job, bigquery_table=TABLE)
    assert len(bigquery.jobs) == 1
    cli("score", **gcs_job, bigquery_table=TABLE, overwrite=True)
    assert len(bigquery.jobs) == 2


def test_a_failed_load_is_tried_again_without_scoring_again(gcs_job, bigquery, monkeypatch):
    skip_beam(monkeypatch)
    bigquery.fail = True
    assert "bad schema" in refusal("score", **gcs_job, bigquery_table=TABLE)
    assert "_SUCCESS" not in names(gcs_job["output"])
    bigquery.fail = False
    assert "reused parts" in cli("score", **gcs_job, bigquery_table=TABLE).output
    assert ["errorResult" in job["status"] for job in bigquery.jobs.values()] == [True, False]


def test_a_failed_load_leaves_the_earlier_folder(gcs_job, bigquery, monkeypatch):
    skip_beam(monkeypatch)
    upload(ROOT / "tests/formats/2/scored", gcs_job["output"])
    before, bigquery.fail = names(gcs_job["output"]), True
    assert "bad schema" in refusal("score", **gcs_job, bigquery_table=TABLE, overwrite=True)
    assert [name for name in names(gcs_job["output"]) if "_unfinished/" not in name] == before


def test_a_few_rows_do_not_replace_many_through_a_new_folder(gcs_job, bigquery, monkeypatch):
    skip_beam(monkeypatch)
    bigquery.rows = 100_000
    assert "would be lost" in refusal("score", **gcs_job, bigquery_table=TABLE, overwrite=True)
    assert bigquery.jobs == {}


def test_faults_are_found_before_any_work(job, gcs_job, bigquery):
    assert "gs://" in refusal("score", **job, bigquery_table=TABLE)
    assert "project:dataset.table" in refusal("score", **gcs_job, bigquery_table="scores")
    assert "Not found" in refusal("score", **gcs_job, bigquery_table="my-project:typo.scores")
    bigquery.rows = 5
    assert "--overwrite" in refusal("score", **gcs_job, bigquery_table=TABLE)
    assert names(gcs_job["output"]) == []
    assert bigquery.jobs == {}


def with_times(gcs_job, shop, tmp_path, nanoseconds):
    rows = len(shop["candidates"])
    times = pa.array([nanoseconds] * rows, pa.timestamp("ns", "Europe/Paris"))
    nested = pa.array([[{"at": nanoseconds}]] * rows, pa.list_(pa.struct({"at": times.type})))
    table = replace(shop["candidates"], sent=times, visits=nested)
    file = write(tmp_path, timed=table)["timed"]
    return {**gcs_job, "candidates": upload(file, f"{gcs_job['output']}-timed")}


@pytest.mark.parametrize("top_users", [None, 2])
def test_nanoseconds_are_written_as_microseconds(gcs_job, bigquery, shop, tmp_path, top_users):
    job = with_times(gcs_job, shop, tmp_path, 1_700_000_000_123_456_000)
    said = cli("score", **job, bigquery_table=TABLE, top_users=top_users).output
    assert "'sent' in microseconds" in said
    table = read_remote(job["output"])
    for time in (table["sent"][0], table["visits"][0][0]["at"]):
        assert time.type == pa.timestamp("us", "Europe/Paris")
        assert time.value == 1_700_000_000_123_456


def test_a_time_is_never_rounded(gcs_job, bigquery, shop, tmp_path, monkeypatch):
    skip_beam(monkeypatch)
    job = with_times(gcs_job, shop, tmp_path, 1_700_000_000_123_456_789)
    assert "Round it" in refusal("score", **job, bigquery_table=TABLE)
    assert "_SUCCESS" not in names(job["output"])
    assert bigquery.jobs == {}
    cli("score", **job)
    assert read_remote(job["output"])["sent"][0].value == 1_700_000_000_123_456_789
