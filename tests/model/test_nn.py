"""`dien_batch.nn`: the layers on their own, and a subclass through the whole product."""

import json
import re
import runpy
import subprocess

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import dien_batch
from dien_batch import DienError
from dien_batch._storage import Location
from dien_batch.nn import AUGRU, DIEN, auxiliary_loss, export_onnx
from dien_batch.runs import Run

from helpers import LAUNCHER, ROOT, assert_same_scores, cli, flags, refusal

OWN_LOOP, SUBCLASS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/nn.md").read_text(), re.S)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_augru_is_the_papers_equations():
    layer, x, a, h = AUGRU(3, 4), torch.randn(5, 2, 3), torch.rand(5, 2), torch.randn(1, 2, 4)
    states, last = layer(x, a, h)
    h = h[0]
    for t in range(5):
        (x_r, x_u, x_c), (h_r, h_u, h_c) = (
            each.chunk(3, dim=1) for each in (layer.from_input(x[t]), layer.from_state(h))
        )
        u = a[t, :, None] * torch.sigmoid(x_u + h_u)
        h = (1 - u) * h + u * torch.tanh(x_c + torch.sigmoid(x_r + h_r) * h_c)
        torch.testing.assert_close(states[t], h)
    torch.testing.assert_close(last, h[None])


@pytest.mark.parametrize("kind", ["augru", "augru_reference", "agru", "aigru"])
def test_the_layer_is_the_one_that_scores_candidates(kind):
    layer = AUGRU(3, 4, batch_first=True, kind=kind).double()
    x, a, h = (
        torch.rand(size).double().requires_grad_() for size in [(2, 5, 3), (2, 5), (1, 2, 4)]
    )
    of_grid = layer.final_states(x, a[:, None], torch.ones(2, 5, dtype=torch.bool))
    torch.testing.assert_close(layer(x, a)[1][0], of_grid[:, 0])
    assert torch.autograd.gradcheck(layer, (x, a, h))


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match=r"They are \[5, 2, 3\] and \[2, 5\]"):
        AUGRU(3, 4)(torch.zeros(5, 2, 3), torch.zeros(2, 5))
    with pytest.raises(ValueError, match="of one shape"):
        auxiliary_loss(torch.zeros(2, 3, 4), *[torch.zeros(2, 3, 5)] * 2, torch.ones(2))
    with pytest.raises(DienError, match="Did you mean 'embedding_size'"):
        DIEN(10, embeding_size=3)


def test_the_auxiliary_loss_is_the_papers_and_skips_padding():
    h, e, negatives = torch.randn(3, 2, 4, 5)
    terms = [
        -torch.sigmoid(h[user, t] @ e[user, t + 1]).log()
        - (1 - torch.sigmoid(h[user, t] @ negatives[user, t + 1])).log()
        for user, t in [(0, 0), (0, 1), (1, 0)]
    ]
    loss = auxiliary_loss(h, e, negatives, torch.tensor([3, 2]))
    torch.testing.assert_close(loss, torch.stack(terms).mean())


def test_the_docs_training_loop_learns_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(OWN_LOOP, names := {})
    assert names["accuracy"] > 0.9
    inputs = names["batch"](7, 11)
    given = dict(zip(("history", "lengths", "candidates"), map(np.array, inputs), strict=True))
    session = onnxruntime.InferenceSession("own.onnx", providers=["CPUExecutionProvider"])
    expected = names["model"](*inputs).detach()
    np.testing.assert_allclose(session.run(None, given)[0], expected, atol=1e-4)
    assert [node.op_type for node in onnx.load("own.onnx").graph.node].count("Scan") == 1


class Gated(AUGRU):
    def forward(self, input, attention, hx=None):
        return super().forward(input.relu(), attention.sigmoid(), hx)


class Own(nn.Module):
    """Two AUGRUs and a whole DIEN with every kind of feature."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Gated(3, 4, batch_first=True), AUGRU(4, 4, reset_gate="before")
        features = torch.arange(9)[:, None] % 3
        self.dien = DIEN(9, item_features=features, profile=[2], context=[4], extractor_width=5)

    def forward(self, x, a, history, profile, context):
        states, last = self.first(x, a)
        logits = self.dien(history, (history > 0).sum(1), context[..., 0], profile, context)
        return {"states": self.second(states.transpose(0, 1), a.T, last), "logits": logits}

    @staticmethod
    def inputs(users, steps, candidates):
        ids = [(9, (users, steps)), (2, (users, 1)), (4, (users, candidates, 1))]
        return (
            torch.randn(users, steps, 3),
            torch.rand(users, steps),
            *(torch.randint(*x) for x in ids),
        )


def test_any_module_that_holds_the_layers_is_exported_and_stays_as_it_was(tmp_path):
    module, file = Own(), tmp_path / "own.onnx"
    names = set(module.state_dict())
    others = [Own.inputs(1, 1, 1), Own.inputs(7, 30, 2)]
    assert export_onnx(module, Own.inputs(2, 4, 5), file, check=others) < 1e-5
    assert [node.op_type for node in onnx.load(file).graph.node].count("Scan") == 3
    assert (module.training, set(module.state_dict())) == (True, names)
    with pytest.raises(DienError, match="already exists"):
        export_onnx(module, others[1], file)


def test_a_graph_that_is_not_the_module_is_not_written(tmp_path):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    class Unrolled(nn.Module):
        def forward(self, x):
            return sum(step for step in x)

    with pytest.raises(DienError, match="differs from PyTorch"):
        export_onnx(Noisy(), [torch.ones(3)], tmp_path / "x.onnx")
    with pytest.raises(DienError, match="loops over it"):
        export_onnx(Unrolled(), [torch.ones(3, 2)], tmp_path / "x.onnx", check=[[torch.ones(4, 2)]])
    assert not any(tmp_path.iterdir())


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
