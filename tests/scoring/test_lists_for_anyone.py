"""Named users, nested lists and vectors, each held to the plain lists. Rules by item features."""

import multiprocessing
import pickle
import runpy
import shutil
from concurrent.futures import ProcessPoolExecutor

import apache_beam as beam
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that
from deltalake import DeltaTable
from hypothesis import given, settings
from hypothesis import strategies as st

import dien_batch
from dien_batch import DienError, Options, Scorer
from dien_batch._storage import Location
from dien_batch.retrieval import Retriever, _sources
from dien_batch.scoring import Bundle
from dien_batch.tables import plain_table

from cached_models import cache_models
from helpers import (
    DAY,
    ITEMS,
    ROOT,
    START,
    USERS,
    cli,
    lively_run,
    refusal,
    replace,
    store,
    summary,
    write,
)

NEW = [500, 501, 502]
RULES = {
    "exclude_seen": st.booleans(),
    "max_per": st.sampled_from([{}, {"category": 2}, {"category": 1, "shelf": 2}]),
    "boost": st.sampled_from([None, "price", "margin"]),
    "as_of": st.sampled_from([None, START + 9 * DAY]),
    "without_popularity": st.booleans(),
    "explain": st.sampled_from([None, 1]),
    "top_k": st.integers(1, 6),
}
STOCK = pa.table({"item_id": range(2, ITEMS), "shelf": np.arange(2, ITEMS) % 4})
STOCK = replace(STOCK, margin=[np.arange(2, ITEMS) % 5 + 1.0])


@pytest.fixture(scope="module")
def events(rich):
    return pq.read_table(rich["events"])


@pytest.fixture(scope="module")
def lister(rich):
    return Scorer(rich["bundle"], device="cpu")


def rows_of(table):
    """In one order, with scores rounded, since calls of other shapes differ in the last digits."""
    rows = table.drop_columns([x for x in table.column_names if x == "explanation"]).to_pylist()
    rows = (row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in rows)
    return sorted(rows, key=lambda row: (row["user_id"], row["rank"], row["item_id"]))


def flat(nested):
    lists = [name for name in nested.column_names if isinstance(nested[name][0].as_py(), list)]
    parents = pc.list_parent_indices(nested[lists[0]])
    return pa.table(
        {
            name: pc.list_flatten(nested[name]) if name in lists else nested[name].take(parents)
            for name in nested.column_names
        }
    )


@settings(max_examples=30)
@given(
    rules=st.fixed_dictionaries(RULES),
    named=st.lists(st.integers(0, USERS - 1), min_size=1, max_size=8),
    retrieves=st.booleans(),
)
def test_named_users_and_nested_lists_are_the_plain_lists(rules, named, retrieves, lister, events):
    excluded = pa.table({"user_id": [named[0], NEW[0], NEW[0]], "item_id": [4, 5, 6]})
    # In plain lists, a user is there without a history if none of their events can be used.
    unusable = replace(events[:3], user_id=[NEW], item_id=pa.nulls(3, pa.int64()))

    def lists(log, for_users=None, **more):
        options = Options(**rules, **more)
        tables = {"available": STOCK, "exclude": excluded, "for_users": for_users}
        return lister.score(None, log, options=options, **tables).scored

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Retriever, "is_worthwhile", lambda *_: retrieves)
        plain = lists(pa.concat_tables([events, replace(unusable, timestamp=[[START] * 3])]))
        own, nested = (lists(events, named + NEW, nested=x) for x in (False, True))

    assert set(own["user_id"].to_pylist()) == {*named, *NEW}
    in_both = pa.array(set(plain["user_id"].to_pylist()) & {*named, *NEW})
    of_both = (x.filter(pc.is_in(x["user_id"], in_both)) for x in (own, plain))
    assert rows_of(next(of_both)) == rows_of(next(of_both))
    assert len(nested) == len({*named, *NEW})
    assert flat(nested).to_pylist() == own.to_pylist()


@settings(max_examples=6)
@given(as_of=RULES["as_of"], without_popularity=st.booleans(), is_named=st.booleans())
def test_the_vectors_rank_as_retrieval_does(
    as_of, without_popularity, is_named, rich, lister, events, tmp_path_factory
):
    folder, found = tmp_path_factory.mktemp("vectors"), []
    rules = {"as_of": as_of, "without_popularity": without_popularity}
    named = write(folder, for_users={"user_id": [3, 7, *NEW]}) if is_named else {}
    dien_batch.vectors(rich["bundle"], folder / "items")
    with pytest.MonkeyPatch.context() as patch:
        cache_models(patch)
        dien_batch.vectors(
            rich["bundle"], folder / "users", histories=rich["events"], buckets=3, **rules, **named
        )
        patch.setattr(Retriever, "is_worthwhile", lambda *_: True)
        best = _sources.Nearest.best
        patch.setattr(
            _sources.Nearest, "best", lambda *x: found.append(best(*x[:2], 5)) or found[-1]
        )
        lists = lister.score(None, events, options=Options(top_k=1, **rules), **named).scored

    items, users = (pq.read_table(folder / name) for name in ("items", "users"))
    assert sorted(users["user_id"].to_pylist()) == sorted(lists["user_id"].to_pylist())
    users = users.take(pc.index_in(lists["user_id"], users["user_id"].combine_chunks()))
    products = np.array(users["vector"].to_pylist()) @ np.array(items["vector"].to_pylist()).T
    catalog = Bundle.load(Location.parse(rich["bundle"])).encoders.items
    retrieved = catalog.decode(found[0].items).cast("string").cast("int64")
    places = pc.index_in(retrieved, items["item_id"].combine_chunks()).to_numpy()
    np.testing.assert_allclose(
        products[found[0].rows, places].reshape(-1, 5), -np.sort(-products)[:, :5], atol=1e-5
    )


def test_vectors_say_what_they_need(rich, bundle, paths, tmp_path):
    assert "no interest vector" in refusal("vectors", model=bundle, output=tmp_path / "a")
    assert "no interest vector" in refusal(
        "vectors", model=bundle, histories=paths["events"], output=tmp_path / "a"
    )
    assert "--as-of is for the users'" in refusal(
        "vectors", model=rich["bundle"], as_of=1, output=tmp_path / "a"
    )
    assert "Wrote 30 rows" in cli("vectors", model=rich["bundle"], output=tmp_path / "a").output


@pytest.mark.parametrize("output_format", ["parquet", "delta"])
@pytest.mark.parametrize("kind", ["lists", "audiences", "requests", "related"])
def test_each_kind_of_list_is_nested_in_each_format(kind, output_format, rich, shop, tmp_path):
    pairs = replace(shop["candidates"], page=[np.arange(len(shop["candidates"])) % 2])
    pairs = replace(pairs, note=pairs["row"].cast("string").dictionary_encode())
    given = write(tmp_path, candidates=pairs, available=STOCK, for_users={"user_id": [3, 7, *NEW]})
    job = {"histories": rich["events"], "buckets": 3}
    command, flags, keys = {
        "lists": (
            "score",
            job | {"top_k": 3, "explain": 1, "for_users": given["for_users"]},
            ["user_id"],
        ),
        "audiences": (
            "score",
            job | {"top_users": 3, "available": given["available"]},
            ["item_id"],
        ),
        "requests": (
            "score",
            job | {"top_k": 3, "group_by": "page", "candidates": given["candidates"]},
            ["user_id", "page"],
        ),
        "related": ("related", {"top_k": 3, "kind": "similar"}, ["item_id"]),
    }[kind]
    cli(command, model=rich["bundle"], **flags, output=tmp_path / "plain")
    cli(
        command,
        model=rich["bundle"],
        **flags,
        output=tmp_path / "nested",
        nested=True,
        output_format=output_format,
    )

    read = pq.read_table if output_format == "parquet" else lambda x: pa.table(DeltaTable(x).scan())
    plain, nested = (
        plain_table(pq.read_table(tmp_path / "plain")),
        plain_table(read(tmp_path / "nested")),
    )
    assert len(nested) == len(plain.group_by(keys).aggregate([]))
    in_order = [(name, "ascending") for name in keys]
    assert (
        flat(nested.sort_by(in_order)).to_pylist()
        == plain.sort_by([*in_order, ("rank", "ascending")]).to_pylist()
    )


def test_a_nested_result_serves_as_exclude(lister, events):
    first, nested = (
        lister.score(None, events, options=Options(top_k=2, nested=x)).scored for x in (False, True)
    )
    later = (
        lister.score(None, events, options=Options(top_k=2), exclude=x).scored
        for x in (first, nested)
    )
    assert next(later) == next(later) != first


def test_named_users_in_a_pipeline_of_ones_own(rich, lister, events):
    options, named = Options(top_k=2, nested=True), pa.table({"user_id": ["3", "new"]})
    expected = lister.score(None, events, options=options, for_users=named).scored

    def check(tables):
        assert rows_of(flat(pa.concat_tables(tables))) == rows_of(flat(expected))

    with beam.Pipeline("FnApiRunner") as pipeline:
        tables = {"histories": events, "for_users": named}
        tables = {role: pipeline | role >> beam.Create([table]) for role, table in tables.items()}
        assert_that(
            (tables | dien_batch.ScoreCandidates(rich["bundle"], options=options, buckets=3))[
                "scored"
            ],
            check,
        )


@pytest.mark.parametrize(
    ("ids", "is_refused"),
    [
        (["fallback"], False),
        (list(range(1000, 1100)), False),
        ([*map(str, range(10)), *(f"guest-{n}" for n in range(60))], False),
        ([f"U{n}" for n in range(30)], True),
        ([f"{n:05}" for n in range(30)], True),
        ([f"{n}.0" for n in range(30)], True),
    ],
    ids=["one", "all new", "some of another form", "a prefix", "padding", "floats as text"],
)
def test_new_users_trip_no_check_and_respelled_ones_do(
    ids, is_refused, rich, tmp_path, monkeypatch
):
    cache_models(monkeypatch)
    job = {"model": rich["bundle"], "histories": rich["events"], "top_k": 2, "buckets": 4}
    job |= write(tmp_path, for_users={"user_id": [*ids, None, ids[0]]}) | {
        "output": tmp_path / "out"
    }
    if is_refused:
        assert "ids of another form" in refusal("score", **job)
    cli("score", **job, max_cold_users=1 if is_refused else None)
    assert sorted(pq.read_table(job["output"])["user_id"].to_pylist()) == sorted(ids * 2)
    assert len(summary(job["output"])["warnings"]) == 1 + (
        is_refused or "guest-0" in ids
    )  # and a null id


@pytest.mark.parametrize("kind", [list, set, np.array, pa.array, pd.Series, pd.Index, pl.Series])
def test_a_scorer_takes_named_users_in_any_collection(kind, lister):
    lists = lister.score(None, None, options=Options(top_k=1), for_users=kind(NEW)).scored
    assert sorted(lists["user_id"].to_pylist()) == NEW


def test_named_users_keep_only_their_candidates(lister, events, shop):
    scores = lister.score(
        shop["candidates"], events, options=Options(top_k=1), for_users=[3, 7, 999]
    )
    assert sorted(scores.scored["user_id"].to_pylist()) == [3, 7]
    assert (scores.counts["users"], scores.counts["short_lists"]) == (2, 0)
    assert scores.counts["rows_other_users"] > 500


@pytest.mark.parametrize("rules", [{"max_per": {"Category": 1}}, {"boost": "price"}], ids=str)
def test_a_rule_takes_a_feature_of_the_model_as_it_takes_a_column(
    rules, rich, lister, events, shop
):
    items, options = shop["items"].drop_columns("tags"), Options(top_k=3, **rules)
    known = shop["candidates"].filter(pc.field("item_id") < ITEMS)
    for candidates in (None, known):
        by_feature, by_column = (
            lister.score(candidates, events, options=options, available=x).scored
            for x in (None, items)
        )
        assert (
            by_feature
            == by_column
            != lister.score(candidates, events, options=Options(top_k=3)).scored
        )
    flags = {"histories": events, "truth": known[:50], "k": 3, **rules}
    by_feature, by_column = (
        dien_batch.backtest(rich["bundle"], **flags, available=x)["methods"] for x in (None, items)
    )
    assert by_feature == by_column


def test_a_refresh_brings_the_rules_new_values(rich, events, tmp_path):
    items = pq.read_table(rich["items"])
    items = replace(
        items, price=[[1e6 if n == 5 else None if n == 6 else 1.0 for n in range(ITEMS)]]
    )
    dien_batch.refresh(rich["bundle"], tmp_path / "fresh", events=events, items=items[:9])
    lists = Scorer(tmp_path / "fresh").score(None, events, options=Options(top_k=1, boost="price"))
    assert set(lists.scored["item_id"].to_pylist()) == {5}
    pages = dien_batch.related(
        tmp_path / "fresh", tmp_path / "pages", kind="similar", top_k=9, max_per={"category": 1}
    )
    assert pages["counts"]["rows_written"] == 3 * ITEMS
    with pytest.raises(DienError, match="no feature of the model with one value"):
        Scorer(tmp_path / "fresh").score(
            None, events, options=Options(top_k=1, max_per={"tags": 1})
        )


def test_a_new_user_gets_the_list_of_their_profile_which_may_be_a_list(shop, tmp_path):
    rng = np.random.default_rng(0)
    likes = [list(rng.choice(list("abcd"), n, replace=False)) for n in rng.integers(3, size=USERS)]
    paths = write(tmp_path, events=shop["events"], users={"user_id": range(USERS), "likes": likes})
    store(lively_run(paths, "default", embedding_size=4), tmp_path)
    profiles = {"user_id": NEW, "likes": [["a", "c"], ["c", "z", "a", "a"], list("abcd")]}
    flags = write(tmp_path, users=profiles, for_users={"user_id": [*NEW, 999]})
    flags |= {"histories": paths["events"], "top_k": ITEMS}
    scores = []
    for model, engine in [("run", None), ("bundle", "auto"), ("bundle", "onnxruntime")]:
        cli(
            "predict",
            tmp_path / model,
            **flags,
            engine=engine,
            output=tmp_path / "x",
            overwrite=True,
        )
        lists = pq.read_table(tmp_path / "x").sort_by(
            [("user_id", "ascending"), ("item_id", "ascending")]
        )
        scores.append(lists["score"].to_numpy().reshape(4, ITEMS))
    np.testing.assert_allclose(scores[1:], [scores[0]] * 2, rtol=1e-3)
    np.testing.assert_allclose(scores[0][0], scores[0][1], rtol=1e-4)
    assert min(np.abs(scores[0][0] / other - 1).max() for other in scores[0][2:]) > 1e-2
    example = runpy.run_path(str(ROOT / "export/score_bundle.py"))
    own = example["score"](
        tmp_path / "bundle", example["History"]([]), ["0", "1"], {"likes": "c,a"}
    )
    np.testing.assert_allclose(own, scores[0][0, :2], rtol=1e-3)


def test_a_scorer_goes_to_a_process_pool_and_stays_with_its_bundle(
    bundle, full_model, shop, clean, tmp_path
):
    scorer = Scorer(shutil.copytree(bundle, tmp_path / "bundle"), device="cpu")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert (
            pool.submit(scorer.score, shop["candidates"], shop["events"]).result().scored == clean
        )
    stored = pickle.dumps(scorer)
    assert len(stored) < 2000
    shutil.rmtree(tmp_path / "bundle")
    shutil.copytree(full_model / "bundle", tmp_path / "bundle")
    with pytest.raises(DienError, match="was replaced after this Scorer"):
        pickle.loads(stored).score(shop["candidates"], shop["events"])
