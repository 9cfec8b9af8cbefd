"""The Dask runner: its flags here, and its clusters in `on_dask.py`."""

import os
import subprocess
import sys

import apache_beam as beam
import pytest
from apache_beam.runners.dask.dask_runner import DaskRunner
from loopback import isolated

from dien_batch import DienError, ScoreCandidates
from dien_batch.pipeline.runners import _choice, _dask
from dien_batch.scoring import Hardware

from helpers import ROOT, refusal


def test_on_clusters_where_only_loopback_exists(bundle, tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "tests/pipeline/runners/on_dask.py",
        "-x",
        "-p",
        "no:cacheprovider",
    ]
    result = subprocess.run(
        isolated([*command, f"--basetemp={tmp_path / 'runs'}"]),
        env=os.environ | {"DIEN_TEST_BUNDLE": str(bundle), "PYTEST_ADDOPTS": ""},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_dask_the_extra_is_named(job, monkeypatch):
    monkeypatch.setattr(_choice, "find_spec", lambda _: None)
    assert "dien-batch[dask]" in refusal("score", "--runner=DaskRunner", **job)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--dask_npartitions=2", "--runner=DirectRunner"], "need --runner=DaskRunner"),
        (["--dask_scheduler_file=nowhere.json"], "nowhere.json does not exist"),
        (["--dask_scheduler_file=a.json", "--dask_client_address=127.0.0.1:0"], "not both"),
        (["--dask_client_address="], "is empty"),
        (["--dask_partition_size=4"], "Give --dask_npartitions"),
        (["--dask_npartitions=0"], "1 or more"),
        (["--dask_client_adress=127.0.0.1:0"], "Did you mean '--dask_client_address'?"),
        (["--gpu=nvidia-l4"], "needs --runner=DataflowRunner"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_work(words, cause, job):
    assert cause in refusal("score", "--runner=DaskRunner", *words, **job)
    assert not job["output"].exists()


@pytest.mark.parametrize(
    ("device", "gpus", "processes"), [("auto", 2, 1), ("auto", 0, 4), ("cpu", 2, 4)]
)
def test_a_local_cluster_loads_the_model_onto_a_gpu_once(device, gpus, processes, monkeypatch):
    monkeypatch.setattr(_dask, "cpu_cores", lambda: 4)
    monkeypatch.setattr(_dask, "gpu_count", lambda: gpus)
    assert _dask.DaskRunner([], Hardware(device))._local_processes() == processes


def test_the_transform_is_refused_as_it_is_applied(bundle):
    histories = beam.Pipeline(DaskRunner()) | beam.Create([])
    with pytest.raises(DienError, match="last branch"):
        {"histories": histories} | ScoreCandidates(bundle)


def test_beams_s3_flags_are_refused(job):
    message = refusal("score", "--s3_secret_access_key=hush", **job)
    assert "does not use --s3_secret_access_key" in message
    assert "AWS_SECRET_ACCESS_KEY" in message
    assert "hush" not in message


def test_without_isolation_the_clusters_are_skipped(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(pytest.skip.Exception, match="unshare"):
        isolated(["true"])
