"""The training loop, with early stopping."""

import io
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from dien_batch._errors import DienError
from dien_batch.model import DIEN
from dien_batch.runs import Epoch
from dien_batch.training._task import AVERAGINGS, Task
from dien_batch.training._workers import ALONE, Workers
from dien_batch.training.next_item._held_out import EPOCH_K

_STEPS_SHARE = 0.8  # of an epoch's time, about; the rest is its validation
_log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """All that changes while training, which is all that a checkpoint stores."""

    model: DIEN
    optimizers: list[torch.optim.Optimizer]
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    average: "RunningAverage | None" = None
    """Of the weights, if the config asks for one."""
    share_of_epoch: float = 0
    """How far the running epoch is, for showing progress."""

    @classmethod
    def start(cls, model: DIEN, learning_rate: float) -> "Trainer":
        tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        for table in tables:
            table.sparse = True  # so that a step's cost does not depend on the table's size
        sparse = [table.weight for table in tables]
        dense = [p for p in model.parameters() if not any(p is table for table in sparse)]
        of_dense = torch.optim.Adam(dense, learning_rate, fused=True)
        return cls(model, [torch.optim.SparseAdam(sparse, learning_rate), of_dense])

    def fit(self, task: Task, after_epoch: Callable[[], None]) -> None:
        """Train until validation stops improving, and leave the model with its best weights."""
        while not task.stopping.is_due(self._merits(task)):
            self._epoch(task)
            after_epoch()
        self.model.load_state_dict(self.best_weights)
        _log.info("Kept epoch %d.", self.best_epoch)

    def epochs_done(self) -> float:
        return len(self.epochs) + _STEPS_SHARE * self.share_of_epoch

    def expected_epochs(self, task: Task) -> int:
        return task.stopping.expected_epochs(self._merits(task))

    def step(self, loss: Tensor, workers: Workers = ALONE) -> float:
        """From this worker's share of a batch. Returns the whole batch's loss."""
        loss.backward()
        tables, dense = (optimizer.param_groups[0]["params"] for optimizer in self.optimizers)
        value = _finite(workers.average(loss, dense, tables))
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return value

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so that it can be loaded without running code."""
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "epochs": [epoch.model_dump(mode="json") for epoch in self.epochs],
            "best": (self.best_epoch, self.best_weights),
            "average": self.average and (self.average.decay, self.average.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimizer, own in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        self.best_epoch, self.best_weights = state["best"]
        if state["average"]:
            decay, weights = state["average"]
            self.average = RunningAverage(self.model, decay)
            self.average.load_state_dict(weights)

    def copy_first(self, workers: Workers) -> None:
        """Take over the state of the first worker, which alone reads the checkpoint."""

        def serialized() -> bytes:
            torch.save(self.state_dict(), stream := io.BytesIO())
            return stream.getvalue()

        if workers.count > 1:
            data = io.BytesIO(workers.from_first(serialized))
            self.load_state_dict(torch.load(data, "cpu", weights_only=True))

    def anneal(
        self, task: Task, batches: Iterable[Any], count: int, rate: float, rng: np.random.Generator
    ) -> None:
        """One pass over about `count` batches. The learning rate falls to zero, from `rate` times
        the usual one.
        """
        torch.manual_seed(task.workers.own_generator(rng).integers(2**63))
        groups = [optimizer.param_groups[0] for optimizer in self.optimizers]
        usual = task.config.training.learning_rate
        self.model.train()
        for number, batch in enumerate(batches):
            for group in groups:
                group["lr"] = rate * usual * max(1 - number / count, 0)
            self.step(task.loss(self.model, batch), task.workers)
            self.share_of_epoch = min(number / count, 1)
        self.share_of_epoch = 0
        task.workers.copy_first(self.model)
        for group in groups:
            group["lr"] = usual

    def _merits(self, task: Task) -> list[float]:
        return [task.merit(epoch) for epoch in self.epochs]

    def _epoch(self, task: Task) -> None:
        number, started = len(self.epochs) + 1, time.perf_counter()
        # Each epoch has its own seeds, so a resumed run equals one that was never stopped.
        rng = np.random.default_rng([task.config.training.seed, number])
        torch.manual_seed(task.workers.own_generator(rng).integers(2**63))
        self.model.train()
        losses, count, decay = [], task.batch_count, task.averaging
        for batch in task.batches(rng):
            losses.append(self.step(task.loss(self.model, batch), task.workers))
            self.share_of_epoch = min(len(losses) / count, 1)
            if decay and len(losses) % (count // AVERAGINGS + 1) == 0:
                self._add_to_average(decay)

        # The average is for the weights that are kept. It must not steer training.
        task.workers.copy_first(self.model)
        trained = self._weights()
        if decay:
            self.model.load_state_dict(self._add_to_average(decay).state_dict())
            task.workers.copy_first(self.model)
        own = task.validate(self.model, rng)
        validation = task.workers.from_first(lambda: own)  # so that all stop at the same epoch
        _finite(validation["validation_loss"])
        epoch = Epoch(number=number, loss=float(np.mean(losses)), **validation)
        self.share_of_epoch = 0
        self.epochs.append(epoch)
        if max(self.epochs, key=task.merit) is epoch:
            self.best_epoch, self.best_weights = number, self._weights()
        self.model.load_state_dict(trained)
        _log.info(f"{_describe(epoch)} ({time.perf_counter() - started:.0f} s)")

    def _add_to_average(self, decay: float) -> torch.nn.Module:
        self.average = self.average or RunningAverage(self.model, decay)
        self.average.update_parameters(self.model)
        return self.average.module

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}


class RunningAverage(AveragedModel):
    """An exponential average of weights and stored statistics, of which `decay` is kept."""

    def __init__(self, model: torch.nn.Module, decay: float) -> None:
        def update(average: Tensor, latest: Tensor, updates: Tensor | int) -> Tensor:
            # The first weights are far from the later ones, and are forgotten faster.
            kept = min(decay, int(updates) / (int(updates) + 3))
            return latest.lerp(average, kept) if latest.is_floating_point() else latest

        super().__init__(model, avg_fn=update, use_buffers=True)
        self.decay = decay


def _describe(epoch: Epoch) -> str:
    auc = "undefined" if epoch.validation_auc is None else f"{epoch.validation_auc:.4f}"
    ndcg = (
        "" if epoch.validation_ndcg is None else f", NDCG at {EPOCH_K} {epoch.validation_ndcg:.4f}"
    )
    return (
        f"Epoch {epoch.number}: loss {epoch.loss:.4f}; "
        f"validation loss {epoch.validation_loss:.4f}, AUC {auc}{ndcg}"
    )


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise DienError(
            f"Training diverged: the loss is {loss}. "
            "Lower learning_rate under [training] in a --config file."
        )
    return loss
