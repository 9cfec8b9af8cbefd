"""Reading the training tables, checking that they fit together, and leaving outliers out."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.options import TrainLimits
from dien_batch.retrieval import OutlierLimits, describe_outliers
from dien_batch.scoring import Measure, check_inputs
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    Histories,
    Indices,
    KeyedTable,
    Mask,
    Scratch,
    ShardedHistories,
    Table,
    Times,
    Vocabulary,
    chunks_of,
    example_ids,
    padded_histories,
    padding_problem,
    parts,
    require_century,
    require_column,
    shard_spans,
    shard_tables,
    surely_before,
    tally,
)
from dien_batch.training.data._samples import Samples, count_nulls
from dien_batch.training.data._sources import Sources

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tables:
    """What training learns from."""

    histories: ShardedHistories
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
    ) -> "Tables":
        histories, of_events = _read_events(sources, config, clock, until, limits, scratch)
        # The pure network, and a model of impressions, take each event as a step of its own.
        has_baskets = config.model.has_signals and sources.samples is None
        histories = replace(histories, has_baskets=has_baskets)
        skipped = {"skipped_events": of_events}
        if sources.samples is None:
            samples = Samples.from_events(histories)
        else:
            table = _before(until, sources.samples, config, clock)
            samples = Samples.from_impressions(table, histories, config, clock, limits)
            skipped["rejected"] = 1 - len(samples.users) / len(table)
            counted = _counted(samples.user_ids, samples.users, samples.items, scratch, "samples")
            samples = samples if counted is None else samples.where(counted)
        items, users = (
            KeyedTable.read(source.read(), config.columns, key, source.role) if source else None
            for source, key in [(sources.items, "item_id"), (sources.users, "user_id")]
        )
        tables = cls(histories, samples, items, users, skipped)
        check_inputs(tables._mismatches(), limits)
        if samples.labels is not None and not samples.earlier.any():
            raise DienError(
                "No sample has an earlier event of its user. Check that the events start before "
                "the samples do."
            )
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
    source = sources.events.before(layout.time, clock, cut)
    tables = shard_tables(source, layout, scratch)
    histories = ShardedHistories.join(
        (Histories.read(x, layout, clock, cut) for x in tables), scratch
    )
    skipped = histories.skipped
    if skipped and layout.in_lists:  # nulls are the right way to pad them
        lists = (batch[layout.item] for batch in chunks_of(source, layout))
        skipped = max(skipped - sum(pc.list_flatten(each).null_count for each in lists), 0)
    measure = Measure("skipped_events", skipped, skipped + len(histories.events))
    if cut and len(histories.events) == 0:
        raise DienError("No row of the events table is before --until. Give a later time.")
    if skipped:
        keys = filter(None, (layout.user, layout.item, layout.time))
        nulls = count_nulls(chunks_of(source, layout), *keys)
        check_inputs([replace(measure, examples=nulls)], limits)
        _log.warning(f"Skipped {skipped:,} events without a usable user, item or time.")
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
    counted = _counted(histories.users, histories.owners, histories.events, scratch, "events")
    return histories if counted is None else histories.only(counted), measure.value


def _counted(
    ids: Vocabulary, users: Indices, items: Indices, scratch: Scratch, rows: str
) -> Mask | None:
    """Which of the `rows`, events or samples, are not an outlier's. None if that is all."""
    starts = users.searchsorted(np.arange(ids.size + 1))
    spans = shard_spans(starts)
    limits = OutlierLimits.fit((users[span], items[span]) for span in spans)
    counted = scratch.array(limits.counted(users[span], items[span]) for span in spans)
    if counted.all():
        return None
    lost = tally((users[span][~counted[span]] for span in spans), ids.size)
    level = logging.WARNING if lost.sum() > 0.01 * len(users) else logging.INFO
    _log.log(level, describe_outliers(ids, np.diff(starts), lost, rows))
    return counted


def _before(until: Times | None, source: Table, config: Config, clock: Clock) -> pa.Table:
    """The table without its rows at or after `until`. Those without a time stay, to be counted."""
    table = source.read()
    if until is None:
        return table
    time = require_column(table.schema, config.columns.timestamp, "timestamp", source.role)
    times = clock.read(table[time], f"column {time!r} of the {source.role} table")
    earlier = surely_before(times, until)
    if not earlier.any():
        raise DienError(f"No row of the {source.role} table is before --until. Give a later time.")
    return table.filter(earlier | times.values.is_null().to_numpy())
