"""What a task trains on: encoded samples, their split, and the vocabularies learned from them."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.evaluation import event_fingerprints, sample_fingerprints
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
from dien_batch.training.data._baseline_rates import baseline_rates
from dien_batch.training.data._checks import find_leaks, find_mismatches, find_missing_histories
from dien_batch.training.data._reading import TableReader, Tables
from dien_batch.training.data._rows import encode_events, exact_rows, scheduled_rows
from dien_batch.training.data._samples import Samples
from dien_batch.training.data._sources import Sources
from dien_batch.training.data._splits import Splitter
from dien_batch.training.data._vocabularies import choose_actions, learn_vocabularies


@dataclass(frozen=True)
class Dataset:
    """Every array that is as long as the log is a mapped file."""

    config: Config
    catalog: Catalog
    encoders: Encoders
    histories: ShardedHistories
    """The events, whose items are indices into the catalog."""
    log: Log
    """The same events, with the recipe that says which of them count."""
    samples: Samples
    training: Indices
    validation: Indices
    """These two are sorted numbers of samples."""
    is_split_by_time: bool
    """Whether every held-out sample is later than every training sample."""
    rows: Rows
    """One for each sample: its target item and its history. An impression has the history that a
    scheduled job would see. Without impressions, this is `exact_rows`."""
    exact_rows: Rows
    """The same, with each history up to the sample's own time."""
    profiles: Indices
    """[users, fields]: the users of the events, then those that only the samples have."""
    earlier_events: Indices
    """The positions of the events that come before all held-out impressions."""
    counts: Indices
    """[items]: how often training sees each item, which is its popularity."""
    latest_event: str | None
    weights: Floats | None
    """[samples]: the config's `target_weights`, if it has any, scaled to a mean of 1."""
    has_learned_held_out: bool
    """Whether the run given as `--init` has already learned some of the held-out samples."""

    @classmethod
    def read(
        cls,
        sources: Sources,
        config: Config,
        clock: Clock,
        split: Splitter,
        earlier: Run | None = None,
        until: Times | None = None,
        limits: TrainLimits | None = None,
        scratch: Scratch | None = None,
        sized: Callable[[ShardedHistories], Config] | None = None,
    ) -> "Dataset":
        """
        Args:
            earlier: a run whose vocabularies are kept and extended.
            sized: gives the config with the network's sizes, which depend on the events.
        """
        limits, scratch = limits or TrainLimits(), scratch or Scratch(tempfile.gettempdir())
        # Read and check the tables.
        tables = TableReader(sources, config, clock, until, limits, scratch).read(earlier)
        check_inputs(find_mismatches(tables), limits)
        check_inputs(find_missing_histories(tables), limits)
        config = sized(tables.histories) if sized else config
        log, samples, has_signals = tables.log, tables.samples, config.model.has_signals

        # Split the samples.
        unseen = samples.later_than(earlier.latest_event if earlier else None, clock)
        training, validation = split(samples, log, config.training, unseen)
        if samples.labels is None:
            training, validation = _without_capped(log, training), _without_capped(log, validation)
        is_split_by_time = samples.all_precede(training, validation)
        earlier_events = samples.events_before(validation, tables.histories)

        # Learn the vocabularies from those that the model will be trained on.
        learned = training
        if has_signals and samples.labels is None and is_split_by_time:
            learned = scratch.array(log.shards())  # the last pass learns the held-out events too
        catalog, encoders, counts = learn_vocabularies(
            tables, config, learned, earlier_events, earlier
        )

        # Encode the events, and then the samples.
        histories = tables.histories.indexed_by(catalog.items)
        events = encode_events(histories, log.times, encoders)
        if config.model.signals and (actions := choose_actions(encoders.event, events, earlier)):
            encoders = encoders.with_spec(actions=actions)
            fields, values = [x.field for x in actions], [x.index for x in actions]
            has_action = (codes[:, fields] == values for codes in parts(events["features"]))
            events["actions"] = scratch.array(has_action)
        log = replace(log, histories=histories, actions=events.get("actions"))
        tables = replace(tables, histories=histories, log=log)
        exact, profiles = exact_rows(tables, encoders, events, keeps_unknown_items=has_signals)
        check_inputs(find_leaks(samples, exact, histories, encoders), limits)
        rows = scheduled_rows(log, samples, exact, encoders.spec.max_history)

        rates = baseline_rates(tables, rows, encoders, config.training.negative_rate)
        seen = SeenInTraining(rates, sample_events(histories, encoders.spec.timing))
        data = cls(
            config,
            catalog,
            replace(encoders, seen=seen),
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
            _target_weights(histories, config, training, validation),
            unseen is not None and not all(unseen[x].all() for x in parts(validation)),
        )
        return data._with_signals(earlier) if has_signals else data

    def _with_signals(self, earlier: Run | None) -> "Dataset":
        """Find which signals this log gives, and their widths, by counting them for one row."""
        row = Facts(self.rows[self.training[:1]], self.histories, self.counts_at_end, self.encoders)
        # A click model's head reads its signals, so a warm start needs the same ones.
        keeps_head = earlier and earlier.encoders.spec.task == self.encoders.spec.task == "click"
        kept = earlier.encoders.spec.signals if earlier and keeps_head else ()
        return replace(self, encoders=self.encoders.with_spec(signals=choose_signals(row, kept)))

    @cached_property
    def target_counts(self) -> Indices:
        """[items]: how often each is the target of a counted training event."""
        targets = (self.rows.items[part[self.log.counted[part]]] for part in parts(self.training))
        return tally(targets, self.histories.items.size)[: len(self.counts)]

    @cached_property
    def counts_at_end(self) -> ItemStatistics:
        """The statistics that `refresh` updates, at the log's end. A click model has no others."""
        statistics = ItemStatistics.empty(self.catalog.items)
        if self.encoders.spec.task == "next_item":
            return self.mark_known_items(statistics.at(self.log, self.log.end))
        return statistics.at(self.log, self.log.end) if self.encoders.spec.timing else statistics

    def statistics(self) -> ItemStatistics:
        """All the statistics that a next-item run stores, counted over the whole log."""
        statistics = self.mark_known_items(ItemStatistics.count(self.log, self.catalog.items))
        return replace(statistics, together=count_together(self.log, self.catalog.items.size))

    def mark_known_items(self, statistics: ItemStatistics) -> ItemStatistics:
        """Mark the items that a network trained on the counted events knows by id or features."""
        is_trained = (statistics.counts > 0) & (self.catalog.codes[0][:, 0] != UNKNOWN)
        return replace(statistics, is_trained=is_trained, is_described=self.catalog.is_described)

    @property
    def trained_on(self) -> list[int]:
        """Hashes of a few events and samples, by which a backtest notices training data."""
        samples, of_events = self.samples, event_fingerprints(self.histories)
        if samples.labels is None:
            return of_events
        users, items, labels = samples.user_ids, samples.item_ids, samples.labels
        return of_events + sample_fingerprints(
            (users.decode(samples.users[x]), items.decode(samples.items[x]), labels[x, 0] == 1)
            for x in slices(len(samples))
        )

    def fingerprint(self) -> str:
        """A hash that changes with anything that training would see."""
        samples, rows, digest = self.samples, self.rows, hashlib.sha256()
        arrays = [self.training, *rows.events.values(), rows.items, rows.profile, rows.context]
        arrays += [*self.catalog.codes, samples.users, samples.ends, samples.earlier]
        arrays += self.catalog.vectors.values()
        arrays += [each for each in (samples.labels, rows.as_of, self.weights) if each is not None]
        for array in arrays:
            for part in parts(array):
                digest.update(part.tobytes())
        return digest.hexdigest()


def _without_capped(log: Log, events: Indices) -> Indices:
    """An event beyond its user's daily caps is no target. One with a target weight of 0 stays."""
    kept = log.scratch.array(part[~log.is_capped(part)] for part in parts(events))
    if len(kept) == 0:
        raise DienError(
            "The caps on one user's day leave no event to train or to validate on. "
            "Raise daily_events and daily_repeats under [training] in a --config file."
        )
    return kept


def _latest_event(tables: Tables, earlier: Run | None, clock: Clock) -> str | None:
    """The latest time that this run or the earlier one has seen, or None if any is not known."""
    texts = [times and times.latest() for times in (tables.histories.times, tables.samples.times)]
    texts += [earlier.latest_event] if earlier else []
    if None not in texts:
        with suppress(DienError):  # the times are written in different ways
            return clock.read(pa.chunked_array([texts]), "the events").latest()
    return None


def _target_weights(histories: ShardedHistories, config: Config, *splits: Indices) -> Floats | None:
    if not config.training.target_weights:
        return None
    weights = event_weights(histories, config.training.target_weights, histories.scratch)
    if not all(any(weights[part].any() for part in parts(split)) for split in splits):
        raise DienError(
            "target_weights leaves no target to train or to validate on. Give fewer weights of 0."
        )
    mean = weights.mean()
    return histories.scratch.array(part / mean for part in parts(weights))
