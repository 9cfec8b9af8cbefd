"""What a result must pass before it is published."""

import math
from collections.abc import Mapping
from typing import Any

from dien_batch._errors import DienError
from dien_batch.options import Limits, Options
from dien_batch.scoring.accounting._counts import Counts
from dien_batch.tables import HISTORY, padding_problem

_ENOUGH_VALUES = 20  # to tell a rate from chance


def check_counts(
    counts: Counts,
    options: Options,
    limits: Limits,
    in_training: Mapping[str, float],
    replaced: Mapping[str, Any] | None,
) -> None:
    """Refuse a result that lost rows, or that passes a limit.

    Args:
        replaced: the summary of the result that this one would replace, if there is one.
    """
    filtered = counts.rows_rejected + counts.rows_unavailable + counts.rows_seen
    accounted = filtered + counts.rows_over_cap + counts.rows_below_top_k + counts.rows_written
    if accounted != counts.rows_read:
        raise DienError(
            f"{counts.rows_read:,} rows were read but {accounted:,} are accounted for, so "
            "nothing was published. This is a fault in dien-batch; please report it."
        )
    if (
        counts.rows_unavailable
        and counts.rows_unavailable + counts.rows_rejected == counts.rows_read
    ):
        raise DienError(
            "Nothing was published: no candidate is in the available table. Check that it is "
            "today's, and that it spells item ids as the candidates do."
        )
    problems = {
        "rejected": f"of the rows were rejected ({', '.join(counts.rejected_by_reason)}). "
        "Check the candidates table",
        "cold_users": "of the users have no history. Check the histories table and any cut-off "
        "time, and that any candidates spell user ids as the histories do",
        "unknown_items": "of the rows have an item that the model does not know. Check the "
        "model, and that item ids are spelled as in training",
    }
    for name, rate in counts.rates().items():
        _check_rate(rate, getattr(limits, f"max_{name}"), name, problems[name])
    _check_histories(counts, limits)
    _check_fields(counts, limits, in_training)


def warnings_about(counts: Counts, in_training: Mapping[str, float]) -> list[str]:
    """For each unknown rate that is far above training's, for padding, and for no rows."""
    warnings = [] if counts.rows_read else ["There was no row to score. Check the input tables."]
    for name, rate in counts.unknown_rates().items():
        usual, total = in_training.get(name, 0), counts.values.get(name, counts.events)
        if total >= _ENOUGH_VALUES and rate > usual + 0.25 * (1 - usual):
            seen = f", against {usual:.0%} in training" if name in in_training else ""
            warnings.append(
                f"{rate:.0%} of the {_values_of(name)} are missing or unknown to the model{seen}. "
                "Check how they are spelled, or retrain."
            )
    if problem := padding_problem(counts.padded_users, counts.users_with_events):
        warnings.append(f"Scores may be wrong: {problem}.")
    return warnings


def _check_histories(counts: Counts, limits: Limits) -> None:
    rate, limit = counts.unknown_rates().get(HISTORY, 0), limits.max_unknown_events
    if limit is None and limits.max_unknown_items == 1:
        limit = 1
    if rate == 1 and limit is None:
        raise DienError(
            "Nothing was published: the model knows no item of the histories. Check that they "
            "spell item ids as in training, or accept it with --max-unknown-events 1."
        )
    problem = padding_problem(counts.padded_users, counts.users_with_events)
    if problem and limits.max_unknown_events != 1 and rate < 1:
        raise DienError(
            f"Nothing was published: {problem}. If it is a real item, accept it with "
            "--max-unknown-events 1."
        )
    problem = "of the events have an item that the model does not know. Check the ids, or retrain"
    _check_rate(rate, limit, "unknown_events", problem)


def _check_fields(counts: Counts, limits: Limits, in_training: Mapping[str, float]) -> None:
    rates, limit = counts.unknown_rates(), limits.max_unknown_values
    rates.pop(HISTORY, None)
    if limit is None and counts.users and counts.users_without_profile == counts.users:
        if limits.max_cold_users != 1:
            raise DienError(
                "Nothing was published: no user is in the users table. Check that it spells user "
                "ids as the candidates do, or accept it with --max-unknown-values 1."
            )
        rates = {name: rate for name, rate in rates.items() if not name.startswith("profile.")}
    for name, rate in rates.items():
        seen = f" ({in_training[name]:.0%} in training)" if name in in_training else ""
        problem = (
            f"of the {_values_of(name)} are missing or unknown to the model{seen}. "
            "Check that the column holds what it held in training"
        )
        _check_rate(rate, limit, "unknown_values", problem)


def _check_rate(rate: float, limit: float | None, name: str, problem: str) -> None:
    if rate == 1 if limit is None else rate > limit:
        flag = "--max-" + name.replace("_", "-")
        raise DienError(
            f"Nothing was published: {100 * rate:.4g}% {problem}, "
            f"or accept it with {flag} {math.ceil(rate * 1000) / 1000:g}."
        )


def _values_of(name: str) -> str:
    group, _, field = name.partition(".")
    return (
        "items of the histories" if name == HISTORY else f"values of the {group} feature {field!r}"
    )
