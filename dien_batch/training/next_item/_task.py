"""The next-item task: pick the item of each event from the whole catalog."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from dien_batch.model import NextItemDIEN
from dien_batch.retrieval import ItemStatistics
from dien_batch.runs import Epoch
from dien_batch.training._task import ExtraPass, Task
from dien_batch.training._validation import Findings, Predictions
from dien_batch.training.data._batches import shuffle_buffers
from dien_batch.training.data._splits import split_events
from dien_batch.training.next_item._held_out import HeldOut
from dien_batch.training.next_item._loss import next_item_loss
from dien_batch.training.next_item._sequences import SequenceBatch, SequenceSampler


class NextItem(Task[NextItemDIEN]):
    """The network learns from whole sequences. The ranker then learns from a replay of the job."""

    split = staticmethod(split_events)
    least_gain = 0.0075  # as a share of the NDCG
    parallel_fits = 2  # one worker fits the final ranker, another those for the report
    curve_samples = 2000  # for an epoch's loss and AUC, which are only shown
    last_passes = 3  # over the held-out events, which the epochs have never seen
    last_pass_rate = 0.7  # times the learning rate

    def batches(self, rng: np.random.Generator) -> Iterator[SequenceBatch]:
        """Each is of users with similar numbers of events, so that little of it is padding."""
        data, negatives = self.data, self.config.training.shared_negatives
        for buffer in shuffle_buffers(len(data.training), rng):
            events = data.training[buffer]
            users = data.samples.users[events]
            # Users are divided into tiers by their number of events. Each tier gives a stream of
            # batches, and the streams are interleaved at random.
            tiers = [events[x] for x in self.sampler.by_length(np.bincount(users)[users] - 1)]
            samplers = [
                SequenceSampler(self.sampler, x, data.target_counts, negatives) for x in tiers
            ]
            streams = [sampler.batches(rng, self.workers) for sampler in samplers]
            turns = np.arange(len(tiers)).repeat([self.sampler.count(x) for x in tiers])
            for tier in rng.permutation(turns):
                yield from islice(streams[tier], 1)

    def loss(self, model: NextItemDIEN, batch: SequenceBatch) -> Tensor:
        return next_item_loss(model, batch, self.config.training)

    def validate(self, model: NextItemDIEN) -> dict[str, Any]:
        some = self.data.validation[:: len(self.data.validation) // self.curve_samples + 1]
        predictions = Predictions.of_events(model, self.sampler, some, self.workers)
        loss = predictions.softmax_loss()
        return {
            "validation_loss": loss,
            "validation_auc": predictions.auc(),
            "validation_ndcg": self._held_out.quick_ndcg(model) if np.isfinite(loss) else None,
        }

    def score(self, epoch: Epoch) -> float:
        return float(np.log(max(epoch.validation_ndcg or 0.0, 1e-9)))

    def evaluate(self, model: NextItemDIEN) -> Findings:
        """This also fits the model's ranker, on the same replay."""
        note = (
            "A score is the chance that the item is the user's next. "
            "AUC and loss are of the network alone, against negatives drawn by popularity."
        )
        return self._held_out.evaluate(model, self.predict(model), note)

    def last_pass(self) -> ExtraPass | None:
        """Learn the held-out events too, so that the network knows the latest items."""
        if not self.data.is_split_by_time:  # then little was held out, and none of it is newer
            return None
        config, events = self.config.training, self.data.validation
        rng, counts = np.random.default_rng([config.seed, 0]), self.data.counts_at_end.counts
        sequences = SequenceSampler(self.sampler, events, counts, config.shared_negatives)
        batches = (x for _ in range(self.last_passes) for x in sequences.batches(rng, self.workers))
        steps = self.last_passes * self.sampler.count(events)
        return ExtraPass(batches, steps, self.last_pass_rate, rng)

    def statistics(self) -> ItemStatistics:
        return self.data.statistics().with_typical_counts()

    @cached_property
    def _held_out(self) -> HeldOut:
        return HeldOut(self.data, self.workers)
