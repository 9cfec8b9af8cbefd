"""The paper's two recurrent layers: the interest extractor and the interest evolving layer.

Both have the gates of a GRU, whose equations are in `_gru_loop.py`.
"""

import torch
from torch import Tensor, nn

from dien_batch._config import ModelConfig
from dien_batch.model._gru_loop import Cell, recur

# The AIGRU has an input for each step of each candidate, so it takes many candidates in parts.
_MAX_SCALED_INPUTS = 2**16


class Extractor(nn.Module):
    """A GRU, h = u * h + (1 - u) * c, turns behaviors e(t) into interest states h(t)."""

    def __init__(self, width: int, state: int, config: ModelConfig) -> None:
        super().__init__()
        self.reset_before = config.reset_gate == "before"
        self.gru = nn.GRU(width, state, batch_first=True)
        _start_gates(self.gru.get_parameter("bias_ih_l0"), config)

    def forward(self, behaviors: Tensor) -> Tensor:
        """[users, steps, width] to [users, steps, state]. Padding, being last, is harmless."""
        if behaviors.is_cuda and not self.reset_before:  # cuDNN has this very cell
            return self.gru(behaviors)[0]
        (users, steps, _), size = behaviors.shape, self.gru.hidden_size
        W, U, input_bias, state_bias = self.gru.parameters()
        # Of the state's own bias, only the part under a reset gate cannot join the input's.
        apart = 0 if self.reset_before else size
        bias = input_bias + nn.functional.pad(state_bias[: 3 * size - apart], (0, apart))
        inputs = bias[:, None].addmm(W, behaviors.transpose(0, 1).flatten(0, 1).T)[..., None]
        cell = Cell(U, state_bias[2 * size :], self.reset_before)
        one = behaviors.new_ones(steps * users, 1)
        states = recur(cell, inputs, one, -one, [users] * steps, every_state=True)  # m = 1 - u
        return states.view(size, steps, users).permute(2, 1, 0).contiguous()


class Evolution(nn.Module):
    """A GRU over the interest states, steered by attention a, with one state per candidate.

    Each step moves the state towards c by a share m: h = (1 - m) * h + m * c.

        augru              m = a * u
        augru_reference    m = 1 - (1 - a) * u
        agru               m = a
        aigru              m = u, on the input a * x
    """

    def __init__(self, state: int, config: ModelConfig) -> None:
        super().__init__()
        self.kind, self.reset_before = config.evolution, config.reset_gate == "before"
        self.from_input = nn.Linear(state, 3 * state)
        self.from_state = nn.Linear(state, 3 * state, bias=False)
        self.state_bias = nn.Parameter(torch.zeros(state)) if config.state_bias else None
        _start_gates(self.from_input.bias, config)

    def forward(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        """
        Args:
            interests: [users, steps, state]
            attention: [users, candidates, steps]
            mask: [users, steps], false on padding, which is on the right.

        Returns:
            [users, candidates, state], the final state.
        """
        order, users, steps = _real_steps(mask)
        most = max(_MAX_SCALED_INPUTS // max(len(users), 1), 1)
        if self.kind == "aigru" and attention.shape[1] > most:
            parts = [self.forward(interests, part, mask) for part in attention.split(most, dim=1)]
            return torch.cat(parts, dim=1)

        a, W, bias = attention[users, :, steps], self.from_input.weight, self.from_input.bias
        x = interests.flatten(0, 1).index_select(0, users * mask.shape[1] + steps).T
        if self.kind == "aigru":
            inputs = a * (W @ x)[..., None] + bias[:, None, None]
        else:  # once for each user: it does not depend on the candidate
            inputs = bias[:, None].addmm(W, x)[..., None]
        zero, one = torch.zeros_like(a), torch.ones_like(a)
        match self.kind:  # m = base + slope * u
            case "augru":
                base, slope = zero, a
            case "augru_reference":
                base, slope = one, a - 1
            case "agru":
                base, slope = a, zero
            case "aigru":
                base, slope = zero, one

        U = self.from_state.weight
        state_bias = U.new_zeros(U.shape[1]) if self.state_bias is None else self.state_bias
        cell, counts = Cell(U, state_bias, self.reset_before), mask.sum(dim=0).tolist()
        states = recur(cell, inputs, base, slope, counts, every_state=False).permute(1, 2, 0)
        # Users without a history come last, and keep the zero state.
        states = nn.functional.pad(states, (0, 0, 0, 0, 0, len(mask) - len(states)))
        return states.index_select(0, order.argsort())


class Pooling(nn.Module):
    """The baselines' stand-in for `Evolution`: the states' sum, weighted by attention."""

    def forward(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        return attention @ interests


def _real_steps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The users by falling length, and the user and step of each event in the loop's order.

    mask   1 0 0      order  1 0
           1 1 1      users  1 0 | 1 | 1
                      steps  0 0 | 1 | 2
    """
    order = mask.sum(dim=1).argsort(descending=True, stable=True)
    steps, places = mask[order].T.nonzero(as_tuple=True)
    return order, order[places], steps


def _start_gates(bias: Tensor, config: ModelConfig) -> None:
    if config.gate_bias is not None:
        nn.init.constant_(bias[: len(bias) * 2 // 3], config.gate_bias)
