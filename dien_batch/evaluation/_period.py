"""How long a time the truth covers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dien_batch.tables import Times, Timing

_DAY = 86_400


def period_of(times: Times | None, timing: Timing | None) -> dict[str, Any] | None:
    """The `first` and `last` time, and the `days` between them if the times are a clock's."""
    if times is None or len(times.values) == 0:
        return None
    numbers = times.floats()
    unit = timing and timing.seconds_per_unit if times.are_numbers else 1
    return {
        "first": times.take(np.array([numbers.argmin()])).latest(),
        "last": times.latest(),
        "days": float(np.ptp(numbers)) * unit / _DAY if unit else None,
    }


def describe_period(period: Mapping[str, Any] | None) -> str:
    if period is None:
        return "The truth has no times."
    span, days = f"from {period['first']} to {period['last']}", period["days"]
    if days is None:
        return f"The truth runs {span}."
    length = f"{days:,.1f} days" if days >= 1 else f"{24 * days:.1f} hours"
    return f"The truth is {length} long, {span}."
