"""Attention: how much each step of a history matters for each target."""

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    """a(t) = softmax of a relevance over the real steps."""

    def forward(self, states: Tensor, targets: Tensor, real: Tensor) -> Tensor:
        """
        Args:
            states: [users, steps, state]
            targets: [users, candidates, width]
            real: [users, steps], false on padding.

        Returns:
            [users, candidates, steps], exactly zero on padding and for an empty history.
        """
        logits, real = self.relevance(states, targets), real[:, None, :]
        # Not -inf, which would give NaN where no step is real.
        logits = torch.where(real, logits, torch.finfo(logits.dtype).min)
        return logits.softmax(dim=-1) * real.to(logits.dtype)

    def relevance(self, states: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError


class BilinearAttention(Attention):
    """The paper's: h(t) W e_a."""

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(state, width, bias=False)

    def relevance(self, states: Tensor, targets: Tensor) -> Tensor:
        return targets @ self.project(states).transpose(1, 2)


class MLPAttention(Attention):
    """The authors' code's: an MLP on [q, h, q - h, q * h], with q = PReLU(dense(e_a))."""

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, state)
        self.query_activation = nn.PReLU(state, init=0.1)
        self.first = nn.Linear(4 * state, 80)
        self.rest = nn.Sequential(nn.Sigmoid(), nn.Linear(80, 40), nn.Sigmoid(), nn.Linear(40, 1))

    def relevance(self, states: Tensor, targets: Tensor) -> Tensor:
        queries = self.query_activation(self.query(targets).transpose(1, 2)).transpose(1, 2)
        q, h = queries[:, :, None], states[:, None]
        # The first layer in parts, since only q * h differs for every (candidate, step).
        of_q, of_h, of_difference, of_product = self.first.weight.T.chunk(4)
        hidden = (q * h) @ of_product + (q @ (of_q + of_difference) + self.first.bias)
        return self.rest(hidden + h @ (of_h - of_difference))[..., 0]


class UniformAttention(Attention):
    """Every real step alike, which makes pooling a mean."""

    def relevance(self, states: Tensor, targets: Tensor) -> Tensor:
        return targets.new_zeros(targets.shape[0], targets.shape[1], states.shape[1])
