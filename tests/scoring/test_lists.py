"""A next-item model's lists: what it learns, and that every way of scoring gives the same."""

import runpy
import sys

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that

import dien_batch
from dien_batch import Options
from dien_batch.retrieval import _retriever

from helpers import ITEMS, ROOT, cli, summary, write

TOP = Options(top_k=10, exclude_seen=True)


@pytest.fixture(scope="module")
def lister(aisles):
    return dien_batch.Scorer(aisles["bundle"], device="cpu")


@pytest.fixture(scope="module")
def events(aisles):
    table = pq.read_table(aisles["events"])
    return table.filter(pc.less(table["user_id"], 120))


@pytest.fixture(scope="module")
def retrieved(lister, events):
    return lister.score(None, events, options=TOP)


def lists(table):
    rows = table.sort_by([("user_id", "ascending"), ("rank", "ascending")])
    return rows["item_id"].to_numpy().reshape(-1, 10)


def event_counts(aisles):
    return np.bincount(pq.read_table(aisles["events"])["item_id"], minlength=1200)


def scores(scorer, events, user, items, **options):
    pairs = {"user_id": [user] * len(items), "item_id": items}
    return scorer.score(pairs, events, options=Options(**options)).scored["score"].to_numpy()


def test_the_model_beats_every_baseline_and_training_says_so(aisles):
    result = dien_batch.backtest(
        aisles["bundle"], histories=aisles["events"], truth=aisles["held_out"], exclude_seen=True
    )
    assert [gain["model"] for gain in result["ndcg_differences"].values()] == ["better"] * 4
    report = (aisles["run"] / "report.html").read_text()
    assert "No baseline has a clearly better NDCG" in report
    assert "co-visitation" in report


def test_a_trained_ranker_exports_in_half_precision(aisles, events, retrieved, tmp_path):
    dien_batch.export(aisles["run"], tmp_path / "half", precision="fp16")
    pairs = retrieved.scored.select(["user_id", "item_id"])
    half = dien_batch.Scorer(tmp_path / "half", device="cpu").score(pairs, events).scored
    np.testing.assert_allclose(half["score"], retrieved.scored["score"], rtol=0.03)


def test_retrieval_ranks_few_items_and_keeps_the_lists(lister, events, retrieved):
    everything = lister.score(None, events, options=TOP.model_copy(update={"exhaustive": True}))
    assert retrieved.counts["rows_read"] < everything.counts["rows_read"] / 4
    assert (lists(retrieved.scored) == lists(everything.scored)).mean() > 0.98


def test_few_retrieved_items_go_through_the_augru(lister, events, retrieved, monkeypatch):
    engine, scored = lister._engine, []
    values = engine.values
    monkeypatch.setattr(engine, "values", lambda *x: scored.append(len(x[1])) or values(*x))
    counts = lister.score(None, events, options=TOP).counts
    assert sum(scored) < counts["rows_read"] / 3
    monkeypatch.setattr(engine, "ranker", None)
    whole = lister.score(None, events, options=TOP)
    assert whole.counts == counts
    assert np.mean(lists(whole.scored) == lists(retrieved.scored)) > 0.99


def test_poor_estimates_cost_time_and_hardly_change_a_list(lister, events, retrieved, monkeypatch):
    """As for a model whose head overrules the rest: an estimate is off by up to 4 times."""
    ranker, rng = lister._engine.ranker, np.random.default_rng(0)
    estimate = ranker.estimate

    def poor(*inputs):
        return (scores := estimate(*inputs)) * np.exp(rng.uniform(-1.5, 1.5, len(scores)))

    monkeypatch.setattr(ranker, "estimate", poor)
    found = lists(lister.score(None, events, options=TOP).scored)
    assert np.mean([np.isin(*x) for x in zip(lists(retrieved.scored), found, strict=True)]) > 0.9


def test_a_pair_has_one_score_whether_given_or_retrieved(lister, events, retrieved):
    pairs = retrieved.scored.select(["user_id", "item_id"])
    given = lister.score(pairs, events).scored["score"].to_numpy()
    np.testing.assert_allclose(given, retrieved.scored["score"], rtol=1e-4)
    assert 0 < given.min() < given.max() < 1


def test_scores_are_chances_of_being_next(lister, events):
    options = Options(top_k=2000, exhaustive=True)
    table = lister.score(None, events[:200], options=options).scored
    totals = table.group_by("user_id").aggregate([("score", "sum")])["score_sum"].to_numpy()
    assert 0.5 < np.median(totals) < 2


def test_the_job_predict_and_the_transform_make_the_same_lists(
    aisles, events, retrieved, tmp_path, many_buckets
):
    flags = {**write(tmp_path, histories=events), "top_k": 10, "exclude_seen": True}
    cli("score", model=aisles["bundle"], **flags, explain=2, output=tmp_path / "job")
    cli("predict", aisles["run"], **flags, output=tmp_path / "torch.parquet")
    expected = lists(retrieved.scored)
    assert summary(tmp_path / "job")["buckets"] > 2
    for output in ("job", "torch.parquet"):
        assert (lists(pq.read_table(tmp_path / output)) == expected).mean() > 0.995

    def check(tables):
        assert (lists(pa.concat_tables(tables)) == expected).mean() > 0.995

    with beam.Pipeline("FnApiRunner") as pipeline:
        tables = {"histories": pipeline | beam.Create([events])}
        outputs = tables | dien_batch.ScoreCandidates(aisles["bundle"], options=TOP, buckets=3)
        assert_that(outputs["scored"], check)


@pytest.mark.parametrize("k", [10, 60])
def test_lists_are_full_for_a_user_who_has_seen_nearly_everything(lister, k, monkeypatch):
    monkeypatch.setattr(_retriever.Retriever, "is_worthwhile", lambda *_: True)
    histories = {"user_id": [1], "history": [list(range(k, 1200))]}
    scored = lister.score(None, histories, options=Options(top_k=k, exclude_seen=True)).scored
    assert sorted(scored["item_id"].to_pylist()) == list(range(k))


def test_a_cold_user_gets_the_most_popular_items(lister, aisles):
    nobody = {"user_id": [1], "history": pa.array([[]], pa.list_(pa.int64()))}
    scored = lister.score(None, nobody, options=Options(top_k=5)).scored
    counts = event_counts(aisles)
    assert scored["item_id"][0].as_py() == counts.argmax()
    # The ranker also weighs recent counts, so the list need not be the five of all time.
    assert counts[scored["item_id"]].sum() > 0.9 * np.sort(counts)[-5:].sum()


def test_no_event_at_or_after_the_cut_off_changes_a_list(lister, events):
    past = events.filter(pc.less(events["timestamp"], 4))
    options = TOP.model_copy(update={"as_of": "4"})
    cut = lister.score(None, events, options=options).scored
    assert cut.equals(lister.score(None, past, options=options).scored)


@pytest.mark.parametrize("without_popularity", [False, True])
def test_an_unknown_item_scores_below_every_known_one(lister, events, without_popularity):
    for user in (3, 999_999):
        values = scores(
            lister, events, user, [-5, *range(1200)], without_popularity=without_popularity
        )
        assert values.argmin() == 0


def test_without_popularity_divides_the_odds_by_the_items_share(lister, aisles, events):
    plain, lift = (
        scores(lister, events, 3, list(range(1200)), without_popularity=flag).astype(float)
        for flag in (False, True)
    )
    counts = event_counts(aisles)
    has_events = counts > 0
    ratio = plain / (1 - plain) / (lift / (1 - lift))
    np.testing.assert_allclose(
        ratio[has_events] / ratio[counts.argmax()],
        ((counts + 1) / (counts.max() + 1))[has_events],
        rtol=1e-2,
    )
    assert ratio.sum() == pytest.approx(1, rel=1e-2)


def test_a_log_without_repeats_teaches_that_seen_items_are_unlikely(lister, events, retrieved):
    free = lister.score(None, events, options=Options(top_k=10)).scored
    assert (lists(free) == lists(retrieved.scored)).mean() > 0.9


def test_a_log_of_habits_teaches_which_seen_item_comes_back(tmp_path, quick_training):
    """Each user goes round three items of their own, which no other user has."""
    user, step = np.divmod(np.arange(400 * 9), 9)
    log = pa.table({"user_id": user, "item_id": 3 * user + step % 3, "timestamp": step})
    paths = write(tmp_path, events=log)
    dien_batch.train(paths["events"], tmp_path / "run", until=8, epochs=1)
    output = tmp_path / "lists.parquet"
    cli("predict", tmp_path / "run", histories=paths["events"], as_of=8, top_k=1, output=output)
    best = pq.read_table(output)
    assert np.mean(best["item_id"].to_numpy() == 3 * best["user_id"].to_numpy() + 2) > 0.95


def test_a_newer_item_table_adds_and_retires_items_and_old_scores_stay(
    aisles, lister, events, tmp_path
):
    kept = np.arange(7, 1200)
    items = write(tmp_path, items={"item_id": [10_000, 5_000, *kept], "aisle": [0, 7, *kept // 20]})
    shown = cli("export", aisles["run"], **items, output=tmp_path / "bundle").output
    assert "7 of the model's items are not in the items table" in shown
    grown, asked = dien_batch.Scorer(tmp_path / "bundle"), [*range(0, 1200, 7), 10_000, -5]
    before, after = scores(lister, events, 3, asked), scores(grown, events, 3, asked)
    np.testing.assert_allclose(after[:-2], before[:-2], rtol=1e-2)
    assert after[-2] > 1000 * after[-1]

    def listed(**tables):
        scored = grown.score(None, events[:1], options=Options(top_k=2000), **tables).scored
        return sorted(scored["item_id"].to_pylist())

    assert listed() == [*kept, 5_000, 10_000]
    assert listed(available={"item_id": [3, 9]}) == [3, 9]


@pytest.mark.parametrize("history", [[], [4, -5, 9, 4, *range(40, 100)], [7, 8, 7, 9]])
@pytest.mark.parametrize("flags", [[], ["--without-popularity"]])
def test_the_example_computes_the_signals_as_the_package_does(
    history, flags, aisles, lister, monkeypatch, capsys
):
    items = [4, 7, 9, 10, 99, 100, 700, -5]
    command = [str(ROOT / "export" / "score_bundle.py"), str(aisles["bundle"]), *flags]
    command += ["--history", *map(str, history), "--candidates", *map(str, items)]
    monkeypatch.setattr(sys, "argv", command)
    runpy.run_path(command[0], run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    histories = pa.table({"user_id": [1], "history": pa.array([history], pa.list_(pa.int64()))})
    expected = scores(lister, histories, 1, items, without_popularity=bool(flags))
    np.testing.assert_allclose([float(line.split()[1]) for line in lines], expected, rtol=1e-4)


def test_a_model_without_statistics_scores_every_item_and_says_to_retrain(caplog):
    stored = ROOT / "tests" / "formats" / "1"
    scorer = dien_batch.Scorer(stored / "bundle")
    tables = {name: pq.read_table(stored / f"{name}.parquet") for name in ("histories", "users")}
    scorer.score(pq.read_table(stored / "candidates.parquet"), **tables)
    assert "Retraining" not in caplog.text
    options = Options(top_k=3, context={"device": "desk", "hour": 9})
    counts = scorer.score(None, **tables, options=options).counts
    assert caplog.text.count("Retraining") == 1
    assert counts["rows_read"] == counts["users"] * ITEMS > 0


@pytest.mark.parametrize("is_given", [False, True])
def test_an_audience_has_no_unknown_item_and_no_user_without_history(is_given, lister):
    histories = {"user_id": [1, 2, 3], "history": [[5, 6], [], [700]]}
    pairs = {"user_id": [1, 2, 3] * 2, "item_id": [100] * 3 + [-5] * 3}
    tables = {"candidates": pairs if is_given else None, "available": {"item_id": [100, -5]}}
    scores = lister.score(**tables, histories=histories, options=Options(top_users=3))
    assert sorted(scores.scored["user_id"].to_pylist()) == [1, 3]
    assert scores.rejected["item_id"].to_pylist() == [-5] * 3
    assert scores.counts["rows_no_history"] == 1


def test_lifts_that_all_round_to_one_keep_their_order(lister, aisles, events, monkeypatch):
    """With equal chances of being next, the rarest item has the largest lift."""
    items = np.unique(event_counts(aisles), return_index=True)[1][1:11]
    nearly_one = np.float32(1 - 1e-6)
    monkeypatch.setattr(
        lister._engine, "values", lambda _, rows, __: np.full(len(rows), nearly_one)
    )
    options = Options(top_k=10, without_popularity=True)
    scored = lister.score({"user_id": [3] * 10, "item_id": items}, events, options=options).scored
    assert scored["score"].to_pylist() == [1] * 10
    assert scored["item_id"].to_pylist() == items.tolist()
