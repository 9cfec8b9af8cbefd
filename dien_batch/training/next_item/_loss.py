"""The paper's L = L_target + alpha * L_aux, for a next-item model.

L_aux is a sampled softmax over the catalog at every step, with the log-Q correction. L_target asks
the AUGRU and the head, at some of those steps, to tell the target from hard negatives: items drawn
by the very probabilities that L_aux gives them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dien_batch._config import TrainingConfig
from dien_batch.model import (
    AFFINITY_SCALE,
    ItemEmbedding,
    NextItemDIEN,
    Past,
    Recency,
    step_places,
    take_steps,
)
from dien_batch.training.next_item._sequences import SequenceBatch

# The AUGRU costs a pass over the history for each candidate, so it gets only some of the targets.
_HEAD_TARGETS = 80
_EXCLUDED_LOGIT = -50


def next_item_loss(model: NextItemDIEN, batch: SequenceBatch, config: TrainingConfig) -> Tensor:
    assert isinstance(model.items, ItemEmbedding)
    vectors, dropout = model.items.added(batch.items), model.items.fields.dropout
    negatives = vectors.index_select(0, batch.negatives)
    negative_priors = batch.log_counts[batch.negatives] - batch.log_draws
    head_share = _HEAD_TARGETS * batch.share / sum(len(group.weights) for group in batch.groups)
    most_steps = model.config.evolution_steps or model.config.max_history

    auxiliary_losses, pasts, candidates = [], [], []
    for group in batch.groups:
        behaviors = dropout(functional.embedding(group.history, vectors))
        events, states = model.extract(behaviors, group.events, group.gaps)
        profile = None if group.profile is None else model.profile(group.profile)
        recency = None if model.ages is None else model.ages(group.ages, group.steps_before)
        whole = model.refine(Past(group.steps_before, behaviors, events, states, profile, recency))
        interest = model.interest(
            behaviors, whole.interests, group.steps_before, profile, events, recency
        )

        # L_aux. `own` is [targets], and `others` is [targets, negatives].
        sequence, basket = group.sequence, group.basket
        interest, seen = _at(interest, sequence, basket), group.steps_before[sequence, basket]
        targets = functional.embedding(group.targets, vectors)
        own = (interest * targets).sum(dim=1) * AFFINITY_SCALE + batch.log_counts[group.targets]
        others = negative_priors.addmm(interest, negatives.T, alpha=AFFINITY_SCALE)
        with torch.no_grad():  # the softmax gives these no gradient anyway
            others[group.excluded.unbind()] = _EXCLUDED_LOGIT
        # An affinity is a cosine, so this cannot overflow, and takes fewer passes than a softmax.
        odds = others.exp_()
        auxiliary_losses.append(group.weights * ((odds.sum(dim=1) + own.exp()).log() - own))

        # Choose the targets of L_target, and draw their hard negatives.
        chances = head_share * group.weights * (seen > 0)
        chosen = (torch.rand(len(seen), device=seen.device) < chances).nonzero()[:, 0]
        odds = odds.detach().index_select(0, chosen)
        if len(chosen) and odds.sum().isfinite():  # otherwise the trainer reports divergence
            hard = functional.embedding(torch.multinomial(odds, config.negatives, True), negatives)
            candidates.append(torch.cat([targets[chosen, None], hard], dim=1))
            pasts.append(_before(whole, sequence[chosen], basket[chosen], most_steps))

    loss = config.auxiliary_weight * torch.cat(auxiliary_losses).mean()
    if pasts:
        features = model.relate(_joined(pasts), torch.cat(candidates)).features
        # Negatives were drawn by the affinity's softmax, so their log-Q correction cancels the
        # affinity, and only the head's correction is left.
        loss = loss - model.head(features)[..., 0].log_softmax(dim=1)[:, 0].mean()
    return batch.weight * loss


def _at(values: Tensor, sequence: Tensor, basket: Tensor) -> Tensor:
    """`values[sequence, basket]`, with a much faster backward pass than plain indexing has."""
    return values.flatten(0, 1).index_select(0, sequence * values.shape[1] + basket)


def _before(whole: Past, sequence: Tensor, basket: Tensor, count: int) -> Past:
    """The latest `count` steps before some targets. `whole` has a length for each basket."""
    seen, behaviors, _, interests, profile, recency = whole
    lengths, steps = seen[sequence, basket], behaviors.shape[1]
    places = step_places(sequence, lengths, steps, count)
    behaviors, interests = take_steps(behaviors, places), take_steps(interests, places)
    if profile is not None:
        profile = profile[sequence]
    if recency is not None:
        *of_steps, wait = (_at(each, sequence, basket) for each in recency)
        log_weights, bias = (x.gather(1, places % steps)[:, None] for x in of_steps)
        recency = Recency(log_weights, bias, wait[:, None])
    return Past(lengths.clamp(max=count), behaviors, None, interests, profile, recency)


def _joined(pasts: Sequence[Past]) -> Past:
    """One batch, padded or cut to the longest history, so that the AUGRU's loop runs only once."""
    lengths, behaviors, _, interests, profiles, recencies = zip(*pasts, strict=True)
    steps = int(torch.cat(lengths).max())

    def join(parts: Sequence[Tensor], axis: int) -> Tensor:
        after = (0, 0) * (2 - axis)
        return torch.cat([functional.pad(x, (*after, 0, steps - x.shape[axis])) for x in parts])

    recency = None
    if recencies[0] is not None:
        log_weights, biases, waits = zip(*recencies, strict=True)
        recency = Recency(join(log_weights, 2), join(biases, 2), torch.cat(waits))
    profile = None if profiles[0] is None else torch.cat(profiles)
    return Past(torch.cat(lengths), join(behaviors, 1), None, join(interests, 1), profile, recency)
