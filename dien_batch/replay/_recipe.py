"""Filling in a recipe, from the settings and one look at the log."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dien_batch._config import DAY, Config, Recipe
from dien_batch._errors import DienError
from dien_batch.replay._end import day_length, fit_silence
from dien_batch.replay._log import (
    SESSION_PAUSE,
    are_clock_times,
    earlier_repeats,
    number_user_days,
    read_times,
)
from dien_batch.tables import (
    Clock,
    Histories,
    Indices,
    Scratch,
    ShardedHistories,
    Timing,
    group_starts,
    infer_resolutions,
    parts,
    positions_in_groups,
)


@dataclass(frozen=True)
class RecipeRules:
    """How a recipe's defaults are chosen from the log."""

    # Of the counters, in days: from 5 minutes, for news, to a month, about 4 times apart.
    half_lives: tuple[float, ...] = (5 / 1440, 20 / 1440, 90 / 1440, 6 / 24, 1, 7, 30)
    min_daily_events: int = 50  # so that a quiet log does not cap an ordinary long session
    min_users_above_heavy: int = 3  # so that a few bots cannot set the caps of a small log
    min_returns: int = 100  # sessions on a later day. Fewer are too few to learn daily lists from
    min_lists_used: float = 0.01  # below this share, a list is really for the user's next session


_RULES = RecipeRules()


def fit_recipe(
    histories: ShardedHistories,
    times: np.ndarray,
    timing: Timing | None,
    clock: Clock,
    config: Config,
    inherited: Recipe | None = None,
) -> Recipe:
    """What the config says comes first, then an `inherited` recipe, and then the log."""
    training = config.training
    if training.period and not are_clock_times(histories.times, timing):
        raise DienError(
            "--scored-every needs times that are readings of a clock. State their unit with "
            "--time-unit, or give --scored-every 0."
        )
    recipe = inherited or _infer_recipe(histories, times, timing, config)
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
    # Co-occurrence matters for about as long as a list is shown, but needs a few hours' events.
    half_life = max(2 * (recipe.scored_every or 0), recipe.day / 4)
    return recipe.model_copy(update={"pair_half_life": half_life})


def fit_caps(recipe: Recipe, users: Indices, items: Indices, times: np.ndarray) -> Recipe:
    """Set the caps from a heavy user, whose busiest day is at the 99th percentile of all users'.

    Twice that user's events count in a day, and as many with one item as that user has.
    The events are sorted by user and time.
    """
    user_days, firsts = number_user_days(users, times, recipe.day), group_starts(users)
    above = min(max(len(firsts) // 100, _RULES.min_users_above_heavy), len(firsts) // 5)

    def heavy(ranks: Indices) -> int:
        return int(np.sort(np.maximum.reduceat(ranks, firsts))[-above - 1]) + 1

    events = max(2 * heavy(positions_in_groups(user_days)), _RULES.min_daily_events)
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


def _infer_recipe(
    histories: ShardedHistories, times: np.ndarray, timing: Timing | None, config: Config
) -> Recipe:
    has_clock, sample = are_clock_times(histories.times, timing), histories.sample()
    in_order = histories.scratch.sorted(parts(times))
    day = day_length(in_order, has_clock)
    sample_times = read_times(sample.times, len(sample.events), timing, Scratch())
    if not (histories.times and timing and config.model.has_signals):
        period = 0.0  # the pure network reads each sample's exact history
    elif config.model.task == "click":
        period = day
    else:
        period = day * (has_clock and config.model.time and _users_return(sample, sample_times))
    start = in_order[len(in_order) // 200]  # some times may be a placeholder, such as 1970
    resolutions = infer_resolutions(sample.times, sample.owners) if sample.times else 0
    recipe = Recipe(
        scored_every=period,
        resolution=float(np.median(resolutions)) / 1e9,
        day=day,
        half_lives=tuple(day * days for days in _RULES.half_lives),
        start=start,
        daily_pace=len(times) / len(histories.users.ids) / max((in_order[-1] - start) / day, 1),
        silence=fit_silence(in_order, day),
    )
    return fit_caps(recipe, sample.owners, sample.events, sample_times)


def _users_return(histories: Histories, times: np.ndarray) -> bool:
    """Whether enough users start a session on a later day, for a job that makes lists nightly."""
    is_back = (np.diff(histories.owners) == 0) & (np.diff(times // DAY) != 0)
    if histories.positive is not None:
        is_back &= histories.positive[1:]
    returns = np.count_nonzero(is_back & (np.diff(times) > SESSION_PAUSE))
    first = times[histories.starts[1:-1]].clip(min=np.quantile(times, 0.01))
    lists = (times.max() // DAY - first // DAY).sum()  # one for each night since a user's first
    return bool(returns >= max(_RULES.min_returns, _RULES.min_lists_used * lists))
