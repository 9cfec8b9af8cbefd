"""Where a log ends. A device with a wrong clock writes *strays*: events long after all others."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dien_batch._config import DAY
from dien_batch.replay._log import read_times
from dien_batch.tables import Scratch, Times, parts, seconds_per_unit, where

_Table = TypeVar("_Table")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StrayRule:
    """When the last events of a log are taken to have wrong timestamps."""

    max_share: float = 0.05  # of all events. More than that are real traffic
    max_per_silence: int = 10  # traffic that is back after an outage soon comes faster than this
    events_before_pause: int = 10  # a pause is sudden if it is longer than these took together
    days_without_clock: int = 30  # a log whose times only give an order is taken to be this long


_RULE = StrayRule()


def log_end(times: np.ndarray, silence: float, total: int | None = None) -> float:
    """The latest of the sorted `times` that is not a stray.

    Strays follow a sudden pause that is longer than `silence`, and they are few for the time that
    they took to come. In a log that tapers off, no pause is sudden.

    Args:
        total: how many events the log has, if `times` are only its latest.
    """
    tail = times[-int(_RULE.max_share * (total or len(times))) - 1 :]
    is_long = (b - a > silence for a, b in zip(parts(tail[:-1]), parts(tail[1:]), strict=True))
    ends = np.concatenate(list(where(is_long)))  # the last event before each long pause
    earlier = times[(ends + len(times) - len(tail) - _RULE.events_before_pause).clip(min=0)]
    ends = ends[tail[ends + 1] - tail[ends] > tail[ends] - earlier]
    later_events = len(tail) - 1 - ends
    median_delay = tail[ends + (later_events + 1) // 2] - tail[ends]
    ends = ends[later_events <= _RULE.max_per_silence * median_delay / silence]
    return float(tail[ends[0] if len(ends) else -1])


def without_stray_times(
    read: Callable[[Times | None], _Table],
    times_of: Callable[[_Table], Times | None],
    until: Times | None,
    scratch: Scratch,
) -> _Table:
    """Read a table up to `until`. If it has strays, read it again up to the first of them."""
    table = read(until)
    if (column := times_of(table)) is None or len(column.values) == 0:
        return table
    times = read_times(column, 0, None, scratch)
    in_order = scratch.sorted(parts(times))
    unit = seconds_per_unit(float(in_order[len(in_order) // 2])) if column.are_numbers else 1
    end = log_end(in_order, fit_silence(in_order, day_length(in_order, bool(unit)) / (unit or 1)))
    if end == in_order[-1]:
        return table
    strays = column.take(np.concatenate(list(where(part > end for part in parts(times)))))
    _log.warning(
        f"Left out {len(strays.values):,} rows from {strays.earliest()} on. They come long after "
        f"all others in {column.name}, as those of a wrong clock do."
    )
    return read(strays.take(np.array([strays.floats().argmin()])))


def day_length(times: np.ndarray, has_clock: bool) -> float:
    """In seconds. Without a clock, a share of the span of the middle 90% of the sorted `times`."""
    span = times[len(times) * 95 // 100] - times[len(times) * 5 // 100]
    return DAY if has_clock else float(span or 1) / _RULE.days_without_clock


def fit_silence(times: np.ndarray, day: float) -> float:
    """Twice the median day's longest pause, so one outage does not change it. At least an hour."""
    return max(2 * float(np.median(_longest_pause_by_day(times, day))), day / 24)


def longest_pause(times: np.ndarray) -> float:
    """Between two of the sorted `times`, apart from any strays at either end."""
    return float(_longest_pause_by_day(times, np.inf).max())


def _longest_pause_by_day(times: np.ndarray, day: float) -> np.ndarray:
    strays = int(_RULE.max_share * len(times))
    times, longest = times[strays : len(times) - strays], dict[float, float]()
    for earlier, later in zip(parts(times[:-1]), parts(times[1:]), strict=True):
        days, firsts = np.unique(np.floor(earlier / day), return_index=True)
        pauses = np.maximum.reduceat(later - earlier, firsts)
        longest |= {x: max(y, longest.get(x, 0)) for x, y in zip(days, pauses, strict=True)}
    return np.array([*longest.values()] or [0])
