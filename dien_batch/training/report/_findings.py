"""What a task found out about its model, for the log and the report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dien_batch.training.data._predictions import Predictions

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """The model beside the baselines, on the held-out samples."""

    title: str
    figures: Mapping[str, Mapping[str, str]]
    """By method, and then by metric."""
    verdict: str
    loses: bool
    notes: Sequence[str]
    predictions: Predictions
    is_calibrated: bool = True
    """Whether the predictions are meant to be probabilities, so that a chart of that is of use."""

    def log(self) -> None:
        _log.info("%s:", self.title)
        for method, figures in self.figures.items():
            _log.info(f"  {method:<15}{', '.join(f'{name} {x}' for name, x in figures.items())}")
        _log.log(logging.WARNING if self.loses else logging.INFO, self.verdict)
