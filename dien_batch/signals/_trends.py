"""What a list's ranker knows of an item itself: its counts from minutes to all time."""

import numpy as np

from dien_batch.signals._facts import Facts
from dien_batch.signals._items import as_of_or_latest, of_known_items
from dien_batch.tables import Floats, Mask

_PRIOR_EVENTS = 0.1


def is_trained(facts: Facts) -> Mask:
    assert facts.statistics.is_trained is not None
    return facts.statistics.is_trained[facts.known_items]


def is_described(facts: Facts) -> Mask:
    assert facts.statistics.is_described is not None
    return facts.statistics.is_described[facts.known_items]


def has_events(facts: Facts) -> Mask:
    reading, places = of_known_items(facts)
    return np.isfinite(reading.first)[places]


def decayed_counts(facts: Facts) -> Floats:
    reading, places = of_known_items(facts)
    return np.log1p(reading.counts[..., 0])[places]


def decayed_shares(facts: Facts) -> Floats:
    """The log of the item's share of all events, for each half-life."""
    reading, places = of_known_items(facts)
    return np.log((reading.counts[..., 0] + _PRIOR_EVENTS) / (reading.totals[..., 0] + 1))[places]


def event_ages(facts: Facts) -> Floats:
    """Of the item's first event and of its latest, at the watermark. 0 if it has none."""
    reading, places = of_known_items(facts)
    ages = reading.watermarks - np.column_stack([reading.first, reading.latest])
    return _log_duration(facts, np.where(np.isfinite(ages), ages, 0))[places]


def counts_distance(facts: Facts) -> Floats:
    """How far the watermark is from the as-of time, or without one from the user's latest event."""
    distances = np.abs(as_of_or_latest(facts.rows) - of_known_items(facts)[0].watermarks)
    return _log_duration(facts, np.where(np.isfinite(distances), distances, 0))


def _log_duration(facts: Facts, durations: np.ndarray) -> Floats:
    return np.log1p(durations / facts.encoders.spec.recipe.half_lives[0], dtype=np.float32)
