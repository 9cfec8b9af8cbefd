"""The step that drops rows by rules. Retrieval obeys the same rules, so that lists are full."""

from collections.abc import Callable

import numpy as np

from dien_batch.retrieval import Drops, Query
from dien_batch.scoring.steps._batch import Batch
from dien_batch.scoring.steps._cohort import Cohort
from dien_batch.tables import Rows


def _unavailable(cohort: Cohort, given: bool) -> Drops | None:
    if not (cohort.available and given):  # generated candidates are always available
        return None
    return lambda users, items, ends: cohort.offers(users, items) == 0


def _other_users(cohort: Cohort, given: bool) -> Drops | None:
    named = cohort.named
    return None if named is None or not given else lambda users, items, ends: ~np.isin(users, named)


def _inactive(cohort: Cohort, given: bool) -> Drops | None:
    if not (cohort.options.active_since and given):
        return None
    return lambda users, items, ends: ~cohort.is_active(users, ends)


def _excluded(cohort: Cohort, given: bool) -> Drops | None:
    pairs = cohort.exclusions
    if pairs is None:
        return None
    return lambda users, items, ends: pairs.has(
        cohort.translate(cohort.users, users, pairs.users),
        cohort.translate(cohort.items, items, pairs.items),
    )


def _seen(cohort: Cohort, given: bool) -> Drops | None:
    return cohort.histories.has_seen if cohort.options.exclude_seen else None


def _not_seen(cohort: Cohort, given: bool) -> Drops | None:
    if not cohort.options.only_seen:
        return None
    return lambda users, items, ends: ~cohort.histories.has_seen(users, items, ends)


def _no_history(cohort: Cohort, given: bool) -> Drops | None:
    if not is_strict_audience(cohort, given):
        return None
    histories = cohort.histories
    return lambda users, items, ends: ends == histories.starts[histories.known_users(users)]


RULES: dict[str, Callable[[Cohort, bool], Drops | None]] = {
    "unavailable": _unavailable,
    "other_users": _other_users,
    "inactive": _inactive,
    "excluded": _excluded,
    "seen": _seen,
    "not_seen": _not_seen,
    "no_history": _no_history,
}
"""The rules in the order that they apply, under the names of `DROPPED`. Each is told whether the
candidates were given. It returns a test that is true for the rows to drop, or None if it is off."""


def apply_rules(cohort: Cohort, batch: Batch) -> Batch:
    """Keep the rows that every rule allows. The first rule that drops a row counts it."""
    for name, drops in _tests(cohort, batch.given is not None).items():
        dropped = drops(batch.rows.users, batch.rows.items, batch.rows.ends)
        cohort.counts.dropped[name] += int(dropped.sum())
        batch = batch.take(np.flatnonzero(~dropped)) if dropped.any() else batch
    return batch


def query_for(cohort: Cohort, rows: Rows) -> Query:
    """The retrieval query for these rows' users, who share one store."""
    options, stock = cohort.options, cohort.stock(rows.users)
    return Query(
        cohort.histories,
        rows.users,
        rows.ends,
        stock.eligible,
        options.exclude_seen,
        rules=list(_tests(cohort, False).values()),
        most_dropped=cohort.exclusions.most_of_one_user if cohort.exclusions else 0,
        only_seen=options.only_seen,
        boosts=stock.boosts,
    )


def is_strict_audience(cohort: Cohort, given: bool) -> bool:
    """Whether `--top-users` leaves out unknown items, and users without history.

    Their scores say nothing about the pair, and may still be the highest. The exception is a click
    model with given candidates, whose score is a click probability for any row.
    """
    return bool(cohort.options.top_users) and (
        cohort.encoders.spec.task == "next_item" or not given
    )


def _tests(cohort: Cohort, given: bool) -> dict[str, Drops]:
    return {name: test for name, rule in RULES.items() if (test := rule(cohort, given))}
