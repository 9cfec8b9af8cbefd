"""A user's subclass of `DIEN`, through training, export and the job."""

import json
import re
import runpy
import subprocess

import onnx
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.nn import AUGRU, DIEN
from dien_batch.runs import Run

from helpers import LAUNCHER, ROOT, assert_same_scores, cli, flags, refusal

_, SUBCLASS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/nn.md").read_text(), re.S)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("task", ["lists", "clicks"])
def test_the_docs_subclass_is_trained_exported_and_scored(task, paths, tmp_path, quick_training):
    (file := tmp_path / "my_model.py").write_text(SUBCLASS)
    network, run, bundle = f"{file}:GeluDIEN", tmp_path / "run", tmp_path / "bundle"
    tables = {"events": paths["events"], "samples": paths["samples"] if task == "clicks" else None}
    own = runpy.run_path(file)["GeluDIEN"]
    dien_batch.train(**tables, output=run, network=own, epochs=1)
    model = Run.load(Location.parse(run), own).model
    assert isinstance(model, own)
    assert isinstance(model.evolution, AUGRU)

    cli("export", run, network=network, items=paths["items"], output=bundle)
    job = {"histories": paths["events"], "candidates": paths["candidates"]}
    cli("predict", run, network=network, **job, output=tmp_path / "torch.parquet")
    assert "Erf" in {node.op_type for node in onnx.load(bundle / "model.onnx").graph.node}
    assert dien_batch.info(bundle)["network"] == "GeluDIEN"

    file.write_text(SUBCLASS.replace("nn.GELU()", "nn.Softsign()"))
    assert "is not the network" in refusal("export", run, network=network, output=tmp_path / "x")
    assert "with the subclass GeluDIEN" in refusal("export", run, output=tmp_path / "x")
    file.unlink()
    job |= {"model": bundle, "output": tmp_path / "scored"}
    subprocess.run([*LAUNCHER, *flags(**job)], check=True, capture_output=True)
    assert_same_scores(*map(pq.read_table, (job["output"], tmp_path / "torch.parquet")), 1e-5)
    assert json.loads((job["output"] / "_summary.json").read_text())["warnings"] == []


def test_a_subclass_whose_change_would_be_lost_is_refused(paths, plain_model, tmp_path):
    class OwnForward(DIEN):
        def forward(self, *inputs):
            return -super().forward(*inputs)

    class OwnSettings(DIEN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs | {"max_history": 3})

    wrong = {OwnForward: "overrides", OwnSettings: "as they are", nn.GRU: "subclass", "a.b": "FILE"}
    for network, message in wrong.items():
        with pytest.raises(DienError, match=message):
            dien_batch.train(paths["events"], tmp_path / "run", network=network)
    with pytest.raises(DienError, match="with no subclass"):
        dien_batch.export(plain_model / "run", tmp_path / "bundle", network=OwnSettings)
