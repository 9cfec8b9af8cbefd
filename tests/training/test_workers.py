"""Training in several processes."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from loopback import isolated
from torch import nn

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.runs import Run
from dien_batch.training import _launch
from dien_batch.training._launch import count_workers, run_forked
from dien_batch.training._workers import Workers

from helpers import aisle_tables, flags, write
from news import news_tables
from quick import limit_ranker, tune

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
SMALL = {"model": {"head_sizes": [8], "embedding_size": 8}}


@pytest.fixture(autouse=True)
def _quick(quick_training, monkeypatch):
    limit_ranker(monkeypatch, 5, linear_steps=5)


def weights(folder):
    return Run.load(Location.parse(folder)).model.state_dict()


def baselines(folder):
    methods = Run.load(Location.parse(folder)).provenance.validation["methods"]
    return {name: figures for name, figures in methods.items() if name != "model"}


@pytest.mark.parametrize("count", [2, 3])
def test_the_workers_gradients_are_those_of_the_whole_batch(count):
    torch.manual_seed(0)
    tables = [nn.Embedding(50, width, sparse=True) for width in (3, 5, 2)]
    dense = [nn.Parameter(torch.randn(3)) for _ in range(3)]
    batch = np.array([4, 7, 7, 49, 4, 0, 7, 13, 2, 2, 30, 1])

    def gradients(workers):
        for weight in (*dense, *(table.weight for table in tables)):
            weight.grad = None
        rows = torch.from_numpy(workers.share(batch))
        loss = (tables[0](rows) @ dense[0]).square().sum()
        if 49 in rows:  # only one worker uses these, and none uses the third of each kind
            loss = loss + tables[1](rows[rows == 49]).square().sum() * dense[1].sum()
        (loss := loss / len(rows)).backward()
        mean = workers.average(loss, dense, [table.weight for table in tables])
        used = (*dense, *(table.weight for table in tables))
        own = [mean, *(x.grad if x.grad is None else x.grad.to_dense().numpy() for x in used)]
        return workers.gather(own)

    (whole,) = gradients(Workers())
    assert whole[3] is whole[6] is None
    for of_a_worker in run_forked(count, gradients):
        torch.testing.assert_close(of_a_worker, whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("tables", "settings"),
    [
        (aisle_tables, {"epochs": 2}),
        (aisle_tables, {"epochs": 2, "preset": "paper"}),
        (lambda: dict(zip(["samples", "items"], news_tables(), strict=True)), {"epochs": 2}),
    ],
    ids=["lists", "paper", "clicks"],
)
def test_two_workers_learn_as_well_as_one(tables, settings, tmp_path):
    given = {name: x for name, x in tables().items() if name in ("events", "samples", "items")}
    figures = {}
    for workers in (1, 2):
        epochs = figures[workers] = []
        output = tmp_path / str(workers)
        dien_batch.train(
            **given, output=output, workers=workers, on_epoch=epochs.append, **settings
        )
    assert (
        len(figures[2]) == settings["epochs"]
    )  # one call for each, and none from the other worker
    assert baselines(tmp_path / "2") == baselines(tmp_path / "1")  # whose work they share
    one, two = figures[1][-1], figures[2][-1]
    assert one["validation_auc"] > 0.55
    assert two["validation_auc"] == pytest.approx(one["validation_auc"], abs=0.03)
    assert two["loss"] == pytest.approx(one["loss"], rel=0.1)


def test_a_killed_worker_is_named_and_a_rerun_loses_nothing(shop, tmp_path):
    def train(name, on_epoch=None):
        settings = {"config": SMALL, "epochs": 3, "workers": 2, "on_epoch": on_epoch}
        dien_batch.train(shop["events"], tmp_path / name, **settings)

    def kill(_):
        for process in multiprocessing.active_children():
            process.kill()

    train("whole")
    with pytest.raises(DienError, match=r"worker stopped with SIGKILL.*same command again"):
        train("killed", kill)
    epochs = []
    train("killed", lambda figures: epochs.append(figures["epoch"]))
    assert epochs == [2, 3]
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_workers_stay_on_loopback_and_end_with_the_first(error, shop, tmp_path):
    before, addresses, children = psutil.Process().net_connections(), [], []

    def look(_):
        children.extend(psutil.Process(each.pid) for each in multiprocessing.active_children())
        for process in (psutil.Process(), *children):
            addresses.extend(x.laddr.ip for x in process.net_connections() if x not in before)
        raise error

    with pytest.raises(error):
        dien_batch.train(shop["events"], tmp_path, preset="paper", workers=2, on_epoch=look)
    assert set(addresses) == {"127.0.0.1"}
    assert [process.is_running() for process in children] == [False]


@pytest.fixture
def _free_to_fork(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    tune(monkeypatch, _launch, other_bytes=0)


@pytest.mark.usefixtures("_free_to_fork")
def test_the_default_takes_the_cores_that_a_batch_can_use(monkeypatch):
    model = nn.Linear(1, 1)
    cases = [(2, 1024, 2), (64, 4096, 4), (8, 768, 3), (8, 100, 1), (1, 4096, 1)]
    for cores, batch_size, expected in cases:
        monkeypatch.setattr(_launch, "cpu_cores", lambda cores=cores: cores)
        assert count_workers(None, "cpu", batch_size, model) == expected
    assert count_workers(None, "cuda", 4096, model) == 1
    with pytest.raises(DienError, match="torchrun --nproc-per-node 2"):
        count_workers(2, "cuda", 4096, model)


@pytest.mark.usefixtures("_free_to_fork")
@pytest.mark.parametrize(("preset", "expected"), [("default", 2), ("paper", 1)])
def test_small_batches_get_a_second_worker_only_if_there_is_a_ranker_to_fit(
    preset, expected, shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(_launch, "cpu_cores", lambda: 8)
    counts = []
    dien_batch.train(
        shop["events"],
        tmp_path,
        preset=preset,
        config=SMALL,
        epochs=1,
        on_epoch=lambda _: counts.append(1 + len(multiprocessing.active_children())),
    )
    assert counts == [expected]


def test_two_nodes_under_torchrun_finish_on_a_rerun_after_one_is_killed(shop, tmp_path):
    settings = write(tmp_path, events=shop["events"]) | {"preset": "paper", "epochs": 3}
    script = Path(__file__).with_name("two_nodes.py")
    command = isolated([sys.executable, script, tmp_path / "nodes", *flags(**settings)])
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Another worker stopped" in result.stdout
    assert "with 2 workers" in result.stdout
    assert "Going on after epoch" in result.stdout
    dien_batch.train(output=tmp_path / "never stopped", workers=2, **settings)
    torch.testing.assert_close(weights(tmp_path / "nodes"), weights(tmp_path / "never stopped"))


def test_no_thread_of_gloo_outlives_training_under_torchrun(shop, tmp_path):
    """A thread that is still at work when Python exits aborts the process, now and then."""
    (script := tmp_path / "train.py").write_text(
        "import pathlib, sys, dien_batch\n"
        "dien_batch.train(*sys.argv[1:], preset='paper', epochs=1)\n"
        "print(*(x.read_text() for x in pathlib.Path('/proc/self/task').glob('*/comm')))\n"
    )
    events = write(tmp_path, events=shop["events"])["events"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command = isolated([*torchrun, script, events, tmp_path / "run"])
    threads = subprocess.check_output(command, text=True, timeout=240)
    assert threads.strip()
    assert "gloo" not in threads
