"""The paper's two recurrent layers: the interest extractor and the interest evolving layer.

Both have the gates of a GRU, whose equations are in `_gru_loop.py`.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from dien_batch._config import ModelConfig
from dien_batch.model._gru_loop import CellWeights, recur

# The AIGRU needs an input vector for each (event, candidate). This many at once bound its memory.
_MAX_SCALED_INPUTS = 2**16


class Extractor(nn.Module):
    """A GRU, h = u * h + (1 - u) * c, turns behaviors e(t) into interest states h(t)."""

    def __init__(self, width: int, state: int, config: ModelConfig) -> None:
        super().__init__()
        self.reset_before = config.reset_gate == "before"
        self.gru = nn.GRU(width, state, batch_first=True)
        _start_gates(self.gru.get_parameter("bias_ih_l0"), config.gate_bias)

    def forward(self, behaviors: Tensor) -> Tensor:
        """[users, steps, width] to [users, steps, state]. Padding comes last, so it is harmless."""
        if behaviors.is_cuda and not self.reset_before:  # cuDNN has exactly this cell
            return self.gru(behaviors)[0]
        (users, steps, _), size = behaviors.shape, self.gru.hidden_size
        W, U, input_bias, state_bias = self.gru.parameters()
        # The state's bias is added to the input's, except where the reset gate multiplies it.
        apart = 0 if self.reset_before else size
        bias = input_bias + nn.functional.pad(state_bias[: 3 * size - apart], (0, apart))
        inputs = bias[:, None].addmm(W, behaviors.transpose(0, 1).flatten(0, 1).T)[..., None]
        cell = CellWeights(U, state_bias[2 * size :], self.reset_before)
        one = behaviors.new_ones(steps * users, 1)
        states = recur(cell, inputs, one, -one, [users] * steps, every_state=True)  # m = 1 - u
        return states.view(size, steps, users).permute(2, 1, 0).contiguous()


class ResidualBlock(nn.Module):
    """Follows an extractor that has a width of its own, and treats each step separately.

    As in a Transformer: h = LayerNorm(x + W GRU(x)), and then LayerNorm(h + MLP(h)).
    """

    def __init__(self, width: int, state: int) -> None:
        super().__init__()
        self.project = nn.Linear(state, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, inputs: Tensor, states: Tensor) -> Tensor:
        """The extractor's inputs [..., width] and states [..., state] to [..., width]."""
        joined = self.norms[0](inputs + self.project(states))
        return self.norms[1](joined + self.mlp(joined))


class Narrowing(nn.Linear):
    """Projects the block's wide states to the AUGRU's width, and into [-1, 1] as a GRU's are.

    The extractor runs once for each user, and the AUGRU once for each candidate. So only the
    extractor can afford to be wide.
    """

    def forward(self, input: Tensor) -> Tensor:
        # Unscaled, they would saturate the tanh, and attention would pick a single step.
        return torch.tanh(super().forward(input * self.in_features**-0.5))


class AUGRU(nn.Module):
    """A GRU with an attentional update gate, to be used as `torch.nn.GRU` is.

    Each step moves the state towards the proposed state c by a share m: h = (1 - m) * h + m * c.
    With the attention a and the update gate u, the `kind` decides m:

        augru              m = a * u, as in the paper
        augru_reference    m = 1 - (1 - a) * u, as in the authors' code; a = 0 still moves the state
        agru               m = a
        aigru              m = u, on the input a * x

    Its gradient is written out, so it has a first derivative only.

    Args:
        batch_first: `forward` takes and gives [batch, steps, ...], and not [steps, batch, ...].
        reset_gate: whether it comes after the product with the state, or before.
        state_bias: give that product a bias of its own, as PyTorch's GRU does.
        gate_bias: the starting bias of the reset and update gates.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        batch_first: bool = False,
        kind: str = "augru",
        reset_gate: Literal["after", "before"] = "after",
        state_bias: bool = False,
        gate_bias: float | None = None,
    ) -> None:
        super().__init__()
        if kind not in (kinds := ("augru", "augru_reference", "agru", "aigru")):
            raise ValueError(f"There is no kind {kind!r}. Choose one of {', '.join(kinds)}.")
        if reset_gate != "after" and (reset_gate != "before" or state_bias):
            raise ValueError('reset_gate is "after", or without state_bias it may be "before".')
        self.input_size, self.hidden_size, self.batch_first = input_size, hidden_size, batch_first
        self.kind, self.reset_before = kind, reset_gate == "before"
        self.from_input = nn.Linear(input_size, 3 * hidden_size)
        self.from_state = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.state_bias = nn.Parameter(torch.zeros(hidden_size)) if state_bias else None
        _start_gates(self.from_input.bias, gate_bias)

    def forward(
        self, input: Tensor, attention: Tensor, hx: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            input: [steps, batch, input_size]
            attention: [steps, batch]. Under `augru` and `agru`, a 0 leaves the state as it is, so
                give padding that.
            hx: [1, batch, hidden_size], the first state. It is zero unless given.

        Returns:
            Each step's state [steps, batch, hidden_size], and the last [1, batch, hidden_size].
        """
        if input.ndim != 3 or input.shape != (*attention.shape, self.input_size):
            raise ValueError(
                f"The input must have 3 axes, the last of size {self.input_size}, and attention "
                f"its first two. They are {list(input.shape)} and {list(attention.shape)}."
            )
        if self.batch_first:
            input, attention = input.transpose(0, 1), attention.transpose(0, 1)
        shape = 1, input.shape[1], self.hidden_size
        if hx is not None and hx.shape != shape:
            raise ValueError(f"hx must be {list(shape)}, and is {list(hx.shape)}.")
        states = self.every_state(input, attention, input.new_zeros(shape) if hx is None else hx)
        return states.transpose(0, 1) if self.batch_first else states, states[-1][None]

    def every_state(self, input: Tensor, attention: Tensor, start: Tensor) -> Tensor:
        """The first result of `forward`, with steps first."""
        steps, batch = attention.shape
        x, a = input.flatten(0, 1).T, attention.reshape(-1, 1)
        states = self._recur(x, a, [batch] * steps, every_state=True, start=start[0].T)
        return states.view(-1, steps, batch).permute(1, 2, 0).contiguous()

    def final_states(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        """The last state for each of many candidates. A user's W x + b is computed only once.

        Args:
            interests: [users, steps, input_size]
            attention: [users, candidates, steps]
            mask: [users, steps], false on padding, which is on the right.

        Returns:
            [users, candidates, hidden_size]
        """
        order, users, steps = _packed_steps(mask)
        most = max(_MAX_SCALED_INPUTS // max(len(users), 1), 1)
        if self.kind == "aigru" and attention.shape[1] > most:
            parts = [self.final_states(interests, x, mask) for x in attention.split(most, dim=1)]
            return torch.cat(parts, dim=1)

        x = interests.flatten(0, 1).index_select(0, users * mask.shape[1] + steps).T
        a, batch_sizes = attention[users, :, steps], mask.sum(dim=0).tolist()
        states = self._recur(x, a, batch_sizes, every_state=False).permute(1, 2, 0)
        # Users without a history come last, and keep the zero state.
        states = nn.functional.pad(states, (0, 0, 0, 0, 0, len(mask) - len(states)))
        return states.index_select(0, order.argsort())

    def _recur(
        self,
        x: Tensor,
        a: Tensor,
        batch_sizes: list[int],
        every_state: bool,
        start: Tensor | None = None,
    ) -> Tensor:
        """`recur`, for inputs x [input_size, events] and attention a [events, candidates]."""
        W, U, bias = self.from_input.weight, self.from_state.weight, self.from_input.bias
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
        state_bias = U.new_zeros(U.shape[1]) if self.state_bias is None else self.state_bias
        cell = CellWeights(U, state_bias, self.reset_before)
        return recur(cell, inputs, base, slope, batch_sizes, every_state, start)


def _packed_steps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The users by falling length, and the user and step of each event in the order of `recur`.

    mask   1 0 0      order  1 0
           1 1 1      users  1 0 | 1 | 1
                      steps  0 0 | 1 | 2
    """
    order = mask.sum(dim=1).argsort(descending=True, stable=True)
    steps, places = mask[order].T.nonzero(as_tuple=True)
    return order, order[places], steps


def _start_gates(bias: Tensor, value: float | None) -> None:
    """Set the bias of the gates r and u, which are its first two thirds."""
    if value is not None:
        nn.init.constant_(bias[: len(bias) * 2 // 3], value)
