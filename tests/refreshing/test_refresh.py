"""`refresh` on a model of lists: what it must leave alone, and how new items enter."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dien_batch
from dien_batch import DienError, Options, Scorer
from dien_batch._storage import Location
from dien_batch.onnx_export import _files
from dien_batch.scoring import TABLE_PREFIX, Bundle, BundleManifest
from dien_batch.tables import Clock

import helpers
from helpers import flags, lively_run, replace, write
from readers import (
    EVENTS,
    FIRST_NEW_ITEM,
    HOURS,
    ITEMS,
    TIME,
    TRAINED_HOURS,
    USERS,
    at,
    before,
    build_site,
)

seeded = settings(max_examples=5)
later_hours = st.integers(4 * TRAINED_HOURS + 1, 4 * HOURS).map(lambda quarters: quarters / 4)
seeds = st.integers(0, 2**16)
IDS = np.arange(len(ITEMS))


@pytest.fixture(scope="module")
def site(built_once):
    return built_once("readers", build_site)


@pytest.fixture(scope="module")
def refreshed(site, tmp_path_factory):
    def refresh(events, hours=None, bundle=site / "bundle", **flags):
        output = tmp_path_factory.mktemp("refreshed") / "bundle"
        dien_batch.refresh(bundle, output, events=events, as_of=hours and at(hours), **flags)
        return output

    return refresh


@pytest.fixture(scope="module")
def at_126(refreshed):
    return refreshed(EVENTS, 126)


def logits(bundle, hours, events=EVENTS, items=IDS, engine="onnxruntime", users=8):
    """[users, items]: the logs of the scores, which are tiny. This engine starts the soonest."""
    pairs = {"user_id": np.arange(users).repeat(len(items)), "item_id": np.tile(items, users)}
    scorer = Scorer(bundle, device="cpu", engine=engine)
    scored = scorer.score(pairs, events, options=Options(as_of=at(hours))).scored
    return np.log(scored["score"].to_numpy()).reshape(users, -1)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def lists(bundle, hours):
    options = Options(as_of=at(hours), top_k=5)
    return Scorer(bundle, device="cpu").score(None, EVENTS, options=options).scored


def shuffled(events, seed):
    return events.take(np.random.default_rng(seed).permutation(len(events)))


def with_events(events, users, items, hours):
    added = {"user_id": users, "item_id": items, "timestamp": at(hours)}
    return pa.concat_tables([events, pa.table(added)])


@seeded
@given(seeds, st.integers(0, TRAINED_HOURS // 24 - 1))
def test_trainings_own_log_changes_no_score(site, refreshed, seed, first_day):
    events = shuffled(before(TRAINED_HOURS).filter(at(24 * first_day) <= TIME), seed)
    assert_close(logits(refreshed(events), TRAINED_HOURS), logits(site / "bundle", TRAINED_HOURS))


@pytest.mark.parametrize("hours", [0, 10])
def test_a_log_that_ends_before_trainings_changes_no_score(hours, site, refreshed):
    expected = logits(site / "bundle", TRAINED_HOURS)
    assert_close(logits(refreshed(before(hours)), TRAINED_HOURS), expected)


@seeded
@given(st.lists(later_hours, min_size=2, max_size=2).map(sorted), seeds)
def test_refreshing_twice_equals_once(refreshed, hours, seed):
    first, second = hours
    twice = refreshed(shuffled(EVENTS, seed), second, refreshed(before(first)))
    assert_close(logits(twice, second), logits(refreshed(EVENTS, second), second))


@seeded
@given(
    st.lists(later_hours, min_size=2, max_size=2).map(sorted),
    st.lists(st.integers(HOURS + 48, 100_000), min_size=1, max_size=6),
)
def test_a_few_wrong_clocks_change_nothing_else(refreshed, hours, strays):
    users, items = np.arange(len(strays)) + USERS, np.arange(len(strays)) * 100
    bundle = None
    for end in hours:
        clean, events = refreshed(before(end)), with_events(before(end), users, items, strays)
        bundle = refreshed(events, bundle=bundle) if bundle else refreshed(events)
        assert_close(logits(bundle, end), logits(clean, end))


@seeded
@given(later_hours)
def test_events_from_a_cut_off_on_change_nothing_that_is_scored_at_it(refreshed, hours):
    past = before(hours)
    expected = logits(refreshed(past, hours), hours, past)
    assert_close(logits(refreshed(EVENTS, hours), hours), expected)


def test_the_latest_day_is_enough_to_give_nearly_the_whole_logs_lists(refreshed, at_126):
    """An event from years before does not make that day pass for a long log."""
    day = EVENTS.filter(at(96) <= TIME)
    part, whole = refreshed(day, 126), at_126
    stray = refreshed(with_events(day, [USERS], [1], [-100_000]), 126)
    assert_close(logits(stray, 126), logits(part, 126))
    shared = lists(part, 126).join(lists(whole, 126), ["user_id", "item_id"], join_type="left semi")
    assert len(shared) > 0.9 * 5 * USERS


def test_a_bot_counts_no_more_than_a_keen_reader(refreshed):
    def lifted(times):
        hours = np.linspace(125, 126, 2000, endpoint=False)[:times]
        events = with_events(EVENTS, [USERS] * times, [100] * times, hours)
        return logits(refreshed(events, 126), 126)

    assert_close(lifted(2000), lifted(200))


def test_lists_are_refused_if_the_refresh_was_skipped(site, tmp_path):
    job = {"model": site / "bundle", "histories": site / "events.parquet", "top_k": 5}
    with pytest.raises(DienError, match="newly popular items"):
        dien_batch.score(**job, as_of=at(141), output=tmp_path / "lists")
    assert len(lists(site / "bundle", TRAINED_HOURS + 1)) == 5 * USERS


def test_an_item_whose_events_come_late_still_enters(refreshed, at_126):
    events, items = with_events(EVENTS, range(60), [999] * 60, [125.5] * 60), np.array([999])
    twice = refreshed(events, 126, bundle=at_126)
    assert_close(
        logits(twice, 126, events, items), logits(refreshed(events, 126), 126, events, items)
    )
    assert logits(twice, 126, events, items).min() > -10


def test_many_rows_of_1970_do_not_hide_a_gap(site, refreshed):
    later = with_events(EVENTS[:0], range(60), range(60), [HOURS + 24] * 60)
    with pytest.raises(DienError, match="would never count"):
        refreshed(with_events(later, range(60), range(60), [-400_000] * 60))


def test_new_items_enter_lists_by_their_counts(refreshed):
    listed = lists(refreshed(EVENTS, 141), 141)["item_id"].cast("int64").to_numpy()
    assert np.mean(listed >= FIRST_NEW_ITEM) > 0.95
    lately = np.bincount(before(141).filter(at(139) <= TIME)["item_id"])
    assert np.count_nonzero(listed == lately.argmax()) > 0.8 * USERS


def test_a_first_event_never_lowers_a_new_item(refreshed):
    """Both bundles have the same events but for their item, and so the same totals."""
    new = IDS[-10:]

    def scores(items):
        events = with_events(before(123), np.arange(10) + USERS, items, np.linspace(121, 123, 10))
        return logits(refreshed(events, 123.1, items=ITEMS), 123.1, items=new)

    gains = scores(new) - scores(IDS[:10])
    assert gains.min() > -1e-5
    assert gains.max() > 0


def test_an_item_about_which_nothing_is_known_ranks_below_all_others(refreshed):
    blank = pa.table({"item_id": [900], "topic": ["another"]})
    items = pa.concat_tables([ITEMS, blank], promote_options="default")
    scores = logits(refreshed(EVENTS, 126, items=items), 126, items=[*IDS, 900, 901])
    assert (scores[:, -2:].max(axis=1) < scores[:, :-2].min(axis=1)).all()


@pytest.mark.parametrize(
    ("preset", "table"), [("default", "inside"), ("default", "external"), ("clicks", "inside")]
)
def test_new_items_get_the_scores_that_an_export_gives_them(
    preset, table, refreshed, tmp_path, monkeypatch
):
    """The items have a category, a list, a text and a pretrained vector."""
    if table == "external":
        monkeypatch.setattr(_files, "_EXTERNAL_BYTES", 900)
    tables, training = {"events": before(24), "items": ITEMS[:30]}, {}
    if preset == "clicks":
        shown = before(24)
        training = {"scored_every": "1h"}
        tables["samples"] = replace(shown, label=[np.arange(len(shown)) % 2])
    features = {"text": ["title"], "context": []}
    run = lively_run(write(tmp_path, **tables), preset, features, training, embedding_size=8)
    run.save(Location.parse(tmp_path / "run"))
    old, exported = tmp_path / "old", tmp_path / "exported"
    dien_batch.export(tmp_path / "run", old)
    dien_batch.export(tmp_path / "run", exported, items=ITEMS)
    assert any(old.glob(f"{TABLE_PREFIX}*")) == (table == "external")

    exported = refreshed(EVENTS, 40, exported)
    once = refreshed(EVENTS, 40, old, items=ITEMS)
    # The first admits some items by their counts, which only the second describes.
    twice = refreshed(EVENTS, 40, refreshed(EVENTS, 35, old, items=ITEMS[:33]), items=ITEMS[::-1])
    expected = logits(exported, 40, engine="auto")
    assert np.abs(logits(refreshed(EVENTS, 40, old), 40) - expected)[:, 30:].mean() > 0.01
    for bundle, engine in [(once, "auto"), (once, "onnxruntime"), (twice, "auto")]:
        assert_close(logits(bundle, 40, engine=engine), expected)


def test_new_items_whose_features_are_all_unknown_are_refused(refreshed):
    items = ITEMS[FIRST_NEW_ITEM:].drop_columns(["topic", "tags", "title", "embedding"])
    nulls = pa.concat_tables([ITEMS[:1], items], promote_options="default")
    with pytest.raises(DienError, match="None of the 24 new items"):
        refreshed(EVENTS, items=nulls)


def test_a_refresh_with_items_needs_no_torch(site, tmp_path):
    words = flags(events=site / "events.parquet", **write(tmp_path, items=ITEMS))
    words = ["refresh", str(site / "bundle"), *words, "--output", str(tmp_path / "new")]
    code = f"""if True:
        import sys
        from dien_batch.cli import main
        main({words}, standalone_mode=False)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Bundle.load(Location.parse(tmp_path / "new")).encoders.embedded_items == len(ITEMS) + 1


@pytest.mark.parametrize("stated", [{"time_zone": "Asia/Tokyo"}, {"time_unit": "ms"}], ids=str)
def test_a_refresh_reads_times_as_training_did(stated, tmp_path, monkeypatch):
    """Only those flags tell how the cut-off, which has a zone, compares with the events."""
    events, as_of = EVENTS, f"{at(30)}{'+09:00' if 'time_zone' in stated else 'Z'}"
    if "time_unit" in stated:
        events = replace(EVENTS, timestamp=[EVENTS["timestamp"].to_numpy().astype(int) // 1000])
    known, later = len(before(24)), len(before(30))
    clock = Clock(stated.get("time_unit"), stated.get("time_zone"))
    monkeypatch.setattr(helpers, "Clock", lambda: clock)
    run = lively_run(write(tmp_path, events=events[:known]), "default", embedding_size=4)
    run.save(Location.parse(tmp_path / "run"))
    dien_batch.export(tmp_path / "run", tmp_path / "old")

    def refresh(name, **flags):
        added = dien_batch.refresh(tmp_path / "old", tmp_path / name, events=events, **flags)
        return added, BundleManifest.read(Location.parse(tmp_path / name)).model_checksum

    added, checksum = refresh("inherited", as_of=as_of)
    assert (added, checksum) == refresh("stated", as_of=as_of, **stated)
    assert 0.9 * (later - known) < added <= later - known


def test_a_backfill_with_later_counts_is_refused(refreshed):
    bundle = refreshed(EVENTS, 132)
    with pytest.raises(DienError, match="hold what happened after the cut-off"):
        lists(bundle, 129)
    assert len(lists(bundle, 132)) == 5 * USERS


def test_a_refresh_changes_the_checksum(site, refreshed, at_126):
    bundles = site / "bundle", at_126, refreshed(EVENTS, 129)
    assert len({BundleManifest.read(Location.parse(x)).model_checksum for x in bundles}) == 3
