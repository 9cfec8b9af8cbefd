"""Embeddings of items, profiles and contexts. Index 0 of every table is the unknown entry."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dien_batch._config import ITEM_LENGTH, ModelConfig
from dien_batch.model._dropout import Dropout


def with_item_length(vectors: Tensor) -> Tensor:
    # Its gradient takes half the passes that a quotient's does.
    return vectors * (ITEM_LENGTH / vectors.norm(dim=-1, keepdim=True).clamp(min=1e-12))


class FieldEmbedding(nn.Module):
    """Joins one vector for each field. A field with several slots, a list, gives their mean.

    Args:
        pretrained: by a field's number, the fixed vectors [size, width] that its table projects.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        config: ModelConfig,
        slots: Sequence[int] | None = None,
        pretrained: Mapping[int, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            Projected(pretrained[i], config.embedding_size)
            if pretrained and i in pretrained
            else nn.Embedding(size, config.embedding_size)
            for i, size in enumerate(sizes)
        )
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.05)
        self.slots = list(slots or [1] * len(sizes))
        self.dropout = Dropout(config.dropout)
        self.unknown_rate = config.unknown_rate

    def forward(self, codes: Tensor) -> Tensor:
        """[..., slots of all fields] to [..., fields * embedding_size]."""
        return self.dropout(torch.cat(self.vectors(codes), dim=-1))

    def vectors(self, codes: Tensor) -> list[Tensor]:
        """[..., embedding_size] for each field."""
        hide_all = self._hide(codes)
        vectors = []
        for table, field in zip(self.tables, codes.split(self.slots, dim=-1), strict=True):
            if self.training:
                # Hide one field, as for a new item with features, or all, as for an unknown id.
                field = field.masked_fill(hide_all | self._hide(codes), 0)
            vectors.append(table(field[..., 0]) if field.shape[-1] == 1 else _mean(table, field))
        return vectors

    def _hide(self, codes: Tensor) -> Tensor | bool:
        if not self.training:
            return False
        return torch.rand(*codes.shape[:-1], 1, device=codes.device) < self.unknown_rate


class Projected(nn.Module):
    """A table whose rows are fixed vectors, under one learned linear map."""

    vectors: Tensor

    def __init__(self, vectors: Tensor, embedding_size: int) -> None:
        super().__init__()
        self.register_buffer("vectors", vectors, persistent=False)
        self.project = nn.Linear(vectors.shape[1], embedding_size, bias=False)
        self.unknown = nn.Parameter(torch.zeros(embedding_size))
        # Adam moves all weights by about one step, so a wider vector would learn too fast.
        self.scale = min(8 / vectors.shape[1] ** 0.5, 1)

    def forward(self, codes: Tensor) -> Tensor:
        projected = self.project(self.vectors[codes].to(self.unknown.dtype)) * self.scale
        return torch.where(codes[..., None] == 0, self.unknown, projected)


class ItemEmbedding(nn.Module):
    """An item's vector joins those of its id and features. Behaviors and targets share it.

    With `adds_fields` they are added instead, and the sum is scaled to one length. Inner products
    are then cosines, and more features do not make the network wider.

    Args:
        codes: for each field, [items, slots]: every item's indices in that field's table.
        sizes: the number of rows in each field's table.
        pretrained: by a field's number, [items, width]. Its codes say which items have a vector.
    """

    codes: Tensor

    def __init__(
        self,
        codes: Sequence[Tensor],
        sizes: Sequence[int],
        config: ModelConfig,
        pretrained: Mapping[int, Tensor] | None = None,
        adds_fields: bool = False,
    ) -> None:
        super().__init__()
        codes = list(codes)
        for i in pretrained or ():
            codes[i] = codes[i] * torch.arange(len(codes[i]))[:, None]
        # Not a weight: the same weights serve a newer catalog.
        self.register_buffer("codes", torch.cat(codes, dim=1), persistent=False)
        self.fields = FieldEmbedding(sizes, config, [field.shape[1] for field in codes], pretrained)
        self.adds_fields = adds_fields
        self.new_rate = 0.0
        """How often training hides an item's id and keeps its features, as for a new item."""

    def forward(self, items: Tensor) -> Tensor:
        """[...] item indices to [..., width]."""
        if not self.adds_fields:
            return self.fields(self._codes(items))
        if not self.training:
            return self.added(items)
        # Each distinct item once, since the tables' sparse gradients are most of the cost.
        distinct, places = items.unique(return_inverse=True)
        return self.fields.dropout(functional.embedding(places, self.added(distinct)))

    def added(self, items: Tensor) -> Tensor:
        """With `adds_fields`, the vectors before dropout."""
        first, *others = self.fields.vectors(self._codes(items))
        return with_item_length(sum(others, first))

    @torch.no_grad()
    def as_table(self) -> nn.Embedding:
        """Every item's vector as it is now, for a model that has stopped learning."""
        items = torch.arange(len(self.codes), device=self.codes.device)
        return nn.Embedding.from_pretrained(torch.cat([self(x) for x in items.split(65_536)]))

    def _codes(self, items: Tensor) -> Tensor:
        codes = self.codes[items]
        if self.training and self.new_rate:
            codes[..., 0] *= torch.rand(items.shape, device=items.device) >= self.new_rate
        return codes


def _mean(table: nn.Module, codes: Tensor) -> Tensor:
    """Zeros pad a list, except in the first slot, where an empty list is the unknown entry."""
    used = torch.logical_or(codes != 0, torch.arange(codes.shape[-1], device=codes.device) == 0)
    if torch.compiler.is_exporting():  # ONNX has no bags, and a user's one list needs none
        weights = used[..., None].to(table.get_parameter("weight").dtype)
        return (table(codes) * weights).sum(dim=-2) / weights.sum(dim=-2)
    counts = used.sum(dim=-1).flatten()
    assert isinstance(table, nn.Embedding)
    means = functional.embedding_bag(
        codes[used], table.weight, counts.cumsum(0) - counts, sparse=table.sparse
    )
    return means.view(*codes.shape[:-1], table.embedding_dim)
