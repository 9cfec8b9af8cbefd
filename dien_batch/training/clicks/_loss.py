"""The paper's loss, L = L_target + alpha * L_aux, over one batch."""

import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.model import DIEN, Encoding, SoftmaxLoss
from dien_batch.training.data._batches import Group


def batch_loss(model: DIEN, groups: list[Group], auxiliary_weight: float) -> Tensor:
    encodings = [model.encode(**group.inputs) for group in groups]
    logits = model.head(torch.cat([encoding.features for encoding in encodings]))
    labels = torch.cat([group.labels for group in groups])
    loss = functional.binary_cross_entropy_with_logits(logits, labels)
    if model.auxiliary is None or auxiliary_weight == 0:
        return loss
    return loss + auxiliary_weight * _auxiliary_loss(model, groups, encodings)


def _auxiliary_loss(model: DIEN, groups: list[Group], encodings: list[Encoding]) -> Tensor:
    loss = model.auxiliary
    assert loss is not None
    parts = []
    for group, encoding in zip(groups, encodings, strict=True):
        mask, behaviors, interests = encoding.mask, encoding.past.behaviors, encoding.past.interests
        if isinstance(loss, SoftmaxLoss):
            parts.append(
                (loss.query(interests, behaviors, mask), encoding.targets[:, 0], group.labels[:, 0])
            )
        else:
            has_next = mask[:, 1:]
            negatives = model.items(group.negatives[:, 1:][has_next])
            parts.append((interests[:, :-1][has_next], behaviors[:, 1:][has_next], negatives))
    return loss(*map(torch.cat, zip(*parts, strict=True)))
