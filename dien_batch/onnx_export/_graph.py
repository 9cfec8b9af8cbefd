"""Turning a trained network into an ONNX graph."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from dien_batch._errors import DienError
from dien_batch.model._dien import DIEN
from dien_batch.onnx_export import _scripts
from dien_batch.scoring._graph import INPUTS, OUTPUTS

# A protobuf message holds 2 GiB, and all but the item vectors is small.
_MAX_VECTOR_BYTES = 2_000_000_000


def export_graph(model: DIEN) -> bytes:
    """Export the network's own `forward`, with its recurrences swapped for scripted ones."""
    exportable = copy.deepcopy(model).eval()
    exportable.embedding = _fold_features(exportable.embedding)
    exportable.extractor = _ScriptedExtractor(exportable.extractor)
    exportable.evolution = _ScriptedAUGRU(exportable.evolution)

    # An axis stays dynamic only if the example's size is above 1.
    sizes = {"users": 2, "steps": 3, "candidates": 5}
    axes = {name: torch.export.Dim(name) for name in sizes}
    example = [torch.zeros([sizes[a] for a in shape], dtype=torch.int64) for shape in INPUTS.values()]
    with _quiet_exporter():
        program = torch.onnx.export(
            exportable.eval(),
            tuple(example),
            input_names=list(INPUTS),
            output_names=list(OUTPUTS),
            dynamic_shapes=[tuple(axes[axis] for axis in shape) for shape in INPUTS.values()],
            custom_translation_table={
                torch.ops.dien_batch.gru.default: _scripts.gru,
                torch.ops.dien_batch.augru.default: _scripts.augru,
            },
            opset_version=_scripts.OPSET,
            verbose=False,
        )
    assert program is not None
    # The exporter notes stack traces on each node, which would publish the user's paths.
    ClearMetadataAndDocStringPass()(program.model)
    return onnx_ir.to_proto(program.model).SerializeToString()


@torch.no_grad()
def _fold_features(embedding: nn.Module) -> nn.Embedding:
    """One [items, width] table, so that scoring looks up nothing but ids."""
    items, width = len(embedding.codes), embedding(torch.tensor(0)).numel()
    if 4 * items * width > _MAX_VECTOR_BYTES:
        raise DienError(
            f"{items:,} items of width {width} do not fit into an ONNX file, which holds 2 GB. "
            "Train with fewer items or a smaller embedding_size."
        )
    return nn.Embedding.from_pretrained(embedding(torch.arange(items)))


# The exporter sees these two operators only by shape; `_scripts` says what they compute.
torch.library.define("dien_batch::gru", "(Tensor x, Tensor w, Tensor r, Tensor b) -> Tensor")
torch.library.define("dien_batch::augru", "(Tensor x, Tensor a, Tensor r, Tensor h) -> Tensor")
torch.library.register_fake("dien_batch::gru", lambda x, w, r, b: x.new_empty(x.shape))
torch.library.register_fake("dien_batch::augru", lambda x, a, r, h: h.new_empty(h.shape))


class _ScriptedExtractor(nn.Module):
    def __init__(self, extractor: nn.Module) -> None:
        super().__init__()
        w_input, w_state, b_input, b_state = map(_onnx_gate_order, extractor.parameters())
        self.weights = nn.ParameterList([w_input, w_state, torch.cat([b_input, b_state], dim=1)])

    def forward(self, behaviors: Tensor) -> Tensor:
        return torch.ops.dien_batch.gru(behaviors, *self.weights)


class _ScriptedAUGRU(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.from_input = cell.get_submodule("from_input")
        self.state_weight = cell.get_parameter("from_state.weight")

    def forward(self, interests: Tensor, attention: Tensor) -> Tensor:
        users, candidates, _ = attention.shape
        state = torch.ops.dien_batch.augru(
            self.from_input(interests.transpose(0, 1))[..., None],
            attention.permute(2, 0, 1)[:, :, None],
            self.state_weight,
            interests.new_zeros(users, interests.shape[2], candidates),
        )
        return state.transpose(1, 2)


def _onnx_gate_order(weight: Tensor) -> Tensor:
    """PyTorch stacks a GRU's gates as r, z, n; ONNX as z, r, n, under an axis of directions."""
    reset, update, proposal = weight.detach().chunk(3)
    return torch.cat([update, reset, proposal])[None]


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide notes on torch's internals, such as that torchvision is not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
