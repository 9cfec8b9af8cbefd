"""Is this the kind of log that the model was trained on? The job, `refresh` and the backtests ask.

A model that learned from clicks or purchases would take each impression or view for one. Three
things reveal such a log: a column of labels with zeros, events from training's time that training's
log did not have, and another mix of an event feature's values.

`count_log` and `count_mix` count those, and `compare_log` compares the counts with training's.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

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
    Vocabulary,
    compare_events,
    count_unclicked,
    example_ids,
    slices,
)

_FEW_VALUES = 50  # a feature with more, such as a page or a query, drifts from week to week
_LABEL_ODDS = 2.5  # if a label's odds rise by a larger factor, it is another kind of log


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
    if not encoders.label_of_events:  # otherwise the mix of the labels tells, however dense the log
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
        if field.size <= _FEW_VALUES:
            for code, count in enumerate(np.bincount(codes).tolist()):
                if count and code != UNKNOWN:
                    counts.event_values[_key(field, code)] += count
    for action in encoders.spec.actions:
        field = encoders.event[action.field]
        key, rate = _key(field, action.index), action.usual_rate
        if rate <= MIN_ACTION_RATE:  # the stored rate was clipped, and the true one may be lower
            rate = min(rate, encoders.seen.unknown_rates.get(key, rate))
        counts.latest_mix[key] = rate
        if field.size == 3:  # a binary feature has only one action, so add its other value
            counts.latest_mix[_key(field, 3 - action.index)] = 1 - rate


def event_mix(encoders: Encoders, features: Indices) -> dict[str, float]:
    """Each value's share of its feature's events, as training records it."""
    count_mix(counts := Counts(), encoders, features)
    mixes = _mixes(counts.event_values)
    return {f"{name}\t{x}": share for name, mix in mixes.items() for x, share in mix.items()}


def compare_log(counts: Counts, in_training: Mapping[str, float]) -> Iterator[Measure]:
    """One user's events are correlated, so a share of events counts as that share of the users."""
    for name, unclicked in counts.unclicked.items():
        yield Measure("unclicked", unclicked, counts.events, repr(name))
    if users := counts.overlap["users"]:
        share = counts.overlap["extra"] / counts.overlap["events"]
        yield Measure("extra_events", share * users, users)
    trained = _mixes(in_training)
    for name, now in _mixes(counts.event_values).items():
        if name in trained:
            yield _shift(counts, name, now, trained[name])


def _shift(counts: Counts, name: str, now: dict[str, float], trained: dict[str, float]) -> Measure:
    """The share of the events that must change for one feature to have training's mix.

    The mix may have drifted during training's time. So a value's share counts as unchanged anywhere
    between its share of training's whole log and its share of training's latest events.
    """
    changes, highest = {}, {}
    for value in sorted({*now, *trained}):
        overall, share = trained.get(value, 0), now.get(value, 0)
        latest = counts.latest_mix.get(f"{name}\t{value}", overall)
        lowest, highest[value] = sorted([overall, latest])
        changes[value] = share - min(max(share, lowest), highest[value])

    limit = CHECKS["event_shift"].limit
    if name == counts.label_of_events:  # from a click rate of 1%, even 5% is another log
        rate = highest[max(changes, key=changes.__getitem__)]  # of the value that rose most
        limit = min(limit, _LABEL_ODDS * rate / (_LABEL_ODDS * rate + 1 - rate) - rate)
    most_changed = sorted(changes, key=lambda value: -abs(changes[value]))[:3]
    examples = {
        label: ", ".join(f"{value} {100 * mix.get(value, 0):.3g}%" for value in most_changed)
        for label, mix in (("now", now), ("in training", trained))
    }
    shift, users = sum(map(abs, changes.values())) / 2, counts.users_with_events
    return Measure("event_shift", shift * users, users, repr(name), examples, limit=limit)


def _key(field: Field, code: int) -> str:
    """The feature's name, a tab and the value. Models store their mix under these keys."""
    return f"{field.spec.name}\t{_value_as_text(field.values, code)}"


@lru_cache(maxsize=1024)  # a `Scorer` would otherwise format each value again at every call
def _value_as_text(values: Vocabulary, code: int) -> str:
    ids = values.ids[code - 1 : code]
    return example_ids(ids) if len(ids) else f"bucket {code}"


def _mixes(amounts: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """For each feature, each value's share. Entries whose key is not a `_key` are ignored."""
    by_feature: dict[str, dict[str, float]] = defaultdict(dict)
    for key, amount in amounts.items():
        if "\t" in key:
            name, value = key.rsplit("\t", 1)
            by_feature[name][value] = amount
    totals = {name: sum(mix.values()) for name, mix in by_feature.items()}
    return {
        name: {value: amount / totals[name] for value, amount in mix.items()}
        for name, mix in by_feature.items()
    }
