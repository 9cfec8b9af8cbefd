"""The next-item task: pick each event from the whole catalog."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from dien_batch._config import TrainingConfig
from dien_batch.model import DIEN, NextItemDIEN
from dien_batch.runs import Epoch, Run
from dien_batch.tables import Indices
from dien_batch.training._task import Task
from dien_batch.training._trainer import Trainer
from dien_batch.training.data._dataset import Log
from dien_batch.training.data._predictions import Predictions
from dien_batch.training.next_item._held_out import HeldOut
from dien_batch.training.next_item._loss import next_item_loss
from dien_batch.training.next_item._occasions import number_visits
from dien_batch.training.next_item._sequences import SequenceBatch, SequenceSampler
from dien_batch.training.report._findings import Findings

_NOTE = (
    "A score is the chance that the item is the user's next. "
    "AUC and loss are of the network alone, against negatives drawn by popularity."
)


class NextItem(Task):
    """The network learns from whole sequences, and the blend then from held-out visits."""

    @staticmethod
    def split(log: Log, config: TrainingConfig) -> tuple[Indices, Indices]:
        visits, rng = number_visits(log.histories, log.timing), np.random.default_rng(config.seed)
        return log.samples.split_by_user(config.validation_size, rng, log.unseen, visits)

    @cached_property
    def _held_out(self) -> HeldOut:
        return HeldOut(self.data)

    def batches(self, rng: np.random.Generator) -> Iterator[SequenceBatch]:
        return SequenceSampler(self.sampler).batches(rng)

    def loss(self, model: DIEN, batch: SequenceBatch) -> Tensor:
        return next_item_loss(_own(model), batch, self.config.training)

    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        predictions = Predictions.of_events(model, self.sampler, self.config.training)
        loss = predictions.softmax_loss()
        return {
            "validation_loss": loss,
            "validation_auc": predictions.auc(),
            "validation_ndcg": self._held_out.quick_ndcg(_own(model))
            if np.isfinite(loss)
            else None,
        }

    def merit(self, epoch: Epoch) -> float:
        return epoch.validation_ndcg or 0.0

    def finish(self, trainer: Trainer) -> tuple[Run, Findings]:
        model = _own(trainer.model.eval())
        blend, result = self._held_out.choose_blend(model)
        model.blend.load_state_dict(blend.state_dict())
        predictions = Predictions.of_events(model, self.sampler, self.config.training)
        findings = self._held_out.findings(result, predictions, _NOTE, is_calibrated=False)
        statistics = self.data.statistics(with_held_out=True).with_typical_counts()
        return self.run(trainer, statistics=statistics), findings


def _own(model: DIEN) -> NextItemDIEN:
    assert isinstance(model, NextItemDIEN)
    return model
