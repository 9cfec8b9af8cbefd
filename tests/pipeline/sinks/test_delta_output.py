"""--output-format delta, and reruns over inputs that have versions."""

import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, Field, Schema, write_deltalake

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.pipeline import _job
from dien_batch.pipeline.sinks._delta import DeltaOutput
from dien_batch.tables import plain_table, using_delta

from cached_models import cache_models
from cloud import BUCKET
from helpers import assert_same_scores, refusal, replace, summary, write
from lakehouse import commit
from writes import WRITES, each_kill, is_over


class KilledError(Exception):
    pass


@pytest.fixture
def job(job, shop, tmp_path, monkeypatch):
    """With one row to reject. The commit counts as one of the job's writes."""
    cache_models(monkeypatch)
    monkeypatch.setitem(WRITES, DeltaOutput, ["_commit"])
    monkeypatch.setattr(DeltaOutput, "name", "commit", raising=False)
    monkeypatch.setattr(DeltaOutput, "exists", lambda _: True, raising=False)
    unusable = replace(shop["candidates"][:1], item_id=pa.nulls(1, pa.int64()))
    given = write(tmp_path, candidates=pa.concat_tables([shop["candidates"], unusable]))
    return job | given | {"buckets": 2, "output_format": "delta"}


def read(where):
    with using_delta(Location.parse(where)) as (uri, options):
        return pa.table(DeltaTable(uri, storage_options=options).scan())


def assert_whole(folder, result):
    assert len(read(folder)) == result["counts"]["rows_written"]
    assert summary(folder) == result
    assert [len(pq.read_table(file)) for file in (folder / "_rejected").iterdir()] == [1]
    assert (folder / "_SUCCESS").exists()
    assert not (folder / "_unfinished").exists()


@contextmanager
def polled(where):
    """Gives the numbers of rows that a reader gets meanwhile, or its errors."""
    seen, done = [], threading.Event()

    def poll():
        while not done.wait(0.02):
            try:
                seen.append(len(read(where)))
            except DienError as error:
                seen.append(error)

    (reader := threading.Thread(target=poll)).start()
    try:
        yield seen
    finally:
        done.set()
        reader.join()


def test_a_result_is_one_commit_and_is_checked_against_the_last(job, clean, tmp_path):
    folder = job["output"]
    assert_whole(folder, first := dien_batch.score(**job))
    assert_same_scores(read(folder), clean)
    assert "--overwrite" in refusal("score", **job)
    assert "--output-format" in refusal("score", **job | {"output_format": "parquet"})

    DeltaTable(folder).optimize.compact()
    fewer = write(tmp_path / "fewer", candidates=pq.read_table(job["candidates"])[:100])
    assert "--max-shrinkage" in refusal("score", **job | fewer, overwrite=True)
    assert summary(folder) == first
    assert_whole(folder, dien_batch.score(**job, top_k=1, overwrite=True))
    assert DeltaTable(folder).version() == 2
    assert "rank" in read(folder).column_names
    assert_same_scores(pa.table(DeltaTable(folder, 0).scan()), clean)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_any_write_leaves_a_whole_table(overwrite, job, clean, tmp_path):
    folder, earlier, seen = job["output"], tmp_path / "earlier", set()
    old = dien_batch.score(**job | {"output": earlier}, top_k=1)["counts"]["rows_written"]

    def command():
        return dien_batch.score(**job, overwrite=overwrite)

    for _ in each_kill(command, folder, overwrite and earlier):
        seen.add(len(read(folder)) if (folder / "_delta_log").exists() else None)
        if overwrite or not is_over(folder):
            assert_whole(folder, command())
    assert seen == {old if overwrite else None, len(clean)}


@pytest.mark.parametrize("has_earlier", [False, True])
@pytest.mark.parametrize("moment", ["publish", "_open", "_commit"])
def test_of_two_jobs_the_later_publishes(moment, has_earlier, job, monkeypatch):
    job, later = job | {"overwrite": True}, {}
    publish, real = DeltaOutput.publish, getattr(DeltaOutput, moment)

    def overtaken(*arguments):
        monkeypatch.setattr(DeltaOutput, moment, real)
        later.update(dien_batch.score(**job, top_k=2))
        return real(*arguments)

    def while_publishing(sink, *arguments):
        monkeypatch.setattr(DeltaOutput, "publish", publish)
        monkeypatch.setattr(DeltaOutput, moment, overtaken)
        sink.publish(*arguments)

    if has_earlier:
        dien_batch.score(**job, top_k=1)
    monkeypatch.setattr(DeltaOutput, "publish", while_publishing)
    assert refusal("score", **job).startswith("A later job has taken over")
    assert_whole(job["output"], later)


@pytest.mark.parametrize("method", ["_added", "_commit"])
def test_a_twin_of_the_publishing_step_commits_nothing(method, job, monkeypatch):
    publish, real = DeltaOutput.publish, getattr(DeltaOutput, method)

    def with_a_twin(*call):
        def after_the_twin(*arguments):
            monkeypatch.setattr(DeltaOutput, method, real)
            publish(*call)
            return real(*arguments)

        monkeypatch.setattr(DeltaOutput, method, after_the_twin)
        publish(*call)

    dien_batch.score(**job, top_k=1)
    monkeypatch.setattr(DeltaOutput, "publish", with_a_twin)
    assert_whole(job["output"], dien_batch.score(**job | {"buckets": 1}, overwrite=True))
    assert DeltaTable(job["output"]).version() == 1


def test_a_reader_on_s3_gets_only_whole_results(object_stores, job, clean):
    job |= {"output": f"s3://{BUCKET}/delta-output", "overwrite": True}
    old = dien_batch.score(**job, top_k=1)["counts"]["rows_written"]
    with polled(job["output"]) as seen:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(DeltaOutput, "_commit", _killed)
            with pytest.raises(KilledError):
                dien_batch.score(**job)
        assert dien_batch.score(**job)["reused_buckets"] == 2
    seen.append(len(read(job["output"])))
    assert seen == [old] * seen.count(old) + [len(clean)] * seen.count(len(clean))
    assert {old, len(clean)} == set(seen)


def _killed(*_):
    raise KilledError("killed")


def test_types_that_delta_lacks_keep_their_values(job, shop, tmp_path):
    moment, given = datetime(2024, 1, 31, 9, tzinfo=UTC), shop["candidates"]
    values = {
        "byte": pa.scalar(255, pa.uint8()),
        "hash": pa.scalar(2**64 - 1, pa.uint64()),
        "at": pa.scalar(moment, pa.timestamp("s", "Europe/Paris")),
        "local": pa.scalar(moment.replace(tzinfo=None), pa.timestamp("ns")),
        "pair": pa.scalar([1, 2**32 - 1], pa.list_(pa.uint32(), 2)),
        "kind": pa.scalar("a", pa.dictionary(pa.int8(), pa.string())),
        "nothing": pa.scalar(None),
    }
    for name, value in values.items():
        given = given.append_column(name, pa.repeat(value, len(given)))
    dien_batch.score(**job)
    dien_batch.score(**job | write(tmp_path / "a", candidates=given), overwrite=True)
    (row,) = read(job["output"]).select(list(values))[:1].to_pylist()
    assert row == {name: value.as_py() for name, value in values.items()}

    given = given.append_column("wait", pa.repeat(pa.scalar(1, pa.duration("s")), len(given)))
    assert "'wait'" in refusal("score", **job | write(tmp_path / "b", candidates=given))


def test_outputs_that_are_not_the_jobs_to_replace(job, shop, tmp_path):
    def refused(name):
        return refusal("score", **job | {"output": tmp_path / name}, overwrite=True)

    dien_batch.score(**job | {"output": tmp_path / "parquet", "output_format": "parquet"})
    write_deltalake(tmp_path / "theirs", shop["candidates"])
    write_deltalake(tmp_path / "parted", shop["candidates"][:0], partition_by="row")
    assert "--output-format" in refused("parquet")
    assert "did not write" in refused("theirs")
    assert "partition column 'row'" in refused("parted")
    assert "Drop --output-format" in refusal("score", **job, bigquery_table="p:d.t")


@pytest.mark.parametrize(
    "since", ["nothing", "a night", "a refusal", "an option", "a name", "a vacuum"]
)
def test_only_a_rerun_reads_the_earlier_snapshot(since, job, shop, tmp_path, monkeypatch):
    log = job["histories"] = tmp_path / "log"
    write_deltalake(log, shop["events"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_job.Publish, "process", _killed)
        with pytest.raises(KilledError):
            dien_batch.score(**job)
    if since == "a refusal":
        refusal("score", **job, max_cold_users=0)
    DeltaTable(log).delete("item_id = 5")
    if since == "a night":
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86_400)
    if since == "a name":
        job["histories"] = f"{log}@v1"
    if since == "a vacuum":
        DeltaTable(log).vacuum(0, dry_run=False, enforce_retention_duration=False)

    result = dien_batch.score(**job, exclude_seen=since == "an option")
    version, reused = (0, 2) if since == "nothing" else (DeltaTable(log).version(), 0)
    facts = {"format": "delta", "version": version, "path": f"{log}@v{version}"}
    assert facts.items() <= result["snapshots"]["histories"].items()
    assert result["reused_buckets"] == reused


def prepare(folder, *fields, **options):
    """An empty table, as its owner would make it."""
    DeltaTable.create(folder, Schema(list(fields)), description="Tonight's lists", **options)


def test_a_prepared_table_keeps_its_schema(job, clean):
    fields = [
        Field("note", "string", metadata={"comment": "Filled in later"}),
        Field("USER_ID", "integer", nullable=False, metadata={"comment": "Whose"}),
        Field("item_id", "string"),
        Field("score", "double", nullable=False),
    ]
    prepare(folder := job["output"], *fields)
    for overwrite in (False, True):
        assert_whole(folder, dien_batch.score(**job, overwrite=overwrite))
        table = DeltaTable(folder)
        assert table.schema().fields == [*fields, Field("row", "long")]
        assert table.metadata().description == "Tonight's lists"
    rows = plain_table(read(folder)).sort_by("row")
    assert_same_scores(rows, clean)
    assert rows["USER_ID"].to_pylist() == clean["user_id"].to_pylist()
    assert rows["item_id"].to_pylist() == list(map(str, clean["item_id"].to_pylist()))
    assert rows["note"].null_count == len(rows)


@pytest.mark.parametrize(
    ("field", "feature", "cause"),
    [
        (Field("day", "date", nullable=False), None, "'day' .* is NOT NULL"),
        (Field("score", "long"), None, "'score' is int64"),
        (Field("x", "long", metadata={"delta.generationExpression": "1"}), None, "generation"),
        (Field("x", "long"), "rowTracking", "rowTracking"),
        (Field("x", "long"), "clustering", "clustering"),
    ],
)
def test_a_table_that_cannot_take_the_result_is_refused_before_any_scoring(
    field, feature, cause, job, monkeypatch
):
    prepare(job["output"], field)
    if feature:
        protocol = {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": [feature]}
        commit(job["output"], {"protocol": protocol})
    monkeypatch.setattr(_job.ReadPieces, "process", _killed)
    with pytest.raises(DienError, match=cause):
        dien_batch.score(**job)


@pytest.mark.parametrize(
    ("field", "cause"),
    [(Field("x", "long", nullable=False), "has missing values"), (Field("row", "byte"), "not fit")],
)
def test_a_value_that_the_table_cannot_hold_stops_the_job(field, cause, job, shop, tmp_path):
    prepare(job["output"], field)
    given = replace(shop["candidates"], x=pa.nulls(len(shop["candidates"]), pa.int64()))
    assert cause in refusal("score", **job | write(tmp_path / "x", candidates=given))
    assert DeltaTable(job["output"]).version() == 0


def test_a_path_that_the_library_misreads_is_refused(job, tmp_path):
    assert "'%20'" in refusal("score", **job | {"output": tmp_path / "a%20b"})
    assert not list(tmp_path.glob("a*b"))
