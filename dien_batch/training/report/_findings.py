"""What a task found out about its model, for the log and the report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dien_batch.evaluation import METHODS
from dien_batch.training.data._predictions import Predictions

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """The model beside the baselines, on the held-out samples."""

    title: str
    methods: Mapping[str, Mapping[str, Any]]
    """As in the result of a backtest."""
    metrics: Mapping[str, str]
    """The keys of those to show, and their titles."""
    figure: float | None
    """What `train` returns: the NDCG of lists, or the AUC of clicks."""
    verdict: str
    loses: bool
    notes: Sequence[str]
    predictions: Predictions
    is_calibrated: bool = True
    """Whether the predictions are meant to be probabilities, so that a chart of that is of use."""

    @property
    def figures(self) -> dict[str, dict[str, str]]:
        """As text, by method and then by metric."""
        return {
            METHODS[name]: {
                title: _with_interval(method, key) for key, title in self.metrics.items()
            }
            for name, method in self.methods.items()
        }

    def record(self) -> dict[str, Any]:
        """For the run's manifest."""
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


def _with_interval(method: Mapping[str, Any], metric: str) -> str:
    if method[metric] is None:
        return "undefined"
    low, high = method["intervals"][metric]
    return f"{method[metric]:.4f} ±{(high - low) / 2:.4f}"
