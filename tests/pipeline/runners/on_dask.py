"""The job on Dask clusters. `test_dask.py` runs this file where only loopback exists."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import dask_cluster as workers
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from killer import start_score

import dien_batch

from cloud import BUCKET, names, read_remote, s3_server, uploaded_job
from helpers import assert_same_scores, cli, flags, refusal, summary, write

# As people write them: without `if __name__ == "__main__"`.
SCRIPT = """
import os, sys
import psutil
from apache_beam.runners.dask.dask_runner import DaskRunnerResult
import dien_batch.pipeline.runners._dask

def processes():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]

def listening():
    sockets = [each for process in processes() for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == "LISTEN"}

def wait_until_finish(result, real=DaskRunnerResult.wait_until_finish):
    workers.extend(result.client.run(os.getpid).values())
    print(*listening())
    return real(result)

workers, environment = [], dict(os.environ)
DaskRunnerResult.wait_until_finish = wait_until_finish
dien_batch.pipeline.runners._dask.cpu_cores = lambda: 2
model, candidates, histories, output = sys.argv[1:]
dien_batch.score(
    model, output, candidates=candidates, histories=histories, buckets=4,
    beam_options=["--runner=DaskRunner", "--dask_npartitions=2"],
)
print(len(workers), any(map(psutil.pid_exists, workers)), listening(), os.environ == environment)
"""


@pytest.fixture(scope="session")
def bundle():
    return Path(os.environ["DIEN_TEST_BUNDLE"])


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as s3, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.items():
            patch.setenv(name, value)
        with workers.running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
            yield cluster


@pytest.fixture
def log(tmp_path):
    return tmp_path / "notes"


@pytest.fixture
def cluster(shared_cluster, log):
    client = shared_cluster.client
    shared_cluster.fill()
    client.wait_for_workers(2, workers.PATIENCE)
    workers.wait_for(lambda: all(client.run(workers.is_idle).values()))
    client.run(workers.watch, log)
    return shared_cluster


@pytest.fixture
def job(job):
    return job | {"buckets": 6}


@pytest.fixture
def dask(cluster):
    """The flags for the cluster. Few partitions make a small job quick."""
    return ["--runner=DaskRunner", f"--dask_scheduler_file={cluster.file}", "--dask_npartitions=2"]


def assert_as_on_the_local_runner(job, **options):
    ours, local = job["output"], job["output"].with_name("local")
    cli("score", **job | {"output": local}, **options)
    assert pq.read_table(ours).equals(pq.read_table(local))
    assert summary(ours)["counts"] == summary(local)["counts"]
    assert not (ours / "_unfinished").exists()


def test_two_workers_share_the_job_and_read_the_input_once(job, cluster, log, tmp_path):
    job |= write(tmp_path, available={"item_id": range(20)})
    cluster.client.run(workers.leave_a_bucket_to_the_other, log)
    address = f"--dask_client_address={cluster.client.scheduler.address}"
    dien_batch.score(**job, top_k=3, beam_options=["--runner=DaskRunner", address])
    assert_as_on_the_local_runner(job, top_k=3)

    notes, both = workers.noted(log), sorted(worker.pid for worker in cluster.workers)
    assert sorted(file for _, file in notes["read"]) == ["candidates.parquet", "events.parquet"]
    assert sorted({process for process, _ in notes["bucket"]}) == both
    assert [shuffled for _, shuffled in notes["bucket"]] == ["0"] * summary(job["output"])[
        "buckets"
    ]
    assert sorted(process for process, _ in notes["model"]) == both


def test_audiences(job, dask):
    job |= {"buckets": 65}  # for two rounds of the shuffle
    cli("score", *dask, **job, top_users=3)
    assert_as_on_the_local_runner(job, top_users=3)


def test_an_empty_input_gives_an_empty_table(job, dask, shop, clean, tmp_path):
    job |= write(tmp_path, candidates=shop["candidates"][:0], histories=shop["events"][:0])
    cli("score", *dask, **job)
    assert pq.read_table(job["output"]).equals(clean[:0])


def test_an_object_store(job, dask, clean):
    remote = uploaded_job(job | {"buckets": 2}, f"s3://{BUCKET}/dask")
    cli("score", *dask, **remote)
    assert_same_scores(read_remote(remote["output"]), clean)
    assert not any("_unfinished" in name for name in names(remote["output"]))


def test_too_many_events_are_refused_before_any_scoring(job, cluster, dask, log):
    cluster.client.run(workers.limit_events, 40)
    message = refusal("score", *dask, **job)
    assert message.startswith("One bucket of users has")
    assert message.endswith("give more --buckets.\n")
    assert not workers.noted(log)["bucket"]


def test_a_workers_error_is_the_local_message(job, dask, tmp_path):
    data, job["candidates"] = job["candidates"].read_bytes(), tmp_path / "c"
    job["candidates"].mkdir()
    (job["candidates"] / "a").write_bytes(data)
    (job["candidates"] / "b").write_bytes(data[:4] + bytes(300) + data[304:])
    message = refusal("score", *dask, **job)
    assert message.startswith("Cannot read")
    assert message == refusal("score", **job)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs by process")
@pytest.mark.parametrize("name", ["candidates", "output"])
def test_a_place_that_workers_cannot_see_is_named(name, job, dask, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, candidates=shop["candidates"])["candidates"].parent)
    job[name] = f"/proc/self/cwd/{job[name].name}"
    assert f"cannot see {job[name]}" in refusal("score", *dask, **job)


@pytest.mark.parametrize(("version", "has"), [(None, "no dien-batch"), ("0.0", "dien-batch 0.0")])
def test_a_worker_without_this_version_is_named(version, has, job, cluster, dask, tmp_path):
    if version:
        (tmp_path / "dien_batch-0.0.dist-info").mkdir()
        (tmp_path / "dien_batch-0.0.dist-info" / "METADATA").write_text("Version: 0.0\n")
    worker = min(cluster.client.nthreads())
    cluster.client.run(workers.hide_package, tmp_path, workers=[worker])
    assert f"worker at {worker} has {has}," in refusal("score", *dask, **job)
    assert not job["output"].exists()


def test_other_code_under_the_same_version_is_named(job, cluster, dask):
    cluster.client.run(workers.change_code)
    assert "has dien-batch code other," in refusal("score", *dask, **job)


def test_a_scheduler_without_the_package_is_named(job, cluster, dask, tmp_path):
    cluster.client.run_on_scheduler(workers.hide_package, tmp_path)
    try:
        assert "scheduler has no dien-batch," in refusal("score", *dask, **job)
    finally:
        cluster.client.run_on_scheduler(workers.undo)


def test_a_scheduler_that_does_not_answer_is_named(job):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        words = f"--dask_client_address={address}", "--dask_connection_timeout=1"
        message = refusal("score", "--runner=DaskRunner", *words, **job)
    assert f"No Dask scheduler answers at {address}" in message


def test_a_scheduler_without_workers_is_named(job):
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty:
        words = f"--dask_client_address={empty.scheduler_address}", "--dask_connection_timeout=1"
        assert "no worker after 1 s" in refusal("score", "--runner=DaskRunner", *words, **job)


def test_workers_inside_the_launcher_are_refused(job, dask, monkeypatch):
    # Not a real such cluster, for which Dask would look up this machine's route to the internet.
    monkeypatch.setattr(Client, "nthreads", lambda _: {"inproc://127.0.0.1/1/2": 1})
    assert "inproc://" in refusal("score", *dask, **job)


def test_after_the_launcher_is_killed_the_same_command_finishes(job, cluster, dask, log, tmp_path):
    cluster.client.run(workers.stall_after_one_bucket, tmp_path / "mark", tmp_path / "release")
    launcher = start_score("at no-write", None, [*dask, *flags(**job)], tmp_path / "errors")
    try:
        workers.wait_for(lambda: any(job["output"].glob("_unfinished/0*.json")))
    finally:
        launcher.kill()
        launcher.join()
    (tmp_path / "release").touch()
    workers.wait_for(lambda: all(cluster.client.run(workers.is_idle).values()))

    cluster.client.run(workers.watch, log)
    cli("score", *dask, **job)
    assert summary(job["output"])["reused_buckets"] == 1
    assert_as_on_the_local_runner(job)


@pytest.mark.parametrize("step", ["stage", "clear"])
def test_a_killed_worker_changes_nothing(step, job, cluster, dask, tmp_path):
    cluster.client.run(workers.die_once_after, step, tmp_path / "mark")
    cli("score", *dask, **job)
    assert {worker.exitcode for worker in cluster.workers} == {None, -signal.SIGKILL}
    assert_as_on_the_local_runner(job)


def test_the_default_cluster_is_on_loopback_and_leaves_nothing(job, clean, tmp_path):
    (tmp_path / "nightly.py").write_text(SCRIPT)
    (tmp_path / "torch.py").write_text("raise SystemExit('a worker imported torch')")
    places = [job[name] for name in ("model", "candidates", "histories", "output")]
    result = subprocess.run(
        [sys.executable, tmp_path / "nightly.py", *places], capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("127.0.0.1\n2 False set() True\n", "")
    assert_same_scores(job["output"], clean)
