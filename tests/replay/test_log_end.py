"""Where a log ends, if a few of its events come from a wrong clock."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from dien_batch._config import DAY
from dien_batch.replay import log_end
from dien_batch.replay._end import fit_silence

START = 19_800 * DAY


@example(seed=0, size=30_000, leads=[1.5] * 9, outage=50)
@given(
    st.integers(0, 1000),
    st.integers(200, 30_000),
    st.lists(st.floats(1.5, 1e6), max_size=9),
    st.floats(1.5, 50),
)
def test_strays_never_move_the_end_of_a_log_and_traffic_after_an_outage_does(
    seed, size, leads, outage
):
    """Leads and outages are in units of the silence."""
    rng, silence = np.random.default_rng(seed), 3600
    times = START + rng.uniform(0, 6, size).cumsum()
    with_strays = np.append(times, times[-1] + silence * np.sort(leads))
    assert log_end(with_strays, silence) == times[-1]
    assert log_end(with_strays[-100:], silence, total=len(with_strays)) == times[-1]

    back = times[-1] + outage * silence + rng.uniform(0, 6, 600).cumsum()
    assert log_end(np.append(times, back), silence) == back[-1]


def test_a_log_that_tapers_off_keeps_its_last_events():
    pauses = np.append(np.full(2000, 10.0), np.geomspace(10, 50_000, 40))
    assert log_end(pauses.cumsum(), 3600) == pauses.sum()


def test_one_outage_does_not_lengthen_the_silence():
    times = np.arange(0, 10 * DAY, 2400.0)
    assert fit_silence(np.delete(times, np.s_[150:165]), DAY) == 2 * 2400
