"""The network's predictions on known samples: to validate it, and to calibrate it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dien_batch._config import TrainingConfig
from dien_batch.evaluation import auc
from dien_batch.model import DIEN
from dien_batch.tables import Indices
from dien_batch.training.data._batches import Sampler

_VALIDATION_NEGATIVES = 30
_CALIBRATION_SAMPLES = 100_000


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
    def of(
        cls,
        model: DIEN,
        sampler: Sampler,
        samples: Indices,
        negatives: int,
        rng: np.random.Generator,
    ) -> "Predictions":
        model.eval()
        parts = [
            (
                model.logits(model.encode(**group.inputs)),
                group.labels,
                group.inputs["lengths"],
            )
            for groups in sampler.batches(samples, _VALIDATION_NEGATIVES, rng)
            for group in groups
        ]
        logits, labels, lengths = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
        weights = torch.ones_like(logits)
        weights[:, 1:] = negatives / _VALIDATION_NEGATIVES
        return cls(logits, labels, lengths[:, None].expand_as(logits), weights)

    @classmethod
    def of_validation(cls, model: DIEN, sampler: Sampler, config: TrainingConfig) -> "Predictions":
        # The same negatives every time, so that epochs differ by the model alone.
        rng = np.random.default_rng([config.seed, 0])
        samples = sampler.data.by_weight(sampler.data.validation, rng)
        return cls.of(model, sampler, samples, config.negatives, rng)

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


@torch.no_grad()
def calibrate(model: DIEN, sampler: Sampler, rng: np.random.Generator) -> None:
    """Shift the last bias until the mean score of training samples is the log's click rate.

    Dropout, and the noise of the last few batches, leave it a little off.
    """
    data = sampler.data
    assert data.samples.labels is not None
    rate = data.samples.labels[data.training].mean()
    chosen = rng.permutation(data.training)[:_CALIBRATION_SAMPLES]
    logits = Predictions.of(model, sampler, chosen, 0, rng).logits
    shifts = torch.linspace(-4, 4, 801)
    errors = torch.stack([(logits + shift).sigmoid().mean() - rate for shift in shifts])
    model.head.output.bias.add_(float(shifts[errors.abs().argmin()]))
