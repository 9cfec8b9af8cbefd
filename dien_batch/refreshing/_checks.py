"""Wrong counts would stay wrong, so `refresh` refuses a log that is not like the model's."""

import logging
from dataclasses import dataclass

import numpy as np

from dien_batch._config import DAY
from dien_batch._errors import DienError
from dien_batch.options import RefreshLimits
from dien_batch.replay import Counters, Log
from dien_batch.scoring import (
    Bundle,
    Counts,
    Measure,
    check_inputs,
    compare_log,
    count_log,
    count_mix,
    unknown_values,
)
from dien_batch.tables import (
    UNKNOWN,
    Catalog,
    Clock,
    Encoders,
    EventColumns,
    Histories,
    Timing,
    example_ids,
)


@dataclass(frozen=True)
class RefreshThresholds:
    """When `refresh` refuses a log, or warns about it."""

    min_events: int = 50  # to tell a fault from chance
    latest_items: int = 100  # `check_latest_items` reads back until it has this many items
    latest_users: int = 20  # and this many users, so that no single order decides
    few_new_items: int = 10  # so few may rightly all have feature values that are new
    min_pair_weight: float = 1e-5  # a co-occurrence that has decayed below this is dropped


THRESHOLDS = RefreshThresholds()
_OUTCOME = "Cannot refresh"
_log = logging.getLogger(__name__)


def check_log(
    encoders: Encoders,
    before: Counters,
    log: Log,
    sampled: Histories,
    layout: EventColumns,
    limits: RefreshLimits,
) -> None:
    """`log` has the latest events of all users, and `sampled` all the events of some users."""
    histories, measures, usual = log.histories, [], encoders.seen.unknown_rates
    count_log(counts := Counts(), encoders, histories, layout, sampled)
    if (skipped := histories.skipped) > THRESHOLDS.min_events:
        measures.append(Measure("skipped_events", skipped, skipped + len(histories.events)))
    is_new = log.times + log.recipe.resolution > before.last_counted
    if encoders.event and np.count_nonzero(is_new) >= THRESHOLDS.min_events:
        # Only what is counted: a few hours may rightly differ from training in, say, the device.
        actions = [encoders.event_columns[action.field] for action in encoders.spec.actions]
        label = encoders.label_of_events
        names = [label] if label else [*actions, *encoders.spec.recipe.target_weights]
        count_mix(counts, encoders, encoders.encode_events(histories)["features"][is_new], names)
        counts.users_with_events = len(np.unique(histories.owners[is_new]))
    measures += [*unknown_values(counts, usual), *compare_log(counts, usual)]
    check_inputs(measures, limits, _OUTCOME)

    events = log.events
    was_counted = events.item_ids.translation_to(before.items)[events.items] > 0
    if len(was_counted) >= THRESHOLDS.min_events and not was_counted.any():
        raise DienError(
            f"The events have the items {example_ids(events.item_ids.ids)}, and none that the "
            f"bundle has counted, such as {example_ids(before.items.ids)}. Spell ids as in "
            "training, and give the events from the bundle's last day on."
        )


def check_not_stalled(
    encoders: Encoders, timing: Timing, latest: float, as_of: float, limits: RefreshLimits
) -> None:
    """Refuse a log that ends long before --as-of: 30 days by default.

    For short-lived items it is a day or two periods, since older counts are of expired items.
    """
    recipe, limit = encoders.spec.recipe, None
    if encoders.seen.items_are_long_lived is False and timing.seconds_per_unit:
        limit = (max(DAY, 2 * encoders.spec.scored_every, recipe.silence) + recipe.resolution) / DAY
    dates = {"latest event": timing.show(latest), "--as-of": timing.show(as_of)}
    measure = Measure("stale", (as_of - latest) / recipe.day, 1, examples=dates, limit=limit)
    check_inputs([measure], limits, _OUTCOME)


def check_latest_items(encoders: Encoders, log: Log, as_of: float, limits: RefreshLimits) -> None:
    """Unless items are short-lived, some of the latest events' items must be known from training.

    A refresh makes any id known, so scoring would not notice that all ids are spelled anew.
    """
    events = log.events.between(-np.inf, as_of)
    if not (encoders.seen.items_are_long_lived and len(events.times)):
        return
    wanted = [
        (events.items, min(THRESHOLDS.latest_items, max(encoders.embedded_items // 2, 1))),
        (log.histories.owners[events.positions], THRESHOLDS.latest_users),
    ]
    back = max(np.sort(np.unique(x[::-1], return_index=True)[1])[:count][-1] for x, count in wanted)
    ids = events.item_ids.decode(np.unique(events.items[events.times >= events.times[-1 - back]]))
    items = encoders.items.encode(ids)
    new = ids.filter((items == UNKNOWN) | (items >= encoders.embedded_items))
    examples = {"those": example_ids(new), "the model's": example_ids(encoders.items.ids)}
    check_inputs([Measure("new_items", len(new), len(ids), examples=examples)], limits, _OUTCOME)


def check_new_items(new: Catalog) -> None:
    count, described = len(new.items.ids), int(new.is_described.sum())
    _log.info(
        f"{count:,} items of the items table are new, and {described:,} have a known feature."
    )
    if count > THRESHOLDS.few_new_items and not described:
        raise DienError(
            f"None of the {count:,} new items, such as {example_ids(new.items.ids)}, has a feature "
            "value that the model knows. Spell the values as in training, or leave --items out."
        )


def check_same_zone(bundle: Bundle, histories: Histories) -> None:
    """Times without a zone are read as they stand. Given one later, they would all move."""
    zone, latest = histories.times and histories.times.zone, bundle.manifest.latest_event
    trained = latest and Clock().parse(latest, "the bundle's latest event")
    if trained and not (trained.are_numbers or trained.zone) and zone not in (None, "UTC"):
        raise DienError(
            f"Training read times without a zone, and these are in {zone}, so some events would "
            "count twice or never. Give the times as in training, or train with --time-zone."
        )
