"""What everybody has done with an item lately, from its decayed counters."""

import numpy as np

from dien_batch.replay import Reading
from dien_batch.signals._facts import Facts, shared
from dien_batch.tables import NO_AS_OF, Floats, Indices, Rows, distinct_indices

_PRIOR_EVENTS = 10
_TREND_PRIOR = 1
_SHARE_SCALE = 10_000


def freshness(facts: Facts) -> np.ndarray:
    """1, to tell rows that have counters from those that go without; and how stale they are."""
    rows, (reading, _) = facts.rows, facts.reading
    staleness = as_of_or_latest(rows) - reading.watermarks
    return np.column_stack([np.ones(len(rows)), _log_age(facts, staleness)])


def as_of_or_latest(rows: Rows) -> np.ndarray:
    """[rows]: a row without an as-of time is at least as late as its user's latest event."""
    assert rows.as_of is not None
    moments = rows.as_of.copy()
    guessed = np.flatnonzero((moments == NO_AS_OF) & (rows.lengths > 0))
    moments[guessed] = np.nan_to_num(rows.events["time"][rows.ends[guessed] - 1], nan=NO_AS_OF)
    return moments


def item_events(facts: Facts) -> Floats:
    reading, places = facts.reading
    return np.log1p(reading.counts[..., 0])[places]


def item_recent_events(facts: Facts) -> Floats:
    """Under half-lives of up to a day. The longer ones would grow with the age of the log."""
    return item_events(facts)[:, :-3]


def item_shares(facts: Facts) -> Floats:
    """Of all events. Unlike the counts, these do not follow the traffic of the hour."""
    reading, places = facts.reading
    shares = reading.counts[..., 0] / (reading.totals[..., 0] + _PRIOR_EVENTS)
    return np.log1p(_SHARE_SCALE * shares)[places]


def item_rates(facts: Facts) -> Floats:
    """For each half-life and action, the item's rate against that of all items."""
    reading, places = facts.reading
    usual = (reading.totals[..., 1:] + 1) / (reading.totals[..., :1] + 2)
    rates = lifts(reading.counts[..., 1:], reading.counts[..., :1], usual, _PRIOR_EVENTS)
    return rates.reshape(len(rates), rates.shape[1] * rates.shape[2])[places]


def is_new(facts: Facts) -> np.ndarray:
    reading, places = of_known_items(facts)
    return np.isinf(reading.first)[places]


def trend(facts: Facts) -> Floats:
    """For each half-life, the item's events against those that its share of all time would give."""
    reading, places = of_known_items(facts)
    counts, totals = reading.counts[..., 0], reading.totals[..., 0]
    expected = counts[:, -1:] * totals[:, :-1] / totals[:, -1:]
    return np.log((counts[:, :-1] + _TREND_PRIOR) / (expected + _TREND_PRIOR))[places]


def launch(facts: Facts) -> Floats:
    """How lately the item had its first event, and its latest: 1 for just now, or not yet."""
    reading, places = of_known_items(facts)
    ages = reading.watermarks - np.column_stack([reading.first, reading.latest])
    half_lives = facts.encoders.spec.recipe.half_lives
    ages = np.where(np.isfinite(ages), ages, 0) / [half_lives[-1], half_lives[0]]
    return (1 / (1 + ages)).astype(np.float32)[places]


def item_ages(facts: Facts) -> np.ndarray:
    """Whether the item has any event, and the ages of its first and its latest."""
    reading, places = facts.reading
    has_events = np.isfinite(reading.first)
    ages = [
        _log_age(facts, reading.watermarks - times) for times in (reading.first, reading.latest)
    ]
    return (np.column_stack([has_events, *ages]) * has_events[:, None]).astype(np.float32)[places]


def lifts(hits: np.ndarray, events: np.ndarray, usual: np.ndarray, prior_events: float) -> Floats:
    """The log of a rate over the usual one. It is 0 without events, and grows with the evidence."""
    return np.log((hits / usual + prior_events) / (events + prior_events), dtype=np.float32)


@shared
def of_known_items(facts: Facts) -> tuple[Reading, Indices]:
    """As `Facts.reading`, for a model to which all unknown items are alike."""
    assert facts.statistics.counters
    items, places = distinct_indices(facts.known_items)
    return facts.statistics.counters.read(facts.encoders.items.decode(items)), places


def _log_age(facts: Facts, ages: np.ndarray) -> np.ndarray:
    """In quarters of an hour, and up to a week: beyond it, an age would only date the row."""
    day = facts.encoders.spec.recipe.day
    return np.log1p(ages.clip(0, 7 * day) / (day / 96))
