"""`export_onnx`, on modules that a user has written."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from dien_batch import DienError
from dien_batch.nn import AUGRU, DIEN, export_onnx

from helpers import ROOT

OWN_LOOP, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/nn.md").read_text(), re.S)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_docs_training_loop_learns_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(OWN_LOOP, names := {})
    assert names["accuracy"] > 0.9
    inputs = names["batch"](7, 11)
    given = dict(
        zip(("history", "lengths", "candidates"), map(torch.Tensor.numpy, inputs), strict=True)
    )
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
