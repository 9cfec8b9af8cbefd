"""The network's predictions on the held-out samples."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dien_batch._config import TrainingConfig
from dien_batch.evaluation import auc
from dien_batch.model import DIEN
from dien_batch.training._workers import Workers
from dien_batch.training.data._batches import Sampler

_VALIDATION_NEGATIVES = 30
_MAX_SAMPLES = 6000


@dataclass(frozen=True)
class Predictions:
    """Each is [samples, candidates]."""

    logits: Tensor
    labels: Tensor
    lengths: Tensor
    weights: Tensor
    """They give the negatives, together, the weight that they have in training."""

    @classmethod
    @torch.no_grad()
    def of_events(
        cls, model: DIEN, sampler: Sampler, config: TrainingConfig, workers: Workers
    ) -> "Predictions":
        """On an event log's held-out samples. The negatives are the same in every epoch."""
        rng = np.random.default_rng([config.seed, 0])
        samples = sampler.data.by_weight(sampler.data.validation, rng)
        samples = samples[:: len(samples) // _MAX_SAMPLES + 1]
        model.eval()
        parts = [
            (
                model.logits(model.encode(**group.inputs)),
                group.labels[..., 0],
                group.inputs["lengths"],
            )
            for groups in sampler.batches(samples, _VALIDATION_NEGATIVES, rng, workers)
            for group in groups
        ]
        logits, labels, lengths = (
            torch.from_numpy(workers.concatenate(torch.cat(part).cpu().numpy()))
            for part in zip(*parts, strict=True)
        )
        weights = torch.ones_like(logits)
        weights[:, 1:] = config.negatives / _VALIDATION_NEGATIVES
        return cls(logits, labels, lengths[:, None].expand_as(logits), weights)

    def loss(self) -> float:
        total = functional.binary_cross_entropy_with_logits(
            self.logits, self.labels, self.weights, reduction="sum"
        )
        return float(total / self.weights.sum())

    def softmax_loss(self) -> float:
        """Of picking the positive, which comes first, from its sample's candidates."""
        return float(-self.logits.log_softmax(dim=1)[:, 0].mean())

    def auc(self) -> float | None:
        if not self.logits.isfinite().all():  # training has diverged, and says so
            return None
        return auc(self.labels.numpy().ravel(), self.logits.numpy().ravel())
