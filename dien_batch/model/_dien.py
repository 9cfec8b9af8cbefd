"""The whole network. Every variant and baseline is a setting of it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dien_batch._config import ModelConfig
from dien_batch.model._attention import Attention, BilinearAttention, MLPAttention, UniformAttention
from dien_batch.model._auxiliary import InnerProductLoss, MLPLoss, SoftmaxLoss
from dien_batch.model._blend import Blend
from dien_batch.model._embedding import ITEM_LENGTH, FieldEmbedding, ItemEmbedding
from dien_batch.model._events import Ages, EventEmbedding, Recency
from dien_batch.model._head import Head
from dien_batch.model._interest_layers import Evolution, Extractor, Pooling
from dien_batch.model._next_item import Interest, Matches, affinity

_EXTRACTORS = {"pooled": 0, "din": 0, "two_grus": 2}
_AUXILIARY_LOSSES = {"inner_product": InnerProductLoss, "mlp": MLPLoss, "softmax": SoftmaxLoss}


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


class Encoding(NamedTuple):
    """All that the network works out before its head."""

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
    """Scores a grid of users x candidates, doing each user's share of the work once.

    Args:
        item_codes: for each item field, [items, slots].
        item_sizes, profile_sizes, context_sizes: the rows in each field's embedding table.
        profile_slots: for each profile field, if any of them is a list.
        log_shares: for a next-item model, [items, 2]: each item's share of all events and of
            recent ones.
        signals: for a next-item model, the names along that input's last axis.
        item_vectors: by the number of an item field, its pretrained vectors [items, width].
        event_sizes: the rows in each event field's table.
        time_sizes: for a model that sees time, how many buckets gaps have, and ages.
    """

    log_shares: Tensor

    def __init__(
        self,
        config: ModelConfig,
        item_codes: Sequence[Tensor],
        item_sizes: Sequence[int],
        profile_sizes: Sequence[int] = (),
        context_sizes: Sequence[int] = (),
        profile_slots: Sequence[int] | None = None,
        log_shares: Tensor | None = None,
        signals: Sequence[str] = (),
        item_vectors: Mapping[int, Tensor] | None = None,
        event_sizes: Sequence[int] = (),
        time_sizes: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        extractors = _EXTRACTORS.get(config.evolution, 1)
        width = config.embedding_size * (1 if config.next_item else len(item_sizes))
        state = (config.state_for(len(item_sizes)) or width) if extractors else width

        self.items: nn.Module = ItemEmbedding(item_codes, item_sizes, config, item_vectors)
        self.profile = FieldEmbedding(profile_sizes, config, profile_slots)
        self.context = FieldEmbedding(context_sizes, config)
        gaps, ages = time_sizes or (0, 0)
        self.events = None
        if event_sizes or gaps:
            self.events = EventEmbedding(event_sizes, gaps, width, config.unknown_rate)
        self.ages = Ages(ages) if ages else None
        self.extractor = nn.Sequential(
            *(Extractor(state if i else width, state, config) for i in range(extractors))
        )
        self.attention = _attention(state, width, config)
        self.evolution: nn.Module = Evolution(state, config) if extractors == 1 else Pooling()
        has_auxiliary = extractors and config.auxiliary in _AUXILIARY_LOSSES
        self.auxiliary = (
            _AUXILIARY_LOSSES[config.auxiliary](state, width) if has_auxiliary else None
        )

        others = config.embedding_size * (len(profile_sizes) + len(context_sizes))
        extras = 0 if config.head_extras == "none" else 2 * width
        extras += Matches.SIZE if config.next_item else 0
        extras += Ages.WAIT_SIZE if ages else 0
        self.head = Head(state + width + extras + others, config)

        self.interest = self.matches = self.blend = None
        if config.next_item:
            self.interest = Interest(
                state,
                width,
                config.embedding_size * len(profile_sizes),
                has_events=self.events is not None,
                has_time=self.ages is not None,
            )
            self.matches = Matches(state, width)
            self.blend = Blend(signals)
            # Counted and not learned: the same weights serve a newer catalog.
            self.register_buffer("log_shares", log_shares, persistent=False)

    def forward(
        self,
        history: Tensor,
        lengths: Tensor,
        candidates: Tensor,
        profile: Tensor | None = None,
        context: Tensor | None = None,
        signals: Tensor | None = None,
        events: Tensor | None = None,
        gaps: Tensor | None = None,
        ages: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """
        Args:
            history: [users, steps] item indices, oldest first, padded on the right.
            lengths: [users], how many steps are real; may be 0.
            candidates: [users, candidates] item indices.
            profile: [users, fields], if the model has any.
            context: [users, candidates, fields], if the model has any.
            signals: [users, candidates, signals], for a next-item model.
            events: [users, steps, fields], if the model has event features.
            gaps, ages: [users, steps] buckets, if the model sees time.

        Returns:
            Probabilities [users, candidates] and attention [users, candidates, steps]. A next-item
            model adds lift [users, candidates] and the interest vector [users, width].
        """
        encoding = self.encode(history, lengths, candidates, profile, context, events, gaps, ages)
        if self.blend is None:
            return torch.sigmoid(self.head(encoding.features).float()), encoding.attention.float()
        assert signals is not None
        evidence, interest = self.evidence(encoding, candidates, signals)
        has_history, is_unknown = lengths[:, None] > 0, candidates == 0
        scores, lift = self.blend(
            evidence, has_history.to(evidence.dtype), is_unknown.to(evidence.dtype)
        )
        return scores, encoding.attention.float(), lift, interest.float()

    def evidence(
        self, encoding: Encoding, candidates: Tensor, signals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The blend's input [users, candidates, evidence], and the interest vector."""
        interest, affinities = self._affinities(encoding)
        logits = [affinities[..., None], self.head(encoding.features)[..., None]]
        counted = [functional.embedding(candidates, self.log_shares), signals.to(affinities.dtype)]
        return torch.cat([*logits, *counted], dim=-1), interest

    def logits(self, encoding: Encoding) -> Tensor:
        """[users, candidates]: the network alone. From an event log, the log of an item's lift."""
        logits = self.head(encoding.features)
        return logits if self.interest is None else logits + self._affinities(encoding)[1]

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
    ) -> Encoding:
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
        lengths, behaviors, _, interests, profile, recency = past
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
        if self.matches is not None:
            features.append(self.matches(similarity, attention, lengths, state, targets))
        if recency is not None:
            features.append(recency.wait.expand(-1, targets.shape[1], -1))
        if profile is not None:
            features.append(profile[:, None].expand(-1, targets.shape[1], -1))
        if context is not None:
            features.append(context)
        return Encoding(past, mask, targets, attention, torch.cat(features, dim=-1))

    def _affinities(self, encoding: Encoding) -> tuple[Tensor, Tensor]:
        """The interest vector [users, width], and its affinities [users, candidates]."""
        assert self.interest is not None
        lengths, behaviors, events, interests, profile, recency = encoding.past
        interest = self.interest(behaviors, interests, lengths[:, None], profile, events, recency)
        return interest[:, 0], affinity(interest, encoding.targets)[:, 0]


def _attention(state: int, width: int, config: ModelConfig) -> Attention:
    if config.evolution == "pooled":
        return UniformAttention()
    if config.attention == "mlp":
        return MLPAttention(state, width, config.attention_sizes)
    return BilinearAttention(state, width)
