"""What a task trains on. All that is as long as the log lies on disk, and is mapped."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dien_batch._config import Config, TrainingConfig
from dien_batch._errors import DienError
from dien_batch.evaluation import event_fingerprints, sample_fingerprints
from dien_batch.options import TrainLimits
from dien_batch.retrieval import (
    CountedLog,
    Counters,
    Counting,
    ItemStatistics,
    Timeline,
    count_together,
)
from dien_batch.runs import Run
from dien_batch.scoring import check_inputs
from dien_batch.signals import Facts, choose_signals
from dien_batch.tables import (
    Catalog,
    Clock,
    Encoders,
    Floats,
    Indices,
    Rows,
    Scratch,
    ShardedHistories,
    Times,
    parts,
    tally,
)
from dien_batch.training.data._cutoffs import choose_actions
from dien_batch.training.data._features import target_weights
from dien_batch.training.data._leaks import find_leaks
from dien_batch.training.data._log import Log, events_before
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._rows import encode_events, exact_rows, scheduled_rows
from dien_batch.training.data._samples import Samples
from dien_batch.training.data._shuffling import draw_by_weight
from dien_batch.training.data._sources import Sources
from dien_batch.training.data._usual import usual_rates
from dien_batch.training.data._vocabularies import learn_vocabularies

Split = Callable[[Log, TrainingConfig], tuple[Indices, Indices]]


@dataclass(frozen=True)
class Dataset:
    """Encoded samples, their split, and the vocabularies that were learned from them."""

    catalog: Catalog
    encoders: Encoders
    histories: ShardedHistories
    """Indexed by the catalog."""
    timeline: Timeline
    samples: Samples
    training: Indices
    validation: Indices
    is_split_by_time: bool
    """Whether all that is held out is later than all that is not."""
    rows: Rows
    """One for each sample, whose item is the target, with the history that its job would see."""
    exact_rows: Rows
    """The same, with each history up to the sample's own time."""
    profiles: Indices
    """[users, fields]: the histories' users, then those that only the samples have."""
    earlier_events: Indices
    """The positions of the events before every held-out impression."""
    counts: Indices
    """[items]: how often training sees each item, which is its popularity."""
    latest_event: str | None
    weights: Floats | None = None
    """[samples]: how much each counts as a target, about 1 on average, if the config says."""
    has_learned_held_out: bool = False
    """Whether a warm start left too few new samples, so that it has learned some held-out ones."""

    @classmethod
    def read(
        cls,
        sources: Sources,
        config: Config,
        clock: Clock,
        split: Split,
        earlier: Run | None = None,
        until: Times | None = None,
        limits: TrainLimits | None = None,
        scratch: Scratch | None = None,
    ) -> "Dataset":
        """With an `earlier` run, its vocabularies are kept and grown."""
        limits, scratch = limits or TrainLimits(), scratch or Scratch(tempfile.gettempdir())
        tables = Tables.read(sources, config, clock, until, limits, scratch)
        log, samples = Log.of(tables, config, clock, earlier), tables.samples
        training, validation = split(log, config.training)
        is_split_by_time = samples.all_precede(training, validation)
        earlier_events = events_before(log.histories, samples, validation)

        learned = training
        if config.model.has_signals and samples.labels is None and is_split_by_time:
            learned = scratch.array(log.timeline.shards())  # in the end it learns all
        catalog, encoders, counts = learn_vocabularies(
            log, learned, earlier_events, tables, sources, config, earlier
        )
        histories = log.histories.indexed_by(catalog.items)
        log = replace(log, histories=histories, timeline=replace(log.timeline, histories=histories))
        events = encode_events(log, encoders)
        if config.model.signals:
            codes = events.get("features", np.empty((len(histories.events), 0), np.int64))
            actions = choose_actions(list(encoders.event), codes, events.get("time"), earlier)
            encoders = replace(encoders, actions=actions, item_features=catalog.matched_features())
            events = encode_events(log, encoders)

        exact, profiles = exact_rows(log, encoders, events, tables.users, config.model.has_signals)
        check_inputs(find_leaks(samples, exact, histories, encoders), limits)
        rows = scheduled_rows(log, exact, encoders.max_history)
        rates = usual_rates(tables, histories, rows, encoders)
        if samples.labels is not None:
            positives, negatives = (np.sum(samples.labels[:, 0] == value) for value in (1, 0))
            rates["positives"] = positives / (positives + negatives / config.training.negative_rate)
        encoders = replace(encoders, scored_every=log.period, unknown_rates=rates)
        data = cls(
            catalog,
            encoders,
            histories,
            log.timeline,
            samples,
            training,
            validation,
            is_split_by_time,
            rows,
            exact,
            profiles,
            earlier_events,
            counts,
            log.latest_event,
            _weights(histories, config, training, validation),
            log.unseen is not None and not all(log.unseen[x].all() for x in parts(validation)),
        )
        if not config.model.has_signals:
            return data
        counted = data.counted_actions if config.model.signals else data.statistics_of(training[:1])
        one_row = Facts(rows[training[:1]], histories, counted, encoders)
        signals = choose_signals(one_row, data.is_split_by_time)
        return replace(data, encoders=replace(encoders, signals=signals))

    @property
    def fingerprints(self) -> list[int]:
        samples, prints = self.samples, event_fingerprints(self.histories)
        if samples.labels is None:
            return prints
        ids = samples.user_ids.decode(samples.users), samples.item_ids.decode(samples.items)
        return prints + sample_fingerprints(*ids, samples.labels[:, 0] == 1)

    @cached_property
    def target_counts(self) -> Indices:
        """[items]: how many training samples have each."""
        assert self.rows.item_ids
        targets = (self.rows.items[part] for part in parts(self.training))
        return tally(targets, self.rows.item_ids.size)[: len(self.counts)]

    @cached_property
    def counted_log(self) -> CountedLog:
        """With every action. The model must see time."""
        return self.timeline.counted_log(self._counting, actions=self.rows.events.get("actions"))

    @cached_property
    def counted_actions(self) -> ItemStatistics:
        """Counters of every action and half-life at the end of the log, and no pairs of items."""
        counters = None
        if self.encoders.timing:
            counting, log = self._counting, self.counted_log
            counters = Counters.count(counting, log, log.end(counting.period))
        return ItemStatistics.of_counters(counters, self.catalog.items, self.catalog.items.size)

    @cached_property
    def _counting(self) -> Counting:
        return self.timeline.fit_counting()

    def by_weight(self, samples: Indices, rng: np.random.Generator) -> Indices:
        """As many samples, drawn in proportion to their weights if they have any."""
        if self.weights is None:
            return samples
        return self.histories.scratch.array(draw_by_weight(samples, self.weights, rng))

    def statistics(self) -> ItemStatistics:
        """Of the whole log: all that a run stores."""
        size = self.catalog.items.size
        return replace(self.statistics_of(None), together=count_together(self.timeline, size))

    def statistics_of(
        self, events: Indices | None, counting: Counting | None = None
    ) -> ItemStatistics:
        """Counted over the events at these positions, or all."""
        return ItemStatistics.count(self.timeline, self.catalog.items.size, events, counting)

    def fingerprint(self) -> str:
        """Changes with anything that training would see."""
        samples, rows, digest = self.samples, self.rows, hashlib.sha256()
        arrays = [self.training, *rows.events.values(), rows.items, rows.profile, rows.context]
        arrays += [*self.catalog.codes, samples.users, samples.ends, samples.earlier]
        arrays += [*self.catalog.vectors.values()]
        arrays += [
            each for each in (samples.labels, rows.moments, self.weights) if each is not None
        ]
        for array in arrays:
            for part in parts(array):
                digest.update(part.tobytes())
        return digest.hexdigest()


def _weights(histories: ShardedHistories, config: Config, *splits: Indices) -> Floats | None:
    if not config.training.target_weights:
        return None
    weights = target_weights(histories, config.training.target_weights)
    if not all(any(weights[part].any() for part in parts(split)) for split in splits):
        raise DienError(
            "target_weights leaves no target to train or to validate on. Give fewer weights of 0."
        )
    mean = weights.mean()
    return histories.scratch.array(part / mean for part in parts(weights))
