"""The paper's interest extractor layer and interest evolving layer."""

import torch
from torch import Tensor, nn


class Extractor(nn.Module):
    """A GRU over the behaviors e(t) gives the interest states h(t)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)

    def forward(self, behaviors: Tensor) -> Tensor:
        """[users, steps, width] to the same. Padding comes last, so it reaches no real step."""
        return self.gru(behaviors)[0]


class BilinearAttention(nn.Module):
    """a(t) = softmax over the real steps of h(t) W e_a."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, width, bias=False)

    def forward(self, interests: Tensor, targets: Tensor, real: Tensor) -> Tensor:
        """
        Args:
            interests: [users, steps, width]
            targets: [users, candidates, width]
            real: [users, steps], false on padding.

        Returns:
            [users, candidates, steps], exactly zero on padding and for an empty history.
        """
        real = real[:, None, :]
        logits = targets @ self.project(interests).transpose(1, 2)
        # Not -inf, which would give NaN where no step is real.
        logits = torch.where(real, logits, torch.finfo(logits.dtype).min)
        return logits.softmax(dim=-1) * real.to(logits.dtype)


class AUGRU(nn.Module):
    """A GRU whose update gate is scaled by attention, with one state per candidate.

        r = sigmoid(Wr x + Ur h + br)
        u = sigmoid(Wu x + Uu h + bu)
        c = tanh(Wc x + r * Uc h + bc)
        h = (1 - a u) * h + a u * c

    Zero attention leaves the state alone, which is how padding is skipped.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(width, 3 * width)  # rows in the order r, u, c
        self.from_state = nn.Linear(width, 3 * width, bias=False)

    def forward(self, interests: Tensor, attention: Tensor) -> Tensor:
        """
        Args:
            interests: [users, steps, width]
            attention: [users, candidates, steps]

        Returns:
            [users, candidates, width], the final state.
        """
        inputs = self.from_input(interests)  # once per user: it does not depend on the candidate
        state = interests.new_zeros(*attention.shape[:2], interests.shape[-1])
        for step_input, weight in zip(inputs.unbind(1), attention.unbind(2), strict=True):
            input_r, input_u, input_c = step_input[:, None].chunk(3, dim=-1)
            state_r, state_u, state_c = self.from_state(state).chunk(3, dim=-1)
            reset = torch.sigmoid(input_r + state_r)
            update = torch.sigmoid(input_u + state_u)
            proposal = torch.tanh(input_c + reset * state_c)
            state = torch.lerp(state, proposal, weight[..., None] * update)
        return state
