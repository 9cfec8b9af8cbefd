"""Stand-ins for the network's parts that cannot be exported as they are."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dien_batch.model import DIEN, Dice, Evolution, Extractor, Head

CUT_DOMAIN = "dien_batch.cuts"

# The exporter knows these operators only by shape; `_scripts` says what they compute.
torch.library.define("dien_batch::extract", "(Tensor x, Tensor w, Tensor u, Tensor b) -> Tensor")
torch.library.register_fake(
    "dien_batch::extract", lambda x, w, u, b: x.new_empty(*x.shape[:2], u.shape[2])
)
torch.library.define(
    "dien_batch::extract_reset_before",
    "(Tensor x_gates, Tensor x_c, Tensor u_gates, Tensor u_c, Tensor h) -> Tensor",
)
torch.library.register_fake(
    "dien_batch::extract_reset_before", lambda _, x_c, *__: x_c.new_empty(x_c.shape)
)
torch.library.define(
    "dien_batch::evolve",
    "(Tensor[] steps, Tensor[] weights, Tensor h, str kind, bool reset_before, bool has_state_bias)"
    " -> Tensor",
)
torch.library.register_fake("dien_batch::evolve", lambda _, __, h, *___: h.new_empty(h.shape))


@torch.no_grad()
def exportable_copy(model: DIEN, dtype: torch.dtype) -> DIEN:
    """The same network and the same `forward`, with some parts swapped."""
    model = copy.deepcopy(model).eval()
    items = len(model.items.get_buffer("codes"))
    # Features are folded into one table, so that scoring looks up nothing but item ids.
    vectors = torch.empty(items, model.width, dtype=dtype)
    for chunk in torch.arange(items).split(65_536):
        vectors[chunk] = model.items(chunk).to(dtype)
    model.items = nn.Embedding.from_pretrained(vectors)
    extractors = [module for module in model.extractor if isinstance(module, Extractor)]
    model.extractor = nn.Sequential(
        *((_ScannedExtractor if each.reset_before else _GruExtractor)(each) for each in extractors)
    )
    if isinstance(model.evolution, Evolution):
        model.evolution = _ScannedEvolution(model.evolution)
    fold_batch_norms(model.head)
    if len(extractors) == 1 and dtype == torch.float32:  # what the fused kernels cover
        _name_cuts(model)
    return model.to(dtype).eval()


@torch.no_grad()
def fold_batch_norms(head: Head) -> None:
    """Outside training each is a scale and a shift, and cuDNN's refuses large calls."""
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


def _name_cuts(model: DIEN) -> None:
    """Name the values that the fused kernels take and give, so that the graph can be cut there."""
    model.extractor.register_forward_pre_hook(lambda _, inputs: _cut(inputs[0], "behaviors"))
    model.extractor.register_forward_hook(lambda _, __, output: _cut(output, "interests"))
    model.attention.register_forward_pre_hook(_name_attention_inputs)
    model.attention.register_forward_hook(lambda _, __, output: _cut(output, "attention"))
    model.evolution.register_forward_hook(lambda _, __, output: _cut(output, "evolved"))
    model.head.normalize.register_forward_hook(lambda _, __, output: _cut(output, "features"))
    model.head.output.register_forward_hook(lambda _, __, output: _cut(output, "logits"))


def _name_attention_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    states, targets, mask, bias = inputs
    mask = _cut(mask.to(states.dtype), "mask")
    if bias is not None:
        bias = _cut(bias.expand(-1, targets.shape[1], -1), "bias")
    return states, _cut(targets, "targets"), mask, bias


def _cut(value: Tensor, name: str) -> Tensor:
    """An operator that the exporter's optimizer does not know, and so leaves in its place."""
    return torch.onnx.ops.symbolic(
        f"{CUT_DOMAIN}::Cut",
        [value],
        {"name": name},
        dtype=value.dtype,
        shape=value.shape,
        version=1,
    )


class _GruExtractor(nn.Module):
    """`Extractor`, as one call to `_scripts.extract`."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        w_input, w_state, b_input, b_state = map(_onnx_gate_order, extractor.parameters())
        self.weights = nn.ParameterList([w_input, w_state, torch.cat([b_input, b_state], dim=1)])

    def forward(self, behaviors: Tensor) -> Tensor:
        by_step = behaviors.transpose(0, 1)
        return torch.ops.dien_batch.extract(by_step, *self.weights).transpose(0, 1)


class _Scanned(nn.Module):
    """A recurrent layer's weights as the scripts take them: of the gates r and u, and of c."""

    def __init__(self, W: Tensor, U: Tensor, b: Tensor) -> None:
        super().__init__()
        self.size = size = U.shape[1]
        self.W, self.U, self.b = (
            nn.ParameterList(part.clone() for part in each.split(2 * size, dim=-1))
            for each in (W.T, U.T, b)
        )

    def inputs(self, x: Tensor) -> list[Tensor]:
        """From [users, steps, width], W x + b: [steps, users, 2 * state], [steps, users, state]."""
        rows, (users, steps, _) = x.transpose(0, 1).flatten(0, 1), x.shape
        return [
            b.addmm(rows, W).view(steps, users, len(b)) for W, b in zip(self.W, self.b, strict=True)
        ]


class _ScannedExtractor(_Scanned):
    """`Extractor`, as one call to `_scripts.extract_reset_before`."""

    def __init__(self, extractor: Extractor) -> None:
        W, U, input_bias, state_bias = extractor.parameters()
        super().__init__(W, U, input_bias + state_bias)

    def forward(self, behaviors: Tensor) -> Tensor:
        start = behaviors.new_zeros(behaviors.shape[0], self.size)
        states = torch.ops.dien_batch.extract_reset_before(*self.inputs(behaviors), *self.U, start)
        return states.transpose(0, 1)


class _ScannedEvolution(_Scanned):
    """`Evolution`, as one call to `_scripts.evolve`."""

    def __init__(self, cell: Evolution) -> None:
        super().__init__(cell.from_input.weight, cell.from_state.weight, cell.from_input.bias)
        self.settings = cell.kind, cell.reset_before, cell.state_bias is not None
        bias = torch.zeros(self.size) if cell.state_bias is None else cell.state_bias
        self.state_bias = nn.Parameter(bias)

    def forward(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        users, candidates, steps = attention.shape
        # In two moves, because ONNX Runtime is quick only at moving one axis.
        by_step = attention.transpose(0, 1).flatten(0, 1).T.reshape(steps, candidates, users, 1)
        state = torch.ops.dien_batch.evolve(
            [*self.inputs(interests), by_step, mask.to(interests.dtype).T[..., None]],
            [*self.U, *self.b, self.state_bias],
            interests.new_zeros(candidates, users, self.size),
            *self.settings,
        )
        return state.transpose(0, 1)


def _onnx_gate_order(weight: Tensor) -> Tensor:
    """PyTorch stacks a GRU's gates as r, u, c; ONNX as u, r, c, under an axis of directions."""
    reset, update, proposal = weight.chunk(3)
    return torch.cat([update, reset, proposal])[None]
