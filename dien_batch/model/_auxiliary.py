"""Auxiliary losses: an interest state h(t) must tell the next behavior e(t+1) from other items."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class PairwiseLoss(nn.Module):
    """-mean[log s(h, e) + log(1 - s(h, negative))], where s is the sigmoid of `affinity`."""

    def forward(self, states: Tensor, behaviors: Tensor, negatives: Tensor) -> Tensor:
        """A row for each real step: h(t) [pairs, state], e(t+1) and a negative [pairs, width]."""
        if len(states) == 0:
            return states.sum()
        positive, negative = self.affinity(states, torch.stack([behaviors, negatives]))
        return -(functional.logsigmoid(positive) + functional.logsigmoid(-negative)).mean()

    def affinity(self, states: Tensor, items: Tensor) -> Tensor:
        """[pairs, state] and [2, pairs, width] to [2, pairs] logits."""
        raise NotImplementedError


class InnerProductLoss(PairwiseLoss):
    """The paper's affinity: the inner product. A state of another width is projected first."""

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
    """As in the authors' code: an MLP. Without its sigmoids it could not relate state and item."""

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
        # Behaviors and negatives share one batch, or batch norm's statistics would leak the label.
        pairs = torch.cat([states.expand(2, -1, -1), items], dim=-1)
        return self.layers(pairs.flatten(0, 1)).view(2, -1)


class SoftmaxLoss(nn.Module):
    """The click model's default: the user's last state must pick the target among the batch's.

    Hundreds of in-batch negatives train the embeddings far better than one negative, at less cost.
    This loss is not in the paper, and takes no part in a score.
    """

    def __init__(self, state: int, width: int, temperature: float = 0.22) -> None:
        super().__init__()
        self.project, self.temperature = nn.Linear(state, width), temperature

    def query(self, interests: Tensor, behaviors: Tensor, mask: Tensor) -> Tensor:
        """[users, width]: the last state, plus a mean of the behaviors that favors recent ones."""
        age = mask.sum(dim=1, keepdim=True) - torch.arange(mask.shape[1], device=mask.device)
        weights = mask * age.clamp(min=1) ** -0.5
        mean = (weights[:, None] @ behaviors)[:, 0] / weights.sum(dim=1, keepdim=True).clamp(min=1)
        return self.project((interests * (age == 1)[..., None]).sum(dim=1)) + mean

    def forward(self, queries: Tensor, targets: Tensor, picked: Tensor) -> Tensor:
        """
        Args:
            queries: [positives, width], one for each positive sample.
            targets: [samples, width], of all samples of the batch.
            picked: [samples], true for the positive ones.
        """
        cosines = functional.normalize(queries, dim=1) @ functional.normalize(targets, dim=1).T
        return functional.cross_entropy(cosines / self.temperature, picked.nonzero()[:, 0])
