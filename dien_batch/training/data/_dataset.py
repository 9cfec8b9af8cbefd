"""What a task trains on. All that is as long as the log lies on disk, and is mapped."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from dien_batch._config import Config, TrainingConfig
from dien_batch._errors import DienError
from dien_batch.evaluation import Queries, event_fingerprints, sample_fingerprints
from dien_batch.options import TrainLimits
from dien_batch.replay import Log, event_weights
from dien_batch.retrieval import ItemStatistics, count_together
from dien_batch.runs import Run
from dien_batch.scoring import check_inputs
from dien_batch.signals import Facts, choose_signals
from dien_batch.tables import (
    UNKNOWN,
    Catalog,
    Clock,
    Encoders,
    Floats,
    Indices,
    Mask,
    Rows,
    Scratch,
    SeenInTraining,
    ShardedHistories,
    Times,
    parts,
    sample_events,
    slices,
    tally,
)
from dien_batch.training.data._actions import choose_actions
from dien_batch.training.data._leaks import find_leaks
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._rows import encode_events, events_before, exact_rows, scheduled_rows
from dien_batch.training.data._samples import Samples
from dien_batch.training.data._shuffling import draw_by_weight
from dien_batch.training.data._sources import Sources
from dien_batch.training.data._usual import usual_rates
from dien_batch.training.data._vocabularies import learn_vocabularies

Split = Callable[[Samples, Log, TrainingConfig, Mask | None], tuple[Indices, Indices]]


@dataclass(frozen=True)
class Dataset:
    """Encoded samples, their split, and the vocabularies that were learned from them."""

    config: Config
    catalog: Catalog
    encoders: Encoders
    histories: ShardedHistories
    """Indexed by the catalog."""
    log: Log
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
        sized: Callable[[ShardedHistories], Config] | None = None,
    ) -> "Dataset":
        """
        Args:
            earlier: a run whose vocabularies are kept and grown.
            sized: gives the config with the network's sizes, once the events are read.
        """
        limits, scratch = limits or TrainLimits(), scratch or Scratch(tempfile.gettempdir())
        tables = Tables.read(sources, config, clock, until, limits, scratch, earlier)
        config = sized(tables.histories) if sized else config
        log, samples = tables.log, tables.samples
        unseen = samples.later_than(earlier.latest_event if earlier else None, clock)
        training, validation = split(samples, log, config.training, unseen)
        if samples.labels is None:
            training, validation = (_without_bots(log, x) for x in (training, validation))
        is_split_by_time = samples.all_precede(training, validation)
        earlier_events = events_before(tables.histories, samples, validation)

        learned = training
        if config.model.has_signals and samples.labels is None and is_split_by_time:
            learned = scratch.array(log.shards())  # in the end it learns all
        catalog, encoders, counts = learn_vocabularies(
            learned, earlier_events, tables, sources, config, earlier
        )
        histories = tables.histories.indexed_by(catalog.items)
        log = replace(log, histories=histories)
        events = encode_events(log, encoders)
        if config.model.has_signals:
            encoders = replace(encoders, item_features=catalog.matched_features())
        if config.model.signals:
            codes = events.get("features", np.empty((len(histories.events), 0), np.int64))
            actions = choose_actions(list(encoders.event), codes, events.get("time"), earlier)
            events = encode_events(log, encoders := encoders.with_spec(actions=actions))
            log = replace(log, actions=events.get("actions"))

        exact, profiles = exact_rows(
            log, samples, encoders, events, tables.users, config.model.has_signals
        )
        check_inputs(find_leaks(samples, exact, histories, encoders), limits)
        rows = scheduled_rows(log, samples, exact, encoders.spec.max_history)
        rates = usual_rates(tables, histories, rows, encoders)
        if samples.labels is not None:
            positives = np.count_nonzero(samples.labels[:, 0])
            negatives = len(samples.labels) - positives
            rates["positives"] = positives / (positives + negatives / config.training.negative_rate)
        sample = sample_events(histories, encoders.spec.timing)
        encoders = replace(encoders, seen=SeenInTraining(rates, sample))
        data = cls(
            config,
            catalog,
            encoders,
            histories,
            log,
            samples,
            training,
            validation,
            is_split_by_time,
            rows,
            exact,
            profiles,
            earlier_events,
            counts,
            _latest_event(tables, earlier, clock),
            _weights(histories, config, training, validation),
            unseen is not None and not all(unseen[x].all() for x in parts(validation)),
        )
        if not config.model.has_signals:
            return data
        one_row = Facts(rows[training[:1]], histories, data.counts_at_end, encoders)
        # A click model's head reads its signals, so a warm start needs the same ones.
        has_same_head = earlier and earlier.encoders.spec.task == encoders.spec.task == "click"
        signals = choose_signals(
            one_row, earlier.encoders.spec.signals if earlier and has_same_head else ()
        )
        return replace(data, encoders=encoders.with_spec(signals=signals))

    @property
    def fingerprints(self) -> list[int]:
        samples, prints = self.samples, event_fingerprints(self.histories)
        if samples.labels is None:
            return prints
        return prints + sample_fingerprints(
            (
                samples.user_ids.decode(samples.users[part]),
                samples.item_ids.decode(samples.items[part]),
                samples.labels[part, 0] == 1,
            )
            for part in slices(len(samples.users))
        )

    @cached_property
    def target_counts(self) -> Indices:
        """[items]: how many of an event log's counted training samples have each."""
        targets = (self.rows.items[part[self.log.counted[part]]] for part in parts(self.training))
        return tally(targets, self.histories.items.size)[: len(self.counts)]

    @cached_property
    def counts_at_end(self) -> ItemStatistics:
        """Only what a refresh counts, which is all that a click model stores."""
        statistics = ItemStatistics.empty(self.catalog.items)
        has_counts = self.encoders.spec.timing or self.encoders.spec.task == "next_item"
        statistics = statistics.at(self.log, self.log.end) if has_counts else statistics
        return self.described(statistics) if self.encoders.spec.task == "next_item" else statistics

    def statistics(self) -> ItemStatistics:
        """Of the whole log: all that a run of lists stores."""
        statistics = self.described(ItemStatistics.count(self.log, self.catalog.items))
        return replace(statistics, together=count_together(self.log, self.catalog.items.size))

    def described(self, statistics: ItemStatistics) -> ItemStatistics:
        """With what a network knows of each item, once it has learned the counted events."""
        is_trained = (statistics.counts > 0) & (self.catalog.codes[0][:, 0] != UNKNOWN)
        return replace(statistics, is_trained=is_trained, is_described=self.catalog.is_described)

    def rows_of(self, queries: Queries) -> Rows:
        """A row for each, with no item yet."""
        lengths = queries.ends - self.histories.starts[queries.users]
        return replace(
            self.rows[self.histories.starts[queries.users]],
            ends=queries.ends,
            lengths=np.minimum(lengths, self.encoders.spec.max_history),
            as_of=None if self.rows.as_of is None else queries.as_of,
        )

    def by_weight(self, samples: Indices, rng: np.random.Generator) -> Indices:
        """As many samples, drawn in proportion to their weights if they have any."""
        if self.weights is None:
            return samples
        return self.histories.scratch.array(draw_by_weight(samples, self.weights, rng))

    def fingerprint(self) -> str:
        """Changes with anything that training would see."""
        samples, rows, digest = self.samples, self.rows, hashlib.sha256()
        arrays = [self.training, *rows.events.values(), rows.items, rows.profile, rows.context]
        arrays += [*self.catalog.codes, samples.users, samples.ends, samples.earlier]
        arrays += [*self.catalog.vectors.values()]
        arrays += [each for each in (samples.labels, rows.as_of, self.weights) if each is not None]
        for array in arrays:
            for part in parts(array):
                digest.update(part.tobytes())
        return digest.hexdigest()


def _without_bots(log: Log, events: Indices) -> Indices:
    """An event past its user's caps is no target. One that is no positive stays, with no weight."""
    kept = log.scratch.array(part[~log.is_capped(part)] for part in parts(events))
    if len(kept) == 0:
        raise DienError(
            "The caps on one user's day leave no event to train or to validate on. "
            "Raise daily_events and daily_repeats under [training] in a --config file."
        )
    return kept


def _latest_event(tables: Tables, earlier: Run | None, clock: Clock) -> str | None:
    """Over this run and the one that it starts from; None if any of their times is not known."""
    texts = [times and times.latest() for times in (tables.histories.times, tables.samples.times)]
    texts += [earlier.latest_event] if earlier else []
    with suppress(DienError):
        return (
            None if None in texts else clock.read(pa.chunked_array([texts]), "the events").latest()
        )
    return None


def _weights(histories: ShardedHistories, config: Config, *splits: Indices) -> Floats | None:
    if not config.training.target_weights:
        return None
    weights = event_weights(histories, config.training.target_weights, histories.scratch)
    if not all(any(weights[part].any() for part in parts(split)) for split in splits):
        raise DienError(
            "target_weights leaves no target to train or to validate on. Give fewer weights of 0."
        )
    mean = weights.mean()
    return histories.scratch.array(part / mean for part in parts(weights))
