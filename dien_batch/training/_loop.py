"""The training loop, with early stopping."""

import copy
import logging
import math
import time
from collections.abc import Iterable

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from dien_batch._config import TrainingConfig
from dien_batch._errors import DienError
from dien_batch._terminal import progress_bar
from dien_batch.model._dien import DIEN, Encoding
from dien_batch.tables._vocabulary import Indices
from dien_batch.training._losses import auxiliary_losses, target_loss
from dien_batch.training._run import Epoch
from dien_batch.training._sampling import Group, Sampler, batch_count

_VALIDATION_NEGATIVES = 30
_log = logging.getLogger(__name__)


def fit(
    model: DIEN, sampler: Sampler, training: Indices, validation: Indices, config: TrainingConfig
) -> list[Epoch]:
    """Train until validation stops improving, and leave the model with its best weights."""
    optimizers = _optimizers(model, config.learning_rate)
    epochs: list[Epoch] = []
    for number in range(1, config.epochs + 1):
        started = time.perf_counter()
        rng = np.random.default_rng([config.seed, number])
        batches = sampler.batches(training, config.batch_size, config.negatives, rng)
        with progress_bar() as bar:
            total = batch_count(training, config.batch_size)
            tracked = bar.track(batches, total, description=f"Epoch {number}")
            loss = _train_epoch(model, tracked, optimizers, config.auxiliary_weight)

        # The same negatives every time, so that epochs differ by the model alone.
        rng = np.random.default_rng([config.seed, 0])
        batches = sampler.batches(validation, config.batch_size, _VALIDATION_NEGATIVES, rng)
        epochs.append(Epoch(number=number, loss=loss, validation_auc=_auc(model, batches)))
        _log.info(
            "Epoch %d: loss %.4f, validation AUC %.4f (%.0f s)",
            *(number, loss, epochs[-1].validation_auc, time.perf_counter() - started),
        )

        best = max(epochs, key=lambda epoch: epoch.validation_auc)
        if best.number == number:
            best_weights = copy.deepcopy(model.state_dict())
        elif number - best.number >= config.patience:
            break
    model.load_state_dict(best_weights)
    _log.info("Kept epoch %d, with validation AUC %.4f.", best.number, best.validation_auc)
    return epochs


def batch_loss(model: DIEN, groups: list[Group], auxiliary_weight: float) -> Tensor:
    encodings = [_encode(model, group) for group in groups]
    loss = target_loss(model.head(torch.cat([encoding.features for encoding in encodings])))
    if not auxiliary_weight:
        return loss
    step_losses = torch.cat(
        [
            auxiliary_losses(encoding, model.embedding(_tensor(group.decoys, model)))
            for group, encoding in zip(groups, encodings, strict=True)
        ]
    )
    return loss + auxiliary_weight * step_losses.sum() / max(len(step_losses), 1)


def _optimizers(model: DIEN, learning_rate: float) -> list[torch.optim.Optimizer]:
    sparse = list(model.embedding.parameters())
    dense = [p for name, p in model.named_parameters() if not name.startswith("embedding.")]
    return [torch.optim.SparseAdam(sparse, learning_rate), torch.optim.Adam(dense, learning_rate)]


def _train_epoch(
    model: DIEN,
    batches: Iterable[list[Group]],
    optimizers: list[torch.optim.Optimizer],
    auxiliary_weight: float,
) -> float:
    model.train()
    losses = []
    for groups in batches:
        loss = batch_loss(model, groups, auxiliary_weight)
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise _diverged()
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    return float(np.mean(losses))


@torch.no_grad()
def _auc(model: DIEN, batches: Iterable[list[Group]]) -> float:
    model.eval()
    logits = torch.cat(
        [model.head(_encode(model, group).features) for groups in batches for group in groups]
    ).cpu()
    if not logits.isfinite().all():
        raise _diverged()
    labels = np.zeros(logits.shape, bool)
    labels[:, 0] = True
    return float(roc_auc_score(labels.ravel(), logits.numpy().ravel()))


def _encode(model: DIEN, group: Group) -> Encoding:
    arrays = group.history, group.lengths, group.candidates
    return model.encode(*(_tensor(array, model) for array in arrays))


def _tensor(array: Indices, model: DIEN) -> Tensor:
    return torch.from_numpy(array).to(next(model.parameters()).device)


def _diverged() -> DienError:
    return DienError(
        "Training diverged: its numbers are no longer finite. "
        "Lower learning_rate under [training] in a --config file."
    )
