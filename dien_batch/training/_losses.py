"""The paper's loss: L = L_target + alpha * L_aux."""

import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.model._dien import Encoding


def target_loss(logits: Tensor) -> Tensor:
    """Binary cross-entropy of [samples, 1 + negatives] logits, whose first column is positive."""
    labels = torch.zeros_like(logits)
    labels[:, 0] = 1
    return functional.binary_cross_entropy_with_logits(logits, labels)


def auxiliary_losses(encoding: Encoding, decoys: Tensor) -> Tensor:
    """How badly each interest state h(t) tells the next behavior e(t+1) from a decoy.

    Args:
        decoys: [samples, steps, width], a sampled item's vector in place of each behavior.

    Returns:
        One loss for each real step that has a real successor; there may be none.
    """
    interests = encoding.interests[:, :-1]
    positive = (interests * encoding.behaviors[:, 1:]).sum(dim=-1)
    negative = (interests * decoys[:, 1:]).sum(dim=-1)
    losses = -functional.logsigmoid(positive) - functional.logsigmoid(-negative)
    return losses[encoding.real[:, 1:]]
