"""Embeddings of items, profiles and contexts. Index 0 of every table is the unknown entry."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dien_batch._config import ITEM_LENGTH, ModelConfig
from dien_batch.model._dropout import Dropout


class FieldEmbedding(nn.Module):
    """Concatenates one vector for each field. A list field has several slots, and gives their mean.

    Args:
        sizes: the number of rows in each field's table.
        slots: how many columns of the codes each field takes. The default is one each.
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
            PretrainedTable(pretrained[i], config.embedding_size)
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
        fields: Sequence[Tensor] = codes.split(self.slots, dim=-1)
        if self.training:
            # To learn the unknown entries, hide one field, as for a new item that has features,
            # or all fields, as for an unknown id.
            hides_all = self._draw_hidden(codes)
            fields = [
                field.masked_fill(hides_all | self._draw_hidden(codes), 0) for field in fields
            ]
        return [
            table(field[..., 0]) if field.shape[-1] == 1 else _mean_of_list(table, field)
            for table, field in zip(self.tables, fields, strict=True)
        ]

    def _draw_hidden(self, codes: Tensor) -> Tensor:
        return torch.rand(*codes.shape[:-1], 1, device=codes.device) < self.unknown_rate


class PretrainedTable(nn.Module):
    """An embedding table whose rows are fixed vectors, passed through a learned linear map."""

    vectors: Tensor

    def __init__(self, vectors: Tensor, embedding_size: int) -> None:
        super().__init__()
        self.register_buffer("vectors", vectors, persistent=False)
        self.project = nn.Linear(vectors.shape[1], embedding_size, bias=False)
        self.unknown = nn.Parameter(torch.zeros(embedding_size))
        # Adam moves each weight about equally far, so the map of wide vectors would learn too fast.
        self.scale = min(8 / vectors.shape[1] ** 0.5, 1)

    def forward(self, codes: Tensor) -> Tensor:
        projected = self.project(self.vectors[codes].to(self.unknown.dtype)) * self.scale
        return torch.where(codes[..., None] == 0, self.unknown, projected)


class ItemEmbedding(nn.Module):
    """An item's vector concatenates those of its id and features. Behaviors and targets share it.

    With `adds_fields` they are added instead, and the sum is scaled to `ITEM_LENGTH`. Inner
    products are then scaled cosines, and more features do not make the network wider.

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
        for i in pretrained or ():  # from 0 or 1 to the item's own row of the vectors
            codes[i] = codes[i] * torch.arange(len(codes[i]))[:, None]
        # Left out of the state dict, so that the same weights can serve a newer catalog.
        self.register_buffer("codes", torch.cat(codes, dim=1), persistent=False)
        self.fields = FieldEmbedding(sizes, config, [field.shape[1] for field in codes], pretrained)
        self.adds_fields = adds_fields
        self.width = config.embedding_size * (1 if adds_fields else len(sizes))
        self.new_rate = 0.0
        """How often training hides an item's id and keeps its features, as for a new item."""

    def forward(self, items: Tensor) -> Tensor:
        """[...] item indices to [..., width]."""
        if not self.adds_fields:
            return self.fields(self._codes(items))
        if not self.training:
            return self.added(items)
        # Embed each distinct item once, since the tables' sparse gradients are most of the cost.
        distinct, places = items.unique(return_inverse=True)
        return self.fields.dropout(functional.embedding(places, self.added(distinct)))

    def added(self, items: Tensor) -> Tensor:
        """With `adds_fields`: the items' vectors [..., width] before dropout."""
        first, *others = self.fields.vectors(self._codes(items))
        total = sum(others, first)
        # The gradient of this product takes half as many passes as that of total / norm.
        return total * (ITEM_LENGTH / total.norm(dim=-1, keepdim=True).clamp(min=1e-12))

    @torch.no_grad()
    def as_table(self, dtype: torch.dtype = torch.float32) -> nn.Embedding:
        """A frozen table of every item's vector, so that scoring looks up nothing but item ids."""
        vectors = self.codes.new_empty(len(self.codes), self.width, dtype=dtype)
        for items in torch.arange(len(vectors), device=vectors.device).split(65_536):
            vectors[items] = self(items).to(dtype)
        return nn.Embedding.from_pretrained(vectors)

    def _codes(self, items: Tensor) -> Tensor:
        codes = self.codes[items]
        if self.training and self.new_rate:
            codes[..., 0] *= torch.rand(items.shape, device=items.device) >= self.new_rate
        return codes


def _mean_of_list(table: nn.Module, codes: Tensor) -> Tensor:
    """[..., slots] to [..., embedding_size]. Zeros are padding, but an empty list gives row 0."""
    used = torch.logical_or(codes != 0, torch.arange(codes.shape[-1], device=codes.device) == 0)
    if torch.compiler.is_exporting():  # ONNX has no operator like `embedding_bag`
        weights = used[..., None].to(table.get_parameter("weight").dtype)
        return (table(codes) * weights).sum(dim=-2) / weights.sum(dim=-2)
    counts = used.sum(dim=-1).flatten()
    assert isinstance(table, nn.Embedding)
    means = functional.embedding_bag(
        codes[used], table.weight, counts.cumsum(0) - counts, sparse=table.sparse
    )
    return means.view(*codes.shape[:-1], table.embedding_dim)
