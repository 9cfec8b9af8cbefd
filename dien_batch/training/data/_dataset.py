"""From the user's tables to encoded samples, learning the vocabularies on the way."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.retrieval import ItemStatistics
from dien_batch.runs import Run
from dien_batch.tables import (
    HISTORY,
    NO_MOMENT,
    Catalog,
    Clock,
    Encoders,
    Floats,
    Histories,
    Indices,
    KeyedTable,
    Mask,
    Rows,
    Table,
    Times,
    Timing,
    Vocabulary,
    encode_profiles,
    encode_rows,
    group_starts,
    padded_histories,
    padding_problem,
)
from dien_batch.training.data._features import (
    FieldLearner,
    grow_fields,
    target_weights,
    with_items_of_events,
)
from dien_batch.training.data._samples import Samples, impression_columns, number_visits
from dien_batch.training.data._sources import Sources

_log = logging.getLogger(__name__)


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
    """One for each sample, whose item is the target."""
    counts: Indices
    """[items]: how often training sees each item, which is its popularity."""
    latest_event: str | None
    weights: Floats | None = None
    """[samples]: how much each counts as a target, about 1 on average, if the config says."""

    @classmethod
    def read(
        cls,
        sources: Sources,
        config: Config,
        clock: Clock,
        earlier: Run | None,
        until: Times | None = None,
    ) -> "Dataset":
        """With an `earlier` run, its vocabularies are kept and grown."""
        histories, samples = _read_samples(sources, config, clock, until)
        rng = np.random.default_rng(config.training.seed)
        unseen = _unseen_by(earlier, samples, clock) if config.model.next_item else None
        timing = Timing.fit(histories, clock) if config.model.time else None
        if earlier and config.model.time and earlier.config.model.time:
            timing = earlier.encoders.timing
        visits = number_visits(histories, timing) if config.model.next_item else None
        training, validation = samples.split_by_time(
            config.training.validation_size, rng, unseen, visits
        )
        learner = FieldLearner(config.features)

        used_items, item_counts = _count_items(
            histories, samples, training, config.model.max_history
        )
        items = _read_keyed(sources.items, "item_id", config)
        items = with_items_of_events(items, histories, sources.item_features_in_events)
        fields = [learner.id_field(config.columns.item_id, used_items, item_counts)]
        fields += learner.keyed_fields(items, used_items, item_counts)

        user_counts = np.bincount(samples.users[training], minlength=samples.user_ids.size)
        users = _read_keyed(sources.users, "user_id", config)
        profile = learner.keyed_fields(users, samples.user_ids, user_counts)
        if config.features.user_id:
            profile.insert(
                0, learner.id_field(config.columns.user_id, samples.user_ids, user_counts)
            )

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
        # A next-item model can recommend an item from its counts alone, so it also knows those
        # that occur only in held-out events.
        frequent = np.bincount(histories.events)[1:] >= config.features.min_count
        others = [histories.items.ids.filter(frequent)] if config.model.next_item else []
        catalog = Catalog.build(fields, items, earlier.catalog if earlier else None, others)
        histories = histories.indexed_by(catalog.items)
        encoders = Encoders(
            config.columns,
            config.model.max_history,
            catalog.items,
            profile,
            context,
            config.model.next_item,
            event,
            timing,
        )
        moments = None
        if timing:
            unknown = np.full(len(samples.users), NO_MOMENT)
            moments = timing.read(samples.times) if samples.times else unknown
        rows = Rows(
            events=encoders.encode_events(histories),
            users=samples.users,
            ends=samples.ends,
            lengths=np.minimum(samples.earlier, config.model.max_history),
            items=samples.item_ids.translation_to(catalog.items)[samples.items],
            profile=encode_profiles(profile, users, samples.user_ids)[samples.users],
            context=encode_rows(context, contexts, "samples")
            if context
            else np.empty((len(samples.users), 0), np.int64),
            moments=moments,
        )
        return cls(
            catalog,
            replace(encoders, unknown_rates=_unknown_rates(encoders, rows)),
            histories,
            samples,
            training,
            validation,
            rows,
            np.bincount(
                used_items.translation_to(catalog.items), item_counts, catalog.items.size
            ).astype(np.int64),
            _latest_event([histories.times, samples.times], earlier, clock),
            _weights(histories, config, training, validation),
        )

    def by_weight(self, samples: Indices, rng: np.random.Generator) -> Indices:
        """As many samples, drawn in proportion to their weights if they have any."""
        if self.weights is None:
            return samples
        weights = self.weights[samples].astype(np.float64)
        return rng.choice(samples, len(samples), p=weights / weights.sum())

    def statistics(self, with_held_out: bool) -> ItemStatistics:
        """Counted over all events, or over those that are training samples."""
        events = np.arange(len(self.histories.events)) if with_held_out else self.training
        return ItemStatistics.count(self.histories, self.catalog.items.size, events)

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


def _unknown_rates(encoders: Encoders, rows: Rows) -> dict[str, float]:
    """Counted as scoring counts them: by user, by row and by event."""
    events, firsts = rows.events["item"], group_starts(rows.users)
    counts = encoders.count_unknown(profile=rows.profile[firsts], context=rows.context)
    if encoders.event:
        counts |= encoders.count_unknown(event=rows.events["features"])
    counts[HISTORY] = int(np.count_nonzero(events >= encoders.items.size)), len(events)
    return {name: unknown / total for name, (unknown, total) in counts.items()}


def _read_keyed(source: Table | None, key: str, config: Config) -> KeyedTable | None:
    return KeyedTable.read(source.read(), config.columns, key, source.role) if source else None


def _read_samples(
    sources: Sources, config: Config, clock: Clock, until: Times | None
) -> tuple[Histories, Samples]:
    histories = Histories.read(sources.events.read(), sources.layout, clock, until)
    if until and len(histories.events) == 0:
        raise DienError("No row of the events table is before --until. Give a later time.")
    if sources.layout.in_lists:
        padded = padded_histories(histories, config.model.max_history, histories.items.size)
        if problem := padding_problem(padded, len(histories.users.ids)):
            raise DienError(f"Cannot train: {problem}.")
    if histories.skipped:
        _log.warning(f"Skipped {histories.skipped:,} events without a usable user, item or time.")
    if sources.samples is None:
        return histories, Samples.from_events(histories)
    time = impression_columns(sources.samples.schema, config.columns)[2]
    table = _before(until, sources.samples, time, clock)
    samples = Samples.from_impressions(table, histories, config.columns, clock)
    if not samples.earlier.any():
        raise DienError(
            "No sample has an earlier event of its user. Check that both tables spell user ids "
            "alike, and that their times overlap."
        )
    return histories, samples


def _before(until: Times | None, source: Table, time: str, clock: Clock) -> pa.Table:
    """The table without its rows at or after `until`. Those without a time stay, to be counted."""
    table = source.read()
    if until is None:
        return table
    times = clock.read(table[time], f"column {time!r} of the {source.role} table")
    earlier = times.before(until)
    if not earlier.any():
        raise DienError(f"No row of the {source.role} table is before --until. Give a later time.")
    return table.filter(earlier | times.values.is_null().to_numpy())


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
    histories: Histories, samples: Samples, training: Indices, max_history: int
) -> tuple[Vocabulary, Indices]:
    """How often each item is a training target or, beside impressions, an event that one sees."""
    items = Vocabulary.of(histories.items.ids, samples.item_ids.ids)
    used = samples.item_ids.translation_to(items)[samples.items[training]]
    if samples.labels is not None:
        ends, size = samples.ends[training], len(histories.events) + 1
        starts = ends - np.minimum(samples.earlier[training], max_history)
        # A window opens at its start and closes at its end. An event is used if any is open.
        opened, closed = np.bincount(starts, minlength=size), np.bincount(ends, minlength=size)
        open_windows = (opened - closed).cumsum()
        used = np.append(
            used, histories.items.translation_to(items)[histories.events[open_windows[:-1] > 0]]
        )
    return items, np.bincount(used, minlength=items.size)
