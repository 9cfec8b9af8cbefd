"""The daily caps keep a bot from outweighing the other users, and heavy users still count."""

import numpy as np
import pytest

from dien_batch._config import DAY, Recipe
from dien_batch.replay import fit_caps, within_caps


def counted_events(users, items, days=1):
    """Each user's events are spread evenly over so many days."""
    sizes = np.bincount(users)
    times = (np.arange(len(users)) - (sizes.cumsum() - sizes)[users]) / sizes[users] * days * DAY
    return within_caps(fit_caps(Recipe(), users, items, times), users, items, times)


def log_of(sizes, rng, items=500):
    users = np.repeat(np.arange(len(sizes)), sizes)
    return users, rng.zipf(1.1, len(users)) % items


@pytest.mark.parametrize("seed", range(5))
def test_a_long_tail_of_heavy_users_counts_nearly_in_full(seed):
    rng = np.random.default_rng(seed)
    users, items = log_of(np.ceil(rng.lognormal(2, 1.3, 3000)).astype(int), rng)
    assert counted_events(users, items, days=10).mean() > 0.98


@pytest.mark.parametrize("bots", [1, 3])
@pytest.mark.parametrize("bot_items", [1, 20, 5000])
def test_bots_with_half_of_all_events_weigh_no_more_than_keen_users(bots, bot_items):
    rng = np.random.default_rng(0)
    users, items = log_of([*rng.integers(5, 30, 600), *[10_000 // bots] * bots], rng)
    is_bot = users >= 600
    items[is_bot] = rng.integers(bot_items, size=is_bot.sum())
    counted = counted_events(users, items)
    assert counted[~is_bot].mean() > 0.998
    weights = np.bincount(users, counted)
    assert 0 < weights[600:].max() <= 2 * weights[:600].max()


def test_a_modest_bot_cannot_make_one_item_the_most_popular():
    users, items = np.divmod(np.arange(240), 8)
    users, items = np.append(users, [30] * 90), np.append(items, [77] * 90)
    assert np.flatnonzero(counted_events(users, items)[240:]).tolist() == [0]


def test_a_keen_listener_keeps_their_plays():
    """They play as much in a day as the others do, but on every day of a year."""
    rng = np.random.default_rng(0)
    users, days = np.divmod(np.arange(300 * 365), 365)
    listens = (rng.random(len(users)) < 0.01) | (users == 0)
    plays = rng.integers(5, 60, listens.sum())
    users, times = users[listens].repeat(plays), days[listens].repeat(plays) * DAY
    items = rng.integers(40, size=len(users))
    counted = within_caps(fit_caps(Recipe(), users, items, times), users, items, times)
    assert np.mean(users == 0) > 0.2
    assert counted[users == 0].mean() > 0.99


def test_no_later_event_and_no_other_day_changes_whether_an_event_counts():
    rng, recipe = np.random.default_rng(0), Recipe(daily_events=6, daily_repeats=2)
    users, times = np.divmod(np.sort(rng.integers(5 * 4 * DAY, size=200)), 4 * DAY)
    items = rng.integers(4, size=len(users))
    whole = within_caps(recipe, users, items, times)
    some = (times >= DAY) & (times < 2.5 * DAY)
    assert 0.3 < whole[some].mean() < 0.8
    assert (within_caps(recipe, users[some], items[some], times[some]) == whole[some]).all()
