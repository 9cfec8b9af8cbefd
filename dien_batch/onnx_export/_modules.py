"""Stand-ins for the network's parts that cannot be exported as they are."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dien_batch.model import AUGRU, DIEN, Dice, Extractor, Head, ItemEmbedding

CUT_DOMAIN = "dien_batch.cuts"
_Module = TypeVar("_Module", bound=nn.Module)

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
    " -> (Tensor, Tensor)",
)
torch.library.register_fake(
    "dien_batch::evolve",
    lambda steps, _, h, *__: (h.new_empty(h.shape), h.new_empty(steps[0].shape[0], *h.shape)),
)


def copy_for_export(module: _Module) -> _Module:
    return copy.deepcopy(module).cpu().eval()


@torch.no_grad()
def exportable_copy(model: DIEN, dtype: torch.dtype) -> DIEN:
    """For a bundle. Unless a user has changed the network, it also suits the fused kernels."""
    model = with_scripted_layers(copy_for_export(model), dtype)
    if model.is_standard:
        fold_batch_norms(model.head)
        if model.evolution is not None and dtype == torch.float32:
            _name_cuts(model)
    return model.to(dtype).eval()


@torch.no_grad()
def with_scripted_layers(module: _Module, dtype: torch.dtype = torch.float32) -> _Module:
    """The same `forward`, once all that cannot be traced in the module is swapped, in place."""
    for layer in list(module.modules()):
        if isinstance(layer, DIEN) and isinstance(layer.items, ItemEmbedding):
            layer.items = _as_one_table(layer.items, layer.width, dtype)
        elif isinstance(layer, Extractor):
            scripted = (_ScannedExtractor if layer.reset_before else _GruExtractor)(layer)
            _delegate(layer, scripted, "forward")
        elif isinstance(layer, AUGRU):
            _delegate(layer, _ScannedAUGRU(layer), "every_state", "final_states")
    return module.eval()


def _delegate(layer: nn.Module, scripted: nn.Module, *methods: str) -> None:
    """The layer stays in its place, so that what a subclass adds around these methods stays too."""
    layer.add_module("scripted", scripted)
    for method in methods:
        setattr(layer, method, getattr(scripted, method))


def _as_one_table(items: ItemEmbedding, width: int, dtype: torch.dtype) -> nn.Embedding:
    """With the features folded in, so that scoring looks up nothing but item ids."""
    vectors = torch.empty(len(items.codes), width, dtype=dtype)
    for chunk in torch.arange(len(vectors)).split(65_536):
        vectors[chunk] = items(chunk).to(dtype)
    return nn.Embedding.from_pretrained(vectors)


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


def kernel_extracts(model: DIEN) -> bool:
    """A wide or long extractor stays in the graph: ONNX Runtime is as quick at large products."""
    return model.block is None and model.config.evolution_steps is None


def _name_cuts(model: DIEN) -> None:
    """Name the values that the fused kernels take and give, so that the graph can be cut there."""
    source: nn.Module = model.narrow
    if kernel_extracts(model):
        source = model.extractor
        source.register_forward_pre_hook(lambda _, inputs: _cut(inputs[0], "behaviors"))
    source.register_forward_hook(lambda _, __, output: _cut(output, "interests"))
    model.attention.register_forward_pre_hook(_name_attention_inputs)
    model.attention.register_forward_hook(lambda _, __, output: _cut(output, "attention"))
    evolve = model.evolve
    vars(model)["evolve"] = lambda *inputs: _cut(evolve(*inputs), "evolved")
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


class _ScannedAUGRU(_Scanned):
    """The loops of `AUGRU`, each as one call to `_scripts.evolve`."""

    def __init__(self, cell: AUGRU) -> None:
        super().__init__(cell.from_input.weight, cell.from_state.weight, cell.from_input.bias)
        self.settings = cell.kind, cell.reset_before, cell.state_bias is not None
        bias = torch.zeros(self.size) if cell.state_bias is None else cell.state_bias
        self.state_bias = nn.Parameter(bias)

    def every_state(self, input: Tensor, attention: Tensor, start: Tensor) -> Tensor:
        is_real = torch.ones_like(attention)[..., None]
        return self._scan(input.transpose(0, 1), attention[:, None, :, None], is_real, start)[1][
            :, 0
        ]

    def final_states(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        users, candidates, steps = attention.shape
        # In two moves, because ONNX Runtime is quick only at moving one axis.
        by_step = attention.transpose(0, 1).flatten(0, 1).T.reshape(steps, candidates, users, 1)
        is_real = mask.to(interests.dtype).T[..., None]
        start = interests.new_zeros(candidates, users, self.size)
        return self._scan(interests, by_step, is_real, start)[0].transpose(0, 1)

    def _scan(self, x: Tensor, attention: Tensor, is_real: Tensor, start: Tensor) -> list[Tensor]:
        steps, weights = [*self.inputs(x), attention, is_real], [*self.U, *self.b, self.state_bias]
        return torch.ops.dien_batch.evolve(steps, weights, start, *self.settings)


def _onnx_gate_order(weight: Tensor) -> Tensor:
    """PyTorch stacks a GRU's gates as r, u, c; ONNX as u, r, c, under an axis of directions."""
    reset, update, proposal = weight.chunk(3)
    return torch.cat([update, reset, proposal])[None]
