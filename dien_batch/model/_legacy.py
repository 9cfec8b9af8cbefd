"""What only the next-item runs of formats 2 and 3 need. Nothing here is trained any more."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dien_batch.model._head import exact_sigmoid
from dien_batch.model._ranker import NETWORK_FEATURES

_LONG_WAIT = 3.0  # the signal "wait" is a logarithm, so this is about 20 typical gaps
_UNKNOWN_PENALTY = 30.0  # in logits, which puts an unknown item below every known one


def with_current_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Up to format 3, the ranker's weights were stored under "blend"."""
    return {re.sub(r"^blend\.", "ranker.", name): tensor for name, tensor in weights.items()}


class LegacyRanker(nn.Module):
    """Takes the same features as `Ranker`, but only adds an adjustment to the network's logits."""

    center: Tensor
    scale: Tensor

    def __init__(self, signals: Sequence[str], hidden: int, has_comeback: bool) -> None:
        super().__init__()
        self.names = names = [*NETWORK_FEATURES, *signals]
        self.register_buffer("center", torch.zeros(len(names)))
        self.register_buffer("scale", torch.ones(len(names)))
        self.linear = nn.Linear(len(names), 1)
        self.hidden = nn.Linear(len(names), hidden)
        self.output = nn.Linear(hidden, 1, bias=False)
        self.comeback = self.newcomer = None
        if has_comeback and "wait" in names:  # only in format 2
            self.comeback = _buffers(is_fitted=0)
            self.comeback.linear = nn.Linear(len(names), 1)
        if "is_new" in names:
            self.newcomer = _buffers(slope=1, shift=0)

    def forward(
        self, features: Tensor, has_history: Tensor, is_unknown: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Ranker.forward`. `is_unknown` [users, candidates] is 0 or 1."""

        def column(name: str) -> Tensor:
            return features[..., self.names.index(name)]

        affinity, correction, popularity = map(column, (*NETWORK_FEATURES, "popularity"))
        inputs = (features - self.center) * self.scale
        adjustment = (self.linear(inputs) + self.output(torch.tanh(self.hidden(inputs))))[..., 0]
        if self.comeback is not None:
            # After a long wait, a linear model scores the items that the user already has.
            instead = self.comeback.linear(inputs)[..., 0] - (affinity + correction + popularity)
            has_waited = torch.sigmoid(2 * (column("wait") - _LONG_WAIT))
            share = self.comeback.is_fitted * column("seen") * has_waited
            adjustment = adjustment + share * (instead - adjustment)
        if self.newcomer is not None:
            # An item without events has no useful counts, so its lift is slope * affinity + shift.
            instead = (self.newcomer.slope - 1) * affinity - correction + self.newcomer.shift
            share = column("is_new") * (1 - column("seen"))
            adjustment = adjustment + share * (instead - adjustment)
        # Neither the head nor this MLP was trained on empty histories.
        lift = affinity + has_history * (correction + adjustment)
        lift = (lift - _UNKNOWN_PENALTY * is_unknown).float()
        return exact_sigmoid(lift + popularity.float()), exact_sigmoid(lift)


def _buffers(**values: float) -> Any:
    """A module that only holds stored numbers, under the names that the state dict has."""
    module = nn.Module()
    for name, value in values.items():
        module.register_buffer(name, torch.full([1], float(value)))
    return module
