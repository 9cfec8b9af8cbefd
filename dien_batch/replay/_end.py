"""Where a log ends. A device with a wrong clock writes events long after all the others."""

import numpy as np

from dien_batch.tables import parts, where

_MOST_STRAYS = 0.05  # of all events
_STRAYS_FOR_EACH_SILENCE = 10
_EVENTS_BEFORE_PAUSE = 10  # a pause is sudden if it lasts longer than these took together


def log_end(times: np.ndarray, silence: float, total: int | None = None) -> float:
    """The latest of the sorted `times` that is not a stray.

    Strays follow a sudden pause that is longer than `silence`, and they are few for the time that
    they took to come. Traffic that is back after an outage soon outnumbers that allowance, and in
    a log that tapers off no pause is sudden.

    Args:
        total: how many events the log has, if `times` are only its latest.
    """
    tail = times[-int(_MOST_STRAYS * (total or len(times))) - 1 :]
    pauses = (b - a > silence for a, b in zip(parts(tail[:-1]), parts(tail[1:]), strict=True))
    lasts = np.concatenate(list(where(pauses)))
    earlier = times[(lasts + len(times) - len(tail) - _EVENTS_BEFORE_PAUSE).clip(min=0)]
    lasts = lasts[tail[lasts + 1] - tail[lasts] > tail[lasts] - earlier]
    later = len(tail) - 1 - lasts
    typical_lead = tail[lasts + (later + 1) // 2] - tail[lasts]
    ends = lasts[later <= _STRAYS_FOR_EACH_SILENCE * typical_lead / silence]
    return float(tail[ends[0] if len(ends) else -1])


def longest_pause(times: np.ndarray) -> float:
    """Between two of the sorted `times`, apart from any strays at either end."""
    return float(_daily_pauses(times, np.inf).max())


def usual_pause(times: np.ndarray, day: float) -> float:
    """The median of each day's longest."""
    return float(np.median(_daily_pauses(times, day)))


def _daily_pauses(times: np.ndarray, day: float) -> np.ndarray:
    strays = int(_MOST_STRAYS * len(times))
    times, longest = times[strays : len(times) - strays], dict[float, float]()
    for earlier, later in zip(parts(times[:-1]), parts(times[1:]), strict=True):
        days, firsts = np.unique(np.floor(earlier / day), return_index=True)
        pauses = np.maximum.reduceat(later - earlier, firsts)
        longest |= {x: max(y, longest.get(x, 0)) for x, y in zip(days, pauses, strict=True)}
    return np.array([*longest.values()] or [0])
