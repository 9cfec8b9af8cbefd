"""What the fused CPU engine needs: the kernels' weights, and the graph around the kernels.

    inputs -> part 0 -> interest kernel -> part 1 -> head kernel -> part 2 -> outputs

A *cut* is a value that a kernel takes or gives. `mark_cuts` marks them before tracing, `name_cuts`
gives them their names in the ONNX graph, and `cut_graph` splits the graph at those names.
"""

import copy
from typing import Any

import onnx
import onnx_ir
import torch
from onnx.utils import Extractor as GraphExtractor
from torch import Tensor, nn

from dien_batch.model import DIEN
from dien_batch.onnx_export._layers import fold_batch_norms
from dien_batch.onnx_export._scripts import OPSET
from dien_batch.scoring import Fused, FusedSettings, Graph, cut_part
from dien_batch.tables import Arrays

_CUT_DOMAIN = "dien_batch.cuts"
# The possible inputs and outputs of the interest kernel.
_INTO_INTEREST = "behaviors", "mask", "targets", "bias"
_FROM_INTEREST = "interests", "attention", "evolved"


def _kernel_extracts(model: DIEN) -> bool:
    """A wide or long extractor stays in the graph: ONNX Runtime is as quick at large products."""
    return model.block is None and model.config.evolution_steps is None


def mark_cuts(model: DIEN) -> None:
    """Add hooks, in place, that pass each cut through a marker operator."""

    def mark_output(module: nn.Module, name: str) -> None:
        module.register_forward_hook(lambda _, __, output: _cut(output, name))

    if _kernel_extracts(model):
        model.extractor.register_forward_pre_hook(lambda _, inputs: _cut(inputs[0], "behaviors"))
    mark_output(model.extractor if _kernel_extracts(model) else model.narrow, "interests")
    model.attention.register_forward_pre_hook(_mark_attention_inputs)
    mark_output(model.attention, "attention")
    evolve = model.evolve
    vars(model)["evolve"] = lambda *inputs: _cut(evolve(*inputs), "evolved")
    mark_output(model.head.normalize, "features")
    mark_output(model.head.output, "logits")


def _mark_attention_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    states, targets, mask, bias = inputs
    mask = _cut(mask.to(states.dtype), "mask")
    if bias is not None:
        bias = _cut(bias.expand(-1, targets.shape[1], -1), "bias")
    return states, _cut(targets, "targets"), mask, bias


def _cut(value: Tensor, name: str) -> Tensor:
    """The exporter's optimizer does not know this operator, and so leaves it in its place."""
    return torch.onnx.ops.symbolic(
        f"{_CUT_DOMAIN}::Cut",
        [value],
        {"name": name},
        dtype=value.dtype,
        shape=value.shape,
        version=1,
    )


def name_cuts(model: onnx_ir.Model) -> None:
    """Turn each marker into a standard `Identity`, whose output has the cut's name."""
    values = onnx_ir.convenience.create_value_mapping(model.graph)
    for node in (node for node in model.graph if node.domain == _CUT_DOMAIN):
        name = node.attributes.pop("name").as_string()
        if name in values:
            values[name].name = f"inner_{name}"
        node.domain, node.op_type, node.version = "", "Identity", OPSET
        node.outputs[0].name = name
    model.opset_imports.pop(_CUT_DOMAIN, None)


def cut_graph(model: DIEN, graph: Graph) -> Fused | None:
    """None if the kernels do not cover the model, in which case its graph has no cuts."""
    proto = onnx.load_from_string(graph.whole)
    values = {name for node in proto.graph.node for name in node.output}
    if not values >= set(_FROM_INTEREST):
        return None
    extractor, known = GraphExtractor(proto), [each.name for each in proto.graph.input]
    given = [name for name in _INTO_INTEREST if name in values]
    given += [] if _kernel_extracts(model) else ["interests"]
    stages = [  # for each part: its outputs, and the outputs of the kernel that follows it
        (given, tuple(name for name in _FROM_INTEREST if name not in given)),
        (["features"], ("logits",)),
        ([each.name for each in proto.graph.output if each.name not in _FROM_INTEREST], ()),
    ]
    parts = []
    for number, (outputs, from_kernel) in enumerate(stages):
        later = [name for names, _ in stages[number + 1 :] for name in names]
        outputs += _shared_values(extractor, known, outputs, later)
        parts.append(cut_part(extractor, known, outputs))
        known += [*outputs, *from_kernel]
    settings = {
        "evolution": model.config.evolution,
        "reset_before": model.config.reset_gate == "before",
    }
    return Fused(FusedSettings.model_validate(settings), parts, _kernel_weights(model))


def _shared_values(
    extractor: GraphExtractor, known: list[str], outputs: list[str], later: list[str]
) -> list[str]:
    """The values on the way to `outputs` that the `later` parts would compute again.

    Only floats count, such as embeddings: a shape costs less to compute than to pass on.
    """
    own = extractor.extract_model(known, outputs).graph
    floats = [
        each.name
        for each in own.value_info
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]
    made = {name for node in own.node for name in node.output}.intersection(floats) - set(outputs)
    given = [*known, *outputs, *made, *_FROM_INTEREST, "logits"]
    rest = extractor.extract_model(given, later).graph
    return sorted(made.intersection(name for node in rest.node for name in node.input))


@torch.no_grad()
def _kernel_weights(model: DIEN) -> Arrays:
    """Under the names that `kernel/_layers.py` reads."""
    evolution, attention, head = model.evolution, model.attention, copy.deepcopy(model.head)
    assert evolution is not None
    weights: dict[str, Tensor] = {}
    if _kernel_extracts(model):
        names = "extractor.W", "extractor.U", "extractor.b", "extractor.b_state"
        weights |= zip(names, model.extractor.parameters(), strict=True)

    state_bias = torch.zeros_like(evolution.from_input.bias)
    if evolution.state_bias is not None:
        state_bias.chunk(3)[2].copy_(evolution.state_bias)
    weights |= _linear("evolution", evolution.from_input)
    weights |= {"evolution.U": evolution.from_state.weight, "evolution.b_state": state_bias}

    if model.config.attention == "bilinear":
        weights["attention.W"] = attention.get_parameter("project.weight").T
    else:
        query, *layers = (each for each in attention.modules() if isinstance(each, nn.Linear))
        weights |= _linear("query", query)
        weights["query.alpha"] = attention.get_parameter("query_activation.weight")
        for number, layer in enumerate(layers):
            weights |= _linear(f"attention.{number}", layer)

    fold_batch_norms(head)
    for number, layer in enumerate(each for each in head.modules() if isinstance(each, nn.Linear)):
        weights |= _linear(f"head.{number}", layer)
    for number, activation in enumerate(list(head.layers)[1::2]):
        for name, weight in activation.named_parameters():  # a PReLU's is "weight"
            name = name.removeprefix("normalize.").replace("weight", "alpha")
            weights[f"head.{number}.{name}"] = weight
    return {name: weight.detach().numpy() for name, weight in weights.items()}


def _linear(name: str, layer: nn.Linear) -> dict[str, Tensor]:
    return {f"{name}.W": layer.weight, f"{name}.b": layer.bias}
