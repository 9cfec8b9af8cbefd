"""The network: embed, extract, attend, evolve, score. Every variant is a setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dien_batch._config import ITEM_LENGTH, ModelConfig
from dien_batch.model._attention import Attention, BilinearAttention, Matches, MLPAttention
from dien_batch.model._embedding import FieldEmbedding, ItemEmbedding
from dien_batch.model._events import Ages, EventEmbedding, Recency
from dien_batch.model._head import Head
from dien_batch.model._interest_layers import AUGRU, Extractor, Narrowing, ResidualBlock

# The baselines have this many stacked GRUs and no AUGRU. `pooled` takes the behaviors' mean, `din`
# their sum weighted by attention, and `two_grus` that sum of the second GRU's states.
_EXTRACTORS = {"pooled": 0, "din": 0, "two_grus": 2}


@dataclass(frozen=True)
class Sizes:
    """The dimensions of a network that come from the data, and not from its config."""

    item_codes: Sequence[Tensor]
    """For each item field, [items, slots]: every item's rows in that field's embedding table."""
    items: Sequence[int]
    """The rows in each item field's embedding table. `profile`, `context` and `events` likewise."""
    profile: Sequence[int] = ()
    context: Sequence[int] = ()
    events: Sequence[int] = ()
    profile_slots: Sequence[int] | None = None
    """How many columns each profile field takes. None is one each."""
    item_vectors: Mapping[int, Tensor] | None = None
    """By the number of an item field, its pretrained vectors [items, width]."""
    gaps: int = 0
    ages: int = 0
    """The numbers of buckets of gaps and of ages. Both are 0 in a model that does not see time."""
    signals: Sequence[str] = ()
    """The name of each column of the input `signals`."""
    labels: int = 1
    actions: int = 0
    """How many kinds of action a click model learns to predict beside its labels."""
    basket_size: float = 1
    ranker_width: int = 48
    has_comeback: bool = False
    """These three are for a next-item model. Only the `LegacyRanker` reads the last."""


class Past(NamedTuple):
    """Everything that the network computes about users which does not depend on the target."""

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
    """At [users, 1], since scoring has one as-of time for each user."""

    def repeated(self, users: Tensor) -> "Past":
        """The rows at these indices, which may repeat."""

        def select(value: Any) -> Any:
            if isinstance(value, Recency):
                return Recency(*map(select, value))
            return None if value is None else value.index_select(0, users)

        return Past(*map(select, self))

    def latest(self, count: int) -> "Past":
        """Only each user's latest `count` steps, which bounds the work for each candidate."""
        users, steps = self.behaviors.shape[:2]
        lengths = self.lengths.clamp(max=count)
        places = step_places(torch.arange(users, device=lengths.device), self.lengths, steps, count)
        behaviors, interests = (take_steps(x, places) for x in (self.behaviors, self.interests))
        events = None if self.events is None else take_steps(self.events, places)
        recency = None
        if self.recency is not None:
            *of_steps, wait = self.recency
            log_weights, bias = (take_steps(x[:, 0], places)[:, None] for x in of_steps)
            recency = Recency(log_weights, bias, wait)
        return Past(lengths, behaviors, events, interests, self.profile, recency)


def step_places(rows: Tensor, lengths: Tensor, steps: int, count: int) -> Tensor:
    """Indices of the last `count` real steps of some rows, into a flattened [all rows, steps].

    Returns:
        [rows, min(steps, count)]. A row with fewer real steps is padded on the right.
    """
    firsts = rows * steps + (lengths - count).clamp(min=0)
    return firsts[:, None] + torch.arange(torch.sym_min(steps, count), device=rows.device)


def take_steps(values: Tensor, places: Tensor) -> Tensor:
    """From [all rows, steps, ...], the steps at the indices that `step_places` gave."""
    taken = values.reshape(-1, *values.shape[2:]).index_select(0, places.reshape(-1))
    return taken.view(*places.shape, *values.shape[2:])


class Encoding(NamedTuple):
    """Everything that the network computes before the head."""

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

    The embeddings of a history, the extractor and the AUGRU's input projection do not depend on
    the candidate. Computing them once for each user is where most of the speed comes from.

    Index 0 of the items, and of each feature, is the unknown value.

    Args:
        items: how many there are, with the unknown one. `dien_batch.train` gives all the `Sizes`.
        item_features: [items, fields], each item's index in each of its features.
        profile, context: how many values each feature of a user, and of a candidate's row, has.
        settings: any of the config's [model]. The defaults are the paper's.
    """

    def __init__(
        self,
        items: int | Sizes,
        *,
        item_features: Tensor | None = None,
        profile: Sequence[int] = (),
        context: Sequence[int] = (),
        **settings: Any,
    ) -> None:
        super().__init__()
        self.config = config = ModelConfig().updated(settings, "DIEN's settings")
        if not isinstance(sizes := items, Sizes):
            sizes = _plain_sizes(sizes, item_features, profile, context)
        # With similarity, an item's fields are added into one vector of fixed length, and attention
        # and the head are told how alike the target and each behavior are.
        similarity = config.similarity or config.task == "next_item"
        extractors = _EXTRACTORS.get(config.evolution, 1)
        self.width = width = config.embedding_size * (1 if similarity else len(sizes.items))
        self.state_width = state = (config.state_width or width) if extractors else width
        wide = config.extractor_width if extractors else None
        self.interest_width = width if wide else state  # a residual block gives `width`

        self.items: nn.Module = ItemEmbedding(
            sizes.item_codes, sizes.items, config, sizes.item_vectors, adds_fields=similarity
        )
        self.profile = FieldEmbedding(sizes.profile, config, sizes.profile_slots)
        self.context = FieldEmbedding(sizes.context, config)
        self.events = None
        if sizes.events or sizes.gaps:
            self.events = EventEmbedding(sizes.events, sizes.gaps, width, config.unknown_rate)
        self.ages = Ages(sizes.ages) if sizes.ages else None
        inner = wide or state
        self.extractor = nn.Sequential(
            *(Extractor(inner if i else width, inner, config) for i in range(extractors))
        )
        self.normalize = nn.LayerNorm(width) if wide else nn.Identity()
        self.block = ResidualBlock(width, wide) if wide else None
        self.narrow = Narrowing(width, state) if wide else nn.Identity()
        self.attention = _attention(state, width, config)
        self.evolution = None
        if extractors == 1:
            gates = config.model_dump(include={"reset_gate", "state_bias", "gate_bias"})
            self.evolution = AUGRU(state, state, kind=config.evolution, **gates)
        self.matches = Matches(state, width) if similarity else None

        self.feature_width = state + width
        self.feature_width += 2 * width if config.head_extras != "none" else 0
        self.feature_width += Matches.SIZE if similarity else 0
        self.feature_width += Ages.WAIT_SIZE if sizes.ages else 0
        self.feature_width += config.embedding_size * (len(sizes.profile) + len(sizes.context))
        self.feature_width += len(sizes.signals) if config.task == "click" else 0
        self.head = Head(self.feature_width, config, outputs=sizes.labels + sizes.actions)

    @property
    def is_standard(self) -> bool:
        """False if a user's subclass is among its classes."""
        classes = (each for each in type(self).__mro__ if issubclass(each, DIEN))
        return all(each.__module__.startswith(f"{__package__}.") for each in classes)

    def forward(
        self,
        history: Tensor,
        lengths: Tensor,
        candidates: Tensor,
        profile: Tensor | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        """[users, candidates] logits. `encode` describes the arguments."""
        return self.logits(self.encode(history, lengths, candidates, profile, context))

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
            owners: the user of each row of `candidates` and `context`, if users have several.
                Training gives each sample its own row, so that no candidate is padding.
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
        if self.config.evolution_steps:
            past = past.latest(self.config.evolution_steps)
        past = self.refine(past)
        if owners is not None:
            past = past.repeated(owners)
        return self.relate(past, targets, None if context is None else self.context(context))

    def extract(
        self, behaviors: Tensor, events: Tensor | None, gaps: Tensor | None
    ) -> tuple[Tensor | None, Tensor]:
        """The events' vectors and the extractor's states: a `Past`'s `events` and `interests`."""
        vectors = None if self.events is None else self.events(events, gaps)
        return vectors, self.extractor(self._extractor_inputs(behaviors, vectors))

    def refine(self, past: Past) -> Past:
        """Apply any residual block. It treats steps separately, so old ones may be cut first."""
        if self.block is None:
            return past
        inputs = self._extractor_inputs(past.behaviors, past.events)
        return past._replace(interests=self.block(inputs, past.interests))

    def relate(self, past: Past, targets: Tensor, context: Tensor | None = None) -> Encoding:
        """Attention and the evolving layer: all that depends on the targets' vectors."""
        lengths, behaviors, events, interests, profile, recency = past
        mask = torch.arange(behaviors.shape[1], device=behaviors.device) < lengths[:, None]
        interests, similarity = self.narrow(interests), None
        if self.matches is not None:
            similarity = targets @ (behaviors / ITEM_LENGTH).transpose(1, 2)
        bias = similarity
        if recency is not None:
            bias = recency.attention_bias if bias is None else bias + recency.attention_bias
        attention = self.attention(interests, targets, mask, bias)
        state = self.evolve(interests, attention, mask)

        features = [state, targets]
        if self.config.head_extras == "history_sum":
            total = mask.to(behaviors.dtype)[:, None] @ behaviors
            features += [total.expand_as(targets), total * targets]
        if self.config.head_extras == "attended":
            # What the user did with items like this one. The AUGRU's state keeps little of it.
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

    def evolve(self, interests: Tensor, attention: Tensor, mask: Tensor) -> Tensor:
        """[users, candidates, state]. The baselines take the states' sum, weighted by attention."""
        if self.evolution is None:
            return attention @ interests
        return self.evolution.final_states(interests, attention, mask)

    def logits(self, encoding: Encoding) -> Tensor:
        """[users, candidates]. Trained on events alone, they are log lifts over popularity."""
        return self.head(encoding.features)[..., 0]

    def _extractor_inputs(self, behaviors: Tensor, events: Tensor | None) -> Tensor:
        return self.normalize(behaviors if events is None else behaviors + events)


def _plain_sizes(
    items: int, features: Tensor | None, profile: Sequence[int], context: Sequence[int]
) -> Sizes:
    codes = torch.arange(items)[:, None]
    if features is not None:
        if features.ndim != 2 or len(features) != items or features.is_floating_point():
            raise ValueError(f"item_features must be integers of shape [{items}, fields].")
        codes = torch.cat([codes, features.cpu()], dim=1)
    return Sizes(codes.split(1, dim=1), (codes.amax(dim=0) + 1).tolist(), profile, context)


def _attention(state: int, width: int, config: ModelConfig) -> Attention:
    if config.evolution == "pooled":
        return Attention()
    if config.attention == "mlp":
        return MLPAttention(state, width, config.attention_sizes)
    return BilinearAttention(state, width)
