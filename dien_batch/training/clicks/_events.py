"""The click task on an event log, as in the paper: tell each event from drawn negatives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from dien_batch.model import DIEN
from dien_batch.runs import Epoch
from dien_batch.training._task import Task
from dien_batch.training._trainer import Trainer
from dien_batch.training.clicks._loss import batch_loss
from dien_batch.training.data._batches import Group
from dien_batch.training.data._predictions import Predictions
from dien_batch.training.next_item._held_out import HeldOut
from dien_batch.training.next_item._queries import split
from dien_batch.training.report._findings import Findings


class EventClicks(Task):
    """Negatives are drawn by popularity, so a logit is an item's lift over its popularity."""

    split = staticmethod(split)

    def batches(self, rng: np.random.Generator) -> Iterator[list[Group]]:
        samples = self.data.by_weight(self.data.training, rng)
        return self.sampler.batches(samples, self.config.training.negatives, rng, self.workers)

    def loss(self, model: DIEN, batch: list[Group]) -> Tensor:
        return batch_loss(model, batch, self.config.training.auxiliary_weight)

    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        predictions = Predictions.of_events(model, self.sampler, self.config.training, self.workers)
        return {"validation_loss": predictions.loss(), "validation_auc": predictions.auc()}

    def merit(self, epoch: Epoch) -> float:
        """Drawn negatives ask only for a good order."""
        return epoch.validation_auc or 0.0

    def finish(self, trainer: Trainer) -> Findings:
        held_out, config = HeldOut(self.data, self.workers), self.config.training
        return held_out.findings(
            held_out.network_lists(trainer.model.eval()),
            Predictions.of_events(trainer.model, self.sampler, config, self.workers),
            "Negatives were drawn by popularity, so scores are not click probabilities. "
            f"Calibration is shown for {config.negatives} negatives to each positive.",
            is_calibrated=True,
        )
