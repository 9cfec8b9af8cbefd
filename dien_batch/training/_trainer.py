"""The training loop."""

import io
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from dien_batch._errors import DienError
from dien_batch._terminal import show_progress
from dien_batch.model import DIEN
from dien_batch.runs import Epoch
from dien_batch.training._task import AVERAGE_UPDATES, ExtraPass, Task
from dien_batch.training._validation import EPOCH_K, Findings
from dien_batch.training._workers import ALONE, Workers

_STEPS_SHARE = 0.8  # roughly the share of an epoch's time that is not validation
_log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """Everything that changes during training, and that a checkpoint therefore stores."""

    model: DIEN
    optimizers: list[torch.optim.Optimizer]
    """One for the embedding tables, and one for the other weights."""
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    average: "RunningAverage | None" = None
    progress: float = 0
    """The share of the current epoch or extra pass that is done."""

    @classmethod
    def start(cls, model: DIEN, learning_rate: float) -> "Trainer":
        tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        for table in tables:
            table.sparse = True  # so that a step's cost does not depend on the table's size
        sparse = [table.weight for table in tables]
        dense = [p for p in model.parameters() if not any(p is table for table in sparse)]
        of_dense = torch.optim.Adam(dense, learning_rate, fused=True)
        return cls(model, [torch.optim.SparseAdam(sparse, learning_rate), of_dense])

    def fit(self, task: Task, after_epoch: Callable[[], None]) -> Findings:
        """Train until validation stops improving, then finish the model from its best epoch."""

        def scores() -> list[float]:
            return [task.score(epoch) for epoch in self.epochs]

        def done() -> float:
            return len(self.epochs) + _STEPS_SHARE * self.progress

        if not self.epochs and (first := task.first_pass()):
            with show_progress("Learning from events", lambda: self.progress):
                self._extra_pass(task, first)
        task.freeze(self.model)
        with show_progress("Training", done, lambda: task.stopping.expected_epochs(scores())):
            while not task.stopping.is_due(scores()):
                self._epoch(task)
                after_epoch()
        self.model.load_state_dict(self.best_weights)
        _log.info("Kept epoch %d.", self.best_epoch)
        with show_progress("Finishing the run", lambda: 0):
            findings = task.evaluate(self.model.eval())
            if last := task.last_pass():
                self._extra_pass(task, last)
            task.calibrate(self.model)
        findings.log()
        return findings

    def step(self, loss: Tensor, workers: Workers = ALONE) -> float:
        """Take the loss of this worker's share of a batch, and return that of the whole batch."""
        loss.backward()
        tables, dense = (optimizer.param_groups[0]["params"] for optimizer in self.optimizers)
        value = _require_finite(workers.average(loss, dense, tables))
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
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        self.best_epoch, self.best_weights = state["best"]
        if state["average"]:
            decay, weights = state["average"]
            self.average = RunningAverage(self.model, decay)
            self.average.load_state_dict(weights)

    def copy_first(self, workers: Workers) -> None:
        """Take over the state of the first worker, which alone reads the checkpoint."""
        if workers.count > 1:
            torch.save(self.state_dict(), stream := io.BytesIO())
            state = io.BytesIO(workers.from_first(stream.getvalue))
            self.load_state_dict(torch.load(state, "cpu", weights_only=True))

    def _epoch(self, task: Task) -> None:
        number, started = len(self.epochs) + 1, time.perf_counter()
        # Each epoch has its own seeds, so a resumed run equals one that was never stopped.
        rng = np.random.default_rng([task.config.training.seed, number])
        torch.manual_seed(task.workers.own_generator(rng).integers(2**63))
        self.model.train()
        losses, count, decay = [], task.batch_count, task.average_decay
        for batch in task.batches(rng):
            losses.append(self.step(task.loss(self.model, batch), task.workers))
            self.progress = min(len(losses) / count, 1)
            if decay and len(losses) % (count // AVERAGE_UPDATES + 1) == 0:
                self._update_average(decay)

        # The averaged weights are validated and may be kept. Training goes on from the others.
        task.workers.copy_first(self.model)
        trained = self._weights()
        if decay:
            self.model.load_state_dict(self._update_average(decay).state_dict())
            task.workers.copy_first(self.model)
        figures = task.validate(self.model)
        validation = task.workers.from_first(lambda: figures)  # so that all stop at the same epoch
        _require_finite(validation["validation_loss"])
        epoch = Epoch(number=number, loss=float(np.mean(losses)), **validation)
        self.progress = 0
        self.epochs.append(epoch)
        if max(self.epochs, key=task.score) is epoch:
            self.best_epoch, self.best_weights = number, self._weights()
        self.model.load_state_dict(trained)
        _log_epoch(epoch, time.perf_counter() - started)

    def _extra_pass(self, task: Task, extra: ExtraPass) -> None:
        torch.manual_seed(task.workers.own_generator(extra.rng).integers(2**63))
        self.model.train()
        rate = task.config.training.learning_rate
        for number, batch in enumerate(extra.batches):
            self.progress = min(number / extra.steps, 1)
            self._set_learning_rate(extra.rate * rate * (1 - self.progress))
            self.step(task.loss(self.model, batch), task.workers)
        self.progress = 0
        self._set_learning_rate(rate)
        task.workers.copy_first(self.model)

    def _set_learning_rate(self, rate: float) -> None:
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate

    def _update_average(self, decay: float) -> torch.nn.Module:
        self.average = self.average or RunningAverage(self.model, decay)
        self.average.update_parameters(self.model)
        return self.average.module

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}


class RunningAverage(AveragedModel):
    """An exponential moving average of weights and buffers. Each update keeps `decay` of it."""

    def __init__(self, model: torch.nn.Module, decay: float) -> None:
        def update(average: Tensor, latest: Tensor, updates: Tensor | int) -> Tensor:
            # The first weights are far from the later ones, so they are forgotten faster.
            kept = min(decay, int(updates) / (int(updates) + 3))
            return latest.lerp(average, kept) if latest.is_floating_point() else latest

        super().__init__(model, avg_fn=update, use_buffers=True)
        self.decay = decay


def _log_epoch(epoch: Epoch, seconds: float) -> None:
    metrics = "AUC undefined" if epoch.validation_auc is None else f"AUC {epoch.validation_auc:.4f}"
    if epoch.validation_ndcg is not None:
        metrics += f", NDCG at {EPOCH_K} {epoch.validation_ndcg:.4f}"
    _log.info(
        f"Epoch {epoch.number}: loss {epoch.loss:.4f}; "
        f"validation loss {epoch.validation_loss:.4f}, {metrics} ({seconds:.0f} s)"
    )


def _require_finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise DienError(
            f"Training diverged: the loss is {loss}. "
            "Lower learning_rate under [training] in a --config file."
        )
    return loss
