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
from dien_batch.refreshing._checks import (
    THRESHOLDS,
    check_latest_items,
    check_log,
    check_not_stalled,
    check_same_zone,
)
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
    Timing,
    are_placeholders,
    canonical_ids,
    empty_table,
    may_be_sampled,
    open_optional,
    open_table,
    plain_table,
    time_as_text,
)

_log = logging.getLogger(__name__)


@with_keywords(RefreshOptions, ReadOptions, RefreshLimits)
def refresh(bundle: PathLike, output: PathLike, **flags: Any) -> int:
    """Write a copy of a bundle that knows later events and items, as `dien-batch refresh` does.

    Returns:
        How many events were added.
    """
    options = read_flags(RefreshOptions, flags)
    tables = open_table(options.events, "events"), open_optional(options.items, "items")
    with writing_model(BundleManifest, Location.parse(output), options.overwrite, tables) as writer:
        refreshed, added = _refreshed(Location.parse(bundle), *tables, flags)
        writer.publish(refreshed.to_files())
    return added


def _refreshed(
    source: Location, events: Table, items: Table | None, flags: dict[str, Any]
) -> tuple[Bundle, int]:
    reading, limits = read_flags(ReadOptions, flags), read_flags(RefreshLimits, flags)
    bundle = Bundle.load(source)
    columns = bundle.encoders.spec.columns.updated(reading.columns, "--column")
    if items and bundle.can_refresh:
        from dien_batch.refreshing._new_items import with_new_items  # only this needs onnx

        bundle = with_new_items(bundle, items, columns)
    encoders, retriever, timing = bundle.encoders, bundle.retriever, bundle.encoders.spec.timing
    if not (bundle.can_refresh and timing and retriever and (old := retriever.statistics.counters)):
        raise DienError(
            f"{source} has no counters to refresh. Train a model of the default preset, on events "
            "that have times, and export it."
        )

    clock = encoders.spec.clock(reading.time_unit, reading.time_zone)
    layout = encoders.layout(events.schema, columns, events.role)
    text = time_as_text(flags["as_of"])
    as_of = None if text is None else clock.parse(str(text), "--as-of")
    latest, sampled, whole_since = _read_latest(events, layout, clock, encoders, timing, old)
    log = Log.for_model(latest, encoders, Scratch())
    watermark = float(timing.read(as_of)[0]) if as_of else _end_of_log(log, old)
    if watermark < old.watermark:
        raise DienError(
            f"The bundle has counted events up to {timing.show(old.watermark)}, which is "
            "after --as-of, and counts cannot be taken back. Give a later time or an older bundle."
        )
    if as_of:
        last_event = log.events.between(-np.inf, watermark).times.max(initial=old.last_counted)
        check_not_stalled(encoders, timing, last_event, watermark, limits)
    check_log(encoders, old, log, sampled, layout, limits)
    check_same_zone(bundle, latest)
    encoders = with_admitted_items(encoders, old, log, watermark)
    check_latest_items(encoders, log, watermark, limits)

    statistics = retriever.statistics.reindexed(encoders.items)
    statistics = _advanced(statistics, log, watermark, whole_since)
    assert statistics.counters
    added = statistics.counters.events - old.events
    admitted = f"Added {encoders.items.size - bundle.encoders.items.size:,} items to the catalog."
    if not ranks_cold_items(encoders):
        admitted = "This model cannot rank new items by their counts. For that, train it again."
    _log.info(f"Counted {added:,} more events, up to {timing.show(watermark)}. {admitted}")

    used = latest.times and latest.times.take(np.flatnonzero(log.known_at(log.times) <= watermark))
    tables = {"events": SourceTable.of(events, used)}
    tables |= {"items": SourceTable.of(items)} if items else {}
    step = Step(command="refresh", made_from=Origin.of(source, bundle.manifest), tables=tables)
    provenance = bundle.manifest.provenance.then(step)
    manifest = bundle.manifest.model_copy(update={"provenance": provenance})
    retriever = retriever.with_statistics(statistics, encoders)
    return replace(bundle, manifest=manifest, encoders=encoders, retriever=retriever), added


def with_admitted_items(encoders: Encoders, counters: Counters, log: Log, as_of: float) -> Encoders:
    """Add the items of the new events up to `as_of` to the catalog, and those of late events."""
    if not ranks_cold_items(encoders):
        return encoders
    events = log.events.between(counters.last_closed, as_of)
    is_new = events.item_ids.translation_to(counters.items) == UNKNOWN
    is_admitted = is_new[events.items] | (events.times > counters.last_counted)
    ids = events.item_ids.decode(np.unique(events.items[is_admitted]))
    real = np.setdiff1d(np.arange(1, encoders.embedded_items), encoders.retired)
    return encoders.with_cold_items(ids.filter(~are_placeholders(ids, encoders.items.decode(real))))


def _advanced(
    statistics: ItemStatistics, log: Log, as_of: float, whole_since: float
) -> ItemStatistics:
    """The statistics at `as_of`. The counters are exact from the last counted event's day on.

    Co-occurrence is recounted from the last `cooccurrence_reach`. If the log does not cover that,
    it is estimated: each pair gets the larger of its decayed old weight and its new one.
    """
    refreshed, counters, recipe = statistics.at(log, as_of), statistics.counters, log.recipe
    assert counters
    reach = cooccurrence_reach(recipe)
    needed_since = max(as_of - reach + recipe.silence, counters.first.min() + recipe.day)
    is_covered = whole_since <= needed_since and log.end >= counters.last_counted
    if statistics.cooccurrence is None or not recipe.pair_half_life or is_covered:
        return refreshed
    _log.info(
        f"Lists follow each user more closely if --events has the last "
        f"{reach / recipe.day:g} days or more, and not only the latest."
    )
    assert refreshed.counters
    assert refreshed.cooccurrence is not None
    old, new = (x.read(statistics.catalog.ids).latest for x in (counters, refreshed.counters))
    added = refreshed.cooccurrence * np.append(False, new > old)  # of items with a new event
    left = np.float32(2 ** ((counters.watermark - as_of) / recipe.pair_half_life))
    pairs = (statistics.cooccurrence * left).maximum(added)
    pairs.data[pairs.data < THRESHOLDS.min_pair_weight] = 0
    pairs.eliminate_zeros()
    return replace(refreshed, cooccurrence=pairs)


def _read_latest(
    table: Table,
    layout: EventColumns,
    clock: Clock,
    encoders: Encoders,
    timing: Timing,
    counters: Counters,
) -> tuple[Histories, Histories, float]:
    """Stream the table, and keep only what a refresh needs.

    Returns:
        The events of the last days; all the events of the users in training's sample; and the time
        from which the table has all events. A few much older strays do not move that time.
    """
    if layout.time is None:
        raise DienError("The events have no times to count them by. Give each its timestamp.")
    table, recipe, older = table.select(layout.names), encoders.spec.recipe, 0
    start = min(counters.open_since, counters.watermark - cooccurrence_reach(recipe))
    start = (start // recipe.day - 1) * recipe.day

    def count_older(times: np.ndarray) -> int:
        return int(np.count_nonzero((times >= recipe.start) & (times < start)))

    latest, sampled = ([plain_table(empty_table(table.schema))] for _ in range(2))
    for batch in map(plain_table, table.batches()):
        users = canonical_ids(batch[layout.user], layout.user)
        sampled.append(batch.filter(may_be_sampled(encoders.seen.event_sample, users)))
        if not layout.in_lists:
            times = clock.read(batch[layout.time], layout.time_name)
            is_old = times.values.is_valid().to_numpy().copy()
            known = timing.read(replace(times, values=times.values.drop_null()))
            is_old[is_old] = known < start
            batch, older = batch.filter(~is_old), older + count_older(known)
        latest.append(batch)
    histories = Histories.read(pa.concat_tables(latest), layout, clock)
    assert histories.times
    known = timing.read(histories.times)
    first = known[known >= start].min(initial=np.inf)
    if counters.last_counted + recipe.day < first < np.inf:
        raise DienError(
            f"The bundle's last event is at {timing.show(counters.last_counted)}, and the "
            f"events only start at {timing.show(first)}, so any in between would never count. "
            "Give the events from that last one's day on, or the whole log."
        )
    whole_since = -np.inf if older + count_older(known) > THRESHOLDS.min_events else first
    return histories, Histories.read(pa.concat_tables(sampled), layout, clock), whole_since


def _end_of_log(log: Log, counters: Counters) -> float:
    """The watermark without --as-of. Strays are left for a later refresh."""
    times = np.append(counters.watermark, log.events.between(counters.watermark, np.inf).times)
    end = log_end(times, log.recipe.silence, counters.events + len(times))
    if strays := np.count_nonzero(times > end):
        _log.warning(
            f"Left out {strays:,} events that come long after all others, as those of a wrong "
            "clock do. If they are real, --as-of or a later refresh counts them."
        )
    return end
