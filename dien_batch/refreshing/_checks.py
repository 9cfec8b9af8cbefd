"""Wrong counts would stay wrong, so `refresh` refuses a log that is not the model's."""

from collections.abc import Iterator

import numpy as np

from dien_batch._config import DAY
from dien_batch._errors import DienError
from dien_batch.options import RefreshLimits
from dien_batch.replay import Counters, Log
from dien_batch.scoring import (
    Counts,
    Measure,
    check_inputs,
    compare_log,
    count_log,
    count_mix,
    unknown_values,
)
from dien_batch.tables import UNKNOWN, Encoders, EventColumns, Histories, example_ids

_ENOUGH_EVENTS = 50  # to tell a fault from chance
_LATEST_ITEMS, _LATEST_USERS = 100, 20
_OUTCOME = "Cannot refresh"


def check_log(
    encoders: Encoders,
    before: Counters,
    histories: Histories,
    sampled: Histories,
    layout: EventColumns,
    log: Log,
    limits: RefreshLimits,
) -> None:
    """`log` holds the `histories`, the latest events. `sampled` has all those of some users."""
    count_log(counts := Counts(), encoders, histories, layout, sampled)
    check_inputs(_measures(encoders, before, histories, counts, log), limits, _OUTCOME)
    events = log.events
    is_counted = events.item_ids.translation_to(before.items) != UNKNOWN
    if len(events.times) >= _ENOUGH_EVENTS and not is_counted[events.items].any():
        raise DienError(
            f"The events have the items {example_ids(events.item_ids.ids)}, and none that the "
            f"bundle has counted, such as {example_ids(before.items.ids)}. Spell ids as in "
            "training, and give the events from the bundle's last day on."
        )


def check_not_stalled(
    encoders: Encoders, latest: float, as_of: float, limits: RefreshLimits
) -> None:
    """Where items live for hours or days, counts that end two jobs early are of dead ones."""
    timing, recipe = encoders.spec.timing, encoders.spec.recipe
    assert timing
    limit = None
    if encoders.seen.items_last is False and timing.seconds_per_unit:
        limit = (max(DAY, 2 * encoders.spec.scored_every, recipe.silence) + recipe.resolution) / DAY
    dates = {"latest event": timing.show(latest), "--as-of": timing.show(as_of)}
    measure = Measure("stale", (as_of - latest) / recipe.day, 1, examples=dates, limit=limit)
    check_inputs([measure], limits, _OUTCOME)


def check_latest_items(encoders: Encoders, log: Log, as_of: float, limits: RefreshLimits) -> None:
    """A refresh makes any id known, so only here does it show that all have changed their spelling.

    In a steady catalog, some of the latest events' items are ones that training saw.
    """
    events = log.events.between(-np.inf, as_of)
    if not (encoders.seen.items_last and len(events.times)):
        return
    # As far back as it takes to have many items and users, so that no one order decides.
    wanted = [
        (events.items, min(_LATEST_ITEMS, max(encoders.embedded_items // 2, 1))),
        (log.histories.owners[events.positions], _LATEST_USERS),
    ]
    back = max(np.sort(np.unique(x[::-1], return_index=True)[1])[:count][-1] for x, count in wanted)
    ids = events.item_ids.decode(np.unique(events.items[events.times >= events.times[-1 - back]]))
    items = encoders.items.encode(ids)
    is_new = (items == UNKNOWN) | (items >= encoders.embedded_items)
    examples = {
        "those": example_ids(ids.filter(is_new)),
        "the model's": example_ids(encoders.items.ids),
    }
    measure = Measure("new_items", int(is_new.sum()), len(ids), examples=examples)
    check_inputs([measure], limits, _OUTCOME)


def _measures(
    encoders: Encoders, before: Counters, histories: Histories, counts: Counts, log: Log
) -> Iterator[Measure]:
    if histories.skipped > _ENOUGH_EVENTS:
        yield Measure(
            "skipped_events", histories.skipped, histories.skipped + len(histories.events)
        )
    is_new = log.times + log.recipe.resolution > before.last_counted
    if encoders.event and np.count_nonzero(is_new) >= _ENOUGH_EVENTS:
        # A few hours may rightly differ from training in any other feature, such as the device.
        actions = [encoders.event_columns[action.field] for action in encoders.spec.actions]
        label = encoders.label_of_events
        names = [label] if label else [*actions, *encoders.spec.recipe.target_weights]
        count_mix(counts, encoders, encoders.encode_events(histories)["features"][is_new], names)
        counts.users_with_events = len(np.unique(histories.owners[is_new]))
    yield from unknown_values(counts, encoders.seen.unknown_rates)
    yield from compare_log(counts, encoders.seen.unknown_rates)
