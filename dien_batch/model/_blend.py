"""The last step of the next-item models that were stored in formats 2 and 3. Nothing trains it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dien_batch.model._head import exact_sigmoid
from dien_batch.model._ranker import NETWORK_FEATURES

_PAUSE = 3.0  # the log of a wait of 20 typical gaps
_UNKNOWN_PENALTY = 30.0  # in logits: below any item that the model knows


class Blend(nn.Module):
    """Adjusts the network's lift by a small MLP over the same features as a `Ranker` takes."""

    center: Tensor
    scale: Tensor

    def __init__(self, signals: Sequence[str], hidden: int, has_comeback: bool = False) -> None:
        super().__init__()
        names = [*NETWORK_FEATURES, *signals]
        size, self.popularity = len(names), names.index("popularity")
        self.register_buffer("center", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.linear = nn.Linear(size, 1)
        self.hidden = nn.Linear(size, hidden)
        self.output = nn.Linear(hidden, 1, bias=False)
        self.comeback = Comeback(names) if has_comeback and "wait" in names else None
        self.newcomer = Newcomer(names) if "is_new" in names else None

    def forward(
        self, features: Tensor, has_history: Tensor, is_unknown: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The chance that each item is the next, and its lift, both from 0 to 1.

        Args:
            features: [users, candidates, features]
            has_history: [users, 1], 0 or 1. Neither the head nor the blend has met an empty one.
            is_unknown: [users, candidates], 0 or 1.
        """
        affinity, correction, popularity = (features[..., i] for i in (0, 1, self.popularity))
        lift = affinity + has_history * (correction + self.adjustment(features))
        lift = (lift - _UNKNOWN_PENALTY * is_unknown).float()
        return exact_sigmoid(lift + popularity.float()), exact_sigmoid(lift)

    def adjustment(self, features: Tensor) -> Tensor:
        inputs = (features - self.center) * self.scale
        logits = self.linear(inputs) + self.output(torch.tanh(self.hidden(inputs)))
        logits = logits[..., 0]
        if self.comeback is not None:
            instead = self.comeback(inputs) - self._unadjusted(features)
            logits = logits + self.comeback.share(features) * (instead - logits)
        if self.newcomer is not None:
            logits = logits + self.newcomer.share(features) * (self.newcomer(features) - logits)
        return logits

    def _unadjusted(self, features: Tensor) -> Tensor:
        return features[..., 0] + features[..., 1] + features[..., self.popularity]


class Newcomer(nn.Module):
    """The adjustment of an item without events, whose lift is then `slope` x affinity + `shift`.

    That nobody took it beside other items says nothing against it, so the counts are left out.
    """

    slope: Tensor
    shift: Tensor

    def __init__(self, features: Sequence[str]) -> None:
        super().__init__()
        self.is_new, self.seen = features.index("is_new"), features.index("seen")
        self.register_buffer("slope", torch.ones(1))
        self.register_buffer("shift", torch.zeros(1))

    def forward(self, features: Tensor) -> Tensor:
        return (self.slope - 1) * features[..., 0] - features[..., 1] + self.shift

    def share(self, features: Tensor) -> Tensor:
        return features[..., self.is_new] * (1 - features[..., self.seen])


class Comeback(nn.Module):
    """The logit of an item that the user already has, long after their latest event.

    Only runs of format 2 have it.
    """

    is_fitted: Tensor

    def __init__(self, features: Sequence[str]) -> None:
        super().__init__()
        self.seen, self.wait = features.index("seen"), features.index("wait")
        self.linear = nn.Linear(len(features), 1)
        self.register_buffer("is_fitted", torch.zeros(1))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs)[..., 0]

    def share(self, features: Tensor) -> Tensor:
        """From 0 to 1: how much of each logit is this one."""
        has_paused = torch.sigmoid(2 * (features[..., self.wait] - _PAUSE))
        return self.is_fitted * features[..., self.seen] * has_paused
