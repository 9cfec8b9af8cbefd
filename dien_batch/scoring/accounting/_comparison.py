"""Is this the kind of log that the model was trained on? The job, `refresh` and the backtests ask.

`count_log` counts over every event, and counts of different users add up. `compare_log` holds the
sums against what training recorded.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from dien_batch.scoring.accounting._checks import CHECKS, Measure
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.tables import (
    MIN_ACTION_RATE,
    UNKNOWN,
    Encoders,
    EventColumns,
    Field,
    Histories,
    Indices,
    compare_events,
    count_unclicked,
    example_ids,
    slices,
)

_FEW_VALUES = 50  # a feature with more, such as a page or a query, drifts from week to week
_LABEL_ODDS = 2.5  # a click rate whose odds move further than this is that of another log


def count_log(
    counts: Counts,
    encoders: Encoders,
    histories: Histories,
    layout: EventColumns,
    whole: Histories | None = None,
) -> None:
    """Count the events that a model trained on clicks would wrongly take for clicks.

    Args:
        whole: all events of the users who `may_be_sampled`, if `histories` are only the latest.
    """
    counts.events, counts.users_with_events = len(histories.events), histories.users.size - 1
    for name in layout.must_be_clicked:
        column = histories.extras[name]
        counts.unclicked[name] = count_unclicked(column[part] for part in slices(len(column)))
    if not encoders.label_of_events:  # else the labels tell the kind, in a log of any density
        sample, timing = encoders.seen.event_sample, encoders.spec.timing
        found = compare_events(sample, whole or histories, timing, encoders.items)
        counts.overlap = Counter(dict(zip(("users", "events", "extra"), found, strict=True)))


def count_mix(
    counts: Counts, encoders: Encoders, features: Indices, names: Collection[str] | None = None
) -> None:
    """Count the values of the event features, or of those named. `features` is [events, fields]."""
    counts.label_of_events = encoders.label_of_events
    for field, codes in zip(encoders.event, features.T, strict=True):
        if names is not None and field.spec.name not in names:
            continue
        unknown = int(np.count_nonzero(codes == UNKNOWN))
        counts.add_values({f"event.{field.spec.name}": (unknown, len(codes))})
        for code, count in enumerate(np.bincount(codes) if field.size <= _FEW_VALUES else ()):
            if count and code != UNKNOWN:
                counts.event_values[_key(field, code)] += int(count)
    for action in encoders.spec.actions:
        field = encoders.event[action.field]
        key, rate = _key(field, action.index), action.usual_rate
        if rate <= MIN_ACTION_RATE:
            rate = min(rate, encoders.seen.unknown_rates.get(key, rate))
        counts.latest_mix[key] = rate
        if field.size == 3:  # of two values, only one is an action
            counts.latest_mix[_key(field, 3 - action.index)] = 1 - rate


def event_mix(encoders: Encoders, features: Indices) -> dict[str, float]:
    """The shares that training records."""
    count_mix(counts := Counts(), encoders, features)
    by_field = _shares_by_field(counts.event_values)
    return {f"{name}\t{x}": share for name, mix in by_field.items() for x, share in mix.items()}


def compare_log(counts: Counts, in_training: Mapping[str, float]) -> Iterator[Measure]:
    for name, unclicked in counts.unclicked.items():
        yield Measure("unclicked", unclicked, counts.events, repr(name))
    # One user's events are alike, so it is the number of users that rules out chance.
    if users := counts.overlap["users"]:
        share = counts.overlap["extra"] / counts.overlap["events"]
        yield Measure("extra_events", share * users, users)

    usual = _shares_by_field(in_training)
    for name, now in _shares_by_field(counts.event_values).items():
        if name in usual:
            yield _shift(counts, name, now, usual[name])


def _shift(counts: Counts, name: str, now: dict[str, float], usual: dict[str, float]) -> Measure:
    """The share of the events that must change for one feature to have training's mix."""
    # The mix may have changed during training's time. Any share between its whole log's and its
    # latest events' is usual.
    changes, highest = {}, {}
    for value in sorted({*now, *usual}):
        overall, share = usual.get(value, 0), now.get(value, 0)
        lowest, highest[value] = sorted(
            [overall, counts.latest_mix.get(f"{name}\t{value}", overall)]
        )
        changes[value] = share - min(max(share, lowest), highest[value])

    limit = CHECKS["event_shift"].limit
    if name == counts.label_of_events:
        risen = max(changes, key=changes.__getitem__)
        limit = min(limit, _usual_rise(highest[risen]))
    most = sorted(changes, key=lambda value: -abs(changes[value]))[:3]
    examples = {
        side: ", ".join(f"{value} {100 * mix.get(value, 0):.3g}%" for value in most)
        for side, mix in (("now", now), ("in training", usual))
    }
    shift, users = sum(map(abs, changes.values())) / 2, counts.users_with_events
    return Measure("event_shift", shift * users, users, repr(name), examples, limit=limit)


def _key(field: Field, code: int) -> str:
    ids = field.values.ids[code - 1 : code]
    return f"{field.spec.name}\t{example_ids(ids) if len(ids) else f'bucket {code}'}"


def _usual_rise(share: float) -> float:
    """How far a label's share may rise. From a click rate of 1%, even 5% is another log."""
    return _LABEL_ODDS * share / (_LABEL_ODDS * share + 1 - share) - share


def _shares_by_field(amounts: Mapping[str, float]) -> dict[str, dict[str, float]]:
    by_field: dict[str, dict[str, float]] = defaultdict(dict)
    for key, amount in amounts.items():
        name, is_value, value = key.rpartition("\t")
        if is_value:
            by_field[name][value] = amount
    return {
        name: {value: amount / sum(mix.values()) for value, amount in mix.items()}
        for name, mix in by_field.items()
    }
