"""The whole network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dien_batch._config import ModelConfig
from dien_batch.model._embedding import ItemEmbedding
from dien_batch.model._head import Head
from dien_batch.model._interest import AUGRU, BilinearAttention, Extractor


class Encoding(NamedTuple):
    """All that the network works out before its head."""

    real: Tensor
    """[users, steps], false on padding."""
    behaviors: Tensor
    """[users, steps, width]: e(t)."""
    interests: Tensor
    """[users, steps, width]: h(t)."""
    attention: Tensor
    """[users, candidates, steps]: a(t)."""
    features: Tensor
    """[users, candidates, features]: the head's input."""


class DIEN(nn.Module):
    """Scores a grid of users x candidates, doing each user's share of the work once."""

    def __init__(self, codes: Tensor, field_sizes: Sequence[int], config: ModelConfig) -> None:
        super().__init__()
        width = config.embedding_size * len(field_sizes)
        self.head_products = config.head_products
        # The exporter swaps these three for equivalents that ONNX can run at any length.
        self.embedding: nn.Module = ItemEmbedding(codes, field_sizes, config)
        self.extractor: nn.Module = Extractor(width)
        self.evolution: nn.Module = AUGRU(width)
        self.attention = BilinearAttention(width)
        self.head = Head(width * (4 if config.head_products else 2), config.head_sizes)

    def forward(
        self, history: Tensor, lengths: Tensor, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            history: [users, steps] item indices, oldest first, padded on the right.
            lengths: [users], how many steps are real; may be 0.
            candidates: [users, candidates] item indices.

        Returns:
            Probabilities [users, candidates] and attention [users, candidates, steps].
        """
        encoding = self.encode(history, lengths, candidates)
        return torch.sigmoid(self.head(encoding.features)), encoding.attention

    def encode(self, history: Tensor, lengths: Tensor, candidates: Tensor) -> Encoding:
        real = torch.arange(history.shape[1], device=history.device) < lengths[:, None]
        behaviors, targets = self.embedding(history), self.embedding(candidates)
        interests = self.extractor(behaviors)
        attention = self.attention(interests, targets, real)
        evolved = self.evolution(interests, attention)

        features = [evolved, targets]
        if self.head_products:
            weights = real.to(behaviors.dtype)[:, None, :]
            mean = weights @ behaviors / weights.sum(dim=-1, keepdim=True).clamp(min=1)
            features += [evolved * targets, mean * targets]
        return Encoding(real, behaviors, interests, attention, torch.cat(features, dim=-1))
