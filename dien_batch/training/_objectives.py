"""What a model is trained to do: its batches, its loss, and how an epoch is judged."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from dien_batch._config import TrainingConfig
from dien_batch.model import DIEN
from dien_batch.runs import Epoch
from dien_batch.training.clicks._loss import batch_loss
from dien_batch.training.clicks._validation import Predictions, calibrate
from dien_batch.training.data._batches import Group, Sampler
from dien_batch.training.next_item._held_out import HeldOut
from dien_batch.training.next_item._loss import next_item_loss
from dien_batch.training.next_item._sequences import SequenceBatch, SequenceSampler


class Objective(Protocol):
    """All that the training loop does not know."""

    @property
    def sampler(self) -> Sampler: ...

    def batches(self, rng: np.random.Generator) -> Iterator[Any]: ...

    def loss(self, model: DIEN, batch: Any) -> Tensor: ...

    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        """The `validation_` fields of an `Epoch`. It may change the weights that will be kept."""
        ...

    def merit(self, epoch: Epoch) -> float:
        """The epoch with the most is kept."""
        ...


@dataclass(frozen=True)
class Clicks:
    """The paper's: tell each sample's label, or each event from negatives drawn by popularity."""

    sampler: Sampler
    config: TrainingConfig

    def batches(self, rng: np.random.Generator) -> Iterator[list[Group]]:
        data = self.sampler.data
        return self.sampler.batches(data.by_weight(data.training, rng), self.config.negatives, rng)

    def loss(self, model: DIEN, batch: list[Group]) -> Tensor:
        return batch_loss(model, batch, self.config.auxiliary_weight)

    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        if self.sampler.has_labels:
            calibrate(model, self.sampler, rng)
        predictions = Predictions.of_validation(model, self.sampler, self.config)
        return {"validation_loss": predictions.loss(), "validation_auc": predictions.auc()}

    def merit(self, epoch: Epoch) -> float:
        """Real labels ask for good probabilities; sampled negatives, only for a good order."""
        return -epoch.validation_loss if self.sampler.has_labels else epoch.validation_auc or 0.0


class NextItem:
    """The default's: pick each event from the whole catalog."""

    def __init__(self, sampler: Sampler, config: TrainingConfig, held_out: HeldOut) -> None:
        self.sampler, self._config, self._held_out = sampler, config, held_out
        self._sequences = SequenceSampler(sampler)

    def batches(self, rng: np.random.Generator) -> Iterator[SequenceBatch]:
        return self._sequences.batches(rng)

    def loss(self, model: DIEN, batch: SequenceBatch) -> Tensor:
        return next_item_loss(model, batch, self._config)

    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        predictions = Predictions.of_validation(model, self.sampler, self._config)
        loss = predictions.softmax_loss()
        ndcg = self._held_out.quick_ndcg(model) if np.isfinite(loss) else None
        return {
            "validation_loss": loss,
            "validation_auc": predictions.auc(),
            "validation_ndcg": ndcg,
        }

    def merit(self, epoch: Epoch) -> float:
        return epoch.validation_ndcg or 0.0
