"""Item vectors, shared by behaviors and targets."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dien_batch._config import ModelConfig


class ItemEmbedding(nn.Module):
    """Joins the embeddings of an item's fields: its id, then each feature.

    Args:
        codes: [items, fields], each item's index in each field's table. Index 0 is unknown.
        field_sizes: the number of rows in each field's table.
    """

    codes: Tensor

    def __init__(self, codes: Tensor, field_sizes: Sequence[int], config: ModelConfig) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        # Sparse gradients keep a training step's cost independent of the tables' size.
        self.tables = nn.ModuleList(
            nn.Embedding(size, config.embedding_size, sparse=True) for size in field_sizes
        )
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.05)
        self.dropout = nn.Dropout(config.dropout)
        self.unknown_rate = config.unknown_rate

    def forward(self, items: Tensor) -> Tensor:
        """[...] item indices to [..., width] vectors."""
        codes = self.codes[items]
        if self.training:
            # Single fields are hidden for new items with known features, and all for strangers.
            hidden = torch.rand(*items.shape, 1 + len(self.tables), device=items.device)
            hidden = hidden < self.unknown_rate
            codes = codes.masked_fill(hidden[..., :1] | hidden[..., 1:], 0)
        fields = [table(codes[..., field]) for field, table in enumerate(self.tables)]
        return self.dropout(torch.cat(fields, dim=-1))
