"""Bringing a bundle's counts and catalog up to a later time."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.manifests import Origin, SourceTable, Step
from dien_batch.options import ReadOptions, RefreshLimits, RefreshOptions, read_flags, with_keywords
from dien_batch.output import writing_model
from dien_batch.refreshing._checks import check_latest_items, check_log, check_not_stalled
from dien_batch.replay import Counters, Log, log_end
from dien_batch.retrieval import ItemStatistics, cooccurrence_reach
from dien_batch.scoring import Bundle, BundleManifest
from dien_batch.signals import ranks_cold_items
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    Encoders,
    EventColumns,
    Histories,
    Scratch,
    Table,
    Times,
    are_placeholders,
    canonical_ids,
    empty_table,
    may_be_sampled,
    open_given,
    open_table,
    plain_table,
    time_as_text,
)

_ENOUGH_EVENTS = 50  # to tell a fault from chance
_LEAST_PAIR = 1e-5
_log = logging.getLogger(__name__)


@with_keywords(RefreshOptions, ReadOptions, RefreshLimits)
def refresh(bundle: PathLike, output: PathLike, **flags: Any) -> int:
    """Write a copy of a bundle that knows later events and items, as `dien-batch refresh` does.

    Returns:
        How many events were added.
    """
    options = read_flags(RefreshOptions, flags)
    tables = open_table(options.events, "events"), open_given(options.items, "items")
    with writing_model(BundleManifest, Location.parse(output), options.overwrite, tables) as writer:
        refreshed, added = _refreshed(Location.parse(bundle), *tables, options, flags)
        writer.publish(refreshed.to_files())
    return added


def _refreshed(
    source: Location,
    table: Table,
    items: Table | None,
    options: RefreshOptions,
    flags: dict[str, Any],
) -> tuple[Bundle, int]:
    reading, limits = read_flags(ReadOptions, flags), read_flags(RefreshLimits, flags)
    model = Bundle.load(source)
    if not model.can_refresh:
        raise DienError(
            f"{source} has no counters to refresh. Train a model of the default preset, on events "
            "that have times, and export it."
        )
    columns = model.encoders.spec.columns.updated(reading.columns, "--column")
    if items:
        from dien_batch.refreshing._new_items import with_new_items  # only this needs onnx

        model = with_new_items(model, items, columns)
    encoders, retriever = model.encoders, model.retriever
    assert retriever
    timing = encoders.spec.timing
    assert timing
    statistics, before = retriever.statistics, retriever.statistics.counters
    assert before

    clock = encoders.spec.clock(reading.time_unit, reading.time_zone)
    layout = encoders.layout(table.schema, columns, table.role)
    as_of = (
        None if options.as_of is None else clock.parse(str(time_as_text(options.as_of)), "--as-of")
    )
    histories, sampled, first = _read_since(
        table.select(layout.names), layout, clock, encoders, before
    )
    log = Log.for_model(histories, encoders, Scratch())
    watermark = _watermark(encoders, before, log, as_of, limits)
    check_log(encoders, before, histories, sampled, layout, log, limits)
    _require_same_zone(model, histories)

    encoders = with_admitted_items(encoders, before, log, watermark)
    refreshed = _keeping_pairs(statistics.reindexed(encoders.items), log, watermark, first)
    retriever = retriever.with_statistics(refreshed, encoders)
    assert refreshed.counters
    check_latest_items(encoders, log, watermark, limits)
    added = refreshed.counters.events - before.events
    admitted = f"{encoders.items.size - statistics.catalog.size:,} items enter by their counts."
    if not ranks_cold_items(encoders):
        admitted = "To admit new items by their counts, train the model again."
    _log.info(f"Counted {added:,} more events, up to {timing.show(watermark)}. {admitted}")
    used = histories.times and histories.times.take(
        np.flatnonzero(log.known_at(log.times) <= watermark)
    )
    tables = {"events": SourceTable.of(table, used)}
    tables |= {"items": SourceTable.of(items)} if items else {}
    step = Step(command="refresh", made_from=Origin.of(source, model.manifest), tables=tables)
    manifest = model.manifest.model_copy(
        update={"provenance": model.manifest.provenance.then(step)}
    )
    return replace(model, manifest=manifest, encoders=encoders, retriever=retriever), added


def with_admitted_items(encoders: Encoders, counters: Counters, log: Log, as_of: float) -> Encoders:
    """With the items whose first event a refresh up to `as_of` counts, be it a late one."""
    if not ranks_cold_items(encoders):
        return encoders
    events = log.events.between(counters.last_closed, as_of)
    is_new = events.item_ids.translation_to(counters.items) == UNKNOWN
    is_admitted = is_new[events.items] | (events.times > counters.last_counted)
    ids = events.item_ids.decode(np.unique(events.items[is_admitted]))
    real = np.setdiff1d(np.arange(1, encoders.embedded_items), encoders.retired)
    return encoders.with_cold_items(ids.filter(~are_placeholders(ids, encoders.items.decode(real))))


def _keeping_pairs(
    statistics: ItemStatistics, log: Log, as_of: float, first: float
) -> ItemStatistics:
    """The statistics at `as_of`. A log that starts too late or ends too early to count the
    co-occurrence anew adds to the bundle's own, for the items that have new events.
    """
    refreshed, counters, recipe = statistics.at(log, as_of), statistics.counters, log.recipe
    assert counters
    since = as_of - cooccurrence_reach(recipe) + recipe.silence
    needed = max(since, counters.first.min() + recipe.day)
    is_whole = first <= needed and log.end >= counters.last_counted
    if statistics.cooccurrence is None or not recipe.pair_half_life or is_whole:
        return refreshed
    _log.info(
        f"Lists follow each user more closely if --events has the last "
        f"{cooccurrence_reach(recipe) / recipe.day:g} days or more, and not only the latest."
    )
    left = 2 ** ((counters.watermark - as_of) / recipe.pair_half_life)
    assert refreshed.counters
    assert refreshed.cooccurrence is not None
    old, new = (x.read(statistics.catalog.ids).latest for x in (counters, refreshed.counters))
    added = refreshed.cooccurrence * np.append(False, new > old)
    pairs = (statistics.cooccurrence * np.float32(left)).maximum(added)
    pairs.data[pairs.data < _LEAST_PAIR] = 0
    pairs.eliminate_zeros()
    return replace(refreshed, cooccurrence=pairs)


def _read_since(
    table: Table, layout: EventColumns, clock: Clock, encoders: Encoders, counters: Counters
) -> tuple[Histories, Histories, float]:
    """The events that a refresh can still need; all those of the users that training may have
    sampled; and the time from which the table has all events.

    Much older events, as of a wrong clock, do not make it a long log.
    """
    if layout.time is None:
        raise DienError("The events have no times to count them by. Give each its timestamp.")
    timing, recipe, older = encoders.spec.timing, encoders.spec.recipe, 0
    assert timing
    start = min(counters.open_since, counters.watermark - cooccurrence_reach(recipe))
    start, parts = (start // recipe.day - 1) * recipe.day, [plain_table(empty_table(table.schema))]

    def count_older(times: np.ndarray) -> int:
        return int(np.count_nonzero((times >= recipe.start) & (times < start)))

    sampled = [*parts]
    for batch in map(plain_table, table.batches()):
        users = canonical_ids(batch[layout.user], layout.user)
        sampled.append(batch.filter(may_be_sampled(encoders.seen.event_sample, users)))
        if not layout.in_lists:
            times = clock.read(batch[layout.time], layout.time_name)
            is_old = times.values.is_valid().to_numpy().copy()
            known = timing.read(replace(times, values=times.values.drop_null()))
            is_old[is_old] = known < start
            batch, older = batch.filter(~is_old), older + count_older(known)
        parts.append(batch)
    histories = Histories.read(pa.concat_tables(parts), layout, clock)
    assert histories.times
    known = timing.read(histories.times)
    first = known[known >= start].min(initial=np.inf)
    if counters.last_counted + recipe.day < first < np.inf:
        raise DienError(
            f"The bundle's last event is at {timing.show(counters.last_counted)}, and the "
            f"events only start at {timing.show(first)}, so any in between would never count. "
            "Give the events from that last one's day on, or the whole log."
        )
    first = -np.inf if older + count_older(known) > _ENOUGH_EVENTS else first
    return histories, Histories.read(pa.concat_tables(sampled), layout, clock), first


def _watermark(
    encoders: Encoders, counters: Counters, log: Log, as_of: Times | None, limits: RefreshLimits
) -> float:
    timing = encoders.spec.timing
    assert timing
    if as_of is None:
        times = np.append(counters.watermark, log.events.between(counters.watermark, np.inf).times)
        end = log_end(times, log.recipe.silence, counters.events + len(times))
        if strays := np.count_nonzero(times > end):
            _log.warning(
                f"Left out {strays:,} events that come long after all others, as those of a wrong "
                "clock do. If they are real, --as-of or a later refresh counts them."
            )
        return end
    watermark = float(timing.read(as_of)[0])
    if watermark < counters.watermark:
        raise DienError(
            f"The bundle has counted events up to {timing.show(counters.watermark)}, which is "
            "after --as-of, and counts cannot be taken back. Give a later time or an older bundle."
        )
    latest = log.events.between(-np.inf, watermark).times.max(initial=counters.last_counted)
    check_not_stalled(encoders, latest, watermark, limits)
    return watermark


def _require_same_zone(model: Bundle, histories: Histories) -> None:
    """Times without a zone are read as they stand. Given one later, they would all move."""
    zone, latest = histories.times and histories.times.zone, model.manifest.latest_event
    trained = latest and Clock().parse(latest, "the bundle's latest event")
    if trained and not (trained.are_numbers or trained.zone) and zone not in (None, "UTC"):
        raise DienError(
            f"Training read times without a zone, and these are in {zone}, so some events would "
            "count twice or never. Give the times as in training, or train with --time-zone."
        )
