"""The two click tasks: on labelled samples, and on an event log with drawn negatives."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor, nn

from dien_batch._config import Config
from dien_batch.evaluation import (
    CLICK_METRICS,
    clearly_better_methods,
    click_verdicts,
    compare_clicks,
)
from dien_batch.model import ClickDIEN, ItemEmbedding
from dien_batch.retrieval import ItemStatistics
from dien_batch.runs import Epoch
from dien_batch.tables import UNKNOWN, Floats, Indices, sample_places
from dien_batch.training._task import ExtraPass, Task
from dien_batch.training._validation import Findings, Predictions
from dien_batch.training.clicks._calibration import calibrating_shift, fit_baseline, latest_samples
from dien_batch.training.clicks._examples import ExampleMaker, Examples
from dien_batch.training.clicks._loss import batch_loss
from dien_batch.training.data._batches import Group
from dien_batch.training.data._dataset import Dataset
from dien_batch.training.data._splits import split_events, split_impressions
from dien_batch.training.next_item._held_out import HeldOut

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClickSettings:
    """The tunables of `LabelledClicks`."""

    first_pass_rate: float = 1.5  # times the learning rate; it is the ids' only pass
    last_pass_rate: float = 0.3  # low, since nothing validates that pass
    small_table: int = 1000  # an embedding table with more rows overfits, and may be frozen
    most_hidden_ids: float = 0.8  # so that the network still learns some ids
    long_history: int = 2  # times `max_history`; beyond it, counts tell more than the network sees
    fitted_samples: int = 200_000  # for fitting the signals' scales and the baseline
    predicted_at_once: int = 2048  # rows


SETTINGS = ClickSettings()


class LabelledClicks(Task[ClickDIEN]):
    """A calibrated probability for each label of the samples.

    If their negatives were sampled, the first logit is learned as they are and calibrated later.
    """

    split = staticmethod(split_impressions)
    least_gain = 0.0005  # as a share of the log loss
    least_steps = 500  # an interaction of two features is learned only after a plateau

    def __init__(self, data: Dataset, config: Config, device: str) -> None:
        super().__init__(data, config, device)
        self._maker = ExampleMaker(self.sampler, data.counts_at_end, config.training.negative_rate)
        self._labels, samples = self._maker.labels, len(data.training)
        self._epoch_events = min(self._maker.other_events, samples)
        self._has_many_events = self._maker.other_events >= samples
        self.batch_count = (samples + self._epoch_events) // self.sampler.batch_size + 1
        # A click model is at its best within a few epochs, so the setting is for each update.
        self.average_decay = config.training.averaging

    def prepare(self, model: ClickDIEN) -> None:
        data, some = self.data, sample_places(len(self._labels))
        # Items come and go, so hide as many of their ids as the held-out period has new ones.
        assert isinstance(model.items, ItemEmbedding)
        ids = np.append(data.catalog.codes[0][:, 0], UNKNOWN)
        is_new = ids.take(data.rows.items[data.validation], mode="clip") == UNKNOWN
        model.items.new_rate = min(float(is_new.mean()), SETTINGS.most_hidden_ids)
        if model.standardize and not model.standardize.center.any():  # a warm start keeps its own
            rng = np.random.default_rng(0)
            examples = self._maker.for_training(self._fitted_samples, rng)
            examples += self._maker.of_events(self._epoch_events // 20, rng)
            model.standardize.fit(torch.from_numpy(self._maker.with_signals(examples).rows.signals))
            # With many events to learn from, the network gets more out of a short history than the
            # user's counted rates give. They would be a shortcut, so only the baseline uses them.
            longest = SETTINGS.long_history * data.encoders.spec.max_history
            if self._has_many_events and np.median(data.samples.earlier[some]) <= longest:
                columns = [name == "user_rates" for name in data.encoders.spec.signal_columns]
                model.standardize.scale[columns] = 0
        rates = np.nanmean(self._labels[some], axis=0).clip(1e-6, 1 - 1e-6)
        shift = logit(rates) - self._logits(model, self._validation)[0].mean(axis=0)
        model.head.output.bias.data[: len(rates)] += model.head.output.bias.new_tensor(shift)

    def first_pass(self) -> ExtraPass | None:
        """If the log's other events outnumber the samples, they alone teach the ids' vectors.

        Those vectors overfit as soon as a sample is met twice, but the rest of the network needs
        several epochs. So there is one pass over the events, and then `freeze` fixes the vectors.
        """
        if not self._has_many_events:
            return None
        events = self._maker.other_events
        _log.info(f"Learning from the actions of {events:,} events that are no samples.")
        return self._one_pass(self.data.training[:0], events, SETTINGS.first_pass_rate, 0, 0)

    def freeze(self, model: ClickDIEN) -> None:
        for table in model.modules() if self._has_many_events else ():
            if isinstance(table, nn.Embedding) and table.num_embeddings > SETTINGS.small_table:
                table.requires_grad_(False)

    def batches(self, rng: np.random.Generator) -> Iterator[Group]:
        return self._maker.batches(self.data.training, self._epoch_events, rng, self.workers)

    def loss(self, model: ClickDIEN, batch: Group) -> Tensor:
        return batch_loss(model, [batch], self.config.training.auxiliary_weight)

    def predict(self, model: ClickDIEN) -> Predictions:
        logits = self._calibrated(self._logits(model, self._validation)[0, :, 0])
        labels = torch.from_numpy(self._validation.targets[:, :1])
        lengths = torch.from_numpy(self._validation.rows.lengths)
        return Predictions(
            torch.from_numpy(logits)[:, None], labels, torch.ones_like(labels), lengths
        )

    def score(self, epoch: Epoch) -> float:
        return -math.log(max(epoch.validation_loss, 1e-12))

    def evaluate(self, model: ClickDIEN) -> Findings:
        data, predictions = self.data, self.predict(model)
        scores = {"model": predictions.logits.sigmoid().numpy()[:, 0]}
        if (signals := self._validation.rows.signals) is not None:
            scores["rates"] = expit(
                self._calibrated(signals @ self._baseline(self._fitted_samples))
            )
        labels, users = self._labels[data.validation, 0] == 1, data.samples.users[data.validation]
        result = compare_clicks(labels, scores, users)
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

    def last_pass(self) -> ExtraPass:
        """Learn the held-out samples too. They are the latest, and so the most like tomorrow's."""
        events = len(self.data.validation) * self._epoch_events // len(self.data.training)
        return self._one_pass(self.data.validation, events, SETTINGS.last_pass_rate, 0)

    @torch.no_grad()
    def calibrate(self, model: ClickDIEN) -> None:
        """Match each label's mean score to its rate on the latest samples. Fit the baseline too."""
        samples, weights = latest_samples(self.data.samples)
        labels, weights = self._labels[samples], weights * self._maker.impressions(samples)

        def shifts(logits: Floats) -> Tensor:
            values = [calibrating_shift(*x, weights) for x in zip(logits.T, labels.T, strict=True)]
            return model.head.output.bias.new_tensor(values)

        examples = self._on_schedule(samples)
        # A job may also have to score without the counters, which needs a shift of its own.
        variants = [] if model.counted is None else [self._maker.without_counters(examples)]
        shift, *uncounted = map(shifts, self._logits(model, examples, *variants))
        model.head.output.bias[: model.labels] += shift
        if uncounted:
            model.uncounted_shift[:] = uncounted[0] - shift
        if examples.rows.signals is not None:
            slopes = self._baseline(np.union1d(self._fitted_samples, self.data.validation))
            bias = calibrating_shift(examples.rows.signals @ slopes, labels[:, 0], weights)
            seen = replace(self.encoders.seen, baseline=(*slopes.tolist(), bias))
            self.encoders = replace(self.encoders, seen=seen)

    def statistics(self) -> ItemStatistics:
        return self.data.counts_at_end

    def _one_pass(self, samples: Indices, events: int, rate: float, *seeds: int) -> ExtraPass:
        rng = np.random.default_rng([self.config.training.seed, *seeds])
        steps = (len(samples) + events) // self.sampler.batch_size + 1
        return ExtraPass(self._maker.batches(samples, events, rng, self.workers), steps, rate, rng)

    def _on_schedule(self, samples: Indices) -> Examples:
        return self._maker.with_signals(self._maker.on_schedule(samples), self.workers)

    def _baseline(self, samples: Indices) -> Floats:
        """[signals]: the slopes of a logistic regression that is fitted to these samples."""
        signals = self._on_schedule(samples).rows.signals
        assert signals is not None
        return fit_baseline(signals, self._labels[samples, 0])

    def _calibrated(self, logits: Floats) -> Floats:
        """Calibrate logits of the held-out samples, since those of the finished model will be."""
        labels = self._validation.targets[:, 0]
        if not np.isfinite(logits).all() or np.ptp(labels) == 0:
            return logits
        return logits + np.float32(calibrating_shift(logits, labels, np.ones_like(labels)))

    @torch.no_grad()
    def _logits(self, model: ClickDIEN, *variants: Examples) -> Floats:
        """[variants, rows, labels]. They differ only in their signals, so the GRUs run once."""
        model.eval()

        def predict(rows: Tensor) -> Floats:
            inputs = [self._maker.group(each[rows.numpy()]).inputs for each in variants]
            signals = [each.pop("signals", None) for each in inputs]
            encoding = model.encode(**inputs[0])
            logits = torch.stack([model.head(model.features(encoding, x)) for x in signals])
            return logits[:, :, 0, : model.labels].cpu().numpy()

        parts = torch.arange(len(variants[0])).split(SETTINGS.predicted_at_once)
        return np.concatenate(self.workers.map(predict, parts), axis=1)

    @cached_property
    def _validation(self) -> Examples:
        """`prepare` builds it, and with it the counters' history, before any worker is forked."""
        return self._on_schedule(self.data.validation)

    @cached_property
    def _fitted_samples(self) -> Indices:
        training = self.data.training
        count = min(len(training), SETTINGS.fitted_samples)
        return training[np.sort(np.random.default_rng(0).choice(len(training), count, False))]


class EventClicks(Task[ClickDIEN]):
    """The paper's task on an event log: tell each event from drawn negatives.

    They are drawn by popularity, so a logit is an item's lift over its popularity.
    """

    split = staticmethod(split_events)

    def batches(self, rng: np.random.Generator) -> Iterator[list[Group]]:
        samples = self.sampler.by_weight(self.data.training, rng)
        return self.sampler.batches(samples, self.config.training.negatives, rng, self.workers)

    def loss(self, model: ClickDIEN, batch: list[Group]) -> Tensor:
        return batch_loss(model, batch, self.config.training.auxiliary_weight)

    def score(self, epoch: Epoch) -> float:
        """With drawn negatives, only the order of the scores matters."""
        return epoch.validation_auc or 0.0

    def evaluate(self, model: ClickDIEN) -> Findings:
        note = (
            "Negatives were drawn by popularity, so scores are not click probabilities. "
            f"Calibration is shown for {self.config.training.negatives} negatives to each positive."
        )
        return HeldOut(self.data, self.workers).evaluate(model, self.predict(model), note)
