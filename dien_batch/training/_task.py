"""A task is all that the training loop does not know: the split, batches, loss and judgement."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from dien_batch._config import Config, TrainingConfig
from dien_batch.model import DIEN
from dien_batch.replay import Log
from dien_batch.runs import Epoch, Run
from dien_batch.tables import Indices, Mask
from dien_batch.training._stopping import Stopping
from dien_batch.training._workers import ALONE
from dien_batch.training.data._batches import Sampler
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._samples import Samples
from dien_batch.training.report._findings import Findings

if TYPE_CHECKING:
    from dien_batch.training._trainer import Trainer

AVERAGINGS = 20
"""How often in an epoch the weights join their average."""


class Task(ABC):
    """What a model is trained to do, on one data set."""

    least_gain = 0.0
    """Training stops once `patience` epochs together have added no more merit than this."""
    least_steps = 0
    """It does not stop early before so many batches."""

    def __init__(self, data: Dataset, config: Config, device: str) -> None:
        self.data, self.config, self.device = data, config, device
        self.sampler = Sampler(data, config.training.batch_size, device)
        self.workers = ALONE
        """From `start` on, all that train together."""

    @staticmethod
    @abstractmethod
    def split(
        samples: Samples, log: Log, config: TrainingConfig, unseen: Mask | None
    ) -> tuple[Indices, Indices]:
        """The numbers of the training samples, and of those held out.

        `unseen` marks the samples that a warm start has not learned already.
        """

    def prepare(self, model: DIEN) -> None:  # noqa: B027
        """Set what the data decides in a model that is about to be trained."""

    def start(self, trainer: "Trainer") -> None:  # noqa: B027
        """Do what comes before the epochs. A run that goes on from a checkpoint comes here too."""

    @property
    def batch_count(self) -> int:
        """About how many an epoch has."""
        return self.sampler.count(self.data.training)

    @property
    def stopping(self) -> Stopping:
        config, least = self.config.training, math.ceil(self.least_steps / self.batch_count)
        return Stopping(least, config.epochs, config.patience, self.least_gain)

    @property
    def averaging(self) -> float:
        """How much of the weights' average each update keeps. The setting is for a whole epoch."""
        return self.config.training.averaging ** (1 / AVERAGINGS)

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Iterator[Any]: ...

    @abstractmethod
    def loss(self, model: DIEN, batch: Any) -> Tensor: ...

    @abstractmethod
    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        """The `validation_` fields of an `Epoch`."""

    @abstractmethod
    def merit(self, epoch: Epoch) -> float:
        """The epoch with the most is kept."""

    @abstractmethod
    def finish(self, trainer: "Trainer") -> Findings:
        """Judge the kept epoch beside the baselines, and make the model's last changes."""

    def stored(self) -> dict[str, Any]:
        """The fields of the run that only the task knows. Only the first worker is asked."""
        return {"statistics": self.data.statistics()}

    def run(self, trainer: "Trainer") -> Run:
        """The finished model as a run."""
        data = self.data
        return Run(
            **{"encoders": data.encoders, **self.stored()},
            config=self.config,
            catalog=data.catalog,
            model=trainer.model.cpu().eval(),
            epochs=trainer.epochs,
            kept_epoch=trainer.best_epoch,
            latest_event=data.latest_event,
            trained_on=data.fingerprints,
        )
