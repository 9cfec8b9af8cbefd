"""The next-item task: pick each event from the whole catalog."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor

from dien_batch.model import DIEN, NextItemDIEN
from dien_batch.runs import Epoch
from dien_batch.tables import Indices
from dien_batch.training._task import Task
from dien_batch.training._trainer import Trainer
from dien_batch.training.data._batches import Sampler
from dien_batch.training.data._predictions import Predictions
from dien_batch.training.data._shuffling import shuffle_pools
from dien_batch.training.next_item._held_out import HeldOut
from dien_batch.training.next_item._loss import next_item_loss
from dien_batch.training.next_item._queries import split
from dien_batch.training.next_item._sequences import SequenceBatch, SequenceSampler
from dien_batch.training.report._findings import Findings

_LAST_PASSES, _LAST_RATE = 3, 0.7  # the rate is a share of the usual one, and falls to 0
_CURVE_SAMPLES = 2000
_NOTE = (
    "A score is the chance that the item is the user's next. "
    "AUC and loss are of the network alone, against negatives drawn by popularity."
)


class NextItem(Task):
    """The network learns from whole sequences, and the ranker then from a replay of the job."""

    least_gain = 0.0075  # as a share of the NDCG
    split = staticmethod(split)

    @cached_property
    def _held_out(self) -> HeldOut:
        return HeldOut(self.data, self.workers)

    @cached_property
    def _of_curves(self) -> Sampler:
        """An epoch's loss and AUC decide nothing, so some of the held-out samples will do."""
        sampler, held_out = copy.copy(self.sampler), self.data.validation
        some = held_out[:: len(held_out) // _CURVE_SAMPLES + 1]
        sampler.data = replace(self.data, validation=some)
        return sampler

    def batches(self, rng: np.random.Generator) -> Iterator[SequenceBatch]:
        return self._batches_of(self.data.training, self.data.target_counts, rng)

    def loss(self, model: DIEN, batch: SequenceBatch) -> Tensor:
        return next_item_loss(_own(model), batch, self.config.training)

    def validate(self, model: DIEN, rng: np.random.Generator) -> dict[str, Any]:
        predictions = Predictions.of_events(
            model, self._of_curves, self.config.training, self.workers
        )
        loss = predictions.softmax_loss()
        ndcg = self._held_out.quick_ndcg(_own(model)) if np.isfinite(loss) else None
        return {
            "validation_loss": loss,
            "validation_auc": predictions.auc(),
            "validation_ndcg": ndcg,
        }

    def merit(self, epoch: Epoch) -> float:
        return float(np.log(max(epoch.validation_ndcg or 0.0, 1e-9)))

    def finish(self, trainer: Trainer) -> Findings:
        model, config = _own(trainer.model.eval()), self.config.training
        lists = self._held_out.fit_ranker(model)
        predictions = Predictions.of_events(model, self.sampler, config, self.workers)
        findings = self._held_out.findings(lists, predictions, _NOTE, is_calibrated=False)
        if self.data.is_split_by_time:  # otherwise little was held out, and no item is newer
            self._learn_held_out(trainer, self.data.counts_at_end.counts)
        return findings

    def stored(self) -> dict[str, Any]:
        return {"statistics": self.data.statistics().with_typical_counts()}

    def _batches_of(
        self, events: Indices, counts: Indices, rng: np.random.Generator
    ) -> Iterator[SequenceBatch]:
        """Each of users with like lengths, so that few batches pay for the longest history."""
        shared = self.config.training.shared_negatives
        for pool in shuffle_pools(len(events), rng):
            own = events[pool]
            users = self.data.samples.users[own]
            kinds = [own[x] for x in self.sampler.by_length(np.bincount(users)[users] - 1)]
            samplers = [SequenceSampler(self.sampler, x, counts, shared) for x in kinds]
            streams = [each.batches(rng, self.workers) for each in samplers]
            turns = np.arange(len(kinds)).repeat([self.sampler.count(each) for each in kinds])
            for kind in rng.permutation(turns):
                yield from islice(streams[kind], 1)

    def _learn_held_out(self, trainer: Trainer, counts: np.ndarray) -> None:
        """So that the network knows the latest events too."""
        config, events = self.config.training, self.data.validation
        rng = np.random.default_rng([config.seed, 0])
        sequences = SequenceSampler(self.sampler, events, counts, config.shared_negatives)
        batches = chain.from_iterable(
            sequences.batches(rng, self.workers) for _ in range(_LAST_PASSES)
        )
        trainer.anneal(self, batches, _LAST_PASSES * self.sampler.count(events), _LAST_RATE, rng)


def _own(model: DIEN) -> NextItemDIEN:
    assert isinstance(model, NextItemDIEN)
    return model
