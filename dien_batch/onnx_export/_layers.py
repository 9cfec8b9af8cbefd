"""Replacements for the layers that cannot be traced as they are.

Tracing would unroll a recurrence to the example's length. So each one becomes a single operator:
ONNX's own GRU, or the scripted `Scan` of `_scripts.py`.
"""

from typing import TypeVar

import torch
from torch import Tensor, nn

from dien_batch.model import AUGRU, DIEN, Dice, Extractor, Head, ItemEmbedding
from dien_batch.onnx_export._scripts import OPSET

_Module = TypeVar("_Module", bound=nn.Module)

# Tracing needs only this operator's output shapes. `_scripts.recur` says what it computes.
torch.library.define(
    "dien_batch::recur",
    "(Tensor[] steps, Tensor[] weights, Tensor h, str kind, bool reset_before, bool has_state_bias)"
    " -> (Tensor, Tensor)",
)
torch.library.register_fake(
    "dien_batch::recur",
    lambda steps, _, h, *__: (h.new_empty(h.shape), h.new_empty(steps[0].shape[0], *h.shape)),
)


@torch.no_grad()
def make_traceable(module: _Module, dtype: torch.dtype = torch.float32) -> _Module:
    """Replace those layers in place, anywhere in a module that is in eval mode on the CPU."""
    for layer in list(module.modules()):
        if isinstance(layer, DIEN) and isinstance(layer.items, ItemEmbedding):
            layer.items = layer.items.as_table(dtype)
        elif isinstance(layer, Extractor) and not layer.reset_before:
            _delegate(layer, _OnnxGRU(layer), "forward")
        elif isinstance(layer, Extractor):  # ONNX's GRU has no CUDA kernel for this variant
            W, U, input_bias, state_bias = layer.parameters()
            scan = _Scan(W, U, input_bias + state_bias, None, "gru", reset_before=True)
            _delegate(layer, scan, "forward")
        elif isinstance(layer, AUGRU):
            weights = layer.from_input.weight, layer.from_state.weight, layer.from_input.bias
            scan = _Scan(*weights, layer.state_bias, layer.kind, layer.reset_before)
            _delegate(layer, scan, "every_state", "final_states")
    return module.eval()


def _delegate(layer: nn.Module, replacement: nn.Module, *methods: str) -> None:
    """Only these methods are replaced, so that whatever a subclass adds around them is exported."""
    layer.add_module("scripted", replacement)
    for method in methods:
        setattr(layer, method, getattr(replacement, method))


class _OnnxGRU(nn.Module):
    """An `Extractor` as ONNX's GRU operator."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        W, U, input_bias, state_bias = map(_onnx_gate_order, extractor.parameters())
        self.weights = nn.ParameterList([W, U, torch.cat([input_bias, state_bias], dim=1)])

    def forward(self, behaviors: Tensor) -> Tensor:
        (users, steps, _), size = behaviors.shape, self.weights[1].shape[2]
        states = torch.onnx.ops.symbolic(
            "GRU",
            [behaviors.transpose(0, 1), *self.weights],
            {"hidden_size": size, "linear_before_reset": 1},
            dtype=behaviors.dtype,
            shape=[steps, 1, users, size],
            version=OPSET,
        )
        return states.squeeze(1).transpose(0, 1)


def _onnx_gate_order(weight: Tensor) -> Tensor:
    """PyTorch stacks a GRU's gates as r, u, c. ONNX has u, r, c, and an axis for the direction."""
    reset, update, proposal = weight.chunk(3)
    return torch.cat([update, reset, proposal])[None]


class _Scan(nn.Module):
    """An `Extractor` or an `AUGRU` as `_scripts.recur`. The methods mirror those layers' own."""

    def __init__(
        self,
        W: Tensor,
        U: Tensor,
        b: Tensor,
        state_bias: Tensor | None,
        kind: str,
        reset_before: bool,
    ) -> None:
        super().__init__()
        self.size = size = U.shape[1]
        # Each is split in two: the part of the gates r and u, and the part of the proposal c.
        self.W, self.U, self.b = (
            nn.ParameterList(part.clone() for part in each.split(2 * size, dim=-1))
            for each in (W.T, U.T, b)
        )
        self.state_bias = nn.Parameter(torch.zeros(size) if state_bias is None else state_bias)
        self.settings = kind, reset_before, state_bias is not None

    def forward(self, behaviors: Tensor) -> Tensor:
        x, start = behaviors.transpose(0, 1), behaviors.new_zeros(behaviors.shape[0], self.size)
        _, states = self._scan(x, x, x, start)  # a plain GRU reads neither attention nor mask
        return states.transpose(0, 1)

    def every_state(self, input: Tensor, attention: Tensor, start: Tensor) -> Tensor:
        is_real = torch.ones_like(attention)[..., None]
        _, states = self._scan(input, attention[:, None, :, None], is_real, start)
        return states.squeeze(1)

    def final_states(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        users, candidates, steps = attention.shape
        # Two transposes, because ONNX Runtime is quick only at moving one axis.
        by_step = attention.transpose(0, 1).flatten(0, 1).T.reshape(steps, candidates, users, 1)
        is_real = mask.to(interests.dtype).T[..., None]
        start = interests.new_zeros(candidates, users, self.size)
        last, _ = self._scan(interests.transpose(0, 1), by_step, is_real, start)
        return last.transpose(0, 1)

    def _scan(self, x: Tensor, attention: Tensor, is_real: Tensor, start: Tensor) -> list[Tensor]:
        """x is [steps, users, width]. `_scripts.recur` gives the other shapes."""
        rows = x.flatten(0, 1)
        inputs = [
            b.addmm(rows, W).view(*x.shape[:2], len(b)) for W, b in zip(self.W, self.b, strict=True)
        ]
        weights = [*self.U, *self.b, self.state_bias]
        return torch.ops.dien_batch.recur(
            [*inputs, attention, is_real], weights, start, *self.settings
        )


@torch.no_grad()
def fold_batch_norms(head: Head) -> None:
    """Replace each by a scale and a shift, in place, since cuDNN's refuses large batches."""
    if isinstance(head.normalize, nn.BatchNorm1d):
        folded, first = _ScaleAndShift(head.normalize), [*head.layers, head.output][0]
        assert isinstance(first, nn.Linear)
        first.bias.add_(first.weight @ folded.shift)
        first.weight.mul_(folded.scale)
        head.normalize = nn.Identity()
    for layer in head.layers:
        if isinstance(layer, Dice):
            layer.add_module("normalize", _ScaleAndShift(layer.normalize))


class _ScaleAndShift(nn.Module):
    """What a `BatchNorm1d` does with its stored statistics."""

    def __init__(self, norm: nn.BatchNorm1d) -> None:
        super().__init__()
        assert norm.running_mean is not None
        assert norm.running_var is not None
        scale = (norm.weight if norm.affine else 1) / (norm.running_var + norm.eps).sqrt()
        self.scale = nn.Parameter(scale)
        self.shift = nn.Parameter((norm.bias if norm.affine else 0) - norm.running_mean * scale)

    def forward(self, values: Tensor) -> Tensor:
        return values * self.scale + self.shift
