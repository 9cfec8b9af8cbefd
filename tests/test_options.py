"""Top K, seen items, the whole catalog and points in time, against plain Python."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from dien_batch import DienError, Options
from dien_batch.pipeline import _buckets, _stages
from dien_batch.scoring.steps import _candidates
from dien_batch.scoring.steps import _line as _steps

from helpers import (
    DAY,
    ITEMS,
    START,
    USERS,
    assert_same_scores,
    cli,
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
    monkeypatch.setattr(_stages, "READ_ROWS", 500)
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
        ("seconds", {"as_of": 20240106}, "different units"),
        ("utc", {"as_of": 20240106, "time_unit": "s"}, "--time-unit"),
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
