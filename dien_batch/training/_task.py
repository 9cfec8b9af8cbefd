"""A task is what the training loop leaves open: the split, the batches, the loss and validation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from dien_batch._config import Config
from dien_batch.model import DIEN
from dien_batch.retrieval import ItemStatistics
from dien_batch.runs import Epoch
from dien_batch.training._stopping import Stopping
from dien_batch.training._validation import Findings, Predictions
from dien_batch.training._workers import ALONE
from dien_batch.training.data._batches import Sampler
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._splits import Splitter

_Model = TypeVar("_Model", bound=DIEN)
AVERAGE_UPDATES = 20
"""How often in an epoch the running average of the weights is updated."""


class ExtraPass(NamedTuple):
    """Batches before or after the epochs, over which the learning rate falls linearly to zero."""

    batches: Iterable[Any]
    steps: int
    """About how many batches there are."""
    rate: float
    """The first learning rate, as a multiple of the config's."""
    rng: np.random.Generator


class Task(ABC, Generic[_Model]):
    """What a model learns from one data set. The methods are in the order that they are called."""

    split: Splitter
    least_gain = 0.0
    """Training stops once `patience` epochs together have raised `score` by no more than this."""
    least_steps = 0
    """Training does not stop early before this many batches."""
    parallel_fits = 1
    """How many workers `evaluate` can keep busy, each fitting a model of its own."""

    def __init__(self, data: Dataset, config: Config, device: str) -> None:
        self.data, self.config, self.device = data, config, device
        self.sampler = Sampler(data, config.training.batch_size, device)
        self.workers = ALONE
        """The processes that train together. It is set after `prepare`."""
        self.encoders = data.encoders
        """Those that the run stores. `calibrate` may add to them."""
        self.batch_count = self.sampler.count(data.training)
        """About how many batches an epoch has."""
        self.average_decay = config.training.averaging ** (1 / AVERAGE_UPDATES)
        """How much of the weights' average one update keeps. The setting is for a whole epoch."""

    @property
    def stopping(self) -> Stopping:
        config, least = self.config.training, math.ceil(self.least_steps / self.batch_count)
        return Stopping(least, config.epochs, config.patience, self.least_gain)

    def prepare(self, model: _Model) -> None:
        """Initialize the parts of a new model that depend on the data."""

    def first_pass(self) -> ExtraPass | None:
        return None

    def freeze(self, model: _Model) -> None:
        """Turn off the gradients of any weights that the epochs must not change."""

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Iterator[Any]:
        """This worker's share of each batch of one epoch."""

    @abstractmethod
    def loss(self, model: _Model, batch: Any) -> Tensor: ...

    def predict(self, model: _Model) -> Predictions:
        """The network's logits for the held-out samples."""
        return Predictions.of_events(model, self.sampler, self.data.validation, self.workers)

    def validate(self, model: _Model) -> dict[str, Any]:
        """The `validation_` fields of an `Epoch`."""
        predictions = self.predict(model)
        return {"validation_loss": predictions.loss(), "validation_auc": predictions.auc()}

    @abstractmethod
    def score(self, epoch: Epoch) -> float:
        """The epoch with the highest score is kept."""

    @abstractmethod
    def evaluate(self, model: _Model) -> Findings:
        """Compare the kept epoch with the baselines on the held-out samples."""

    def last_pass(self) -> ExtraPass | None:
        return None

    def calibrate(self, model: _Model) -> None:
        """Adjust the finished model's scores."""

    def statistics(self) -> ItemStatistics:
        """Those that the run stores. Only the first worker is asked for them."""
        return self.data.statistics()
