"""The job through Beam's own job server, with each worker a process of its own.

The server listens on all interfaces, so all of it runs where only loopback exists.
"""

import shlex
import subprocess
import sys

import pytest
from loopback import isolated

from dien_batch import DienError
from dien_batch.options import Options, Request
from dien_batch.pipeline.runners import choose_runner

from helpers import LAUNCHER, assert_same_scores, flags, summary

PYTHON, PORT = shlex.quote(sys.executable), 8099
WORKER = f"{PYTHON} -m apache_beam.runners.worker.sdk_worker_main"


def command(job, worker, *words):
    portable = ["--runner=PortableRunner", f"--job_endpoint=localhost:{PORT}"]
    portable += ["--environment_type=beam:env:harness_subprocess_python:v1"]
    portable += [f"--environment_config={worker}", "--sdk_location=container"]
    return shlex.join([*LAUNCHER, *flags(**job), *portable, *words])


def test_it_publishes_through_a_shared_disk_and_says_so_if_there_is_none(job, clean, tmp_path):
    (hidden := tmp_path / "disk").mkdir()
    hiding = f"mount -t tmpfs none {shlex.quote(str(hidden))} && exec {WORKER}"
    apart = command(job | {"output": hidden / "out"}, f"unshare -m sh -c {shlex.quote(hiding)}")
    script = f"""
        {PYTHON} -m apache_beam.runners.portability.local_job_service_main --port {PORT} \\
            > server.log 2>&1 &
        trap "kill $!" EXIT
        {command(job | {"buckets": 2}, WORKER, "--max_bundle_size", "2")} > shared.log 2>&1
        {apart} > apart.log 2>&1
    """
    status = subprocess.run(isolated(["sh", "-c", script]), cwd=tmp_path, timeout=300).returncode
    shared, apart = ((tmp_path / f"{name}.log").read_text() for name in ("shared", "apart"))

    assert (job["output"] / "_SUCCESS").exists(), shared
    assert_same_scores(job["output"], clean)
    assert summary(job["output"])["buckets"] == 2
    assert status == 1
    assert apart.splitlines()[-1].startswith(f"Error: A worker cannot see {hidden / 'out'}."), apart


def test_a_job_servers_flags_pass_and_a_typo_in_ours_does_not():
    def runner(*words):
        return choose_runner(["--runner=FlinkRunner", *words], [Request, Options], {"gpu": None})

    theirs = "--max_bundle_size", "4", "--execution_mode_for_batch=BATCH_FORCED", "--fasterCopy"
    assert (
        runner(*theirs).options.get_all_options(retain_unknown_options=True)["max_bundle_size"]
        == "4"
    )
    for typo in ("--top_k=3", "--overwite", "--exclude-sen", "a.parquet"):
        with pytest.raises(DienError, match=r"has an option|Unexpected argument"):
            runner("--parallelism=4", typo)
