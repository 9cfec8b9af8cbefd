"""Filling in a recipe, from the settings and one look at the log."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dien_batch._config import DAY, Config, Recipe
from dien_batch._errors import DienError
from dien_batch.replay._end import log_end, usual_pause
from dien_batch.replay._log import (
    SESSION_PAUSE,
    earlier_repeats,
    is_of_a_clock,
    number_user_days,
    read_times,
)
from dien_batch.tables import (
    Clock,
    Histories,
    Indices,
    Scratch,
    ShardedHistories,
    Times,
    Timing,
    group_starts,
    infer_resolutions,
    parts,
    positions_in_groups,
    seconds_per_unit,
    where,
)

_Read = TypeVar("_Read")
_HALF_LIVES = 5 / 1440, 20 / 1440, 90 / 1440, 6 / 24, 1, 7, 30  # in days: from 5 minutes
_DAYS_WITHOUT_A_CLOCK = 30  # such a log is taken to be so long
_LEAST_DAILY_EVENTS = 50
_USERS_ABOVE_HEAVY = 3  # at least, so that a few bots cannot set the caps of a small log
_LEAST_RETURNS, _LEAST_NIGHTLY_SHARE = 100, 0.01
_log = logging.getLogger(__name__)


def fit_recipe(
    histories: ShardedHistories,
    times: np.ndarray,
    timing: Timing | None,
    clock: Clock,
    config: Config,
    inherited: Recipe | None = None,
) -> Recipe:
    """What the config says comes first, then an `inherited` recipe, and then the log."""
    training, has_clock = config.training, is_of_a_clock(histories.times, timing)
    if training.period and not has_clock:
        raise DienError(
            "--scored-every needs times that are readings of a clock. State their unit with "
            "--time-unit, or give --scored-every 0."
        )
    recipe = inherited or _look_at(histories, times, timing, config)
    stated: dict[str, Any] = {
        "time_unit": clock.unit,
        "time_zone": clock.zone,
        "scored_every": training.period,
        **training.stated_caps,
    }
    stated = {key: value for key, value in stated.items() if value is not None}
    recipe = recipe.model_copy(update=stated | {"target_weights": training.target_weights})
    if config.model.task != "next_item":
        return recipe
    # Items go together for about as long as a list is shown, and a few hours' events are needed.
    half_life = max(2 * (recipe.scored_every or 0), recipe.day / 4)
    return recipe.model_copy(update={"pair_half_life": half_life})


def fit_caps(recipe: Recipe, users: Indices, items: Indices, times: np.ndarray) -> Recipe:
    """With caps that a heavy user stays within: one at the 99th percentile of the busiest days.

    The events are by user and time.
    """
    user_days, firsts = number_user_days(users, times, recipe.day), group_starts(users)
    above = min(max(len(firsts) // 100, _USERS_ABOVE_HEAVY), len(firsts) // 5)

    def heavy(ranks: Indices) -> int:
        return int(np.sort(np.maximum.reduceat(ranks, firsts))[-above - 1]) + 1

    events = max(2 * heavy(positions_in_groups(user_days)), _LEAST_DAILY_EVENTS)
    repeats = heavy(earlier_repeats(user_days, items))
    return recipe.model_copy(update={"daily_events": events, "daily_repeats": repeats})


def describe_recipe(recipe: Recipe, has_clock: bool) -> str:
    period = recipe.scored_every or 0
    schedule = f"every {period / 3600:g} hours" if has_clock else f"every {period:g} time steps"
    repeats = f", and {recipe.daily_repeats:,} with one item" if recipe.daily_repeats else ""
    return (
        f"The model is for a job that runs {schedule if period else 'before each event'}. If yours "
        f"differs, give --scored-every. Of one user's day, up to {recipe.daily_events:,} events "
        f"count{repeats}."
    )


def without_stray_times(
    read: Callable[[Times | None], _Read],
    times_of: Callable[[_Read], Times | None],
    until: Times | None,
    scratch: Scratch,
) -> _Read:
    """Read a table up to `until`. If it has times past the log's end, read it again up to those."""
    table = read(until)
    if (own := times_of(table)) is None or len(own.values) == 0:
        return table
    times = read_times(own, 0, None, scratch)
    in_order = scratch.sorted(parts(times))
    unit = seconds_per_unit(float(in_order[len(in_order) // 2])) if own.are_numbers else 1
    end = log_end(in_order, _silence(in_order, _day(in_order, bool(unit)) / (unit or 1)))
    if end == in_order[-1]:
        return table
    strays = own.take(np.concatenate(list(where(part > end for part in parts(times)))))
    first = strays.take(np.array([strays.floats().argmin()]))
    _log.warning(
        f"Left out {len(strays.values):,} rows from {first.latest()} on. They come long after all "
        f"others in {own.name}, as those of a wrong clock do."
    )
    return read(first)


def _look_at(
    histories: ShardedHistories, times: np.ndarray, timing: Timing | None, config: Config
) -> Recipe:
    has_clock, some = is_of_a_clock(histories.times, timing), histories.sample()
    in_order = histories.scratch.sorted(parts(times))
    day = _day(in_order, has_clock)
    some_times = read_times(some.times, len(some.events), timing, Scratch())
    user_days = number_user_days(some.owners, some_times, day)
    if not (histories.times and timing and config.model.has_signals):
        period = 0.0  # the pure network reads each sample's exact history
    elif config.model.task == "click":
        period = day
    else:
        is_daily = has_clock and config.model.time and _users_return(some, some_times, user_days)
        period = day * is_daily
    start = in_order[len(in_order) // 200]  # some times may be a placeholder, such as 1970
    recipe = Recipe(
        scored_every=period,
        resolution=float(np.median(infer_resolutions(some.times, some.owners))) / 1e9
        if some.times
        else 0,
        day=day,
        half_lives=tuple(day * days for days in _HALF_LIVES),
        start=start,
        daily_pace=len(times) / len(histories.users.ids) / max((in_order[-1] - start) / day, 1),
        silence=_silence(in_order, day),
    )
    return fit_caps(recipe, some.owners, some.events, some_times)


def _day(in_order: np.ndarray, has_clock: bool) -> float:
    span = in_order[len(in_order) * 95 // 100] - in_order[len(in_order) * 5 // 100]
    return DAY if has_clock else float(span or 1) / _DAYS_WITHOUT_A_CLOCK


def _silence(in_order: np.ndarray, day: float) -> float:
    """Twice a usual day's longest pause, and at least an hour. One outage does not change it."""
    return max(2 * usual_pause(in_order, day), day / 24)


def _users_return(histories: Histories, times: np.ndarray, user_days: Indices) -> bool:
    """Whether enough users start a session on a later day, to learn a nightly list from.

    If hardly any of a night's lists is used the next day, each is really for the user's next visit.
    """
    is_back = (np.diff(histories.owners) == 0) & (np.diff(user_days) > 0)
    if histories.positive is not None:
        is_back &= histories.positive[1:]
    returns = np.count_nonzero(is_back & (np.diff(times) > SESSION_PAUSE))
    first = times[histories.starts[1:-1]].clip(min=np.quantile(times, 0.01))
    lists = (times.max() // DAY - first // DAY).sum()
    return bool(returns >= max(_LEAST_RETURNS, _LEAST_NIGHTLY_SHARE * lists))
