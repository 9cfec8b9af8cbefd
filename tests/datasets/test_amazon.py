"""`prepare amazon`, on generated files in the layout of each edition."""

import gzip
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from helpers import cli, refusal


def amazon_files(folder, suffix=""):
    rng = np.random.default_rng(0)
    reviews = [
        {"reviewerID": f"U{user}", "asin": f"{item:04d}", "overall": 5.0, "unixReviewTime": day}
        for user in range(30)
        for day, item in enumerate(rng.choice(40, 5, replace=False).tolist(), start=1)
    ]
    products = [
        {"asin": f"{item:04d}", "title": "Women's", "categories": [["All", f"é{item % 3}"], ["X"]]}
        for item in range(1, 45)
    ]
    files = {"reviews": folder / f"r.json{suffix}", "metadata": folder / f"m.json{suffix}"}
    lines = map(json.dumps, reviews), map(repr, [*products, {"asin": "0000"}])
    for file, content in zip(files.values(), lines, strict=True):
        with (gzip.open if suffix else open)(file, "wt", encoding="utf-8") as stream:
            stream.write("\n".join(content) + "\n")
    return files, reviews


def rows(file):
    return [tuple(row.values()) for row in pq.read_table(file).to_pylist()]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_each_last_review_is_held_out_among_unseen_items(suffix, tmp_path):
    files, reviews = amazon_files(tmp_path, suffix)
    cli("prepare", "amazon", **files, negatives=9, output=tmp_path / "out")
    pairs = {(r["reviewerID"], r["asin"]): r["unixReviewTime"] for r in reviews}
    last = {pair for pair, day in pairs.items() if day == 5}
    candidates = rows(tmp_path / "out" / "candidates.parquet")
    assert {row[:2] for row in rows(tmp_path / "out" / "events.parquet")} == set(pairs) - last
    assert {row[:2] for row in candidates if row[2]} == last
    assert not {row[:2] for row in candidates if not row[2]} & set(pairs)
    assert len(set(candidates)) == 30 * 10
    categories = dict(rows(tmp_path / "out" / "items.parquet"))
    assert (categories["0000"], categories["0007"]) == (None, "é1")
    assert "--overwrite" in refusal("prepare", "amazon", **files, output=tmp_path / "out")


def test_ranking_keeps_one_days_reviews_in_file_order(tmp_path):
    files, reviews = amazon_files(tmp_path)
    lines = (json.dumps({**review, "unixReviewTime": 10**9}) for review in reviews)
    files["reviews"].write_text("\n".join(lines))
    product = {
        "asin": reviews[0]["asin"],
        "brand": "Acme",
        "categories": [["A", "b", "c"], ["A", "b"]],
    }
    files["metadata"].write_text(repr(product))
    cli("prepare", "amazon", **files, ranking=True, output=tmp_path / "out")

    pairs = [(review["reviewerID"], review["asin"]) for review in reviews]
    assert set(rows(tmp_path / "out" / "held_out.parquet")) == set(pairs[4::5])
    events = sorted(rows(tmp_path / "out" / "events.parquet"), key=lambda row: row[2])
    assert [row[:2] for row in events if row[0] == "U0"] == pairs[:4]
    assert len({row[2] for row in events}) == 4
    assert (product["asin"], "c", ["Acme", "b", "c"]) in rows(tmp_path / "out" / "items.parquet")


def test_metadata_is_never_run(tmp_path):
    files, _ = amazon_files(tmp_path)
    files["metadata"].write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    assert "line 1" in refusal("prepare", "amazon", **files, output=tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_the_papers_protocol_has_one_target_and_one_negative_a_user(tmp_path):
    files, reviews = amazon_files(tmp_path)
    cli("prepare", "amazon", **files, paper_protocol=True, output=tmp_path)
    samples, tested = (rows(tmp_path / f"{name}.parquet") for name in ("samples", "candidates"))
    last = {(r["reviewerID"], r["asin"]) for r in reviews if r["unixReviewTime"] == 5}
    assert {row[:2] for row in samples + tested if row[2]} == last
    assert len({(row[0], row[2]) for row in samples + tested}) == len(samples + tested) == 60
    assert 2 <= len(tested) <= 8
    assert not {row[0] for row in samples} & {row[0] for row in tested}
    assert min(row[3] for row in samples) > max(row[2] for row in rows(tmp_path / "events.parquet"))


@pytest.mark.parametrize("year", [2014, 2018, 2023])
def test_each_edition_gives_the_same_events(year, tmp_path):
    files, reviews = amazon_files(tmp_path)
    cli("prepare", "amazon", **files, output=tmp_path / "2014")
    key, path = {
        2014: ("asin", "categories"),
        2018: ("asin", "category"),
        2023: ("parent_asin", "categories"),
    }[year]
    products = [{key: f"{n:04d}", path: ["Toys", "Kites"], "price": None} for n in range(40)]
    files["metadata"].write_text("\n".join(map(repr if year == 2014 else json.dumps, products)))
    if year == 2023:
        names = "user_id", "parent_asin", "asin", "timestamp"
        values = [(r["reviewerID"], r["asin"], "red", 1000 * r["unixReviewTime"]) for r in reviews]
        files["reviews"].write_text(
            "\n".join(json.dumps(dict(zip(names, x, strict=True))) for x in values)
        )
    cli("prepare", "amazon", **files, output=tmp_path / "out")
    assert rows(tmp_path / "out" / "events.parquet") == rows(tmp_path / "2014" / "events.parquet")
    assert set(dict(rows(tmp_path / "out" / "items.parquet")).values()) == {"Kites"}


def test_times_in_milliseconds_are_refused(tmp_path):
    files, reviews = amazon_files(tmp_path)
    late = [{**review, "unixReviewTime": 10**12} for review in reviews]
    files["reviews"].write_text("\n".join(map(json.dumps, late)))
    assert "in seconds" in refusal("prepare", "amazon", **files, output=tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))
