"""The last step of a next-item model: it joins the network's logits and the signals in a score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dien_batch.model._head import exact_sigmoid, quick_tanh

NETWORK_FEATURES = ("affinity", "correction")
"""The first columns of the ranker's features. The columns of the input `signals` follow them."""
_FLOOR = -30.0  # the logit of an item that has neither events nor a known feature value
_LOWEST = -25.0  # every other item's logit is at least this, so that it ranks higher


class Ranker(nn.Module):
    """score = sigmoid(linear(x) + MLP(x)), where x is the network's two logits and the signals.

    It is fitted after the network, which is overconfident on the events that it was trained on.

    A *cold* item is one whose id the network has not learned. Its logit depends on what it has:

        events                   the ranker's, from its counts
        a known feature value    the *prior*: prior_slope * affinity + prior_bias
        both                     the higher of the two, so that its first event cannot lower it
        neither                  -30, which is below every other item's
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
        """
        Args:
            features: [users, candidates, features], in the order of `names`.
            has_history: [users, 1], 0 or 1.
            _: only the `LegacyRanker` reads this.

        Returns:
            The probability that each item is the user's next, and its *lift*: the same with the
            odds divided by the item's share of all events. Both are [users, candidates].
            A lift of 0.5 means that the item is as likely for this user as for anybody.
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
        """The scores' logits [users, candidates].

        Args:
            hidden: if false, only the linear part is used, and the MLP is skipped.
            noise: [users, 1, features], which training adds to the standardized features.
        """
        is_trained, is_described, has_events, seen = (
            self.column(features, name)
            for name in ("is_trained", "is_described", "has_events", "seen")
        )
        # The network's logits mean nothing for an item that only has the unknown vector.
        has_vector = is_trained.maximum(is_described)
        affinity = self.column(features, "affinity") * has_vector
        correction = self.column(features, "correction") * has_vector * has_history
        others = features[..., len(NETWORK_FEATURES) :]
        inputs = torch.cat([affinity[..., None], correction[..., None], others], dim=-1)
        # Counts grow with the event log and an MLP extrapolates badly, so clip to training's range.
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
    """The logits where `applies` is 1, and the floor where it is 0."""
    return logits.maximum(logits.new_full((), _LOWEST)) * applies + _FLOOR * (1 - applies)
