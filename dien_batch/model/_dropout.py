"""Dropout that is cheap on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """PyTorch's draws a random number for each value. This splits one 64-bit draw among four."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p == 0 or values.is_cuda:
            return super().forward(values)
        bits = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: values.numel()].view_as(values)
        is_kept = draws >= int(self.p * 2**16) - 2**15
        return values * is_kept.to(values.dtype).mul_(1 / (1 - self.p))
