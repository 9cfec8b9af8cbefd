"""Stretches of time: the one that the truth covers, and those between two jobs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dien_batch.tables import Times, Timing

_DAY = 86_400


def seconds_per_unit(times: Times, timing: Timing | None) -> float | None:
    """Of `times.floats()`. None if the times are no readings of a clock."""
    if not times.are_numbers:
        return 1
    return timing.seconds_per_unit if timing else None


def period_starts(times: Times, period: float, timing: Timing | None) -> Times:
    """Periods count from 1970, so a day starts at midnight: in UTC, if the times have a zone.

    For times that are no readings of a clock, the period is a plain number too.
    """
    if times.are_numbers:
        values, length = times.values.to_numpy(), period / (seconds_per_unit(times, timing) or 1)
        length = max(round(length), 1) if values.dtype.kind == "i" else length
        return Times(times.name, pa.chunked_array([values // length * length]))
    seconds = (times.floats() // period * period).astype(np.int64)
    return Times(times.name, pa.chunked_array([seconds], pa.timestamp("s", times.zone)))


def period_of(times: Times | None, timing: Timing | None) -> dict[str, Any] | None:
    """The `first` and `last` time, and the `days` between them if the times are a clock's."""
    if times is None or len(times.values) == 0:
        return None
    numbers, unit = times.floats(), seconds_per_unit(times, timing)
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
