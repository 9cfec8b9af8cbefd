"""The step that drops rows by rules. Retrieval obeys the same rules, so that lists are full."""

from collections.abc import Callable

import numpy as np

from dien_batch.retrieval import Drops, Query
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import UNKNOWN, Rows


def _unavailable(cohort: Cohort, given: bool) -> Drops | None:
    if not (cohort.available and given):  # the job makes no such candidates
        return None
    return lambda users, items, ends: cohort.places_in_available(items) == UNKNOWN


def _seen(cohort: Cohort, given: bool) -> Drops | None:
    return cohort.histories.has_seen if cohort.options.exclude_seen else None


def _no_history(cohort: Cohort, given: bool) -> Drops | None:
    if not is_strict_audience(cohort, given):
        return None
    histories = cohort.histories
    return lambda users, items, ends: ends == histories.starts[histories.known_users(users)]


RULES: dict[str, Callable[[Cohort, bool], Drops | None]] = {
    "unavailable": _unavailable,
    "seen": _seen,
    "no_history": _no_history,
}
"""In their order, under the names of `DROPPED`. Each gives its test, or None if it does not apply;
`given` is whether the candidates are the user's own."""


def apply_rules(cohort: Cohort, batch: Batch) -> Batch:
    """Keep the rows that every rule allows. The first rule that drops a row counts it."""
    for name, drops in _tests(cohort, batch.given is not None).items():
        dropped = drops(batch.rows.users, batch.rows.items, batch.rows.ends)
        cohort.counts.dropped[name] += int(dropped.sum())
        batch = batch.take(np.flatnonzero(~dropped))
    return batch


def query_for(cohort: Cohort, rows: Rows) -> Query:
    """What to retrieve items with, for these rows' users and histories."""
    rules, exclude_seen = list(_tests(cohort, False).values()), cohort.options.exclude_seen
    return Query(
        cohort.histories, rows.users, rows.ends, cohort.eligible, exclude_seen, rules=rules
    )


def is_strict_audience(cohort: Cohort, given: bool) -> bool:
    """Whether `--top-users` leaves out unknown items, and users without history.

    Their scores say nothing about the pair, and may still be the highest. Only a click model's
    given rows stay, since each of those has a click rate of its own.
    """
    return bool(cohort.options.top_users) and ("lift" in cohort.encoders.outputs or not given)


def _tests(cohort: Cohort, given: bool) -> dict[str, Drops]:
    return {name: test for name, rule in RULES.items() if (test := rule(cohort, given))}
