"""Reading the training tables. Events and samples are sorted by user into shards on disk."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.options import TrainLimits
from dien_batch.replay import (
    Log,
    describe_recipe,
    fit_caps,
    fit_recipe,
    read_times,
    with_positives,
    within_caps,
    without_stray_times,
)
from dien_batch.runs import Run
from dien_batch.scoring import Measure, check_inputs, skipped_events
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    EventColumns,
    Histories,
    KeyedTable,
    Scratch,
    ShardedHistories,
    Table,
    Times,
    Timing,
    Vocabulary,
    canonical_ids,
    chunks_of,
    padded_histories,
    padding_problem,
    parts,
    read_labels,
    readable,
    require_century,
    require_column,
    shard_tables,
    slices,
    surely_before,
    tally,
)
from dien_batch.training.data._features import check_target_weights
from dien_batch.training.data._kinds import is_listed
from dien_batch.training.data._samples import Samples
from dien_batch.training.data._sources import Sources, label_columns, sample_keys

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tables:
    """The training tables as they were read, before any vocabulary is learned."""

    sources: Sources
    histories: ShardedHistories
    log: Log
    """The same events, with the recipe that says which of them count."""
    samples: Samples
    items: KeyedTable | None
    users: KeyedTable | None
    skipped: dict[str, float]
    """The shares of unusable rows, under the names of scoring's checks."""


@dataclass(frozen=True)
class TableReader:
    """Reads the rows before `until`, and refuses a table with more bad rows than `limits` allow."""

    sources: Sources
    config: Config
    clock: Clock
    until: Times | None
    limits: TrainLimits
    scratch: Scratch

    def read(self, earlier: Run | None) -> Tables:
        sources, skipped = self.sources, dict[str, float]()
        histories, skipped["skipped_events"] = self._read_events()
        log = self._fit_recipe(histories, earlier)
        _log_capped_users(log)
        if sources.samples is None:
            samples = Samples.from_events(histories)
        else:
            labels = label_columns(sources.samples.schema, self.config)
            rows, skipped["rejected"] = self._read_impressions(sources.samples, labels)
            samples = Samples.from_impressions(self._within_caps(rows, log), labels, histories)
        items, users = (
            KeyedTable.read(x.read(), self.config.columns, key, x.role) if x else None
            for x, key in [(sources.items, "item_id"), (sources.users, "user_id")]
        )
        return Tables(sources, histories, log, samples, items, users, skipped)

    def _read_events(self) -> tuple[ShardedHistories, float]:
        """The events, and the share of the rows that could not be used."""
        config, table, layout = self.config, self.sources.events, self.sources.layout
        ignore_time, weights = config.training.ignore_time, config.training.target_weights
        until = None if ignore_time else self.until
        histories = without_stray_times(
            lambda end: ShardedHistories.of_table(table, layout, self.clock, end, self.scratch),
            lambda histories: None if ignore_time else histories.times,
            until,
            self.scratch,
        )
        table = table.before(layout.time, self.clock, until)
        skipped = skipped_events(histories, table, layout)
        if until and len(histories.events) == 0:
            raise DienError("No row of the events table is before --until. Give a later time.")
        keys = filter(None, (layout.user, layout.item, layout.time))
        self._check_skipped(skipped, chunks_of(table, layout), *keys)
        if len(histories.events) == 0:
            raise DienError("The events table has no events. Check its path, and what writes it.")
        if layout.in_lists:
            padded, size = Counter[str](), histories.items.size
            for shard in histories.shards():
                padded += padded_histories(shard.own, config.model.max_history, size)
            if problem := padding_problem(padded, len(histories.users.ids)):
                raise DienError(f"Cannot train: {problem}.")
        times = None if ignore_time else histories.times
        if times and times.are_numbers:
            require_century(times.values, times.name)
        if self.sources.samples and not (times or ignore_time):
            raise DienError(
                "The histories are lists without times, so nothing tells what a sample may see. "
                "Add a list of timestamps or, if they are all earlier than the samples, "
                "--ignore-time."
            )
        # Only the default next-item model takes events with equal times as one basket.
        has_baskets = config.model.has_signals and self.sources.samples is None
        histories = replace(histories, times=times, has_baskets=has_baskets)
        check_target_weights(histories, weights)
        return with_positives(histories, weights, self.scratch), skipped.value

    def _fit_recipe(self, histories: ShardedHistories, earlier: Run | None) -> Log:
        """A warm start inherits the earlier run's timing and, for the same task, its recipe."""
        model, inherited = self.config.model, None
        timing = Timing.fit(histories.sample(), self.clock)
        if earlier and model.time and earlier.config.model.time:
            spec = earlier.encoders.spec
            timing, is_alike = spec.timing, spec.task == model.task and spec.signals
            is_complete = spec.recipe.scored_every is not None and spec.recipe.half_lives
            inherited = spec.recipe if is_alike and is_complete and histories.times else None
        times = read_times(histories.times, len(histories.events), timing, self.scratch)
        recipe = fit_recipe(histories, times, timing, self.clock, self.config, inherited)
        log = Log(histories, times, timing, recipe, self.scratch)
        _log.info(describe_recipe(recipe, log.has_clock))
        return log

    def _read_impressions(self, table: Table, labels: list[str]) -> tuple[ShardedHistories, float]:
        """The rows, with labels and context as `extras`, and the share that could not be used."""
        keys = sample_keys(table.schema, self.config)
        layout = EventColumns(table.role, keys[0], keys[1], None)

        def read(end: Times | None) -> ShardedHistories:
            names, tables = table.schema.names, shard_tables(table, layout, self.scratch)
            shards = (self._sort_impressions(x.select(names), keys, labels, end) for x in tables)
            return ShardedHistories.join(shards, self.scratch)

        rows = without_stray_times(read, lambda each: each.times, self.until, self.scratch)
        if self.until and len(rows.events) == 0:
            raise DienError("No row of the samples table is before --until. Give a later time.")
        skipped = Measure("skipped_samples", rows.skipped, len(rows.events) + rows.skipped)
        self._check_skipped(skipped, table.batches(), *keys, labels[0])
        if count := rows.skipped:
            _log.warning(f"Skipped {count:,} samples without a usable user, item, time or label.")
        for name in labels:
            if len(rows.extras[name].unique().drop_null()) < 2:
                raise DienError(
                    f"The samples need both labels, 0 and 1, in column {name!r}. "
                    "To learn from clicks alone, leave --samples out."
                )
        return rows, skipped.value

    def _sort_impressions(
        self, table: pa.Table, keys: list[str], labels: list[str], until: Times | None
    ) -> Histories:
        """One shard's usable rows, by user, time, item and label."""
        config, times = self.config, None
        if until or not config.training.ignore_time:
            time = require_column(table.schema, config.columns.timestamp, "timestamp", "samples")
            times = self.clock.read(table[time], f"column {time!r} of the samples table")
        if until and times:  # rows without a time stay, so that they are counted as skipped
            kept = np.flatnonzero(surely_before(times, until) | times.values.is_null().to_numpy())
            table, times = table.take(kept), times.take(kept)
        times = None if config.training.ignore_time else times

        extras = {name: read_labels(table[name], name) for name in labels}
        others = table.drop_columns(keys + labels).column_names
        extras |= {x: table[x] for x in others if is_listed(x, config.features.context)}
        order = {
            "user": canonical_ids(table[keys[0]], keys[0]),
            "time": times.values if times else np.zeros(len(table)),
            "item": canonical_ids(table[keys[1]], keys[1]),
            "label": extras[labels[0]],
            "row": np.arange(len(table)),
        }
        usable = pa.table(order).drop_null()
        user_ids, users = Vocabulary.encoding(usable["user"])
        item_ids, items = Vocabulary.encoding(usable["item"])
        usable = usable.set_column(0, "user", [users]).set_column(2, "item", [items])
        usable = usable.combine_chunks().sort_by([(name, "ascending") for name in order])
        return Histories(
            user_ids,
            item_ids,
            usable["item"].to_numpy(),
            times and Times(times.name, usable["time"]),
            {name: column.take(usable["row"]) for name, column in extras.items()},
            np.append(UNKNOWN, np.bincount(users, minlength=1).cumsum()),
            skipped=len(table) - len(usable),
        )

    def _within_caps(self, rows: ShardedHistories, log: Log) -> ShardedHistories:
        """Impressions get their own daily caps, since a user has far more of them than clicks."""
        if rows.times is None:
            return rows

        def columns(some: Histories) -> tuple[np.ndarray, ...]:
            return some.owners, some.events, read_times(some.times, 0, log.timing, Scratch())

        recipe = fit_caps(log.recipe, *columns(rows.sample()))
        recipe = recipe.model_copy(update=self.config.training.stated_caps)
        is_counted = rows.collect(lambda shard: within_caps(recipe, *columns(shard.own)))
        return rows if is_counted.all() else rows.where(is_counted)

    def _check_skipped(self, skipped: Measure, batches: Iterable[pa.Table], *keys: str) -> None:
        """Refuse too many skipped rows, with a message that says which `keys` have nulls."""
        if skipped.count:
            nulls = Counter[str]()
            for batch in batches:
                nulls.update({x: batch[x].is_null(nan_is_null=True).to_numpy().sum() for x in keys})
            examples = {f"nulls in {key!r}": f"{count:,}" for key, count in nulls.items() if count}
            check_inputs([replace(skipped, examples=examples)], self.limits)


def _log_capped_users(log: Log) -> None:
    """Name the three users with the most events beyond the daily caps. They may be bots."""
    histories, is_capped = log.histories, map(log.is_capped, slices(len(log.times)))
    beyond = tally(parts(histories.owners), histories.users.size, is_capped)
    if len(users := np.argsort(-beyond, kind="stable")[: min(np.count_nonzero(beyond), 3)]):
        ids, sizes = readable(histories.users.decode(users)).to_pylist(), np.diff(histories.starts)
        named = (f"{x!r} ({beyond[y]:,} of {sizes[y]:,})" for x, y in zip(ids, users, strict=True))
        _log.info(
            f"Events beyond that: {beyond.sum():,}. The users with most are {', '.join(named)}. "
            "To count more, raise daily_events and daily_repeats under [training]."
        )
