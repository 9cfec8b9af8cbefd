"""Signals of the item alone, mostly from its decayed counters.

A reading's `counts` are [items, half-lives, 1 + actions], where column 0 counts all events. Most
signals are computed once for each distinct item, and `[places]` then gives each row its item's.
"""

import numpy as np

from dien_batch.signals._facts import Facts
from dien_batch.tables import Floats, Mask

_PRIOR_EVENTS = 10  # it pulls a click model's shares and rates of few events toward the average


def popularity(facts: Facts) -> Floats:
    """The log of the item's share of all events."""
    return facts.statistics.log_shares[facts.known_items(), 0]


def is_trained(facts: Facts) -> Mask:
    """Whether the network has learned the item's id."""
    assert facts.statistics.is_trained is not None
    return facts.statistics.is_trained[facts.known_items()]


def is_described(facts: Facts) -> Mask:
    """Whether the network knows one of the item's features."""
    assert facts.statistics.is_described is not None
    return facts.statistics.is_described[facts.known_items()]


def has_events(facts: Facts) -> Mask:
    reading, places = facts.counters()
    return np.isfinite(reading.first)[places]


def decayed_counts(facts: Facts) -> Floats:
    """[rows, half-lives]: the item's events."""
    reading, places = facts.counters()
    return np.log1p(reading.counts[..., 0])[places]


def decayed_shares(facts: Facts) -> Floats:
    """[rows, half-lives]: the log of the item's share of all events."""
    reading, places = facts.counters()
    return np.log((reading.counts[..., 0] + 0.1) / (reading.totals[..., 0] + 1))[places]


def event_ages(facts: Facts) -> Floats:
    """[rows, 2]: the ages of the item's first and latest event at the watermark, or 0."""
    reading, places = facts.counters()
    ages = reading.watermarks - np.column_stack([reading.first, reading.latest])
    return _log_duration(facts, ages)[places]


def counts_distance(facts: Facts) -> Floats:
    """How far the counters' watermark is from the as-of time, or 0 if no time is known."""
    reading, _ = facts.counters()
    return _log_duration(facts, np.abs(facts.as_of_or_latest() - reading.watermarks))


def _log_duration(facts: Facts, durations: np.ndarray) -> Floats:
    """In units of the shortest half-life. An infinite duration is unknown, and gives 0."""
    known = np.where(np.isfinite(durations), durations, 0)
    return np.log1p(known / facts.encoders.spec.recipe.half_lives[0], dtype=np.float32)


# The signals of a click model


def freshness(facts: Facts) -> np.ndarray:
    """[rows, 2]: a 1, which marks the rows that have counters, and how old those counters are."""
    reading, _ = facts.counters()
    ages = facts.as_of_or_latest() - reading.watermarks
    return np.column_stack([np.ones(len(ages)), _log_age(facts, ages)])


def item_recent_events(facts: Facts) -> Floats:
    """The item's events at half-lives of up to a day. Longer ones would grow with the log's age."""
    return decayed_counts(facts)[:, :-3]


def item_shares(facts: Facts) -> Floats:
    """[rows, half-lives]: its share of all events, which does not move with the hour's traffic."""
    reading, places = facts.counters()
    shares = reading.counts[..., 0] / (reading.totals[..., 0] + _PRIOR_EVENTS)
    return np.log1p(10_000 * shares)[places]


def item_rates(facts: Facts) -> Floats:
    """[rows, half-lives * actions]: the item's rate of each action, against that of all items."""
    reading, places = facts.counters()
    overall = (reading.totals[..., 1:] + 1) / (reading.totals[..., :1] + 2)
    rates = lifts(reading.counts[..., 1:], reading.counts[..., :1], overall, _PRIOR_EVENTS)
    return rates.reshape(len(rates), rates.shape[1] * rates.shape[2])[places]


def item_ages(facts: Facts) -> np.ndarray:
    """[rows, 3]: a 1, and the ages of the item's first and latest event. All 0 if it has none."""
    reading, places = facts.counters()
    has_any = np.isfinite(reading.first)
    ages = [_log_age(facts, reading.watermarks - x) for x in (reading.first, reading.latest)]
    return (np.column_stack([has_any, *ages]) * has_any[:, None]).astype(np.float32)[places]


def lifts(hits: np.ndarray, events: np.ndarray, base_rate: np.ndarray, prior: float) -> Floats:
    """log(hits / events / base_rate), smoothed by `prior` events at the base rate."""
    return np.log((hits / base_rate + prior) / (events + prior), dtype=np.float32)


def _log_age(facts: Facts, ages: np.ndarray) -> np.ndarray:
    """In quarters of an hour, up to a week. A longer age would only reveal the row's date."""
    day = facts.encoders.spec.recipe.day
    return np.log1p(ages.clip(0, 7 * day) / (day / 96))
