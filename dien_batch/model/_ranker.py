"""The last step of a next-item model: the network's logits and the signals as one score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dien_batch.model._head import exact_sigmoid, quick_tanh

NETWORK_FEATURES = ("affinity", "correction")
"""The first columns of the ranker's features. The input `signals` follows them."""
_FLOOR = -30.0  # the logit of an item about which nothing is known
_LOWEST = -25.0  # and the least that any other item gets


class Ranker(nn.Module):
    """A small MLP over the network's logits and all that is counted.

    It is fitted apart from the network, which is too sure of its own training events.

    A *cold* item is one whose id the network has not learned. Its counts rank it in the same MLP.
    Its features alone give it a second logit, the *prior*, and it gets the higher of the two. So
    its first event cannot lower its score.
    """

    center: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, signals: Sequence[str], hidden: int) -> None:
        super().__init__()
        self.names = names = [*NETWORK_FEATURES, *signals]
        size = len(names)
        for name, value in [("center", 0), ("scale", 1), ("low", -1e4), ("high", 1e4)]:
            self.register_buffer(name, torch.full([size], float(value)))
        self.linear = nn.Linear(size, 1)
        self.hidden = nn.Linear(size, hidden)
        self.output = nn.Linear(hidden, 1, bias=False)
        self.prior_slope = nn.Parameter(torch.ones(1))
        self.prior_bias = nn.Parameter(torch.full([1], -10.0))
        for weight in (*self.linear.parameters(), *self.output.parameters()):
            nn.init.zeros_(weight)

    def forward(self, features: Tensor, has_history: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        """The chance that each item is the next, and its lift over popularity, both from 0 to 1.

        Args:
            features: [users, candidates, features]
            has_history: [users, 1], 0 or 1.
        """
        logits = self.logits(features, has_history).float()
        popularity = self.column(features, "popularity").float()
        return exact_sigmoid(logits), exact_sigmoid(logits - popularity)

    def logits(
        self,
        features: Tensor,
        has_history: Tensor,
        hidden: bool = True,
        noise: Tensor | None = None,
    ) -> Tensor:
        """[users, candidates].

        Args:
            hidden: without it the MLP is skipped, as if it were untrained.
            noise: [users, 1, features], which a fit adds to the scaled features.
        """
        is_trained, is_described, has_events, seen = (
            self.column(features, name)
            for name in ("is_trained", "is_described", "has_events", "seen")
        )
        # The network says nothing about an item without a vector of its own.
        has_vector = is_trained.maximum(is_described)
        affinity = self.column(features, "affinity") * has_vector
        correction = self.column(features, "correction") * has_vector * has_history
        others = features[..., len(NETWORK_FEATURES) :]
        inputs = torch.cat([affinity[..., None], correction[..., None], others], dim=-1)
        # Counts grow as a log does, and an MLP is wild beyond what it has met.
        inputs = (inputs.maximum(self.low).minimum(self.high) - self.center) * self.scale
        if noise is not None:
            inputs = inputs + noise
        learned = self.linear(inputs)
        if hidden:
            tanh = quick_tanh if self.training else torch.tanh
            learned = learned + self.output(tanh(self.hidden(inputs)))
        prior = self.prior_slope * affinity + self.prior_bias
        return torch.maximum(
            _or_floor(learned[..., 0], has_events.maximum(seen)),
            _or_floor(prior, is_described * (1 - is_trained)),
        )

    def column(self, features: Tensor, name: str) -> Tensor:
        return features[..., self.names.index(name)]


def _or_floor(logits: Tensor, applies: Tensor) -> Tensor:
    return logits.maximum(logits.new_full((), _LOWEST)) * applies + _FLOOR * (1 - applies)
