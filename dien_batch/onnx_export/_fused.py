"""What the fused engine needs: the graph cut into parts, and the weights of what is cut out."""

import copy

import onnx
import torch
from onnx.utils import Extractor as GraphExtractor
from torch import Tensor, nn

from dien_batch.model import DIEN
from dien_batch.onnx_export._modules import fold_batch_norms, kernel_extracts
from dien_batch.scoring import Fused, FusedSettings, Graph, cut_part
from dien_batch.tables import Arrays

_INTO_INTEREST = "behaviors", "mask", "targets", "bias"
_FROM_INTEREST = "interests", "attention", "evolved"


def cut_graph(model: DIEN, graph: Graph) -> Fused | None:
    """None if the kernels do not cover the model, in which case its graph has no cuts."""
    proto = onnx.load_from_string(graph.whole)
    values = {name for node in proto.graph.node for name in node.output}
    if not values >= set(_FROM_INTEREST):
        return None
    extractor, known = GraphExtractor(proto), [each.name for each in proto.graph.input]
    given = [name for name in _INTO_INTEREST if name in values]
    given += [] if kernel_extracts(model) else ["interests"]
    stages = [
        (given, tuple(name for name in _FROM_INTEREST if name not in given)),
        (["features"], ("logits",)),
        ([each.name for each in proto.graph.output if each.name not in _FROM_INTEREST], ()),
    ]
    parts = []
    for number, (outputs, from_kernel) in enumerate(stages):
        later = [name for names, _ in stages[number + 1 :] for name in names]
        outputs += _shared(extractor, known, outputs, later)
        parts.append(cut_part(extractor, known, outputs))
        known += [*outputs, *from_kernel]
    settings = {
        "evolution": model.config.evolution,
        "reset_before": model.config.reset_gate == "before",
    }
    return Fused(FusedSettings.model_validate(settings), parts, _kernel_weights(model))


def _shared(
    extractor: GraphExtractor, known: list[str], outputs: list[str], later: list[str]
) -> list[str]:
    """The values on the way to `outputs` that the `later` parts would work out again.

    Only floats, such as embeddings: a shape costs less to make than to hand on.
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
    evolution, attention, head = model.evolution, model.attention, copy.deepcopy(model.head)
    assert evolution is not None
    weights: dict[str, Tensor] = {}
    if kernel_extracts(model):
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
