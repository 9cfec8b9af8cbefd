"""The rules that shape a list, against the same rules applied plainly to every pair's score."""

from collections import Counter, defaultdict

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that
from hypothesis import given, settings
from hypothesis import strategies as st

import dien_batch
from dien_batch import DienError, Options
from dien_batch.pipeline import _buckets, _reads, _stages
from dien_batch.retrieval import Cap, walk_lists
from dien_batch.scoring.steps import _candidates

from helpers import COLD_USER, ITEMS, UNKNOWN_ITEM, USERS, cli, refusal, summary, write

DROPPED = "rejected", "unavailable", "seen", "duplicate", "over_cap", "below_top_k"


@pytest.fixture(scope="module")
def world(scorer, shop):
    """Every pair's score, and the pairs that are in the histories."""
    users, items = [*range(USERS), COLD_USER], [*range(ITEMS), UNKNOWN_ITEM]
    pairs = {"user_id": np.repeat(users, len(items)), "item_id": np.tile(items, len(users))}
    scored = scorer.score(pairs, shop["events"]).scored.to_pylist()
    scores = {(row["user_id"], row["item_id"]): row["score"] for row in scored}
    return scores, {(row["user_id"], row["item_id"]) for row in shop["events"].to_pylist()}


@st.composite
def cases(draw):
    """Options, and the tables that they need."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    options = {name: draw(st.booleans()) for name in ("exclude_seen", "reject_unknown_items")}
    kind = draw(st.sampled_from(["top_k", "top_k", "top_k", "top_users", None]))
    is_given = kind is None or draw(st.booleans())
    tables, capped, pool = (
        {"candidates": None, "available": None},
        [],
        [*range(ITEMS), UNKNOWN_ITEM],
    )
    if is_given:
        rows = draw(st.integers(30, 300))
        tables["candidates"] = pa.table(
            {
                "user_id": rng.choice([0, 1, 2, 9, 10, 11, 30, COLD_USER], rows),
                "item_id": rng.choice(pool, rows),
                "request": pa.array(rng.integers(3, size=rows), mask=rng.random(rows) < 0.05),
            }
        )
        slots = pc.divide(tables["candidates"]["item_id"], 7)
        tables["candidates"] = tables["candidates"].append_column("slot", slots)
        capped.append("slot")
    if draw(st.booleans()) or (kind == "top_users" and not is_given):
        items = rng.permutation(pool)[: draw(st.integers(8, len(pool)))]
        tables["available"] = pa.table(
            {
                "item_id": items,
                "brand": pa.array(rng.choice(["a", "b", "c", "d", None], len(items)), pa.string()),
                "color": rng.integers(3, size=len(items)),
            }
        )
        capped += ["brand", "color"]
    if kind:
        options[kind] = draw(st.integers(1, 12))
    if kind == "top_k":
        options["max_per"] = {
            name: draw(st.integers(1, 3)) for name in capped if draw(st.booleans())
        }
        options["group_by"] = "request" if is_given and draw(st.booleans()) else None
    return Options(**options), tables


def plainly(world, options, candidates, available):
    """The rows that must be written, and the counts."""
    (scores, seen), counts = world, Counter()
    stock = available and {row["item_id"]: row for row in available.to_pylist()}
    if candidates is None:
        items = [item for item in stock or range(ITEMS) if options.top_users or item < ITEMS]
        rows = [{"user_id": user, "item_id": item} for user in range(USERS) for item in items]
    else:
        rows = candidates.to_pylist()

    lists = defaultdict(list)
    for row in rows:
        user, item = pair = row["user_id"], row["item_id"]
        no_group = options.group_by and row["request"] is None
        if no_group or (
            (options.reject_unknown_items or candidates is None) and item == UNKNOWN_ITEM
        ):
            counts["rows_rejected"] += 1
            continue
        own = lists[item if options.top_users else (user, options.group_by and row["request"])]
        if stock and item not in stock:
            counts["rows_unavailable"] += 1
        elif options.exclude_seen and pair in seen:
            counts["rows_seen"] += 1
        else:
            own.append((-scores[pair], str(user), str(item), row))

    written, k = [], options.top_k or options.top_users
    for own in lists.values():
        taken, used, met = 0, Counter(), set()
        for *_, row in sorted(own, key=lambda entry: entry[:3]):
            facts = row | (stock[row["item_id"]] if stock else {})
            values = [(name, facts[name]) for name in options.max_per if facts[name] is not None]
            pair = row["user_id"], row["item_id"]
            is_repeat, met = pair in met, met | {pair}
            if k and is_repeat:
                counts["rows_duplicate"] += 1
            elif taken == k:
                counts["rows_below_top_k"] += 1
            elif any(used[value] == options.max_per[value[0]] for value in values):
                counts["rows_over_cap"] += 1
            else:
                used.update(values)
                taken += 1
                written.append((row["user_id"], row["item_id"], taken if k else None))
        counts["short_lists"] += bool(k and taken < k and (taken or options.top_k))
    counts.update(rows_read=len(rows), rows_written=len(written))
    return sorted(written), counts


def assert_as_plainly(world, options, tables, scored, counts, in_chunks=False):
    written, expected = plainly(world, options, **tables)
    rows = [(row["user_id"], row["item_id"], row.get("rank")) for row in scored.to_pylist()]
    assert sorted(rows) == written
    names = ["rows_read", "rows_written", "short_lists", *(f"rows_{name}" for name in DROPPED)]
    if in_chunks:  # a row may fall below K before its twin arrives
        counts = dict(counts)
        for each in (counts, expected):
            each["rows_below_top_k"] += each.pop("rows_duplicate", 0)
        names.remove("rows_duplicate")
    assert {name: counts[name] for name in names} == {name: expected[name] for name in names}


@settings(max_examples=150)
@given(case=cases(), batch_rows=st.sampled_from([90, 10**6]))
def test_a_scorer_applies_the_rules(case, batch_rows, world, scorer, shop):
    options, tables = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_candidates, "_BATCH_ROWS", batch_rows)
        scores = scorer.score(**tables, histories=shop["events"], options=options)
    assert_as_plainly(world, options, tables, scores.scored, scores.counts)
    assert len(scores.rejected) == scores.counts["rows_rejected"]


@settings(max_examples=12)
@given(case=cases(), buckets=st.integers(1, 9), seed=st.integers(0, 99))
def test_the_job_applies_them_for_any_buckets_and_row_order(
    case, buckets, seed, world, bundle, shop, tmp_path_factory
):
    (options, tables), folder, rng = (
        case,
        tmp_path_factory.mktemp("job"),
        np.random.default_rng(seed),
    )
    paths = {}
    for name, table in {**tables, "histories": shop["events"]}.items():
        if table is not None:
            parts = np.array_split(rng.permutation(len(table)), 3)
            write(folder / name, **{f"part{i}": table.take(rows) for i, rows in enumerate(parts)})
            paths[name] = folder / name
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [
            (_buckets, "_CHUNK_ROWS"),
            (_reads, "READ_ROWS"),
            (_stages, "READ_ROWS"),
        ]:
            patch.setattr(module, name, 10)
        result = dien_batch.score(bundle, folder / "out", **paths, **dict(options), buckets=buckets)
    assert result == summary(folder / "out")
    assert_as_plainly(world, options, tables, pq.read_table(folder / "out"), result["counts"], True)


@settings(max_examples=4)
@given(case=cases(), buckets=st.integers(1, 9))
def test_the_transform_applies_them(case, buckets, world, bundle, shop):
    (options, tables), pipeline = case, beam.Pipeline("FnApiRunner")
    written = plainly(world, options, **tables)[0]

    def check(parts):
        rows = [row for part in parts for row in part.to_pylist()]
        assert sorted((row["user_id"], row["item_id"], row.get("rank")) for row in rows) == written

    collections = {
        name: pipeline | name >> beam.Create(table.to_batches(20))
        for name, table in {**tables, "histories": shop["events"]}.items()
        if table is not None
    }
    outputs = collections | dien_batch.ScoreCandidates(bundle, options=options, buckets=buckets)
    assert_that(outputs["scored"], check)
    pipeline.run()


def test_two_caps_that_each_undo_the_other():
    """Row 1 is passed over for row 0, which frees row 2, which shuts out row 3, and so on."""
    rows = np.arange(40)
    taken, passed_over = walk_lists(
        0 * rows, [Cap(1 + rows // 2, 1), Cap(1 + (rows + 1) // 2, 1)], 15
    )
    assert np.flatnonzero(taken).tolist() == list(range(0, 30, 2))
    assert np.flatnonzero(passed_over).tolist() == list(range(1, 28, 2))


def test_predict_takes_the_same_flags(job, world, shop, tmp_path):
    available = pa.table({"item_id": range(20), "brand": list("abcd") * 5})
    job |= write(tmp_path, available=available) | {"output": tmp_path / "out.parquet"}
    shown = cli("predict", job.pop("model"), **job, top_k=5, max_per="brand=1").output
    options = Options(top_k=5, max_per={"brand": 1})
    written, counts = plainly(world, options, shop["candidates"], available)
    table = pq.read_table(job["output"]).select(["user_id", "item_id", "rank"])
    assert sorted(tuple(row.values()) for row in table.to_pylist()) == written
    assert f"over a cap {counts['rows_over_cap']}" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("caps", "length"), [({"shelf": 1}, 10), ({"floor": 2}, 6), ({"shelf": 1, "floor": 4}, 10)]
)
def test_retrieved_lists_are_full_under_caps(caps, length, aisles):
    """Nine of the ten shelves have only one item, among the least popular of all."""
    events = pq.read_table(aisles["events"])
    rarest = np.argsort(np.bincount(events["item_id"], minlength=1200))[:9]
    shelf = np.zeros(1200, int)
    shelf[rarest] = np.arange(1, 10)
    available = pa.table({"item_id": range(1200), "shelf": shelf, "floor": shelf % 3})
    options = Options(top_k=10, max_per=caps, exclude_seen=True)
    scorer = dien_batch.Scorer(aisles["bundle"])
    scores = scorer.score(None, events[:400], options=options, available=available)
    assert scores.counts["rows_read"] < 50 * 500
    assert len(scores.scored) == 50 * length
    assert scores.counts["short_lists"] == 50 * (length < 10)
    counts = scores.counts
    assert counts["rows_read"] == len(scores.scored) + sum(counts[f"rows_{x}"] for x in DROPPED)
    everything = options.model_copy(update={"exhaustive": True})
    expected = scorer.score(None, events[:400], options=everything, available=available).scored
    assert np.mean(scores.scored["item_id"].to_numpy() == expected["item_id"].to_numpy()) > 0.95


def test_the_backtest_keeps_every_method_to_the_rules(aisles):
    """Half of the aisles are in stock, and a list may hold one item of each."""
    available = pq.read_table(aisles["items"]).filter(pc.field("aisle") < 30)
    truth = pq.read_table(aisles["held_out"])

    def hit_rates(truth, **rules):
        tables = {"histories": aisles["events"], "truth": truth}
        result = dien_batch.backtest(aisles["bundle"], **tables, max_users=200, **rules)
        return np.array([method["hit_rate"] for method in result["methods"].values()])

    in_stock = pc.field("item_id") < 600
    assert (hit_rates(truth.filter(~in_stock), available=available) == 0).all()
    free = hit_rates(truth.filter(in_stock), available=available, exclude_seen=True)
    capped = hit_rates(
        truth.filter(in_stock), available=available, exclude_seen=True, max_per={"aisle": 1}
    )
    assert (capped[[0, -1]] > 0).all()
    assert (capped[[0, -1]] < 0.7 * free[[0, -1]]).all()


def test_evaluate_ranks_within_a_request(tmp_path):
    """Each request's best row is the positive, but one request has higher scores than the other."""
    rows = {"user_id": [1] * 4, "page": list("aabb"), "label": [1, 0, 1, 0]}
    scored = write(tmp_path, scored={**rows, "score": [0.9, 0.8, 0.2, 0.1]})["scored"]
    assert dien_batch.evaluate(scored)["user_auc"] == 0.75
    assert dien_batch.evaluate(scored, group_by="page")["user_auc"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_per": "brand=2"}, "Give its length with --top-k"),
        ({"max_per": "brand", "top_k": 2}, "should look like category=2"),
        ({"max_per": "brand=0", "top_k": 2}, "max_per.brand: Input should be greater than 0"),
        ({"max_per": "brand=2", "top_k": 2}, "neither --available nor the candidates"),
        ({"group_by": "rows", "top_k": 2}, "Did you mean 'row'"),
        ({"group_by": "row", "top_k": 2, "candidates": None}, "Give --candidates"),
        ({"top_users": 2, "top_k": 2}, "Run one job for each"),
        ({"top_users": 2, "candidates": None}, "the items as --available"),
        ({"available": {"item_id": [None]}}, "has no item"),
        ({"available": {"item_id": ["sku-1"]}}, "no candidate is in the available table"),
        ({"available": {"item_id": ["sku-1"]}, "top_k": 2, "candidates": None}, "knows none"),
        (
            {"available": {"item_id": [1, 1], "b": [1, 2]}, "top_k": 2, "max_per": "b=1"},
            "differ in",
        ),
        ({"available": {"item_id": [1], "b": [[1]]}, "top_k": 2, "max_per": "b=1"}, "single value"),
    ],
)
def test_rules_that_cannot_be_applied(changes, message, job, tmp_path):
    if "available" in changes:
        changes = changes | write(tmp_path, available=changes["available"])
    assert message in refusal("score", **job | changes)
    assert not (job["output"] / "_SUCCESS").exists()


@pytest.mark.parametrize(
    "wrong",
    [
        {"time_unit": "sec"},
        {"top_k": 0},
        {"max_per": ["brand=2"], "top_k": 2},
        {"columns": {"user": "x"}},
        {"device": "gpu"},
        {"buckets": 0},
        {"beam_options": "--runner=DirectRunner"},
        {"histories": pa.table({"user_id": [1]})},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_value_in_python_is_a_clear_error(wrong, job):
    with pytest.raises(DienError):
        dien_batch.score(**job | wrong)
