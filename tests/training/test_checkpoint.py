"""A seed repeats a run, and a run that was stopped resumes from its checkpoint."""

import shutil

import pytest
import torch

from dien_batch.runs._run import Run
from dien_batch.training._checkpoint import Checkpoint

from helpers import (
    cli,
    refusal,
)


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


def test_a_seed_repeats_a_run_and_spares_the_callers_random_state(training, tmp_path):
    state = torch.get_rng_state()
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        cli("train", **{**training, "output": tmp_path / name}, seed=seed)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("labelled", [False, True])
def test_a_resumed_run_equals_one_that_never_stopped(
    labelled, training, paths, tmp_path, monkeypatch
):
    training |= {"epochs": 3, "samples": paths["samples"] if labelled else None}
    cli("train", **{**training, "output": tmp_path / "whole"})

    def save_and_stop(self, trainer, save=Checkpoint.save):
        save(self, trainer)
        raise OSError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_stop)
        assert "power cut" in refusal("train", **training)
    assert "changed" in refusal("train", **training, seed=9)
    assert "after epoch 1" in cli("train", **training).output
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    assert not (tmp_path / "run" / "checkpoint.pt").exists()
    assert "--overwrite" in refusal("train", **training)


def test_overwrite_goes_on_only_from_a_checkpoint_that_fits(training, tmp_path, monkeypatch):
    def kill(**flags):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(Run, "to_files", lambda *_: open(tmp_path))  # noqa: SIM115
            refusal("train", **flags)

    training |= {"preset": "paper", "epochs": 1}
    cli("train", **training | {"output": tmp_path / "init"})
    warm = training | {"init": tmp_path / "init"}
    kill(**warm)
    cli("train", **training | {"output": tmp_path / "init"}, seed=5, overwrite=True)
    assert "--init have changed" in refusal("train", **warm)
    assert "starts again" in cli("train", **warm, overwrite=True).output

    kill(**warm | {"epochs": 2})
    assert "past epoch 1" in refusal("train", **warm)
    assert "after epoch 2" in cli("train", **warm | {"epochs": 2}, overwrite=True).output
    kill(**warm)
    (tmp_path / "run" / "checkpoint.pt").write_bytes(
        b"cos\nmkdir\n(V%b\ntR." % bytes(tmp_path / "x")
    )
    assert "is damaged" in refusal("train", **warm)
    assert not (tmp_path / "x").exists()
