"""The click task on labelled impressions: a calibrated probability for each label."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor, nn

from dien_batch._config import Config, TrainingConfig
from dien_batch._terminal import show_progress
from dien_batch.evaluation import (
    CLICK_METRICS,
    clearly_better_methods,
    click_verdicts,
    compare_clicks,
)
from dien_batch.model import DIEN, ClickDIEN, ItemEmbedding
from dien_batch.replay import Log
from dien_batch.runs import Epoch
from dien_batch.tables import UNKNOWN, Floats, Indices, Mask, sample_places
from dien_batch.training._task import Task
from dien_batch.training._trainer import Trainer
from dien_batch.training.clicks._calibration import calibrating_shift, fit_rates, latest_samples
from dien_batch.training.clicks._examples import ExampleMaker, Examples
from dien_batch.training.clicks._loss import batch_loss
from dien_batch.training.data._batches import Group
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._predictions import Predictions
from dien_batch.training.data._samples import Samples
from dien_batch.training.report._findings import Findings

_FITTED_SAMPLES = 200_000  # are enough for the signals' scales, and for the baseline
_PREDICTED_AT_ONCE = 2048
_MOST_NEW_ITEMS = 0.8
_FIRST_PASS_RATE, _LAST_PASS_RATE = 1.5, 0.3  # of the learning rate
_FEW_VALUES = 1000
_LONG_HISTORY = 2  # times what the network reads
_log = logging.getLogger(__name__)


class Impressions(Task):
    """The head's first logit is learned on the samples as they are, and then shifted by the log of
    the negative rate.
    """

    least_gain = 0.0005  # as a share of the log loss
    least_steps = 500  # what only two features tell together is found after a plateau

    def __init__(self, data: Dataset, config: Config, device: str) -> None:
        super().__init__(data, config, device)
        self._statistics = data.counts_at_end
        self._maker = ExampleMaker(self.sampler, self._statistics, config.training.negative_rate)
        assert data.samples.labels is not None
        self._labels = data.samples.labels

    @staticmethod
    def split(
        samples: Samples, log: Log, config: TrainingConfig, unseen: Mask | None
    ) -> tuple[Indices, Indices]:
        return samples.split_by_time(config.validation_size, unseen)

    def prepare(self, model: DIEN) -> None:
        data, model, some = self.data, _own(model), sample_places(len(self._labels))
        # Items come and go. The network must meet as many without an id as the next period has.
        assert isinstance(model.items, ItemEmbedding)
        items = data.rows.items[data.validation]
        ids = np.append(data.catalog.codes[0][:, 0], UNKNOWN).take(items, mode="clip")
        model.items.new_rate = min(float(np.mean(ids == UNKNOWN)), _MOST_NEW_ITEMS)
        if model.standardize and not model.standardize.center.any():  # a warm start keeps its own
            rng = np.random.default_rng(0)
            examples = self._maker.for_training(self._some_samples, rng)
            examples += self._maker.of_events(self._maker.events_each_epoch() // 20, rng)
            signals = self._maker.with_signals(examples).rows.signals
            model.standardize.fit(torch.from_numpy(signals))
            # With many events to learn from, the network reads a short history better than its
            # rates tell it. They would be a shortcut, so they are then the baseline's alone.
            is_short = (
                np.median(data.samples.earlier[some])
                <= _LONG_HISTORY * data.encoders.spec.max_history
            )
            if is_short and self._has_many_events:
                columns = [name == "user_rates" for name in data.encoders.spec.signal_columns]
                model.standardize.scale[columns] = 0
        rates = np.nanmean(self._labels[some], axis=0).clip(1e-6, 1 - 1e-6)
        with torch.no_grad():
            shift = logit(rates) - self._logits(model, self._validation)[0].mean(axis=0)
            model.head.output.bias[: len(rates)] += model.head.output.bias.new_tensor(shift)

    def start(self, trainer: Trainer) -> None:
        """If the log's other events outnumber the samples, they alone teach the ids' vectors.

        Those overfit as soon as a sample is met twice, and the rest of the network needs several
        epochs. So there is one pass over the events, and the large tables then stay as they are.
        """
        if not self._has_many_events:
            return
        if not trainer.epochs:
            others = self._maker.other_events
            _log.info(f"Learning from the actions of {others:,} events that are no samples.")
            rng = np.random.default_rng([self.config.training.seed, 0, 0])
            with show_progress("Learning from events", lambda: trainer.share_of_epoch):
                self._one_pass(trainer, self.data.training[:0], others, _FIRST_PASS_RATE, rng)
        for table in trainer.model.modules():
            if isinstance(table, nn.Embedding) and table.num_embeddings > _FEW_VALUES:
                table.requires_grad_(False)

    @property
    def batch_count(self) -> int:
        rows = len(self.data.training) + self._maker.events_each_epoch()
        return rows // self.sampler.batch_size + 1

    @property
    def averaging(self) -> float:
        """A click model is at its best within few epochs, so its setting is for each update."""
        return self.config.training.averaging

    def batches(self, rng: np.random.Generator) -> Iterator[Group]:
        events = self._maker.events_each_epoch()
        return self._maker.batches(self.data.training, events, rng, self.workers)

    def loss(self, model: DIEN, batch: Group) -> Tensor:
        return batch_loss(model, [batch], self.config.training.auxiliary_weight)

    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        predictions = self._predictions(model)
        return {"validation_loss": predictions.loss(), "validation_auc": predictions.auc()}

    def merit(self, epoch: Epoch) -> float:
        return -math.log(max(epoch.validation_loss, 1e-12))

    def finish(self, trainer: Trainer) -> Findings:
        findings = self._findings(self._predictions(trainer.model))
        self._learn_from_held_out(trainer)
        self._baseline = self._calibrate(_own(trainer.model))
        return findings

    def stored(self) -> dict[str, Any]:
        seen = replace(self.data.encoders.seen, baseline=self._baseline)
        encoders = replace(self.data.encoders, seen=seen)
        return {"statistics": self._statistics, "encoders": encoders}

    def _learn_from_held_out(self, trainer: Trainer) -> None:
        """They are the latest samples, and so the most like tomorrow's. One gentle pass."""
        data, rng = self.data, np.random.default_rng([self.config.training.seed, 0])
        events = len(data.validation) * self._maker.events_each_epoch() // len(data.training)
        self._one_pass(trainer, data.validation, events, _LAST_PASS_RATE, rng)

    def _one_pass(
        self, trainer: Trainer, samples: Indices, events: int, rate: float, rng: np.random.Generator
    ) -> None:
        count = (len(samples) + events) // self.sampler.batch_size + 1
        batches = self._maker.batches(samples, events, rng, self.workers)
        trainer.anneal(self, batches, count, rate, rng)

    @torch.no_grad()
    def _calibrate(self, model: ClickDIEN) -> tuple[float, ...]:
        """Make each label's mean score its rate on the latest samples. Returns the baseline."""
        samples, weights = latest_samples(self.data.samples)
        weights = weights * self._maker.population(samples)
        examples = self._maker.with_signals(self._maker.on_schedule(samples))
        labels = self._labels[samples]

        def shifts(logits: Floats) -> Tensor:
            pairs = zip(logits.T, labels.T, strict=True)
            return model.head.output.bias.new_tensor(
                [calibrating_shift(*x, weights) for x in pairs]
            )

        ways = [examples]
        if model.counted is not None:
            hidden = self._maker.on_schedule(samples)
            hidden = replace(hidden, watermarks=np.full(len(hidden), np.nan))
            ways.append(self._maker.with_signals(hidden))
        shift, *uncounted = map(shifts, self._logits(model, *ways))
        model.head.output.bias[: model.labels] += shift
        if uncounted:
            model.uncounted_shift[:] = uncounted[0] - shift
        if examples.rows.signals is None:
            return ()
        slopes = self._rates(np.union1d(self._some_samples, self.data.validation))
        bias = calibrating_shift(examples.rows.signals @ slopes, labels[:, 0], weights)
        return *slopes.tolist(), bias

    def _findings(self, predictions: Predictions) -> Findings:
        data, labels = self.data, self._labels[self.data.validation, 0]
        scores = {"model": predictions.logits.sigmoid().numpy()[:, 0]}
        if (signals := self._validation.rows.signals) is not None:
            scores["rates"] = expit(self._shifted(signals @ self._rates(self._some_samples)))
        result = compare_clicks(labels == 1, scores, data.samples.users[data.validation])
        notes = ["Scores are click probabilities. Log loss is after calibrating on these samples."]
        if self.config.training.negative_rate < 1:
            notes.append("These figures are of the samples as they are, with few negatives.")
        return Findings(
            f"On the latest {len(labels):,} samples, which were held out",
            result["methods"],
            {key: title for key, title in CLICK_METRICS.items() if key != "calibration"},
            result["methods"]["model"]["auc"],
            " ".join(click_verdicts(result)) or "This preset has no signals, and so no baseline.",
            bool(clearly_better_methods(result)),
            notes,
            predictions,
        )

    def _rates(self, samples: Indices) -> Floats:
        """The slopes of the baseline, fitted on these samples."""
        signals = self._maker.with_signals(self._maker.on_schedule(samples)).rows.signals
        assert signals is not None
        return fit_rates(signals, self._labels[samples, 0])

    def _predictions(self, model: DIEN) -> Predictions:
        logits = self._shifted(self._logits(_own(model), self._validation)[0, :, 0])
        arrays = logits, self._validation.targets[:, 0], self._validation.rows.lengths
        columns = [torch.from_numpy(array)[:, None] for array in arrays]
        return Predictions(columns[0], columns[1], columns[2], torch.ones_like(columns[0]))

    def _shifted(self, logits: Floats) -> Floats:
        """The held-out samples' logits, calibrated, since the model that is kept will be."""
        labels = self._validation.targets[:, 0]
        if not np.isfinite(logits).all() or np.ptp(labels) == 0:
            return logits
        return logits + np.float32(calibrating_shift(logits, labels, np.ones_like(labels)))

    @torch.no_grad()
    def _logits(self, model: ClickDIEN, *ways: Examples) -> Floats:
        """[ways, rows, labels]. The ways differ only in their signals, so the trunk runs once."""
        model.eval()

        def predict(rows: Tensor) -> Floats:
            inputs = [self._maker.group(each[rows.numpy()]).inputs for each in ways]
            signals = [each.pop("signals", None) for each in inputs]
            encoding = model.encode(**inputs[0])
            logits = torch.stack([model.head(model.features(encoding, x)) for x in signals])
            return logits[:, :, 0, : model.labels].cpu().numpy()

        parts = torch.arange(len(ways[0])).split(_PREDICTED_AT_ONCE)
        return np.concatenate(self.workers.map(predict, parts), axis=1)

    @property
    def _has_many_events(self) -> bool:
        return self._maker.other_events >= len(self.data.training)

    @cached_property
    def _validation(self) -> Examples:
        return self._maker.with_signals(self._maker.on_schedule(self.data.validation))

    @cached_property
    def _some_samples(self) -> Indices:
        training = self.data.training
        count = min(len(training), _FITTED_SAMPLES)
        return training[np.sort(np.random.default_rng(0).choice(len(training), count, False))]


def _own(model: DIEN) -> ClickDIEN:
    assert isinstance(model, ClickDIEN)
    return model
