"""Attention: how much each step of a history matters for each target."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from dien_batch._config import ITEM_LENGTH


class Attention(nn.Module):
    """a(t) = softmax over the real steps of relevance(h(t), e_a).

    Subclasses define the relevance. Here it is zero, so a(t) is uniform, as mean pooling needs.
    """

    def forward(
        self, states: Tensor, targets: Tensor, mask: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """
        Args:
            states: [users, steps, state]
            targets: [users, candidates, width]
            mask: [users, steps], false on padding.
            bias: [users, candidates, steps], added to the relevance.

        Returns:
            [users, candidates, steps], exactly zero on padding and for an empty history.
        """
        logits = self.relevance(states, targets)
        if bias is not None:
            logits = logits + bias
        mask = mask[:, None, :].to(states.dtype)
        # Not -inf, which would give NaN where every step is padding.
        penalty = (1 - mask) * (torch.finfo(states.dtype).min / 2)
        return (logits + penalty).softmax(dim=-1) * mask

    def relevance(self, states: Tensor, targets: Tensor) -> Tensor:
        """[users, candidates, steps] logits."""
        return targets.new_zeros(targets.shape[0], targets.shape[1], states.shape[1])


class BilinearAttention(Attention):
    """The paper's relevance: h(t) W e_a."""

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(state, width, bias=False)

    def relevance(self, states: Tensor, targets: Tensor) -> Tensor:
        if self.training and targets.shape[1] == 1:  # cheaper than projecting every step
            return targets @ self.project.weight @ states.transpose(1, 2)
        return targets @ self.project(states).transpose(1, 2)


class MLPAttention(Attention):
    """As in the authors' code: an MLP on [q, h, q - h, q * h], with q = PReLU(dense(e_a))."""

    def __init__(self, state: int, width: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.query = nn.Linear(width, state)
        self.query_activation = nn.PReLU(state, init=0.1)
        self.first = nn.Linear(4 * state, sizes[0])
        self.rest = nn.Sequential()
        for before, after in pairwise([*sizes, 1]):
            self.rest.extend([nn.Sigmoid(), nn.Linear(before, after)])

    def relevance(self, states: Tensor, targets: Tensor) -> Tensor:
        queries = self.query_activation(self.query(targets).transpose(1, 2)).transpose(1, 2)
        q, h = queries[:, :, None], states[:, None]
        # The first layer is split by input, since only q * h differs for each (candidate, step).
        of_q, of_h, of_difference, of_product = self.first.weight.T.chunk(4)
        hidden = (q * h) @ of_product + (q @ (of_q + of_difference) + self.first.bias)
        return self.rest(hidden + h @ (of_h - of_difference))[..., 0]


class Matches(nn.Module):
    """The target's similarities to the history, since the head's MLP learns those poorly."""

    SIZE = 3

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(state, width)

    def forward(
        self, similarity: Tensor, attention: Tensor, lengths: Tensor, state: Tensor, targets: Tensor
    ) -> Tensor:
        """
        Args:
            similarity: [users, candidates, steps], of the target and each behavior.
            attention: [users, candidates, steps]
            lengths: [users]
            state: [users, candidates, state], the evolved interest.
            targets: [users, candidates, width]

        Returns:
            [users, candidates, 3]: the similarity to the last behavior, to the attended behaviors,
            and to the evolved interest.
        """
        steps = torch.arange(similarity.shape[2], device=similarity.device)
        is_last = (steps + 1 == lengths[:, None]).to(similarity.dtype)
        matches = [
            similarity @ is_last[..., None],
            (similarity * attention).sum(dim=-1, keepdim=True),
            (self.project(state) * targets).sum(dim=-1, keepdim=True) / ITEM_LENGTH,
        ]
        return torch.cat(matches, dim=-1)
