"""The next-item task: the probability that an item of a whole catalog is the user's next.

    score = sigmoid(ranker(affinity, correction, signals))

The interest states give one *interest vector* for the user. Its cosine with an item's vector, over
a temperature, is their *affinity*, which a nearest-neighbor search can maximize. The head's logit
is a *correction* for each of the items found, and comes from attention and the AUGRU.

The sum of the two is the log of the item's lift over its popularity, so sorting by it alone would
favor obscure items. The ranker adds popularity and the other counted signals.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dien_batch._config import ITEM_LENGTH, TEMPERATURE, ModelConfig
from dien_batch.model._events import Ages, Recency
from dien_batch.model._legacy import LegacyRanker
from dien_batch.model._ranker import Ranker
from dien_batch.model._trunk import DIEN, Encoding, Sizes

AFFINITY_SCALE = 1 / (ITEM_LENGTH * TEMPERATURE)
"""An affinity is this times the inner product of an interest vector and an item's."""


class NextItemDIEN(DIEN):
    """The ranker joins the affinity, the head's correction and the signals into one score."""

    def __init__(self, sizes: Sizes, **settings: Any) -> None:
        super().__init__(sizes, **settings)
        self.interest = InterestVector(self.interest_width, self.width, sizes, self.config)
        self.ranker: Ranker | LegacyRanker
        if "has_events" in sizes.signals:  # every model since format 4
            self.ranker = Ranker(sizes.signals, sizes.ranker_width)
        else:
            self.ranker = LegacyRanker(sizes.signals, sizes.ranker_width, sizes.has_comeback)

    def forward(self, signals: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """
        Args:
            signals: [users, candidates, signals]
            inputs: those of `encode`.

        Returns:
            Scores [users, candidates], attention [users, candidates, steps], lift [users,
            candidates] and the interest vector [users, width].
        """
        encoding = self.encode(**inputs)
        interest, own = self.ranker_features(encoding)
        features = torch.cat([own, signals.to(own.dtype)], dim=-1)
        has_history, is_unknown = inputs["lengths"][:, None] > 0, inputs["candidates"] == 0
        scores, lift = self.ranker(features, has_history.to(own.dtype), is_unknown.to(own.dtype))
        return scores, encoding.attention.float(), lift, interest.float()

    def ranker_features(self, encoding: Encoding) -> tuple[Tensor, Tensor]:
        """The interest vector, and the affinity and the correction [users, candidates, 2]."""
        interest, affinities = self._affinities(encoding)
        return interest, torch.cat([affinities[..., None], self.head(encoding.features)], dim=-1)

    def logits(self, encoding: Encoding) -> Tensor:
        return super().logits(encoding) + self._affinities(encoding)[1]

    def _affinities(self, encoding: Encoding) -> tuple[Tensor, Tensor]:
        """The interest vector [users, width], and its affinities [users, candidates]."""
        lengths, behaviors, events, interests, profile, recency = encoding.past
        interest = self.interest(behaviors, interests, lengths[:, None], profile, events, recency)
        return interest[:, 0], affinity(interest, encoding.targets)[:, 0]


class InterestVector(nn.Module):
    """The normalized sum of the last interest state, a weighted mean of the behaviors, the profile,
    and a vector for the time since the latest event.

    A behavior's weight is 1 / its age in events, times learned factors for its age in time and for
    its features. The order within a basket means nothing, so ages start at the mean basket size.
    """

    def __init__(self, state: int, width: int, sizes: Sizes, config: ModelConfig) -> None:
        super().__init__()
        profile_width = config.embedding_size * len(sizes.profile)
        self.basket_size, self.steps = sizes.basket_size, config.evolution_steps
        self.sharpness = nn.Parameter(torch.zeros(1)) if config.learns_temperature else None
        self.project = nn.Linear(state, width)
        self.of_profile = nn.Linear(profile_width, width, bias=False) if profile_width else None
        self.of_wait = nn.Linear(Ages.WAIT_SIZE, width, bias=False) if sizes.ages else None
        self.weigh_event = nn.Linear(width, 1, bias=False) if sizes.events or sizes.gaps else None

    def forward(
        self,
        behaviors: Tensor,
        interests: Tensor,
        lengths: Tensor,
        profile: Tensor | None,
        events: Tensor | None,
        recency: Recency | None,
    ) -> Tensor:
        """A vector for each of several as-of times. Scoring has one, and training many.

        Args:
            behaviors: [users, steps, width]
            interests: [users, steps, state]
            lengths: [users, times], how many steps come before each as-of time.
            profile: [users, profile_width], if the model has any.
            events: [users, steps, width], what the events' features and gaps add to behaviors.
            recency: at [users, times].

        Returns:
            [users, times, width], all of the same norm; zero if nothing is known of the user.
        """
        age = lengths[..., None] - torch.arange(behaviors.shape[1], device=behaviors.device)
        is_past, is_last = (age > 0).to(behaviors.dtype), (age == 1).to(behaviors.dtype)
        if self.steps:
            is_past = is_past * (age <= self.steps).to(behaviors.dtype)
        weights = is_past / ((age.to(behaviors.dtype) - 1) * is_past + self.basket_size)
        if self.weigh_event is not None:
            weights = weights * _bounded_exp(self.weigh_event(events).transpose(1, 2))
        if recency is not None:
            weights = weights * _bounded_exp(recency.log_weights)
        mean = weights @ behaviors / (weights.sum(dim=-1, keepdim=True) + 1e-4)
        has_past = is_last.sum(dim=-1, keepdim=True)
        vector = self.project(is_last @ interests) * has_past + mean
        if self.of_wait is not None and recency is not None:
            vector = vector + self.of_wait(recency.wait) * has_past
        if self.of_profile is not None:
            vector = vector + self.of_profile(profile)[:, None]
        vector = vector / ((vector * vector).sum(dim=-1, keepdim=True) + 1e-4).sqrt()
        if self.sharpness is None:
            return vector
        # The learned temperature: a factor from 1/5 to 5, so that exp(affinity) cannot overflow.
        return vector * torch.exp(1.6 * torch.tanh(5 * self.sharpness))


def _bounded_exp(logits: Tensor) -> Tensor:
    """About exp(logits), but between 1/20 and 20, so that no weight overflows in fp16."""
    return torch.exp(3 * torch.tanh(logits / 3))


def affinity(interest: Tensor, items: Tensor) -> Tensor:
    """[..., times, width] and [..., items, width] to [..., times, items] logits."""
    return (interest * AFFINITY_SCALE) @ items.transpose(-1, -2)
