"""The paper's loss, L = L_target + alpha * L_aux, over one batch."""

import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.model import DIEN, ClickDIEN, Encoding, SoftmaxLoss
from dien_batch.training.data._batches import Group


def batch_loss(model: DIEN, groups: list[Group], auxiliary_weight: float) -> Tensor:
    """L_target is the weighted log loss of the head's outputs, and alpha is `auxiliary_weight`."""
    assert isinstance(model, ClickDIEN)
    encodings, features = [], []
    for group in groups:
        inputs = dict(group.inputs)
        signals = inputs.pop("signals", None)
        encodings.append(model.encode(**inputs))
        features.append(model.features(encodings[-1], signals))
    # One call for all groups, since Dice's statistics must be those of a whole batch.
    logits = model.head(torch.cat(features))
    labels = torch.cat([group.labels for group in groups])
    weights = [torch.ones_like(x.labels) if x.weights is None else x.weights for x in groups]
    losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    loss = (losses * torch.cat(weights)).sum(dim=-1).mean()
    if model.auxiliary is None or auxiliary_weight == 0:
        return loss
    if isinstance(model.auxiliary, SoftmaxLoss) and not labels[:, 0, 0].any():
        return loss  # it learns from positives, and a batch of other events has none
    return loss + auxiliary_weight * _auxiliary_loss(model, groups, encodings)


def _auxiliary_loss(model: ClickDIEN, groups: list[Group], encodings: list[Encoding]) -> Tensor:
    """Each interest state predicts the next behavior or, with a softmax, the clicked target."""
    loss = model.auxiliary
    assert loss is not None
    parts = []
    for group, encoding in zip(groups, encodings, strict=True):
        mask, behaviors, interests = encoding.mask, encoding.past.behaviors, encoding.past.interests
        if isinstance(loss, SoftmaxLoss):
            picked = group.labels[:, 0, 0] == 1
            rows = picked.nonzero()[:, 0]
            queries = loss.query(*(x.index_select(0, rows) for x in (interests, behaviors, mask)))
            parts.append((queries, encoding.targets[:, 0], picked))
        else:
            has_next = mask[:, 1:]
            negatives = model.items(group.negatives[:, 1 : mask.shape[1]][has_next])
            parts.append((interests[:, :-1][has_next], behaviors[:, 1:][has_next], negatives))
    return loss(*map(torch.cat, zip(*parts, strict=True)))
