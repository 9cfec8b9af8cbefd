"""What the network knows about a behavior besides its item: its features, and its times.

A *gap* is the time since the user's previous event. An *age* is the time from an event to the
as-of time, when the user is scored. Both arrive as buckets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Recency(NamedTuple):
    """What the model has learned for the ages of a history's events. "..." is [users, times]."""

    log_weights: Tensor
    """[..., steps]: the log of each behavior's weight in the interest vector."""
    attention_bias: Tensor
    """[..., steps]: added to the attention logits."""
    wait: Tensor
    """[..., WAIT_SIZE]: a vector for the age of the latest event."""


class Ages(nn.Module):
    """Learns a `Recency` for each bucket of age. It starts at zero, where age has no effect."""

    WAIT_SIZE = 8

    def __init__(self, buckets: int) -> None:
        super().__init__()
        self.of_step = nn.Parameter(torch.zeros(buckets, 2))
        self.of_wait = nn.Parameter(torch.zeros(buckets, self.WAIT_SIZE))

    def forward(self, ages: Tensor, lengths: Tensor) -> Recency:
        """`ages` [..., steps] are buckets, and `lengths` [...] say how many steps are real."""
        steps = torch.arange(ages.shape[-1], device=ages.device)
        latest = (ages * (steps + 1 == lengths[..., None]).to(ages.dtype)).sum(dim=-1)
        # Training has an age for each pair of steps. `embedding` has a slow gradient for so many.
        log_weights, bias = (
            self.of_step[:, i].index_select(0, ages.flatten()).view_as(ages) for i in range(2)
        )
        return Recency(log_weights, bias, functional.embedding(latest, self.of_wait))


class EventEmbedding(nn.Module):
    """The sum of a vector for each event feature and one for the gap.

    It is added to the item's vector before the GRU, so more features do not widen the network.
    """

    def __init__(self, sizes: Sequence[int], gaps: int, width: int, unknown_rate: float) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, width) for size in sizes)
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.05)
        self.gaps = nn.Parameter(torch.zeros(gaps, width)) if gaps else None
        self.unknown_rate = unknown_rate

    def forward(self, events: Tensor | None, gaps: Tensor | None) -> Tensor:
        """[users, steps, fields] and [users, steps] to [users, steps, width]."""
        vectors = []
        if events is not None:
            if self.training:
                hidden = torch.rand(events.shape, device=events.device) < self.unknown_rate
                events = events.masked_fill(hidden, 0)
            vectors += [table(events[..., i]) for i, table in enumerate(self.tables)]
        if self.gaps is not None:
            assert gaps is not None
            vectors.append(functional.embedding(gaps, self.gaps))
        return sum(vectors[1:], vectors[0])
