"""Whether a backtest's model has seen the answers."""

import logging

import numpy as np

from dien_batch._errors import DienError
from dien_batch.evaluation.lists._past_and_future import PastAndFuture
from dien_batch.retrieval import Pairs
from dien_batch.tables import Clock, Times

_SUSPICIOUS_SHARE = 0.95
_log = logging.getLogger(__name__)


def trained_on_answers(
    flag: str, latest_event: str | None, as_of: Times | None, data: PastAndFuture, clock: Clock
) -> str | None:
    """A warning, if the model given as `flag` was trained on events later than the past."""
    unsure = f"Cannot tell whether {flag} was trained on the answers"
    times = data.histories.times
    if latest_event is None or times is None:
        lacking = "the histories have no times" if latest_event else "it records no latest event"
        _log.warning("%s: %s.", unsure, lacking)
        return None
    try:
        latest = clock.parse(latest_event, f"the latest event of {flag}")
        if as_of is not None:
            leaked, limit = not latest.before(as_of)[0], "which is not before --as-of"
            fix = "Train with --until set to that time."
        else:
            leaked, limit = bool(times.before(latest).all()), "later than any in the histories"
            fix = "Unless the truth is later still, train on the histories alone."
    except DienError as error:
        _log.warning("%s. %s", unsure, error)
        return None
    if not leaked:
        return None
    return f"{flag} was trained on events up to {latest_event}, {limit}. {fix}"


def histories_hold_answers(data: PastAndFuture) -> str | None:
    """A warning, if a table of truth was not taken out of the histories."""
    rows, _, items = data.query.latest_events(1)
    if len(rows) and np.mean(Pairs(rows, items).is_in(data.truth)) > _SUSPICIOUS_SHARE:
        return (
            "Nearly every user's latest event in the histories is in the truth too. "
            "Take the truth out of the histories, and out of training."
        )
    return None
