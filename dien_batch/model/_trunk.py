"""The trunk that both tasks share: embed, extract, attend, evolve. Every variant is a setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dien_batch._config import ITEM_LENGTH, ModelConfig
from dien_batch.model._attention import (
    Attention,
    BilinearAttention,
    Matches,
    MLPAttention,
    UniformAttention,
)
from dien_batch.model._embedding import FieldEmbedding, ItemEmbedding
from dien_batch.model._events import Ages, EventEmbedding, Recency
from dien_batch.model._head import Head
from dien_batch.model._interest_layers import Evolution, Extractor, Pooling

_EXTRACTORS = {"pooled": 0, "din": 0, "two_grus": 2}


@dataclass(frozen=True)
class Sizes:
    """What the data decides about a network."""

    item_codes: Sequence[Tensor]
    """For each item field, [items, slots]."""
    items: Sequence[int]
    """The rows in each item field's embedding table. `profile`, `context` and `events` likewise."""
    profile: Sequence[int] = ()
    context: Sequence[int] = ()
    events: Sequence[int] = ()
    profile_slots: Sequence[int] | None = None
    """For each profile field, if any of them is a list."""
    item_vectors: Mapping[int, Tensor] | None = None
    """By the number of an item field, its pretrained vectors [items, width]."""
    gaps: int = 0
    ages: int = 0
    """With `gaps`, how many buckets each has in a model that sees time."""
    signals: Sequence[str] = ()
    """The name of each column of that input."""
    labels: int = 1
    actions: int = 0
    """Of the log's events, which a click model learns to predict beside its labels."""
    basket_size: float = 1
    blend_size: int = 48
    has_comeback: bool = False
    """These three are of a next-item model, as its encoders describe them."""


class Past(NamedTuple):
    """All that the network works out about users before it meets a target."""

    lengths: Tensor
    """[users]"""
    behaviors: Tensor
    """[users, steps, width]: e(t), of the items alone."""
    events: Tensor | None
    """[users, steps, width]: what the events' features and gaps add to those."""
    interests: Tensor
    """[users, steps, state]: h(t)."""
    profile: Tensor | None
    """[users, fields * embedding_size]"""
    recency: Recency | None
    """At [users, 1]: the one moment of scoring."""

    def repeated(self, users: Tensor) -> "Past":
        """The past of each of `users`."""
        lengths, behaviors, interests = (
            each.index_select(0, users) for each in (self.lengths, self.behaviors, self.interests)
        )
        events, profile = (
            None if each is None else each.index_select(0, users)
            for each in (self.events, self.profile)
        )
        recency = None
        if self.recency is not None:
            recency = Recency(*(each.index_select(0, users) for each in self.recency))
        return Past(lengths, behaviors, events, interests, profile, recency)


class Encoding(NamedTuple):
    """All that the trunk works out."""

    past: Past
    mask: Tensor
    """[users, steps], false on padding."""
    targets: Tensor
    """[users, candidates, width]: e_a."""
    attention: Tensor
    """[users, candidates, steps]: a(t)."""
    features: Tensor
    """[users, candidates, features]: the head's input."""


class DIEN(nn.Module):
    """Encodes a grid of users x candidates, doing each user's share of the work once.

    A task adds its `head`, and a `forward` that takes the inputs of `encode` and `signals`.

    Args:
        similarity: add an item's fields into one vector of fixed length, and tell attention and
            the head how alike the target and each behavior are.
    """

    head: Head

    def __init__(self, config: ModelConfig, sizes: Sizes, similarity: bool) -> None:
        super().__init__()
        self.config = config
        extractors = _EXTRACTORS.get(config.evolution, 1)
        self.width = width = config.embedding_size * (1 if similarity else len(sizes.items))
        self.state_width = state = (config.state_width or width) if extractors else width

        self.items: nn.Module = ItemEmbedding(
            sizes.item_codes, sizes.items, config, sizes.item_vectors, adds_fields=similarity
        )
        self.profile = FieldEmbedding(sizes.profile, config, sizes.profile_slots)
        self.context = FieldEmbedding(sizes.context, config)
        self.events = None
        if sizes.events or sizes.gaps:
            self.events = EventEmbedding(sizes.events, sizes.gaps, width, config.unknown_rate)
        self.ages = Ages(sizes.ages) if sizes.ages else None
        self.extractor = nn.Sequential(
            *(Extractor(state if i else width, state, config) for i in range(extractors))
        )
        self.attention = _attention(state, width, config)
        self.evolution: nn.Module = Evolution(state, config) if extractors == 1 else Pooling()
        self.matches = Matches(state, width) if similarity else None

        self.feature_width = state + width
        self.feature_width += 2 * width if config.head_extras != "none" else 0
        self.feature_width += Matches.SIZE if similarity else 0
        self.feature_width += Ages.WAIT_SIZE if sizes.ages else 0
        self.feature_width += config.embedding_size * (len(sizes.profile) + len(sizes.context))

    def encode(
        self,
        history: Tensor,
        lengths: Tensor,
        candidates: Tensor,
        profile: Tensor | None = None,
        context: Tensor | None = None,
        events: Tensor | None = None,
        gaps: Tensor | None = None,
        ages: Tensor | None = None,
        owners: Tensor | None = None,
    ) -> Encoding:
        """
        Args:
            history: [users, steps] item indices, oldest first, padded on the right.
            lengths: [users], how many steps are real; may be 0.
            candidates: [users, candidates] item indices.
            profile: [users, fields], if the model has any.
            context: [users, candidates, fields], if the model has any.
            events: [users, steps, fields], if the model has event features.
            gaps, ages: [users, steps] buckets, if the model sees time.
            owners: the user of each line of `candidates` and `context`, if users have several.
                Training gives each sample a line, so that none is padding.
        """
        behaviors, targets = self.items(history), self.items(candidates)
        recency = None
        if self.ages is not None:
            assert ages is not None
            recency = self.ages(ages[:, None], lengths[:, None])
        past = Past(
            lengths,
            behaviors,
            *self.extract(behaviors, events, gaps),
            None if profile is None else self.profile(profile),
            recency,
        )
        if owners is not None:
            past = past.repeated(owners)
        return self.relate(past, targets, None if context is None else self.context(context))

    def extract(
        self, behaviors: Tensor, events: Tensor | None, gaps: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        """The `events` and the `interests` of a `Past`."""
        if self.events is None:
            return None, self.extractor(behaviors)
        vectors = self.events(events, gaps)
        return vectors, self.extractor(behaviors + vectors)

    def relate(self, past: Past, targets: Tensor, context: Tensor | None = None) -> Encoding:
        """Attention and the evolving layer: all that depends on the target. It takes vectors."""
        lengths, behaviors, events, interests, profile, recency = past
        mask = torch.arange(behaviors.shape[1], device=behaviors.device) < lengths[:, None]
        similarity = None
        if self.matches is not None:
            similarity = targets @ (behaviors / ITEM_LENGTH).transpose(1, 2)
        bias = similarity
        if recency is not None:
            bias = recency.attention_bias if bias is None else bias + recency.attention_bias
        attention = self.attention(interests, targets, mask, bias)
        state = self.evolution(interests, attention, mask)

        features = [state, targets]
        if self.config.head_extras == "history_sum":
            total = mask.to(behaviors.dtype)[:, None] @ behaviors
            features += [total.expand_as(targets), total * targets]
        if self.config.head_extras == "attended":
            total = attention @ (behaviors if events is None else behaviors + events)
            features += [total, total * targets]
        if self.matches is not None:
            features.append(self.matches(similarity, attention, lengths, state, targets))
        if recency is not None:
            features.append(recency.wait.expand(-1, targets.shape[1], -1))
        if profile is not None:
            features.append(profile[:, None].expand(-1, targets.shape[1], -1))
        if context is not None:
            features.append(context)
        return Encoding(past, mask, targets, attention, torch.cat(features, dim=-1))

    def logits(self, encoding: Encoding) -> Tensor:
        """[users, candidates]: of a network that learned from events alone, an item's log lift."""
        return self.head(encoding.features)[..., 0]

    def search_vectors(self, items: Tensor) -> Tensor | None:
        """[items, width] to search with the output `interest`; None if there is no such output."""
        return None


def _attention(state: int, width: int, config: ModelConfig) -> Attention:
    if config.evolution == "pooled":
        return UniformAttention()
    if config.attention == "mlp":
        return MLPAttention(state, width, config.attention_sizes)
    return BilinearAttention(state, width)
