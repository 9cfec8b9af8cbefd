"""Auxiliary losses: an interest state h(t) must tell the next behavior e(t+1) from other items."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_TEMPERATURE = 0.22


class PairwiseLoss(nn.Module):
    """-mean[log s(h, e) + log(1 - s(h, negative))], where s is the sigmoid of `affinity`."""

    def forward(self, states: Tensor, behaviors: Tensor, negatives: Tensor) -> Tensor:
        """[pairs, state], [pairs, width] and [pairs, width]: the real steps, if there are any."""
        if len(states) == 0:
            return states.sum()
        positive, negative = self.affinity(states, torch.stack([behaviors, negatives]))
        return -(functional.logsigmoid(positive) + functional.logsigmoid(-negative)).mean()

    def affinity(self, states: Tensor, items: Tensor) -> Tensor:
        """[pairs, state] and [2, pairs, width] to [2, pairs] logits."""
        raise NotImplementedError


class InnerProductLoss(PairwiseLoss):
    """The paper's. A state that is not as wide as a behavior is projected first."""

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.project = nn.Identity() if state == width else nn.Linear(state, width, bias=False)

    def affinity(self, states: Tensor, items: Tensor) -> Tensor:
        return (self.project(states) * items).sum(dim=-1)


def auxiliary_loss(
    interests: Tensor, behaviors: Tensor, negatives: Tensor, lengths: Tensor
) -> Tensor:
    """The paper's L_aux: each state h(t) must tell the behavior e(t+1) from that step's negative.

    Args:
        interests, behaviors, negatives: [users, steps, width], padded on the right.
        lengths: [users], how many steps are real.
    """
    if not interests.shape == behaviors.shape == negatives.shape:
        shapes = ", ".join(str(list(x.shape)) for x in (interests, behaviors, negatives))
        raise ValueError(f"The interests, behaviors and negatives must be of one shape: {shapes}.")
    has_next = torch.arange(1, interests.shape[1], device=lengths.device) < lengths[:, None]
    loss = InnerProductLoss(interests.shape[2], behaviors.shape[2])
    return loss(interests[:, :-1][has_next], behaviors[:, 1:][has_next], negatives[:, 1:][has_next])


class MLPLoss(PairwiseLoss):
    """The authors' code's. Without its activations it could not relate a state to an item."""

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm1d(state + width),
            nn.Linear(state + width, 100),
            nn.Sigmoid(),
            nn.Linear(100, 50),
            nn.Sigmoid(),
            nn.Linear(50, 1),
        )

    def affinity(self, states: Tensor, items: Tensor) -> Tensor:
        # Behaviors and negatives share one batch; apart, its statistics would give them away.
        pairs = torch.cat([states.expand(2, -1, -1), items], dim=-1)
        return self.layers(pairs.flatten(0, 1)).view(2, -1)


class SoftmaxLoss(nn.Module):
    """The default's for labelled samples: the last state must pick its target from the batch's.

    Hundreds of negatives shape the embeddings far better than one negative, at less cost.
    """

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(state, width)

    def query(self, interests: Tensor, behaviors: Tensor, mask: Tensor) -> Tensor:
        """[users, width]: the last state, plus a mean of the behaviors that favors recent ones."""
        age = mask.sum(dim=1, keepdim=True) - torch.arange(mask.shape[1], device=mask.device)
        weights = mask * age.clamp(min=1) ** -0.5
        mean = (weights[:, None] @ behaviors)[:, 0] / weights.sum(dim=1, keepdim=True).clamp(min=1)
        return self.project((interests * (age == 1)[..., None]).sum(dim=1)) + mean

    def forward(self, queries: Tensor, targets: Tensor, picked: Tensor) -> Tensor:
        """`queries` are of the samples whose user did pick the target, which `picked` marks among
        all `targets` [samples, width].
        """
        cosines = functional.normalize(queries, dim=1) @ functional.normalize(targets, dim=1).T
        return functional.cross_entropy(cosines / _TEMPERATURE, picked.nonzero()[:, 0])
