"""No one user outvotes the others, and heavy users still count."""

import numpy as np
import pytest

from dien_batch.retrieval import OutlierLimits


def counted_events(users, items):
    return OutlierLimits.fit([(users, items)]).counted(users, items)


def log_of(sizes, rng, items=500):
    users = np.repeat(np.arange(len(sizes)), sizes)
    return users, rng.zipf(1.1, len(users)) % items


@pytest.mark.parametrize("seed", range(5))
def test_a_long_tail_of_heavy_users_counts_nearly_in_full(seed):
    rng = np.random.default_rng(seed)
    users, items = log_of(np.ceil(rng.lognormal(2, 1.3, 3000)).astype(int), rng)
    assert counted_events(users, items).mean() > 0.98


@pytest.mark.parametrize("bots", [1, 3])
@pytest.mark.parametrize("bot_items", [1, 20, 5000])
def test_bots_with_half_of_all_events_count_for_next_to_nothing(bots, bot_items):
    rng = np.random.default_rng(0)
    users, items = log_of([*rng.integers(5, 30, 600), *[10_000 // bots] * bots], rng)
    is_bot = users >= 600
    items[is_bot] = rng.integers(bot_items, size=is_bot.sum())
    counted = counted_events(users, items)
    assert counted[~is_bot].all()
    assert counted[is_bot].sum() < 0.01 * counted.sum()


def test_a_modest_bot_cannot_make_one_item_the_most_popular():
    users, items = np.divmod(np.arange(240), 8)
    users, items = np.append(users, [30] * 90), np.append(items, [77] * 90)
    assert np.flatnonzero(counted_events(users, items)[240:]).tolist() == [88, 89]
