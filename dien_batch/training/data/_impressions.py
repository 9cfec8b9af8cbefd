"""Reading a table of impressions of any size. It is sorted into shards on disk, as events are."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dien_batch._config import Config
from dien_batch._errors import DienError
from dien_batch.options import TrainLimits
from dien_batch.replay import Log, fit_caps, read_times, within_caps, without_stray_times
from dien_batch.scoring import Measure, check_inputs
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    EventColumns,
    Histories,
    Scratch,
    ShardedHistories,
    Table,
    Times,
    Vocabulary,
    canonical_ids,
    read_labels,
    require_column,
    shard_tables,
    slices,
    surely_before,
)
from dien_batch.training.data._kinds import is_listed
from dien_batch.training.data._samples import (
    Samples,
    count_nulls,
    impression_columns,
    label_columns,
)

_log = logging.getLogger(__name__)


def read_impressions(
    source: Table, log: Log, config: Config, clock: Clock, until: Times | None, limits: TrainLimits
) -> tuple[Samples, float]:
    """The samples, and the share of the rows that could not be used."""
    names, labels = impression_columns(source.schema, config), label_columns(source.schema, config)
    layout, scratch = EventColumns(source.role, names[0], names[1], None), log.scratch

    def read(end: Times | None) -> ShardedHistories:
        tables = shard_tables(source, layout, scratch)
        shards = (_read_shard(x.select(source.schema.names), config, clock, end) for x in tables)
        return ShardedHistories.join(shards, scratch)

    rows = without_stray_times(read, lambda each: each.times, until, scratch)
    if until and len(rows.events) == 0:
        raise DienError("No row of the samples table is before --until. Give a later time.")
    skipped = Measure("skipped_samples", rows.skipped, len(rows.events) + rows.skipped)
    if rows.skipped:
        nulls = count_nulls(source.batches(), *names[: len(names) - len(labels) + 1])
        check_inputs([replace(skipped, examples=nulls)], limits)
        _log.warning(
            f"Skipped {rows.skipped:,} samples without a usable user, item, time or label."
        )
    for name in labels:
        if len(rows.extras[name].unique().drop_null()) < 2:
            raise DienError(
                f"The samples need both labels, 0 and 1, in column {name!r}. "
                "To learn from clicks alone, leave --samples out."
            )
    rows = _within_caps(rows, log, config) if rows.times else rows
    return _as_samples(rows, labels, log.histories), skipped.value


def _read_shard(table: pa.Table, config: Config, clock: Clock, until: Times | None) -> Histories:
    """Impressions by user and time, with their labels and context as the `extras`."""
    names, times = impression_columns(table.schema, config), None
    if until or not config.training.ignore_time:
        time = require_column(table.schema, config.columns.timestamp, "timestamp", "samples")
        times = clock.read(table[time], f"column {time!r} of the samples table")
    if until and times:  # rows without a time stay, to be counted
        kept = np.flatnonzero(surely_before(times, until) | times.values.is_null().to_numpy())
        table, times = table.take(kept), times.take(kept)
    times = None if config.training.ignore_time else times

    labels = {x: read_labels(table[x], x) for x in label_columns(table.schema, config)}
    keys = {
        "user": canonical_ids(table[names[0]], names[0]),
        "time": times.values if times else np.zeros(len(table)),
        "item": canonical_ids(table[names[1]], names[1]),
        "label": next(iter(labels.values())),
        "row": np.arange(len(table)),
    }
    usable = pa.table(keys).drop_null()
    (user_ids, users), (item_ids, items) = (
        Vocabulary.encoding(usable[x]) for x in ("user", "item")
    )
    usable = usable.set_column(0, "user", [users]).set_column(2, "item", [items])
    usable = usable.combine_chunks().sort_by([(name, "ascending") for name in keys])
    others = table.drop_columns(names).column_names
    extras = labels | {x: table[x] for x in others if is_listed(x, config.features.context)}
    return Histories(
        user_ids,
        item_ids,
        usable["item"].to_numpy(),
        times and Times(times.name, usable["time"]),
        {name: column.take(usable["row"]) for name, column in extras.items()},
        np.append(UNKNOWN, np.bincount(users, minlength=1).cumsum()),
        skipped=len(table) - len(usable),
    )


def _within_caps(rows: ShardedHistories, log: Log, config: Config) -> ShardedHistories:
    """The caps that suit the events may be too tight for impressions, of which clicks are a few."""

    def columns(own: Histories) -> tuple[np.ndarray, ...]:
        return own.owners, own.events, read_times(own.times, 0, log.timing, Scratch())

    recipe = fit_caps(log.recipe, *columns(rows.sample()))
    recipe = recipe.model_copy(update=config.training.stated_caps)
    is_counted = rows.collect(lambda shard: within_caps(recipe, *columns(shard.own)))
    return rows if is_counted.all() else rows.where(is_counted)


def _as_samples(rows: ShardedHistories, labels: list[str], histories: Histories) -> Samples:
    """Each row is a target, and sees the user's events that are surely before its time."""
    in_histories = rows.users.translation_to(histories.users)

    def columns(part: slice) -> list[np.ndarray]:
        owners = in_histories[rows.owners[part]]
        ends = histories.starts[owners + 1]
        if rows.times:
            ends = histories.ends_before(owners, Times(rows.times.name, rows.times.values[part]))
        values = [rows.extras[name][part].cast(pa.float32()).to_numpy() for name in labels]
        return [ends, ends - histories.starts[owners], np.column_stack(values)]

    ends, earlier, values = rows.scratch.arrays(map(columns, slices(len(rows.events))))
    context = pa.table(rows.extras).drop_columns(labels)
    return Samples(
        rows.scratch,
        rows.users,
        rows.items,
        rows.owners,
        rows.events,
        ends,
        earlier,
        rows.times,
        values,
        context if context.num_columns else None,
    )
