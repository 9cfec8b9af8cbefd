"""Top K, seen items, the whole catalog and points in time, against plain Python."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError, Options, Scorer
from dien_batch.pipeline import _buckets, _job
from dien_batch.replay import Log
from dien_batch.retrieval import Retriever
from dien_batch.runs import TorchEngine
from dien_batch.scoring import Cohort, Scores
from dien_batch.scoring.steps import _candidates
from dien_batch.scoring.steps import _line as _steps
from dien_batch.tables import Scratch

from helpers import (
    DAY,
    ITEMS,
    START,
    USERS,
    assert_same_scores,
    cli,
    lively_run,
    refusal,
    replace,
    summary,
    write,
)


def best(table, k):
    frame = table.to_pandas().assign(text=lambda rows: rows["item_id"].astype(str))
    frame = frame.sort_values(
        ["user_id", "score", "text"], ascending=[True, False, True], kind="stable"
    )
    frame = frame.drop_duplicates(["user_id", "item_id"])
    frame["rank"] = frame.groupby("user_id").cumcount() + 1
    return frame[frame["rank"] <= k]


def ranked(table, *names):
    frame = table if hasattr(table, "iloc") else table.to_pandas()
    return frame.sort_values(["user_id", "rank"])[["user_id", "rank", *names]].values.tolist()


def pairs(table):
    return list(zip(table["user_id"].to_pylist(), table["item_id"].to_pylist(), strict=True))


@pytest.mark.parametrize("k", [1, 5, 1000])
def test_top_k(k, job, clean, many_buckets):
    cli("score", **job, top_k=k)
    expected, counts = best(clean, k), summary(job["output"])["counts"]
    assert ranked(pq.read_table(job["output"]), "row") == ranked(expected, "row")
    distinct = len(set(pairs(clean)))
    assert counts["rows_written"] == len(expected)
    assert counts["rows_duplicate"] == len(clean) - distinct > 0
    assert counts["rows_below_top_k"] == distinct - len(expected)


def test_equal_scores_rank_by_item_id_in_any_row_order(scorer, shop):
    unknown = ["zz", "b", "a10", "a9"]
    for items in (unknown, unknown[::-1]):
        scores = scorer.score(
            {"user_id": [1] * 4, "item_id": items}, shop["events"], options=Options(top_k=3)
        )
        assert scores.scored["item_id"].to_pylist() == ["a10", "a9", "b"]


def test_one_heavy_user_is_ranked_in_chunks(job, scorer, shop, tmp_path, monkeypatch):
    items = np.random.default_rng(0).integers(ITEMS, size=5000)
    items[items == items[0]] = 999
    heavy = pa.table({"row": range(5000), "user_id": [1] * 5000, "item_id": items})
    write(tmp_path / "c", **{f"part{i}": heavy[i * 500 : (i + 1) * 500] for i in range(10)})
    monkeypatch.setattr(_job, "READ_ROWS", 500)
    monkeypatch.setattr(_buckets, "_CHUNK_ROWS", 500)
    sizes, real = [], _steps.score
    monkeypatch.setattr(_steps, "score", lambda *args: sizes.append(len(args[-1])) or real(*args))
    cli("score", **{**job, "candidates": tmp_path / "c"}, top_k=20)
    assert max(sizes) <= 1000
    expected = best(scorer.score(heavy, shop["events"]).scored, 20)
    assert ranked(pq.read_table(job["output"]), "item_id") == ranked(expected, "item_id")


def test_exclude_seen_looks_at_the_whole_history(job, shop, clean, many_buckets):
    seen = set(pairs(shop["events"]))
    unseen = clean.filter([pair not in seen for pair in pairs(clean)])
    cli("score", **job, exclude_seen=True)
    assert_same_scores(job["output"], unseen)
    assert summary(job["output"])["counts"]["rows_seen"] == len(clean) - len(unseen) > 0


def test_the_whole_catalog_equals_its_cross_product(job, scorer, shop, many_buckets, monkeypatch):
    monkeypatch.setattr(_candidates, "_BATCH_ROWS", 70)
    users, items = np.divmod(np.arange(USERS * ITEMS), ITEMS)
    cross = scorer.score(
        {"user_id": users, "item_id": items}, shop["events"], options=Options(exclude_seen=True)
    )
    cli("score", **{**job, "candidates": None}, top_k=4, exclude_seen=True)
    scored = pq.read_table(job["output"])
    assert scored.schema == pa.schema(
        {"user_id": pa.int64(), "item_id": pa.int64(), "score": pa.float32(), "rank": pa.int32()}
    )
    assert ranked(scored, "item_id") == ranked(best(cross.scored, 4), "item_id")
    assert summary(job["output"])["counts"]["rows_read"] == USERS * ITEMS


def before(events, time):
    return events.filter(pc.less(events["timestamp"], pa.scalar(time)))


@pytest.mark.parametrize("exclude_seen", [None, True])
def test_each_row_sees_only_events_strictly_before_its_time(
    exclude_seen, job, scorer, shop, tmp_path, many_buckets
):
    days = np.random.default_rng(0).integers(13, size=len(shop["candidates"]))
    job |= write(
        tmp_path, candidates=replace(shop["candidates"], timestamp=pa.array(START + DAY * days))
    )
    cli("score", **job, exclude_seen=exclude_seen, as_of="2024-01-10")
    options = Options(exclude_seen=bool(exclude_seen))
    expected = [
        scorer.score(
            shop["candidates"].filter(days == day),
            before(shop["events"], START + DAY * min(day, 9)),
            options=options,
        ).scored
        for day in range(13)
    ]
    assert_same_scores(job["output"], pa.concat_tables(expected))


def test_a_candidate_time_can_be_missing_or_ignored(scorer, shop, clean):
    times = pa.array([None] + [START.item()] * (len(clean) - 1))
    candidates = replace(shop["candidates"], timestamp=times)
    assert scorer.score(candidates, shop["events"]).rejected["reason"].to_pylist() == [
        "missing timestamp"
    ]
    assert_same_scores(
        scorer.score(candidates, shop["events"], options=Options(ignore_time=True)).scored, clean
    )


CUTOFF = int((START + 5 * DAY).astype("datetime64[s]").astype(int))
TIMES = {
    "local": lambda times: times,
    "utc": lambda times: times.cast(pa.timestamp("ms", "UTC")),
    "dates": lambda times: times.cast(pa.date32()),
    "seconds": lambda times: times.cast(pa.timestamp("s")).cast(pa.int64()),
    "floats": lambda times: pc.divide(times.cast(pa.int64()), 1e6),
}


def as_of(scorer, shop, form, **options):
    events = replace(shop["events"], timestamp=TIMES[form](shop["events"]["timestamp"]))
    return scorer.score(shop["candidates"], events, options=Options(**options)).scored


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("local", {"as_of": datetime.datetime(2024, 1, 6)}),
        ("local", {"as_of": "2024-01-05T15:00:00Z", "time_zone": "Asia/Tokyo"}),
        ("utc", {"as_of": "2024-01-06T09:00+09:00"}),
        ("utc", {"as_of": CUTOFF * 1000, "time_unit": "ms"}),
        ("dates", {"as_of": "2024-01-06"}),
        ("seconds", {"as_of": CUTOFF}),
        ("seconds", {"as_of": CUTOFF + 0.5}),
        ("floats", {"as_of": "2024-01-06", "time_unit": "s", "time_zone": "UTC"}),
    ],
)
def test_one_instant_in_many_spellings(form, options, scorer, shop):
    expected = scorer.score(shop["candidates"], before(shop["events"], START + 5 * DAY)).scored
    assert_same_scores(as_of(scorer, shop, form, **options), expected)


@pytest.mark.parametrize(
    ("form", "options", "fix"),
    [
        ("local", {"as_of": "2024-01-06T00:00Z"}, "--time-zone"),
        ("utc", {"as_of": "2024-01-06"}, "--time-zone"),
        ("seconds", {"as_of": "2024-01-06T00:00Z"}, "--time-unit"),
        ("seconds", {"as_of": CUTOFF * 1000}, "different units"),
        ("seconds", {"as_of": 20240106}, "--time-unit"),
        ("utc", {"as_of": 20240106, "time_unit": "s"}, "--time-zone"),
        ("utc", {"as_of": CUTOFF * 1000, "time_unit": "s"}, "--time-unit"),
        ("local", {"as_of": "2024-01-06", "time_zone": "Mars"}, "zone 'Mars'"),
    ],
)
def test_times_that_cannot_be_compared_safely(form, options, fix, scorer, shop):
    with pytest.raises(DienError, match=fix):
        as_of(scorer, shop, form, **options)


def test_lists_have_no_times_to_cut_at(job, tmp_path):
    job |= write(tmp_path, histories={"user_id": [1], "history": [[2, 3]]})
    assert "lists have no times" in refusal("score", **job, as_of="2024-01-06")


def test_no_list_is_made_for_a_user_who_does_not_exist_yet(scorer, job):
    times = [START.item(), (START + 9 * DAY).item(), None]
    events = {"user_id": [1, 2, 3], "item_id": [5, 6, 7], "timestamp": times}
    scores = scorer.score(None, events, options=Options(top_k=1, as_of="2024-01-05"))
    assert scores.scored["user_id"].to_pylist() == [1, 3]
    assert (scores.counts["events"], scores.counts["short_lists"]) == (1, 0)
    flags = {"histories": job["histories"], "output": job["output"], "as_of": "2023-01-01"}
    assert "no event is before --as-of" in refusal("predict", job["model"], **flags, top_k=1)


def test_an_event_without_a_time_is_still_seen(scorer):
    events = {"user_id": [1, 1, 2], "item_id": [5, 6, 7], "timestamp": [START.item(), None, None]}
    scored = scorer.score(None, events, options=Options(top_k=ITEMS, exclude_seen=True)).scored
    assert len(scored) == 2 * ITEMS - 3
    assert not {(1, 5), (1, 6), (2, 7)} & set(pairs(scored))


@pytest.mark.parametrize("form", ["local", "dates", "seconds"])
def test_a_time_column_under_another_name_is_not_ignored(form, scorer, shop):
    days = pa.array(START + DAY * (3 + np.arange(len(shop["candidates"])) % 9))
    events = replace(shop["events"], timestamp=TIMES[form](shop["events"]["timestamp"]))
    timed = replace(shop["candidates"], timestamp=TIMES[form](days))
    renamed = timed.rename_columns({"timestamp": "shown at"})
    with pytest.raises(DienError, match=r"--column 'timestamp=shown at'.*--ignore-time"):
        scorer.score(renamed, events)
    named = Options(columns={"timestamp": "shown at"})
    expected = scorer.score(timed, events).scored
    assert_same_scores(scorer.score(renamed, events, options=named).scored, expected)
    with pytest.raises(DienError, match="has no column 'shown at'"):
        scorer.score(shop["candidates"], events, options=named)
    scorer.score(renamed, events, options=Options(ignore_time=True))


def test_columns_that_are_no_cut_off_pass(scorer, shop, clean):
    rows = np.arange(len(clean))
    others = {
        "order": [4_000_000_000 + rows],
        "expires": [START + DAY * (20 + rows % 5)],
        "released": [START - DAY * (1000 + rows)],
        "dt": [["2024-01-11"] * len(rows)],
    }
    scored = scorer.score(replace(shop["candidates"], **others), shop["events"]).scored
    assert_same_scores(scored, clean)


@pytest.fixture(scope="module")
def with_context(full_model, shop):
    scorer = Scorer(full_model / "bundle", device="cpu")

    def score(candidates, **options):
        return scorer.score(candidates, shop["events"], shop["users"], Options(**options)).scored

    return score


def test_a_shared_context_is_a_column_with_one_value(with_context):
    lists = with_context(None, top_k=3, context={"Device": "desk", "hour": 20.5})
    pairs = lists.select(["user_id", "item_id"])
    pairs = replace(pairs, device=[["desk"] * len(pairs)], hour=[[20.5] * len(pairs)])
    np.testing.assert_allclose(with_context(pairs)["score"], lists["score"], atol=2e-6)
    on_phones = with_context(pairs, context={"device": "phone"})["score"].to_numpy()
    assert np.abs(on_phones - lists["score"].to_numpy()).max() > 1e-3


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"device": "tv", "hour": 1}, "does not know. Give one such as 'desk', 'phone'"),
        ({"device": "desk", "hour": "noon"}, "Give a number"),
        ({"devise": "desk"}, "Did you mean 'device'"),
        ({"device": "desk"}, "--context hour=VALUE"),
    ],
)
def test_a_context_that_the_model_cannot_use(context, message, with_context):
    with pytest.raises(DienError, match=message):
        with_context(None, top_k=3, context=context)


def test_one_models_lists_are_anothers_candidates(job, full_model, paths, with_context, tmp_path):
    cli("score", **job | {"candidates": None}, top_k=6, explain=1)
    lists = pq.read_table(job["output"])
    job |= {"model": full_model / "bundle", "candidates": job["output"], "output": tmp_path / "2"}
    context = ["--context", "device=desk", "--context", "hour=3"]
    cli("score", *context, **job, users=paths["users"], top_k=2)
    again, results = pq.read_table(job["output"]), ["score", "rank", "explanation"]
    kept = again.select(["user_id", "item_id", *(f"previous_{name}" for name in results)])
    assert all(
        row in lists.to_pylist() for row in kept.rename_columns(lists.schema.names).to_pylist()
    )
    shared = {"device": "desk", "hour": 3}
    expected = with_context(lists.select(["user_id", "item_id"]), top_k=2, context=shared)
    assert ranked(again, "item_id") == ranked(expected, "item_id")
    third = with_context(again, context=shared)
    assert third["previous_previous_rank"].equals(again["previous_rank"])
    assert third["previous_score"].equals(again["score"])


def test_a_model_without_an_interest_vector_scores_the_whole_catalog(scorer, shop, monkeypatch):
    monkeypatch.setattr(Retriever, "is_worthwhile", lambda *_: True)
    monkeypatch.setattr(Retriever, "retrieve", None)
    scores = scorer.score(None, shop["events"], options=Options(top_k=2))
    assert scores.counts["rows_read"] == USERS * ITEMS


@pytest.fixture(scope="module")
def two_labels(shop, paths, tmp_path_factory):
    """An untrained click model with counters, as a function from candidates to its `Scores`."""
    samples = replace(shop["samples"], liked=shop["samples"]["label"])
    tables = write(tmp_path_factory.mktemp("labels"), samples=samples) | {"events": paths["events"]}
    run = lively_run(tables, "clicks", {"context": []}, {"labels": ["label", "liked"]})

    def score(candidates, engine=None, **options):
        cohort = Cohort(run.encoders, Options(**options), shop["events"], None)
        return Scores.collect(engine or TorchEngine(run), cohort, [pa.table(candidates)])

    return run, score


def test_each_label_has_a_score_that_reranking_keeps(two_labels, shop):
    _, score = two_labels
    lists = score(shop["candidates"], top_k=2).scored
    assert lists.column_names[3:] == ["score", "score_liked", "rank"]
    assert not lists["score"].equals(lists["score_liked"])
    assert score(lists).scored["previous_score_liked"].equals(lists["score_liked"])
    assert score(lists[:0], columns={"score": "p"}).scored.column_names[-2:] == ["p", "p_liked"]


def test_an_item_with_refreshed_counts_is_known(two_labels):
    run, score = two_labels
    pairs, engine = {"user_id": [1, 1], "item_id": [501, 502]}, TorchEngine(run)
    later = pa.table({"user_id": [2], "item_id": [501], "timestamp": [(START + 14 * DAY).item()]})
    histories = Cohort(run.encoders, Options(), later, None).histories
    log = Log.for_model(histories, run.encoders, Scratch())
    refreshed = engine.with_statistics(engine.retriever.statistics.at(log, log.end), run.encoders)
    assert score(pairs).counts["unknown_item_rows"] == 2
    assert score(pairs, refreshed).counts["unknown_item_rows"] == 1
    assert score(pairs, refreshed, reject_unknown_items=True).scored["item_id"].to_pylist() == [501]
    assert score(pairs, refreshed, as_of="2024-01-13").counts["rows_without_counters"] == 2
    assert score(pairs, refreshed, as_of="2024-01-16").counts["rows_without_counters"] == 0
