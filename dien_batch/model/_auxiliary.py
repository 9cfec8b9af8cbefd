"""The auxiliary loss: each interest state h(t) must tell the next behavior e(t+1) from a decoy."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class AuxiliaryLoss(nn.Module):
    """-mean[log s(h, e) + log(1 - s(h, decoy))], where s is the sigmoid of `affinity`."""

    def forward(self, states: Tensor, behaviors: Tensor, decoys: Tensor) -> Tensor:
        """[pairs, state], [pairs, width] and [pairs, width] of real steps only; there may be none."""
        if len(states) == 0:
            return states.sum()
        positive, negative = self.affinity(states, torch.stack([behaviors, decoys]))
        return -(functional.logsigmoid(positive) + functional.logsigmoid(-negative)).mean()

    def affinity(self, states: Tensor, items: Tensor) -> Tensor:
        """[pairs, state] and [2, pairs, width] to [2, pairs] logits."""
        raise NotImplementedError


class InnerProductLoss(AuxiliaryLoss):
    """The paper's. A state that is not as wide as a behavior is projected first."""

    def __init__(self, state: int, width: int) -> None:
        super().__init__()
        self.project = nn.Identity() if state == width else nn.Linear(state, width, bias=False)

    def affinity(self, states: Tensor, items: Tensor) -> Tensor:
        return (self.project(states) * items).sum(dim=-1)


class MLPLoss(AuxiliaryLoss):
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
        # Behaviors and decoys share one batch; apart, its statistics would give them away.
        pairs = torch.cat([states.expand(2, -1, -1), items], dim=-1)
        return self.layers(pairs.flatten(0, 1)).view(2, -1)
