"""The paper's loss, L = L_target + alpha * L_aux, over one batch."""

import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.model._dien import DIEN
from dien_batch.training._sampling import Group


def batch_loss(model: DIEN, groups: list[Group], auxiliary_weight: float) -> Tensor:
    encodings = [model.encode(**group.inputs) for group in groups]
    logits = model.head(torch.cat([encoding.features for encoding in encodings]))
    labels = torch.cat([group.labels for group in groups])
    loss = functional.binary_cross_entropy_with_logits(logits, labels)
    if model.auxiliary is None or auxiliary_weight == 0:
        return loss

    states, behaviors, decoys = [], [], []
    for group, encoding in zip(groups, encodings, strict=True):
        has_next = encoding.real[:, 1:]
        states.append(encoding.interests[:, :-1][has_next])
        behaviors.append(encoding.behaviors[:, 1:][has_next])
        decoys.append(group.decoys[:, 1:][has_next])
    auxiliary = model.auxiliary(
        torch.cat(states), torch.cat(behaviors), model.items(torch.cat(decoys))
    )
    return loss + auxiliary_weight * auxiliary
