"""Reading the training tables, and checking that they fit together."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.options import TrainLimits
from dien_batch.replay import (
    Log,
    describe_recipe,
    fit_recipe,
    read_times,
    with_positives,
    without_stray_times,
)
from dien_batch.runs import Run
from dien_batch.scoring import Measure, check_inputs, skipped_events
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    Indices,
    KeyedTable,
    Scratch,
    ShardedHistories,
    Times,
    Timing,
    Vocabulary,
    chunks_of,
    example_ids,
    padded_histories,
    padding_problem,
    parts,
    readable,
    require_century,
    slices,
    tally,
)
from dien_batch.training.data._features import check_target_weights
from dien_batch.training.data._impressions import read_impressions
from dien_batch.training.data._samples import Samples, count_nulls
from dien_batch.training.data._sources import Sources

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tables:
    """What training learns from."""

    histories: ShardedHistories
    log: Log
    """The same events, with their recipe."""
    samples: Samples
    items: KeyedTable | None
    users: KeyedTable | None
    skipped: dict[str, float]
    """The shares of the rows that could not be used, as scoring calls them."""

    @classmethod
    def read(
        cls,
        sources: Sources,
        config: Config,
        clock: Clock,
        until: Times | None,
        limits: TrainLimits,
        scratch: Scratch,
        earlier: Run | None,
    ) -> "Tables":
        histories, of_events = _read_events(sources, config, clock, until, limits, scratch)
        # The pure network, and a model of impressions, take each event as a step of its own.
        has_baskets = config.model.has_signals and sources.samples is None
        histories = replace(histories, has_baskets=has_baskets)
        check_target_weights(histories, config.training.target_weights)
        histories = with_positives(histories, config.training.target_weights, scratch)
        log = _with_recipe(histories, config, clock, earlier)
        skipped = {"skipped_events": of_events}
        if sources.samples is None:
            samples = Samples.from_events(histories)
        else:
            samples, skipped["rejected"] = read_impressions(
                sources.samples, log, config, clock, until, limits
            )
        items, users = (
            KeyedTable.read(source.read(), config.columns, key, source.role) if source else None
            for source, key in [(sources.items, "item_id"), (sources.users, "user_id")]
        )
        tables = cls(histories, log, samples, items, users, skipped)
        check_inputs(tables._mismatches(), limits)
        # If the samples are their own log, it is simply one of visitors who each come once.
        if not (samples.labels is None or sources.samples_are_the_log or samples.earlier.any()):
            count = len(samples.users)
            check_inputs([Measure("no_earlier_event", count, count)], limits)
        return tables

    def _mismatches(self) -> Iterator[Measure]:
        histories, samples = self.histories, self.samples
        event_users = _Ids("the events' users", histories.users, histories.owners)
        event_items = _Ids("the events' items", histories.items, histories.events)
        users, items = event_users, event_items
        if samples.labels is not None:
            users = _Ids("the samples' users", samples.user_ids, samples.users)
            items = _Ids("the samples' items", samples.item_ids, samples.items)
            pairs = [("cold_samples", users, event_users)]
            # An items table shows by itself that both spell ids alike. On a news site, they may
            # rightly share no item.
            pairs += [] if self.items else [("samples_of_other_items", items, event_items)]
            for check, own, others in pairs:
                # A few clicks match few samples, but most of the clicks then find theirs.
                if others.missing_from(own, check).value > 0.5:
                    yield own.missing_from(others, check)
        if self.items:
            table = _Ids("the items table", *Vocabulary.encoding(self.items.ids))
            for side in dict.fromkeys([items, event_items]):
                yield side.missing_from(table, "items_without_row")
        if self.users:
            table = _Ids("the users table", *Vocabulary.encoding(self.users.ids))
            yield users.missing_from(table, "users_without_row")


@dataclass(frozen=True, eq=False)
class _Ids:
    """A column of ids, as indices into its vocabulary."""

    name: str
    vocabulary: Vocabulary
    rows: Indices

    def missing_from(self, other: "_Ids", check: str) -> Measure:
        """The rows whose id the other column lacks, and unmatched ids of both."""
        is_unknown = self.vocabulary.translation_to(other.vocabulary) == UNKNOWN
        missing = sum(int(is_unknown[part].sum()) for part in parts(self.rows))
        examples = {side.name: side._lacked_by(far) for side, far in [(self, other), (other, self)]}
        return Measure(check, missing, len(self.rows), self.name, examples)

    def _lacked_by(self, other: "_Ids") -> str:
        ids = self.vocabulary.ids
        lacked = ids.filter(other.vocabulary.encode(ids) == UNKNOWN)
        return example_ids(lacked if len(lacked) else ids)


def _read_events(
    sources: Sources,
    config: Config,
    clock: Clock,
    until: Times | None,
    limits: TrainLimits,
    scratch: Scratch,
) -> tuple[ShardedHistories, float]:
    """The events that count, and the share of the rows that could not be used."""
    cut, layout = None if config.training.ignore_time else until, sources.layout
    histories = without_stray_times(
        lambda end: ShardedHistories.of_table(sources.events, layout, clock, end, scratch),
        lambda histories: None if config.training.ignore_time else histories.times,
        cut,
        scratch,
    )
    source = sources.events.before(layout.time, clock, cut)
    measure = skipped_events(histories, source, layout)
    if cut and len(histories.events) == 0:
        raise DienError("No row of the events table is before --until. Give a later time.")
    if measure.count:
        keys = filter(None, (layout.user, layout.item, layout.time))
        nulls = count_nulls(chunks_of(source, layout), *keys)
        check_inputs([replace(measure, examples=nulls)], limits)
    if len(histories.events) == 0:
        raise DienError("The events table has no events. Check its path, and what writes it.")
    if layout.in_lists:
        padded = Counter[str]()
        for shard in histories.shards():
            padded += padded_histories(shard.own, config.model.max_history, histories.items.size)
        if problem := padding_problem(padded, len(histories.users.ids)):
            raise DienError(f"Cannot train: {problem}.")
    if histories.times and histories.times.are_numbers and not config.training.ignore_time:
        require_century(histories.times.values, histories.times.name)
    if config.training.ignore_time:
        histories = replace(histories, times=None)
    elif sources.samples and histories.times is None:
        raise DienError(
            "The histories are lists without times, so nothing tells what a sample may see. "
            "Add a list of timestamps or, if they are all earlier than the samples, --ignore-time."
        )
    return histories, measure.value


def _with_recipe(
    histories: ShardedHistories, config: Config, clock: Clock, earlier: Run | None
) -> Log:
    """A warm start inherits how the earlier run sees time and, for the same task, its recipe."""
    timing, inherited = Timing.fit(histories.sample(), clock), None
    if earlier and config.model.time and earlier.config.model.time:
        timing, own = earlier.encoders.spec.timing, earlier.encoders.spec.recipe
        is_alike = earlier.encoders.spec.task == config.model.task and earlier.encoders.spec.signals
        if is_alike and histories.times and own.scored_every is not None and own.half_lives:
            inherited = own
    times = read_times(histories.times, len(histories.events), timing, histories.scratch)
    recipe = fit_recipe(histories, times, timing, clock, config, inherited)
    log = Log(histories, times, timing, recipe, histories.scratch)
    _log.info(describe_recipe(recipe, log.has_clock))
    _name_capped_users(log)
    return log


def _name_capped_users(log: Log) -> None:
    histories = log.histories
    beyond = tally(
        parts(histories.owners), histories.users.size, map(log.is_capped, slices(len(log.times)))
    )
    if len(users := np.argsort(-beyond, kind="stable")[: min(np.count_nonzero(beyond), 3)]):
        ids, sizes = readable(histories.users.decode(users)).to_pylist(), np.diff(histories.starts)
        named = (f"{x!r} ({beyond[y]:,} of {sizes[y]:,})" for x, y in zip(ids, users, strict=True))
        _log.info(
            f"Events beyond that: {beyond.sum():,}. The users with most are {', '.join(named)}. "
            "To count more, raise daily_events and daily_repeats under [training]."
        )
