"""Bringing a bundle's counters up to a later time, with no training."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch._errors import DienError
from dien_batch._storage import Location, PathLike
from dien_batch.options import ReadOptions, RefreshOptions, read_flags, with_keywords
from dien_batch.retrieval import CountedLog, Counters, Retriever
from dien_batch.scoring._job_tables import require_same_kind_of_log
from dien_batch.scoring.bundle._bundle import BundleManifest
from dien_batch.tables import (
    UNKNOWN,
    Clock,
    Encoders,
    EventColumns,
    Histories,
    Table,
    Times,
    example_ids,
    open_table,
    plain_table,
    time_as_text,
)

_LONGEST_SILENCE = 30  # in the counters' periods, which are days
_ENOUGH_EVENTS = 50  # to tell a fault from chance
_NEARLY_ALL = 0.9
_log = logging.getLogger(__name__)


@with_keywords(RefreshOptions, ReadOptions)
def refresh(bundle: PathLike, output: PathLike, **flags: Any) -> int:
    """Write a copy of a bundle that has counted later events, as `dien-batch refresh` does.

    Returns:
        How many events were added.
    """
    options, reading = read_flags(RefreshOptions, flags), read_flags(ReadOptions, flags)
    source, folder = Location.parse(bundle), Location.parse(output)
    BundleManifest.check_destination(folder, options.overwrite)
    manifest = BundleManifest.read(source)
    files = manifest.read_files(source)
    encoders = Encoders.from_files(files, manifest, manifest.columns, manifest.max_history)
    retriever = Retriever.from_files(files)
    counters = retriever and retriever.statistics.counters
    if not (retriever and counters and counters.days and encoders.timing and encoders.signals):
        raise DienError(
            f"{source} has no counters to refresh. Train a model of the default preset, on events "
            "that have times, and export it."
        )

    clock, table = Clock(reading.time_unit, reading.time_zone), open_table(options.events, "events")
    columns = encoders.columns.updated(reading.columns, "--column")
    layout = encoders.layout(table.schema, columns, table.role)
    require_same_kind_of_log(table, encoders, columns)
    as_of = (
        None if options.as_of is None else clock.parse(str(time_as_text(options.as_of)), "--as-of")
    )
    histories = _read_since(table.select(layout.names), layout, clock, encoders, counters)
    log = counted_log(encoders, counters, histories)
    watermark = _watermark(encoders, counters, log, as_of)
    _check(encoders, counters, histories, log)

    later = counters.refreshed(log, watermark)
    added = later.events - counters.events
    files |= retriever.refreshed(later, encoders.items).to_files()
    fields = {key: value for key, value in manifest if key not in ("format_version", "checksums")}
    BundleManifest.write(folder, files, {}, **fields)
    _log.info(f"Counted {added:,} more events, up to {encoders.timing.show(watermark)}.")
    return added


def counted_log(encoders: Encoders, counters: Counters, histories: Histories) -> CountedLog:
    """The histories as `Counters.refreshed` takes them."""
    events = encoders.encode_events(histories)
    return counters.counting.log(histories, events["time"], events.get("actions"))


def _read_since(
    table: Table, layout: EventColumns, clock: Clock, encoders: Encoders, counters: Counters
) -> Histories:
    """Holds only the events from the first open day on."""
    if layout.time is None:
        raise DienError("The events have no times to count them by. Give each its timestamp.")
    assert encoders.timing
    period, parts = counters.counting.period, [plain_table(table.schema.empty_table())]
    start = counters.open_since - counters.counting.tick
    has_older = False
    for batch in map(plain_table, table.batches()):
        if not layout.in_lists:
            times = clock.read(batch[layout.time], layout.time_name)
            is_old = times.values.is_valid().to_numpy().copy()
            is_old[is_old] = (
                encoders.timing.read(replace(times, values=times.values.drop_null())) < start
            )
            batch, has_older = batch.filter(~is_old), has_older or bool(is_old.any())
        parts.append(batch)
    histories = Histories.read(pa.concat_tables(parts), layout, clock)
    if histories.times and len(histories.events) and not has_older:
        first = float(encoders.timing.read(histories.times).min())
        if first - counters.last_counted > period:
            raise DienError(
                f"The bundle's last event is at {encoders.timing.show(counters.last_counted)}, and "
                f"the events only start at {encoders.timing.show(first)}, so any in between would "
                "never count. Give the events from that last one's day on, or the whole log."
            )
    return histories


def _watermark(
    encoders: Encoders, counters: Counters, log: CountedLog, as_of: Times | None
) -> float:
    timing, silence = encoders.timing, _LONGEST_SILENCE * counters.counting.period
    assert timing
    if as_of is None:
        return log.end_after(counters.watermark, counters.counting.period)
    watermark = float(timing.read(as_of)[0])
    if watermark < counters.watermark:
        raise DienError(
            f"The bundle has counted events up to {timing.show(counters.watermark)}, which is "
            "after --as-of, and counts cannot be taken back. Give a later time or an older bundle."
        )
    latest = log.times[log.times <= watermark].max(initial=counters.last_counted)
    if watermark - latest > silence:
        raise DienError(
            f"The events end at {timing.show(latest)}, over {_LONGEST_SILENCE} days before "
            "--as-of. Check both, or leave --as-of out."
        )
    return watermark


def _check(encoders: Encoders, counters: Counters, histories: Histories, log: CountedLog) -> None:
    """Counts that went wrong would stay wrong, so refuse a log that is plainly not the model's."""
    if histories.skipped > max(len(histories.events), _ENOUGH_EVENTS):
        raise DienError(
            f"{histories.skipped:,} events have no usable user, item or time, and only "
            f"{len(histories.events):,} recent ones have. Check the events table."
        )
    if len(log.times) < _ENOUGH_EVENTS:
        return
    is_counted = log.item_ids.translation_to(counters.items) != UNKNOWN
    if not is_counted[log.items].any():
        raise DienError(
            f"The events have the items {example_ids(log.item_ids.ids)}, and none that the bundle "
            f"has counted, such as {example_ids(counters.items.ids)}. Spell ids as in training, "
            "and give the events from the bundle's last day on."
        )
    codes = encoders.encode_events(histories).get("features")
    for number in {action.field for action in encoders.actions}:
        name = encoders.event[number].spec.name
        usual = encoders.unknown_rates.get(f"event.{name}", 0)
        assert codes is not None
        if (share := np.mean(codes[:, number] == UNKNOWN)) > (1 + usual) / 2:
            raise DienError(
                f"In {share:.0%} of the events, {name!r} is missing or unknown to the model. "
                "Spell its values as in training."
            )
        rates = [action.usual_rate for action in encoders.actions if action.field == number]
        if np.ptp(codes[:, number]) == 0 and max(*rates, 1 - sum(rates)) < _NEARLY_ALL:
            raise DienError(
                f"All the events have one value of {name!r}, and training's had several. Give "
                "every kind of event, and not only the clicks."
            )
