"""The results on the held-out samples: the network's predictions, and the final comparison."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dien_batch.evaluation import METHODS, auc
from dien_batch.model import DIEN
from dien_batch.tables import Indices
from dien_batch.training._workers import Workers
from dien_batch.training.data._batches import Sampler

EPOCH_K = 50
"""Epochs are compared by the NDCG of this many items, which is less noisy than that of 10."""
_NEGATIVES, _MOST_SAMPLES = 30, 6000  # of an event log's validation, which need not be exact
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    """The network's logits for held-out samples."""

    logits: Tensor
    labels: Tensor
    weights: Tensor
    """These three are [samples, candidates]. The negatives weigh as much as they do in training."""
    lengths: Tensor
    """[samples]: the length of each one's history."""

    @classmethod
    @torch.no_grad()
    def of_events(
        cls, model: DIEN, sampler: Sampler, samples: Indices, workers: Workers
    ) -> "Predictions":
        """For samples of an event log, each against negatives that are the same in every epoch."""
        config = sampler.data.config.training
        rng = np.random.default_rng([config.seed, 0])
        samples = sampler.by_weight(samples, rng)
        samples = samples[:: len(samples) // _MOST_SAMPLES + 1]
        model.eval()
        parts = [
            (model.logits(model.encode(**x.inputs)), x.labels[..., 0], x.inputs["lengths"])
            for groups in sampler.batches(samples, _NEGATIVES, rng, workers)
            for x in groups
        ]
        logits, labels, lengths = (
            torch.from_numpy(workers.concatenate(torch.cat(part).cpu().numpy()))
            for part in zip(*parts, strict=True)
        )
        weights = torch.ones_like(logits)
        weights[:, 1:] = config.negatives / _NEGATIVES
        return cls(logits, labels, weights, lengths)

    def loss(self) -> float:
        total = functional.binary_cross_entropy_with_logits(
            self.logits, self.labels, self.weights, reduction="sum"
        )
        return float(total / self.weights.sum())

    def softmax_loss(self) -> float:
        """The cross-entropy of each sample's positive, which is its first candidate."""
        return float(-self.logits.log_softmax(dim=1)[:, 0].mean())

    def auc(self) -> float | None:
        if not self.logits.isfinite().all():  # training has diverged, which the trainer reports
            return None
        return auc(self.labels.numpy().ravel(), self.logits.numpy().ravel())


@dataclass(frozen=True)
class Findings:
    """How the model compares with the baselines, for the log, the report and the manifest."""

    title: str
    methods: Mapping[str, Mapping[str, Any]]
    """The figures of the model and of each baseline, as a backtest gives them."""
    metrics: Mapping[str, str]
    """The key and the title of each metric to show."""
    figure: float | None
    """What `train` returns: the NDCG of lists, or the AUC of clicks."""
    verdict: str
    loses: bool
    notes: Sequence[str]
    predictions: Predictions
    is_calibrated: bool = True
    """Whether the predictions are probabilities, so that the report shows their calibration."""

    @property
    def figures(self) -> dict[str, dict[str, str]]:
        """Each figure and its confidence interval as text, by method and then by metric."""
        return {
            METHODS[name]: {title: _as_text(method, key) for key, title in self.metrics.items()}
            for name, method in self.methods.items()
        }

    def record(self) -> dict[str, Any]:
        """What the run's manifest stores."""
        methods = {
            name: {key: method[key] for key in self.metrics}
            | {"intervals": {key: method["intervals"].get(key) for key in self.metrics}}
            for name, method in self.methods.items()
        }
        return {"title": self.title, "methods": methods, "verdict": self.verdict}

    def log(self) -> None:
        _log.info("%s:", self.title)
        for method, figures in self.figures.items():
            _log.info(f"  {method:<15}{', '.join(f'{name} {x}' for name, x in figures.items())}")
        _log.log(logging.WARNING if self.loses else logging.INFO, self.verdict)


def _as_text(method: Mapping[str, Any], metric: str) -> str:
    if method[metric] is None:
        return "undefined"
    low, high = method["intervals"][metric]
    return f"{method[metric]:.4f} ±{(high - low) / 2:.4f}"
