"""Training keeps its log on disk, in shards. Their size changes no result, and bounds memory."""

import errno
import io
import sys
import tempfile
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dien_batch
from dien_batch import DienError
from dien_batch._config import CLICK_DEFAULT, PRESETS, Columns
from dien_batch.evaluation.lists import _baselines
from dien_batch.retrieval import _cooccurrence, _groups
from dien_batch.runs import build_model
from dien_batch.tables import (
    Clock,
    EventColumns,
    Histories,
    Scratch,
    ShardedHistories,
    Split,
    describe_encoders,
)
from dien_batch.tables.shards import _parts
from dien_batch.training import Dataset, Sampler, Sources, choose_task
from dien_batch.training.clicks import _calibration
from dien_batch.training.clicks._calibration import latest_samples
from dien_batch.training.clicks._examples import ExampleMaker
from dien_batch.training.clicks._tasks import LabelledClicks
from dien_batch.training.data import _batches
from dien_batch.training.next_item import _queries
from dien_batch.training.next_item._held_out import HeldOut
from dien_batch.training.next_item._queries import make_queries
from dien_batch.training.next_item._sequences import SequenceSampler
from dien_batch.training.next_item._task import NextItem

from quick import limit_queries, limit_ranker, tune

START, HOUR = 1_700_000_000, 3600
SMALL = {"model": {"embedding_size": 4, "max_history": 5}}
FEATURES = {"event": ["action", "price"], "item": ["shelf"]}


def shop(users=150, each=30, on_schedule=True):
    """In random order, with baskets, repeats, a bot, and rows that lack a user or a time."""
    rng = np.random.default_rng(0)
    user = np.append(rng.integers(users, size=users * each), [users] * 12 * each)
    item, count = rng.zipf(1.3, len(user)) % 90, len(user)
    hours = (
        rng.integers(8, size=count) * 50 + user % 50
        if on_schedule
        else rng.integers(9999, size=count)
    )
    return pd.DataFrame(
        {
            "user_id": pd.Series(user).astype(str).mask(rng.random(count) < 0.01),
            "item_id": item,
            "timestamp": pd.Series(START + HOUR * hours, dtype="Int64").mask(
                rng.random(count) < 0.01
            ),
            "action": rng.choice(["view", "cart", None], count),
            "price": rng.random(count),
            "shelf": pd.Series(item % 7 + (rng.random(count) < 0.02)).mask(rng.random(count) < 0.3),
            "liked": rng.integers(2, size=count),
        }
    ).sample(frac=1, random_state=0)


def impressions(log):
    return log[log.timestamp > START + 300 * HOUR].rename(columns={"liked": "label"})[:400]


def read(events, config, samples=None, until=None, scratch=None):
    sources = Sources.open(config, events, None, None, samples)
    split = choose_task(config, samples is not None).split
    until = until and Clock().parse(str(until), "--until")
    return Dataset.read(sources, sources.config, Clock(), split, until=until, scratch=scratch)


def of_lists(data):
    """All that next-item training gets from a data set."""
    results = [data.fingerprint(), describe_encoders(data.encoders), data.trained_on, data.counts]
    results += [data.validation, HeldOut(data).statistics.to_files(), data.statistics().to_files()]
    for each in make_queries(data):
        results += [each.users, each.ends, each.as_of, each.cut_offs, *each.targets, each.weights]
    return results


def of_clicks(data):
    maker, rng = (
        ExampleMaker(Sampler(data, 64, "cpu"), data.counts_at_end, 1),
        np.random.default_rng(0),
    )
    examples = maker.for_training(data.training, rng) + maker.of_events(300, rng)
    results = [data.fingerprint(), describe_encoders(data.encoders), data.counts_at_end.to_files()]
    return results + maker.with_signals(examples).arrays()


def as_lists(log):
    in_order = log.dropna(subset=["user_id", "timestamp"]).sort_values("timestamp")
    return in_order.groupby("user_id")[["item_id", "timestamp"]].agg(list)


def with_empty_shards():
    """The first user fills a shard, and the last users are all too late. Times are text."""
    log = shop().dropna(subset=["user_id", "timestamp"]).replace({"user_id": {"150": "0"}})
    times = pd.to_datetime(log.timestamp + 10**9 * (log.user_id > "7"), unit="s")
    return log.assign(timestamp=times.astype(str), order=np.arange(len(log)) % 3)


WEIGHTED = {"features": FEATURES, "training": {"target_weights": {"action": {"cart": 3}}}}
CASES = {
    "repeat users": lambda: of_lists(read(shop(), PRESETS["default"].updated(WEIGHTED, ""))),
    "reviews, until": lambda: of_lists(
        read(shop(on_schedule=False), PRESETS["default"], until=START + 9000 * HOUR + 60)
    ),
    "empty shards": lambda: of_lists(
        read(
            with_empty_shards(),
            PRESETS["default"].updated({"columns": {"tiebreak": "order"}}, ""),
            until="2030-01-01",
        )
    ),
    "lists": lambda: of_lists(read(as_lists(shop()), PRESETS["default"])),
    "lists without times": lambda: of_lists(read(as_lists(shop())[["item_id"]], PRESETS["paper"])),
    "clicks": lambda: of_clicks(
        read(shop(), CLICK_DEFAULT.updated({"features": FEATURES}, ""), impressions(shop()))
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_size_of_shards_changes_no_bit(case, monkeypatch):
    in_one = CASES[case]()
    monkeypatch.setattr(_parts, "SHARD_EVENTS", 300)  # the bot has more than that
    in_many = CASES[case]()
    if case == "clicks":  # decayed counts are carried from part to part, and rounded there
        np.testing.assert_allclose(in_many.pop(), in_one.pop(), atol=2e-6)
    np.testing.assert_equal(in_many, in_one)


def test_a_run_is_the_same_from_many_shards(tmp_path, monkeypatch):
    for size in (10**6, 200):
        monkeypatch.setattr(_parts, "SHARD_EVENTS", size)
        dien_batch.train(shop(40), tmp_path / str(size), preset="paper", config=SMALL, epochs=1)
    first, second = ((run / "run.json").read_text() for run in tmp_path.iterdir())
    assert first == second


def test_an_item_with_more_pairs_than_a_block_is_counted_in_parts(monkeypatch):
    monkeypatch.setattr(_parts, "SHARD_EVENTS", 300)
    data = read(shop(), PRESETS["default"])
    whole = data.statistics()
    monkeypatch.setattr(_groups, "_BLOCK_PAIRS", 100)
    in_parts = data.statistics()
    for name in ("covisitation", "transitions", "together", "cooccurrence"):
        actual, expected = (getattr(each, name).toarray() for each in (in_parts, whole))
        assert expected.any()
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture
def small_parts(monkeypatch):
    """Every bound on memory, so low that a small log is far beyond it."""
    monkeypatch.setattr(_parts, "SHARD_EVENTS", 4000)
    monkeypatch.setattr(_parts, "SAMPLE_EVENTS", 4000)
    monkeypatch.setattr(_groups, "_BLOCK_PAIRS", 60_000)
    tune(monkeypatch, _batches, buffer_samples=4000, lookup_entries=1000)


def test_buffers_hold_each_event_once_and_mix_the_whole_log(small_parts):
    data, rng = read(shop(400), PRESETS["default"]), np.random.default_rng(0)
    buffers = list(_batches.shuffle_buffers(len(data.training), rng))
    assert len(buffers) == 3
    assert all(abs(buffer.mean() / len(data.training) - 0.5) < 0.05 for buffer in buffers)
    targets = []
    for batch in SequenceSampler(Sampler(data, 2000, "cpu"), data.training, data.counts, 8).batches(
        rng
    ):
        targets += [batch.items[group.targets].numpy() for group in batch.groups]
    assert sorted(np.concatenate(targets)) == sorted(data.rows.items[data.training])


def test_draws_keep_their_chances_in_a_large_log(small_parts):
    rng, counts = np.random.default_rng(0), np.array([0, 5000, 1, 0, 2, 3, 4000, 0])
    drawn = _batches.Popularity(counts).other_than(np.full(400_000, 1), rng)
    np.testing.assert_allclose(np.bincount(drawn), [0, 0, 100, 0, 200, 300, 399_400], rtol=0.3)
    weights = np.repeat(np.float32([0, 1, 3]), 4000)
    drawn = np.concatenate(list(_batches.draw_by_weight(np.arange(12_000), weights, rng)))
    np.testing.assert_allclose(np.bincount(drawn // 4000), [0, 3000, 9000], rtol=0.05)


def steps_for_lists(events):
    config = PRESETS["default"].updated(WEIGHTED, "").updated({"training": {"batch_size": 64}}, "")
    yield (data := read(events, config))
    yield next(NextItem(data, config, "cpu").batches(np.random.default_rng(0)))
    yield (held_out := HeldOut(data))
    yield held_out.make_lists(build_model(config.model, data.catalog, data.encoders))
    yield data.statistics()


def steps_for_clicks(events):
    config, rng = CLICK_DEFAULT.updated({"features": FEATURES}, ""), np.random.default_rng(0)
    yield (data := read(events, config, impressions(events[:5000].to_pandas())))
    yield (maker := ExampleMaker(Sampler(data, 64, "cpu"), data.counts_at_end, 1))
    yield maker.with_signals(maker.on_schedule(data.training))
    yield next(maker.batches(data.training, maker.other_events, rng))


def steps_for_impressions(events):
    samples = events.rename_columns({"liked": "label"})
    config = CLICK_DEFAULT.updated({"features": {"context": ["action", "price"]}}, "")
    yield (
        data := read(
            None,
            config.updated({"training": {"validation_size": 500, "batch_size": 64}}, ""),
            samples,
        )
    )
    yield data.trained_on
    yield (task := LabelledClicks(data, data.config, "cpu"))
    yield next(task.batches(np.random.default_rng(0)))
    yield latest_samples(data.samples)


@pytest.mark.parametrize("steps", [steps_for_lists, steps_for_clicks, steps_for_impressions])
def test_memory_does_not_grow_with_the_events(steps, small_parts, monkeypatch):
    """NumPy's peak in each step, by less than one number for each further event."""
    limit_queries(monkeypatch, 20)
    limit_ranker(monkeypatch, 1)
    tune(monkeypatch, _queries, cut_offs=(2, 2))
    monkeypatch.setattr(_baselines, "_FITTED_QUERIES", 20)
    monkeypatch.setattr(_baselines, "_FITTED_CUT_OFFS", 1)
    monkeypatch.setattr(_cooccurrence, "_MOST_PRODUCTS", 5000)
    tune(monkeypatch, _batches, buffer_samples=1000)
    monkeypatch.setattr(_calibration, "_MOST_SAMPLES", 500)

    def peaks(users):
        events = pa.table(shop(users, each=150))
        tracemalloc.start()
        for _ in steps(events):
            yield tracemalloc.get_traced_memory()[1]
            tracemalloc.reset_peak()
        tracemalloc.stop()

    small, large = (np.array(list(peaks(users))) for users in (110, 330))
    assert max(large - small) < 8 * 220 * 150


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shards_have_no_names_and_go_with_their_arrays(tmp_path):
    """So not even SIGKILL can leave one behind."""
    data = read(shop(), PRESETS["default"], scratch=Scratch(str(tmp_path)))
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    assert not any(tmp_path.iterdir())
    del data
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_shards_go_to_the_runs_disk_and_a_full_disk_names_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: FullDisk())
    (other := tmp_path / "other").mkdir()
    for scratch, folder in [(None, tmp_path / "runs" / "new"), (other, other)]:
        with pytest.raises(DienError, match=f"shards in {folder}: No space.*--scratch"):
            dien_batch.train(shop(), tmp_path / "runs" / "new", scratch=scratch)
    monkeypatch.undo()
    with pytest.raises(DienError, match="typo: No such file"):
        dien_batch.train(shop(), tmp_path / "run", scratch=tmp_path / "typo")


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        (f"{START}", f"{START}000", "different units"),
        ("2024-01-01 10:00:00", "2024-01-01 10:00:00Z", "different ways"),
        ("2024-01-01 10:00:00", "2024-01-01 10:00:00.123456789", None),
        (f"{START}", f"{START}.5", None),
    ],
)
def test_times_must_agree_between_shards(first, second, problem):
    def shard(user, time):
        table = pa.table({"user_id": [user], "item_id": [1], "timestamp": [time]})
        return Histories.read(table, EventColumns.find(table.schema, Columns(), "events"), Clock())

    with pytest.raises(DienError, match=problem) if problem else nullcontext():
        joined = ShardedHistories.join([shard("a", first), shard("b", second)], Scratch())
        assert 0 < np.diff(joined.times.floats()) < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.assign(x=pd.cut(log.index, 4)), "Convert them to text"),
        (lambda log: log.assign(x=pd.Timedelta("1s")), "which is no category"),
        (lambda log: log.assign(x=1)[:0], "has no events"),
    ],
)
def test_events_that_cannot_be_used_are_named(change, message):
    config = PRESETS["default"].updated({"features": {"event": ["x"]}}, "the test")
    with pytest.raises(DienError, match=message):
        read(change(shop()), config)


def test_row_groups_after_until_are_not_read(tmp_path, monkeypatch):
    log, rows, real = shop().sort_values("timestamp"), [], Split.read
    log.to_parquet(tmp_path / "log", row_group_size=500)
    until = str(log["timestamp"].iloc[1700])
    monkeypatch.setattr(Split, "read", lambda *x: rows.append(x[0].rows) or real(*x))
    from_file, in_memory = (
        read(x, PRESETS["default"], until=until) for x in (tmp_path / "log", log)
    )
    assert np.array_equal(from_file.rows.events["item"], in_memory.rows.events["item"])
    assert set(rows) == {2000, len(log) % 500}  # the last has events without a time
