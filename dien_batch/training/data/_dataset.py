"""From the user's tables to encoded samples, learning the vocabularies on the way."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from dien_batch._config import Config, ModelConfig, TrainingConfig
from dien_batch._errors import DienError
from dien_batch.evaluation import event_fingerprints
from dien_batch.options import TrainLimits
from dien_batch.retrieval import Counters, Counting, ItemStatistics, count_together
from dien_batch.runs import Run
from dien_batch.scoring import check_inputs
from dien_batch.signals import Facts, choose_signals
from dien_batch.tables import (
    NO_MOMENT,
    Catalog,
    Clock,
    Encoders,
    Floats,
    Histories,
    Indices,
    Mask,
    Rows,
    Times,
    Timing,
    Vocabulary,
    encode_profiles,
    encode_rows,
)
from dien_batch.training.data._cutoffs import choose_actions, period_starts, scoring_period
from dien_batch.training.data._features import (
    FieldLearner,
    grow_fields,
    require_steady_items,
    target_weights,
    with_items_of_events,
)
from dien_batch.training.data._leaks import find_leaks
from dien_batch.training.data._reading import Tables
from dien_batch.training.data._samples import Samples, label_columns
from dien_batch.training.data._sources import Sources
from dien_batch.training.data._usual import usual_rates


@dataclass(frozen=True)
class Log:
    """The events and the samples, before anything is learned from them."""

    histories: Histories
    samples: Samples
    timing: Timing | None
    unseen: Mask | None
    """[samples]: those later than all that a warm start has learned, if that can be told."""
    period: float
    """How often the samples' job runs, in seconds. 0 gives each sample its exact history."""


Split = Callable[[Log, TrainingConfig], tuple[Indices, Indices]]


@dataclass(frozen=True)
class Dataset:
    """Encoded samples, their split, and the vocabularies that were learned from them."""

    catalog: Catalog
    encoders: Encoders
    histories: Histories
    """Indexed by the catalog."""
    samples: Samples
    training: Indices
    validation: Indices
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
    ) -> "Dataset":
        """With an `earlier` run, its vocabularies are kept and grown."""
        limits = limits or TrainLimits()
        tables = Tables.read(sources, config, clock, until, limits)
        histories, samples = tables.histories, tables.samples
        timing = Timing.fit(histories, clock)
        if earlier and config.model.time and earlier.config.model.time:
            timing = earlier.encoders.timing
        period = scoring_period(config, samples.times, timing)
        log = Log(
            histories,
            samples,
            timing if config.model.time else None,
            _unseen_by(earlier, samples, clock),
            period,
        )
        training, validation = split(log, config.training)
        earlier_events = events_before(histories, samples, validation)

        learned = training
        is_of_events = config.model.has_signals and samples.labels is None
        if is_of_events and samples.all_precede(training, validation):  # in the end it learns all
            learned = np.arange(len(samples.users))
        used_items, item_counts = _count_items(log, learned, earlier_events, config.model)
        catalog, encoders = _learn_fields(
            log, learned, used_items, item_counts, tables, sources, config, earlier
        )
        histories = histories.indexed_by(catalog.items)
        user_ids, user_places = histories.users.extended(samples.user_ids.ids)
        item_ids, item_places = histories.items.extended(samples.item_ids.ids)
        profiles = encode_profiles(encoders.profile, tables.users, user_ids)
        events = encoders.encode_events(histories)
        if config.model.signals:
            times = events.get("time", np.zeros(len(histories.events)))
            is_latest = times >= np.quantile(times, 0.9)
            codes = events.get("features", np.empty((len(times), 0), np.int64))
            encoders = replace(
                encoders,
                actions=choose_actions(list(encoders.event), codes, is_latest, earlier),
                item_features=catalog.matched_features(),
            )
            events = encoders.encode_events(histories)

        def rows_at(ends: Indices, cutoffs: Times | None) -> Rows:
            users, moments = user_places[samples.users - 1], None
            if log.timing:
                moments = log.timing.read(cutoffs) if cutoffs else np.full(len(users), NO_MOMENT)
            items = item_places[samples.items - 1]
            return Rows(
                events=events,
                users=users,
                ends=ends,
                lengths=np.minimum(samples.earlier - (samples.ends - ends), encoders.max_history),
                items=items if config.model.has_signals else items * (items < catalog.items.size),
                profile=profiles[users],
                context=context,
                moments=moments,
                item_ids=item_ids,
            )

        context = np.empty((len(samples.users), 0), np.int64)
        if encoders.context:
            context = encode_rows(encoders.context, samples.context, "samples")
        rows = exact_rows = rows_at(samples.ends, samples.times)
        check_inputs(find_leaks(samples, exact_rows, histories, encoders), limits)
        if period and samples.times:
            starts = period_starts(samples.times, period, timing)
            rows = rows_at(histories.ends_before(histories.known_users(rows.users), starts), starts)
            _require_histories(rows)
        rates = usual_rates(tables, histories, rows, encoders)
        if samples.labels is not None:
            positives, negatives = (np.sum(samples.labels[:, 0] == value) for value in (1, 0))
            rates["positives"] = positives / (positives + negatives / config.training.negative_rate)
        encoders = replace(encoders, scored_every=period, unknown_rates=rates)
        data = cls(
            catalog,
            encoders,
            histories,
            samples,
            training,
            validation,
            rows,
            exact_rows,
            profiles,
            earlier_events,
            np.bincount(
                used_items.translation_to(catalog.items), item_counts, catalog.items.size
            ).astype(np.int64),
            _latest_event([histories.times, samples.times], earlier, clock),
            _weights(histories, config, training, validation),
            log.unseen is not None and not log.unseen[validation].all(),
        )
        if not config.model.has_signals:
            return data
        counted = data.counted_actions if config.model.signals else data.statistics_of(training[:1])
        one_row = Facts(rows[training[:1]], histories, counted, encoders)
        signals = choose_signals(one_row, data.is_split_by_time)
        return replace(data, encoders=replace(encoders, signals=signals))

    @property
    def is_split_by_time(self) -> bool:
        """Whether all that is held out is later than all that is not."""
        return self.samples.all_precede(self.training, self.validation)

    @property
    def fingerprints(self) -> list[int]:
        return event_fingerprints(self.histories)

    @cached_property
    def counted_actions(self) -> ItemStatistics:
        """Counters of every action and half-life at the end of the log, and no pairs of items."""
        counters, events, timing = None, self.rows.events, self.encoders.timing
        if timing:
            has_clock = timing.seconds_per_unit is not None
            counting = Counting.fit(events["time"], self.histories.owners, has_clock)
            log = counting.log(self.histories, events["time"], events.get("actions"))
            counters = Counters.count(counting, log, log.end(counting.period))
        return ItemStatistics.of_counters(counters, self.catalog.items, self.catalog.items.size)

    def by_weight(self, samples: Indices, rng: np.random.Generator) -> Indices:
        """As many samples, drawn in proportion to their weights if they have any."""
        if self.weights is None:
            return samples
        weights = self.weights[samples].astype(np.float64)
        return rng.choice(samples, len(samples), p=weights / weights.sum())

    def statistics(self) -> ItemStatistics:
        """Of the whole log: all that a run stores."""
        counted = self.statistics_of(np.arange(len(self.histories.events)))
        return replace(counted, together=count_together(self.histories, self.catalog.items.size))

    def statistics_of(self, events: Indices, counting: Counting | None = None) -> ItemStatistics:
        """Counted over the events at these positions."""
        return ItemStatistics.count(self.histories, self.catalog.items.size, events, counting)

    def fingerprint(self) -> str:
        """Changes with anything that training would see."""
        samples, digest = self.samples, hashlib.sha256()
        rows = self.rows
        arrays = [self.training, *rows.events.values(), rows.items, rows.profile, rows.context]
        arrays += [*self.catalog.codes, samples.users, samples.ends, samples.earlier]
        arrays += [*self.catalog.vectors.values()]
        arrays += [
            each for each in (samples.labels, rows.moments, self.weights) if each is not None
        ]
        for array in arrays:
            digest.update(np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()


def _learn_fields(
    log: Log,
    training: Indices,
    used_items: Vocabulary,
    item_counts: Indices,
    tables: Tables,
    sources: Sources,
    config: Config,
    earlier: Run | None,
) -> tuple[Catalog, Encoders]:
    histories, samples, learner = log.histories, log.samples, FieldLearner(config.features, earlier)
    if samples.labels is not None:
        require_steady_items(histories, sources.item_features_in_events)
    items = with_items_of_events(tables.items, histories, sources.item_features_in_events)
    fields = [learner.id_field(config.columns.item_id, used_items, item_counts)]
    fields += learner.keyed_fields(items, used_items, item_counts)

    user_counts = np.bincount(samples.users[training], minlength=samples.user_ids.size)
    profile = learner.keyed_fields(tables.users, samples.user_ids, user_counts)
    if config.features.user_id:
        profile.insert(0, learner.id_field(config.columns.user_id, samples.user_ids, user_counts))

    contexts = samples.context or pa.table({})
    context = learner.fields(contexts, np.bincount(training, minlength=len(samples.users)))
    of_events = pa.table({name: histories.extras[name] for name in sources.event_features})
    event = learner.fields(of_events, np.ones(len(histories.events), np.int64))
    learner.check([*fields, *profile, *context, *event], [*profile, *context, *event])

    if earlier:
        fields = grow_fields("item", earlier.catalog.fields, fields)
        profile = grow_fields("user", earlier.encoders.profile, profile)
        context = grow_fields("context", earlier.encoders.context, context)
        event = grow_fields("event", earlier.encoders.event, event)
    # A model with signals can score an item from its counts alone, so it also knows those that
    # occur only in what is held out.
    others = [
        ids.ids.filter(np.bincount(used, minlength=ids.size)[1:] >= config.features.min_count)
        for ids, used in [(histories.items, histories.events), (samples.item_ids, samples.items)]
        if config.model.has_signals
    ]
    catalog = Catalog.build(fields, items, earlier.catalog if earlier else None, others)
    labels = label_columns(sources.samples.schema, config) if sources.samples else []
    return catalog, Encoders(
        config.columns,
        config.model.max_history,
        catalog.items,
        profile,
        context,
        config.model.task,
        event,
        log.timing,
        labels=labels,
        reads_only_clicks=sources.has_only_clicks,
        basket_size=len(histories.events) / histories.baskets[-1] if histories.baskets[-1] else 1,
    )


def events_before(histories: Histories, samples: Samples, chosen: Indices) -> Indices:
    """The positions of the events before all of the chosen impressions."""
    if samples.labels is None:
        return np.empty(0, np.int64)
    if samples.times is None:
        return np.arange(len(histories.events))
    first = samples.times.take(chosen[[samples.times.floats()[chosen].argmin()]])
    ends = histories.ends_before(np.arange(histories.users.size), first)
    return np.flatnonzero(np.arange(len(histories.events)) < ends[histories.owners])


def _require_histories(rows: Rows) -> None:
    if not rows.lengths.any():
        raise DienError(
            "No sample's user has an event before the start of its period, so a job would know "
            "nothing of anybody. Give a shorter --scored-every, such as 1h, or 0 for exact."
        )


def _weights(histories: Histories, config: Config, *splits: Indices) -> Floats | None:
    if not config.training.target_weights:
        return None
    weights = target_weights(histories, config.training.target_weights)
    if not all(weights[split].any() for split in splits):
        raise DienError(
            "target_weights leaves no target to train or to validate on. Give fewer weights of 0."
        )
    return weights / weights.mean()


def _unseen_by(earlier: Run | None, samples: Samples, clock: Clock) -> Mask | None:
    """Which samples are later than all that an earlier run was trained on, if that can be told."""
    if earlier is None or earlier.latest_event is None or samples.times is None:
        return None
    with suppress(DienError):  # the two logs keep time in different ways
        return samples.times.after(clock.parse(earlier.latest_event, "the run's latest event"))
    return None


def _latest_event(tables: list[Times | None], earlier: Run | None, clock: Clock) -> str | None:
    """Over this run and the one that it starts from; None if any of their times is not known."""
    texts = [times and times.latest() for times in tables]
    texts += [earlier.latest_event] if earlier else []
    if None in texts:
        return None
    with suppress(DienError):
        return clock.read(pa.chunked_array([texts]), "the latest events").latest()
    return None


def _count_items(
    log: Log, training: Indices, earlier_events: Indices, config: ModelConfig
) -> tuple[Vocabulary, Indices]:
    """How often each item is a training target or, beside impressions, an event that one sees."""
    histories, samples, max_history = log.histories, log.samples, config.max_history
    items = Vocabulary.of(histories.items.ids, samples.item_ids.ids)
    used = samples.item_ids.translation_to(items)[samples.items[training]]
    if samples.labels is not None:
        ends, size = samples.ends[training], len(histories.events) + 1
        starts = ends - np.minimum(samples.earlier[training], max_history)
        # A window opens at its start and closes at its end. An event is used if any is open.
        opened, closed = np.bincount(starts, minlength=size), np.bincount(ends, minlength=size)
        is_used = (opened - closed).cumsum()[:-1] > 0
        is_used[earlier_events] |= config.signals  # such a model learns from their actions
        used = np.append(used, histories.items.translation_to(items)[histories.events[is_used]])
    return items, np.bincount(used, minlength=items.size)
