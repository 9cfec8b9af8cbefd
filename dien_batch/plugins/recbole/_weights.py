"""The weights of RecBole's DIEN under our names. Every translation here is exact."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dien_batch.model import Dice

StateDict = dict[str, Tensor]


def translate_weights(model: Any) -> StateDict:
    """All but the embeddings. The auxiliary network takes no part in a score."""
    evolving = model.interest_evolution
    weights = _under("extractor.0.gru", model.interset_extractor.gru.state_dict())  # sic
    if evolving.gru == "GRU":
        weights |= _under("extractor.1.gru", evolving.dynamic_rnn.state_dict())
    else:
        weights |= _under("evolution", _evolution(evolving))
    weights |= _under("attention", _attention(evolving.attention_layer))
    return weights | _under("head", _head(model.dnn_mlp_layers, model.dnn_predict_layer))


def _evolution(evolving: Any) -> StateDict:
    input_weight, state_weight, input_bias, state_bias = evolving.dynamic_rnn.parameters()
    bias_r, bias_u, bias_c = state_bias.chunk(3)
    size = len(bias_c)
    bias = input_bias + torch.cat([bias_r, bias_u, torch.zeros(size)])
    # AIGRU is PyTorch's GRU, whose gate u is our 1 - u, and 1 - sigmoid(x) = sigmoid(-x).
    sign = torch.ones(3 * size)
    if evolving.gru == "AIGRU":
        sign[size : 2 * size] = -1
    return {
        "from_input.weight": sign[:, None] * input_weight,
        "from_input.bias": sign * bias,
        "from_state.weight": sign[:, None] * state_weight,
        "state_bias": bias_c,
    }


def _attention(layer: Any) -> StateDict:
    first, *hidden = _of_type(layer.att_mlp_layers, nn.Linear)
    width = first.in_features // 4
    # RecBole's query is the target itself, and it divides the logits by the root of the width.
    weights = {
        "query.weight": torch.eye(width),
        "query.bias": torch.zeros(width),
        "query_activation.weight": torch.ones(width),
        **_under("first", first.state_dict()),
    }
    last = {name: tensor / width**0.5 for name, tensor in layer.dense.state_dict().items()}
    for number, linear in enumerate([*(each.state_dict() for each in hidden), last]):
        weights |= _under(f"rest.{2 * number + 1}", linear)
    return weights


def _head(layers: nn.Module, output: nn.Module) -> StateDict:
    weights = _under("output", output.state_dict())
    pairs = zip(_of_type(layers, nn.Linear), _of_type(layers, nn.BatchNorm1d), strict=True)
    for number, (linear, norm) in enumerate(pairs):
        weights |= _under(
            f"layers.{2 * number}", nn.utils.fuse_linear_bn_eval(linear, norm).state_dict()
        )
        # RecBole's Dice keeps no statistics and never trains alpha, so it equals ours untrained.
        weights |= _under(f"layers.{2 * number + 1}", Dice(linear.out_features).state_dict())
    return weights


def _of_type(module: nn.Module, kind: type) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, kind)]


def _under(prefix: str, weights: Mapping[str, Tensor]) -> StateDict:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}
