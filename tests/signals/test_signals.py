"""The signals' values on a log of a few events. `signals` gives those of one row, by name."""

from dataclasses import replace
from math import log, log1p

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from dien_batch import Options
from dien_batch.runs import TorchEngine
from dien_batch.scoring import Cohort, Scores

from helpers import START, lively_run, write

HOUR, DAY = 3600, 86_400
HALF_LIVES = np.array([300, 1200, 5400, 6 * HOUR, DAY, 7 * DAY, 30 * DAY, np.inf])
END = 10 * DAY
SONG, SAME_ARTIST, OTHER, NO_ARTIST, UNPLAYED, BLANK, UNKNOWN = range(7)
ARTISTS = ["a", "a", "b", None, "b", None]
# Each of 20 users has these plays, in seconds before the log's end.
PLAYS = [(NO_ARTIST, 9 * DAY + 7), (SONG, 2 * DAY), (SAME_ARTIST, HOUR), (SONG, 300), (OTHER, 0)]


def at(seconds):
    return START + np.array(seconds).astype("timedelta64[s]")


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    users, plays = np.divmod(np.arange(20 * len(PLAYS)), len(PLAYS))
    items, ages = np.array(PLAYS)[plays].T
    events = {"user_id": users, "item_id": items, "timestamp": at(END - ages)}
    return write(
        tmp_path_factory.mktemp("plays"),
        events=events | {"action": ["play"] * 99 + ["dislike"]},
        items={"item_id": range(6), "artist": ARTISTS},
        samples=events | {"label": users % 2},
    )


@pytest.fixture(scope="module")
def lists(tables):
    weights = {"target_weights": {"action": {"dislike": 0}}}
    paths = {name: tables[name] for name in ("events", "items")}
    return lively_run(paths, "default", training=weights, embedding_size=4)


@pytest.fixture(scope="module")
def clicks(tables):
    return lively_run(tables, "clicks", {"context": []}, embedding_size=4)


def signals(run, item, history=(), as_of=None, disliked=()):
    """By name, what the network is given for one row. `history` has items and their times."""
    engine, given = TorchEngine(run), {}
    compute = engine.compute
    engine.compute = lambda output, inputs: given.update(inputs) or compute(output, inputs)
    items, times = np.array(history, np.int64).reshape(-1, 2).T
    events = {"user_id": np.ones_like(items), "item_id": items, "timestamp": at(times)}
    events["action"] = np.where(np.isin(items, disliked), "dislike", "play")
    options = Options(as_of=None if as_of is None else str(at(as_of)))
    cohort = Cohort(run.encoders, options, pa.table(events), None)
    Scores.collect(engine, cohort, [pa.table({"user_id": [1], "item_id": [item]})])
    names = np.array(run.encoders.spec.signal_columns)
    return {name: given["signals"][0, 0, names == name].tolist() for name in names}


def near(values):
    return pytest.approx(np.atleast_1d(values).tolist(), abs=1e-4)


def age_at_watermark(run, age):
    return age + run.statistics.counters.watermark - at(END).astype(float) / 1e6


@pytest.mark.parametrize(
    ("item", "flags"),
    [
        (SONG, [1, 1, 1]),
        (NO_ARTIST, [1, 0, 1]),
        (UNPLAYED, [0, 1, 0]),
        (BLANK, [0, 0, 0]),
        (UNKNOWN, [0, 0, 0]),
    ],
)
def test_what_is_known_of_an_item(item, flags, lists):
    found = signals(lists, item)
    assert found["is_trained"] + found["is_described"] + found["has_events"] == flags


def test_counts_and_shares_decay_at_each_half_life(lists):
    late = age_at_watermark(lists, -lists.encoders.spec.recipe.resolution)
    left = {age: 0.5 ** ((age + late) / HALF_LIVES) for _, age in PLAYS}
    own = 20 * (left[2 * DAY] + left[300])
    total = 20 * sum(left.values()) - left[0]  # the last play is a dislike
    found, unplayed = signals(lists, SONG), signals(lists, UNPLAYED)
    assert found["decayed_counts"] == near(np.log1p(own))
    assert found["decayed_shares"] == near(np.log((own + 0.1) / (total + 1)))
    assert found["event_ages"] == near(np.log1p((np.array([2 * DAY, 300]) + late) / 300))
    assert unplayed["decayed_counts"] + unplayed["event_ages"] == [0] * 10
    assert unplayed["decayed_shares"] == near(np.log(0.1 / (total + 1)))


@pytest.mark.parametrize(
    ("history", "as_of", "age"),
    [([(SONG, DAY)], END + HOUR, -HOUR), ([(SONG, DAY)], None, 9 * DAY), ([], END + DAY, -DAY)],
)
def test_the_counts_distance_is_from_the_as_of_time_or_the_latest_event(history, as_of, age, lists):
    distance = abs(age_at_watermark(lists, age))
    assert signals(lists, SONG, history, as_of)["counts_distance"] == near(log1p(distance / 300))
    assert signals(lists, SONG)["counts_distance"] == [0]


def test_own_counts_take_the_latest_event_of_each_day(lists):
    history = [(SONG, DAY), (SONG, 3 * DAY + 10), (OTHER, 3 * DAY + 20), (SONG, 3 * DAY + HOUR)]
    half_lives = HALF_LIVES[-4:-1]
    days = 0.5 ** (9 * DAY / half_lives) + 0.5 ** ((7 * DAY - HOUR) / half_lives)
    assert signals(lists, SONG, history, END)["own_counts"] == near(np.log1p(10 * days))
    assert signals(lists, SAME_ARTIST, history, END)["own_counts"] == [0, 0, 0]


def test_favorites_are_the_share_of_the_users_positives_with_the_items_value(lists):
    history = [(SONG, 1), (OTHER, 2), (UNKNOWN, 3), (SONG, 4)]

    def share(item, disliked=()):
        return np.expm1(signals(lists, item, history, None, disliked)["favorites"]).tolist()[0]

    total = 0.9**3 + 0.9**2 + 0.9 + 1
    assert share(SAME_ARTIST) == pytest.approx(100 * (0.9**3 + 1) / total, rel=1e-5)
    assert share(UNPLAYED) == pytest.approx(100 * 0.9**2 / total, rel=1e-5)
    assert share(NO_ARTIST) == share(UNPLAYED, disliked=[OTHER]) == 0


def test_cooccurrence_is_a_sum_and_a_lift_over_all_users(lists):
    pairs = np.zeros((7, 7), np.float32)  # an item's index is its id + 1
    pairs[SONG + 1, [OTHER + 1, UNPLAYED + 1]] = 0.3, 0.1
    pairs[SAME_ARTIST + 1, OTHER + 1], pairs[OTHER + 1, SONG + 1] = 0.2, 0.4
    statistics = replace(lists.statistics, cooccurrence=sparse.csr_array(pairs))
    run, history = replace(lists, statistics=statistics), [(SONG, 1), (SAME_ARTIST, 2)]
    own, total = 0.95 * 0.3 + 0.2, 0.95 * 0.4 + 0.2
    expected = [log1p(1000 * own), log((own / total + 0.001) / 0.501)]
    assert signals(run, OTHER, history)["cooccurrence"] == near(expected)
    assert signals(run, SONG, history)["cooccurrence"] == near([0, log(0.001 / 0.401)])
    assert signals(run, SONG, [(BLANK, 1)])["cooccurrence"] == [0, 0]


def test_a_click_models_item_counts_stop_at_a_half_life_of_a_day(clicks):
    late = age_at_watermark(clicks, -clicks.encoders.spec.recipe.resolution)
    own = 20 * sum(0.5 ** ((age + late) / HALF_LIVES[:5]) for age in (2 * DAY, 300))
    assert signals(clicks, SONG, as_of=END + DAY)["item_recent_events"] == near(np.log1p(own))


@pytest.mark.parametrize("days", [20, 90, 400])
def test_the_pace_of_a_steady_user_does_not_grow_with_the_age_of_the_log(days, clicks):
    start = at(0).astype(float) / 1e6
    recipe = clicks.encoders.spec.recipe.model_copy(update={"start": start, "daily_pace": 1})
    run = replace(clicks, encoders=clicks.encoders.with_spec(recipe=recipe))
    average = 30 / log(2) * (1 - 0.5 ** (days / 30))
    for pace in (1, 2):
        history = [(SONG, (step + 0.5) * DAY / pace) for step in range(pace * days)]
        expected = log((pace * average + 2) / (average + 2))
        assert signals(run, SONG, history, days * DAY)["user_pace"] == near(expected)
