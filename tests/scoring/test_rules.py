"""The rules that shape a list, against the same rules applied plainly to every pair's score."""

from collections import Counter
from dataclasses import replace

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.util import assert_that
from hypothesis import given, settings
from hypothesis import strategies as st

import dien_batch
from dien_batch import DienError, Options
from dien_batch._storage import Location
from dien_batch.pipeline import _buckets, _job, _plan, _shuffle
from dien_batch.retrieval import Cap, walk_lists
from dien_batch.scoring import DROPPED, Bundle, Cohort, activity
from dien_batch.scoring.steps import _candidates

from helpers import COLD_USER, ITEMS, START, UNKNOWN_ITEM, USERS, cli, refusal, summary, write

STORES = ["north", "south", "east", None]
BY_STORE = {
    "available": {"item_id": [1], "store": ["fr"]},
    "available_by": "store",
    "top_k": 2,
    "candidates": None,
}


@pytest.fixture(scope="module")
def world(scorer, shop):
    """Every pair's score, whether it is in the histories, and its user's latest time."""
    users, items = [*range(USERS), COLD_USER], [*range(ITEMS), UNKNOWN_ITEM]
    pairs = {"user_id": np.repeat(users, len(items)), "item_id": np.tile(items, len(users))}
    scored, events = (
        scorer.score(pairs, shop["events"]).scored.to_pandas(),
        shop["events"].to_pandas(),
    )
    latest = scored.user_id.map(events.groupby("user_id").timestamp.max())
    return scored.assign(seen=is_in(scored, events), latest=latest)


def is_in(rows, other):
    return np.isin(rows.user_id * 1000 + rows.item_id, other.user_id * 1000 + other.item_id)


@st.composite
def cases(draw):
    """Options, and the tables that they need. One seed decides, so that rules come in any mix."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def maybe(value=True):
        return value if rng.random() < 0.5 else None

    kind, pool = rng.choice(["top_k", "top_k", "top_users", None]), [*range(ITEMS), UNKNOWN_ITEM]
    options = {"reject_unknown_items": maybe(), "active_since": maybe("2024-01-11")}
    options |= [{}, {"exclude_seen": True}, {"only_seen": True}][rng.integers(3)]
    tables, capped, boosts = {"candidates": None}, [], []
    if kind is None or maybe():
        rows = rng.integers(30, 300)
        items = rng.choice(pool, rows)
        tables["candidates"] = {
            "user_id": rng.choice([0, 1, 2, 9, 10, 11, 30, COLD_USER], rows),
            "item_id": items,
            "request": pa.array(rng.integers(3, size=rows), mask=rng.random(rows) < 0.05),
            "slot": items // 7,
            "bid": rng.integers(1, 9, rows),
        }
        capped, boosts = ["slot"], ["bid"]
    if maybe() or (kind == "top_users" and not capped):
        options["available_by"] = maybe("store")
        stores = STORES if options["available_by"] else STORES[:1]
        offers = rng.permutation(len(stores) * len(pool))[
            : len(stores) * rng.integers(8, len(pool))
        ]
        tables["available"] = {
            "item_id": np.take(pool, offers % len(pool)),
            "store": np.take(stores, offers // len(pool)),
            "brand": pa.array(rng.choice(["a", "b", "c", "d", None], len(offers)), pa.string()),
            "color": rng.integers(3, size=len(offers)),
            "margin": rng.lognormal(size=len(offers)),
        }
        capped, boosts = [*capped, "brand", "color"], [*boosts, "margin"]
        if options["available_by"]:
            stores = rng.choice([*STORES, "closed"], USERS - 1, p=[0.3, 0.3, 0.3, 0.05, 0.05])
            tables["users"] = {"user_id": [*range(2, USERS), COLD_USER], "store": stores}
    if maybe():
        users = rng.choice([*range(USERS + 3), COLD_USER], 400)
        tables["exclude"] = {"user_id": users, "item_id": rng.choice([*pool, 99], len(users))}
    if kind:
        options |= {kind: rng.integers(1, 13), "boost": maybe(rng.choice(boosts or [None]))}
    if kind == "top_k":
        options["max_per"] = {name: rng.integers(1, 4) for name in capped if maybe()}
        options["group_by"] = maybe("request") if tables["candidates"] else None
    options = Options(**{name: value for name, value in options.items() if value}, max_unmatched=1)
    return options, {name: table and pa.table(table) for name, table in tables.items()}


def plainly(world, options, candidates, available=None, users=None, exclude=None):
    """The rows that must be written, and the counts."""
    is_given, counts, k = candidates is not None, Counter(), options.top_k or options.top_users
    rows = candidates.to_pandas().merge(world) if is_given else world[world.user_id < USERS]
    is_unknown = (rows.item_id == UNKNOWN_ITEM).to_numpy()
    if users:
        rows = rows.merge(users.to_pandas().dropna(), how="left")
    if available:
        stock = available.to_pandas().dropna(subset=["store"] if users else []).assign(offered=1)
        rows = rows.merge(stock, how="left")
    rejects = options.reject_unknown_items or not is_given
    drops = {
        "rejected": (rejects & is_unknown) | (options.group_by is not None and rows.request.isna()),
        "unavailable": available is not None and rows.offered.isna(),
        "inactive": options.active_since is not None and ~(rows.latest >= options.active_since),
        "excluded": exclude is not None and is_in(rows, exclude.to_pandas()),
        "seen": options.exclude_seen & rows.seen,
        "not_seen": options.only_seen & ~rows.seen,
    }
    drops = pd.DataFrame(drops, rows.index)
    key = ["item_id"] if options.top_users else ["user_id", *filter(None, [options.group_by])]
    wanted = rows[~drops["rejected" if is_given else "inactive"]].groupby(key).ngroups
    if not is_given:  # the job never makes these rows
        made = ["unavailable", "inactive", *["rejected", "not_seen"] * bool(options.top_k)]
        rows, drops = (each[~drops[made].any(axis=1)] for each in (rows, drops))
    counts.update(f"rows_{name}" for name in drops[drops.any(axis=1)].idxmax(axis=1))
    counts["rows_read"], rows = len(rows), rows[~drops.any(axis=1)]

    worth = rows.score.astype(float) * (rows[options.boost] if options.boost else 1)
    rows = rows.assign(worth=-worth, user=rows.user_id.astype(str), item=rows.item_id.astype(str))
    written, lengths, used, met = [], Counter(), Counter(), set()
    for row in rows.sort_values(["worth", "user", "item"]).to_dict("records"):
        own, pair = tuple(row[name] for name in key), (row["user_id"], row["item_id"])
        values = [(name, row[name], own) for name in options.max_per if pd.notna(row[name])]
        if k and (own, pair) in met:
            counts["rows_duplicate"] += 1
        elif lengths[own] == k:
            counts["rows_below_top_k"] += 1
        elif any(used[value] == options.max_per[value[0]] for value in values):
            counts["rows_over_cap"] += 1
        else:
            used.update(values)
            lengths[own] += 1
            written.append((*pair, lengths[own] if k else None))
        met.add((own, pair))
    full = sum(length == k for length in lengths.values())
    counts["short_lists"] = ((wanted if options.top_k else len(lengths)) - full) * bool(k)
    counts["rows_written"] = len(written)
    return sorted(written), counts


def assert_as_plainly(world, options, tables, scored, counts, in_chunks=False):
    written, expected = plainly(world, options, **tables)
    rows = [(row["user_id"], row["item_id"], row.get("rank")) for row in scored.to_pylist()]
    assert sorted(rows) == written
    names = ["rows_read", "rows_written", "rows_rejected", "short_lists"]
    names += [f"rows_{name}" for name in DROPPED]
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
            (_plan, "READ_ROWS"),
            (_job, "READ_ROWS"),
        ]:
            patch.setattr(module, name, 10)
        patch.setattr(_shuffle, "MAX_FAN_OUT", 3)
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


@pytest.mark.parametrize("rule", ["boost", "exclude", "available_by", "only_seen"])
def test_retrieval_loses_little_under_each_rule(rule, aisles):
    """The rules favor what retrieval would not find by itself: rare items, and other aisles."""
    events, rng = pq.read_table(aisles["events"])[:400], np.random.default_rng(0)
    scorer, users, items = dien_batch.Scorer(aisles["bundle"]), np.arange(50), np.arange(1200)
    margins = rng.lognormal(0, 1.5, 1200) if rule == "boost" else np.ones(1200)
    stock = pa.table(
        {"item_id": items, "margin": margins, "aisle": items // 20, "store": 0 * items}
    )
    options, tables = {"top_k": 10, "boost": "margin"}, {"available": stock}
    if rule == "exclude":
        tables["exclude"] = scorer.score(None, events, options=Options(top_k=400)).scored
        options["max_per"] = {"aisle": 1}
    elif rule == "available_by":
        small = stock[:12].set_column(3, "store", [[1] * 12])
        tables = {"available": pa.concat_tables([stock[100:], small])}
        tables["users"], options["available_by"] = {"user_id": users, "store": users % 2}, "store"
    elif rule == "only_seen":
        options |= {"only_seen": True, "top_k": 8}

    found, best = (
        scorer.score(None, events, options=Options(**options, exhaustive=flag), **tables)
        for flag in (False, True)
    )
    assert found.counts["rows_read"] < 50 * 1000
    assert found.counts["short_lists"] == 0
    totals = [margins[x.scored["item_id"]] @ x.scored["score"].to_numpy() for x in (found, best)]
    assert totals[0] > 0.97 * totals[1]


def test_items_whose_boost_is_zero_come_last_by_their_score(scorer, shop):
    def listed(**boost):
        available = {"item_id": range(5), "margin": [0, 0, 0, 0, 1]}
        options = Options(top_k=5, **boost)
        scores = scorer.score(None, shop["events"][:1], options=options, available=available)
        return scores.scored["item_id"].to_pylist()

    assert listed(boost="margin") == [4, *(item for item in listed() if item != 4)]


def test_a_scorer_refuses_rules_that_match_nothing_unless_it_has_few_users(scorer, shop, caplog):
    def lists(events, exclude=None, **options):
        return scorer.score(None, events, options=Options(top_k=1, **options), exclude=exclude)

    strangers = {"user_id": ["u1"], "item_id": [1]}
    with pytest.raises(DienError, match="users of the exclude table match nothing"):
        lists(shop["events"], strangers)
    with pytest.raises(DienError, match="nobody was active"):
        lists(shop["events"], active_since="2025-01-01")
    assert len(lists(shop["events"][:1], strangers).scored) == 1
    assert len(lists(shop["events"][:1], active_since="2025-01-01").scored) == 0
    assert not caplog.text


def test_an_event_without_a_time_can_be_bought_again(scorer):
    events = {"user_id": [1, 1, 2], "item_id": [4, 5, 6], "timestamp": [0, None, None]}
    scored = scorer.score(None, events, options=Options(top_k=5, only_seen=True)).scored
    assert sorted(scored["item_id"].to_pylist()) == [4, 5, 6]


def test_an_audience_is_ranked_by_score_times_activity(rich, tmp_path):
    events = pq.read_table(rich["events"]).to_pandas()
    tables = {"histories": rich["events"], **write(tmp_path, available={"item_id": range(5)})}
    scorer, plain = dien_batch.Scorer(rich["bundle"]), Options(top_users=99, without_activity=True)
    rows = scorer.score(None, **tables, options=plain).scored.to_pandas()
    assert rows.groupby("item_id").score.is_monotonic_decreasing.all()

    half_life = pd.Timedelta(days=7)  # the shortest, since the log has only twelve days
    activity = (2 ** ((events.timestamp - START) / half_life)).groupby(events.user_id).sum()
    worth = (rows.score * rows.user_id.map(activity) ** 0.75).groupby(rows.item_id)
    expected = rows.assign(rank=worth.rank(ascending=False).astype("int32")).query("rank <= 7")
    assert (expected["rank"] != rows["rank"][expected.index]).any()
    dien_batch.score(rich["bundle"], tmp_path / "out", **tables, top_users=7, buckets=3)
    actual, order = (
        pd.read_parquet(tmp_path / "out"),
        {"by": ["item_id", "rank"], "ignore_index": True},
    )
    pd.testing.assert_frame_equal(actual.sort_values(**order), expected.sort_values(**order))


def test_a_stray_time_makes_nobody_active(rich):
    """Both users have the same items, but one has ten times as many events."""
    times = np.array(["2024-01-10", "2200-01-01", *["2024-01-10"] * 20], "datetime64[us]")
    events = pa.table({"user_id": [1] * 2 + [2] * 20, "item_id": [3] * 22, "timestamp": times})
    bundle = Bundle.load(Location.parse(rich["bundle"]))
    cohort = Cohort(
        replace(bundle.encoders.with_spec(actions=()), event=()), Options(), events, None
    )
    rows = cohort.rows(cohort.everybody(), np.zeros(2, int), pa.table({}), None)
    stray, loyal = activity(cohort, rows, bundle.retriever.statistics.counters)
    assert 5**0.75 < loyal / stray < 11**0.75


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
        ({"only_seen": True, "exclude_seen": True}, "leave nothing"),
        ({"boost": "row"}, "Give --top-k or --top-users"),
        ({"boost": "margin", "top_k": 2}, "neither --available nor the candidates"),
        ({"without_activity": True}, "Give --top-users"),
        ({"active_since": "2024-01-09", "as_of": "2024-01-09"}, "not before --as-of"),
        ({"active_since": "2024-02-01"}, "nobody was active"),
        ({"active_since": "2024-02-01", "top_k": 2, "candidates": None}, "nobody was active"),
        ({"available_by": "store"}, "Give --users and --available"),
        (BY_STORE | {"users": {"user_id": [1], "stores": [1]}}, "Did you mean 'stores'"),
        (BY_STORE | {"users": {"user_id": [1, 1], "store": ["fr", "x"]}}, "differ in 'store'"),
        (
            BY_STORE | {"users": {"user_id": range(USERS), "store": ["FR"] * USERS}},
            "(theirs: 'FR'; the stock's: 'fr')",
        ),
        ({"exclude": {"user_id": ["u1"], "item_id": [1]}}, "users of the exclude table match"),
        ({"exclude": {"user_id": [1], "item_id": ["sku-1"]}}, "items of the exclude table match"),
        ({"exclude": {"user_id": [1], "item_id": [None]}}, "rows of the exclude table match"),
        *(
            (
                {"available": {"item_id": [1, 7], "m": boosts}, "boost": "m", "top_k": 2},
                f"The boost 'm' of item '7' is {shown}.",
            )
            for shown, boosts in [
                ("missing", [1, None]),
                ("-0.5", [1, -0.5]),
                ("nan", [1, np.nan]),
                ("'high'", ["1.5", "high"]),
            ]
        ),
    ],
)
def test_rules_that_cannot_be_applied(changes, message, job, tmp_path):
    tables = write(tmp_path, **{name: x for name, x in changes.items() if isinstance(x, dict)})
    assert message in refusal("score", **job | changes | tables)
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


def test_a_stock_that_matches_only_by_chance_is_refused(scorer, shop):
    def lists(items):
        stock = pa.table({"item_id": items})
        return scorer.score(None, shop["events"], options=Options(top_k=1), available=stock).scored

    with pytest.raises(DienError, match="knows only 2 of the 30 available items"):
        lists([f"0{item}" for item in range(28)] + ["28", "29"])
    assert len(lists(range(10_000))) == len(lists([3, 500])) == 40
