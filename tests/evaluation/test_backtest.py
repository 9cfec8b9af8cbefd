"""The backtest: its figures against plain Python, the gate, leaks, bad input and the report."""

import dataclasses
import json
import math
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import dien_batch
from dien_batch import Options
from dien_batch._config import Columns
from dien_batch._storage import Location
from dien_batch.cli import main
from dien_batch.evaluation import event_fingerprints
from dien_batch.evaluation.lists import _methods
from dien_batch.scoring import Bundle
from dien_batch.tables import Clock, EventColumns, Histories

from helpers import DAY, START, cli, flags, lively_run, refusal, replace, write

AS_OF = "2024-01-09"
NO_CUT_OFF = {"as_of": None, "scored_every": None}


@pytest.fixture
def backtest(bundle, paths):
    """The rest of the log is within one week, so there is one cut-off."""
    flags = {"as_of": AS_OF, "scored_every": "1w", "device": "cpu"}
    return {"model": bundle, "histories": paths["events"], **flags}


@pytest.fixture(scope="module")
def untrained(aisles, tmp_path_factory):
    """A bundle that knows only the first half of the aisles, and nothing about them."""
    folder, events = tmp_path_factory.mktemp("untrained"), pq.read_table(aisles["events"])
    paths = write(folder, events=events.filter(pc.less(events["item_id"], 600)))
    lively_run(paths, embedding_size=4, head_sizes=[4]).save(Location.parse(folder / "run"))
    dien_batch.export(folder / "run", folder / "bundle")
    return folder / "bundle"


def command(**values):
    return CliRunner().invoke(main, ["backtest", *flags(**values)], catch_exceptions=False)


def figures(**values):
    """The shop's model was trained on the whole log, so most of these verdicts are not trusted."""
    shown = command(json=True, **values)
    assert shown.exit_code in (0, 3, 4), shown.output
    result = json.loads(shown.stdout)
    assert shown.exit_code == (3 * bool(result["worse_than"]) if result["trusted"] else 4)
    assert result["passed"] == (shown.exit_code == 0)
    return result


def warnings(bundle, **flags):
    """No check depends on the engine, and this one starts sooner, as it compiles nothing."""
    return dien_batch.backtest(bundle, **flags, engine="onnxruntime")["warnings"]


@pytest.fixture
def trained_on(monkeypatch):
    """Makes every bundle record that it was trained on these events."""
    load = Bundle.load

    def record(events, has_fingerprints=True):
        table = pa.table(events)
        log = Histories.read(table, EventColumns.find(table.schema, Columns(), "events"), Clock())
        fields = {
            "latest_event": log.times and log.times.latest(),
            "trained_on": event_fingerprints(log) if has_fingerprints else [],
        }

        def load_changed(folder):
            bundle = load(folder)
            return dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update=fields))

        monkeypatch.setattr(Bundle, "load", load_changed)

    return record


def by_user(table):
    items = {}
    for row in table.to_pylist():
        items.setdefault(row["user_id"], []).append(row["item_id"])
    return items


def split(events):
    is_past = pc.less(events["timestamp"], pa.scalar(START + 8 * DAY))
    return events.filter(is_past), events.filter(pc.invert(is_past))


def judged_pairs(events):
    """What the users who have a history at the cut-off do after it."""
    past, future = split(events)
    future = future.filter(pc.field("user_id").isin(past["user_id"].unique()))
    return future.group_by(["user_id", "item_id"]).aggregate([])


def figures_of(result, name):
    return result["methods"][result["same_as"].get(name, name)]


def plain_metrics(lists, truth, k):
    rows = []
    for user, taken in truth.items():
        ranks = [rank for rank, item in enumerate(lists.get(user, []), 1) if item in taken]
        ideal = sum(1 / math.log2(rank + 2) for rank in range(min(k, len(set(taken)))))
        gain = sum(1 / math.log2(rank + 1) for rank in ranks)
        rows.append(
            [
                bool(ranks),
                len(ranks) / len(set(taken)),
                gain / ideal,
                1 / min(ranks, default=math.inf),
            ]
        )
    return dict(zip(["hit_rate", "recall", "ndcg", "mrr"], np.mean(rows, axis=0), strict=True))


@pytest.mark.parametrize("exclude_seen", [None, True])
def test_the_figures_are_those_of_the_jobs_own_lists(
    exclude_seen, backtest, shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(_methods, "_LISTS_AT_ONCE", 7)
    options = {**backtest, "top_k": 4, "exclude_seen": exclude_seen}
    cli("score", **options | {"scored_every": None}, output=tmp_path / "out")
    lists = by_user(pq.read_table(tmp_path / "out").sort_by("rank"))
    past, truth = map(by_user, split(shop["events"]))
    unseen = {user: [x for x in truth.get(user, []) if x not in past[user]] for user in past}
    truth = {user: truth[user] for user in past if user in truth}
    truth = {user: items for user, items in unseen.items() if items} if exclude_seen else truth
    result = figures(**options)

    baselines = {"popular", "trending", "recent", "frequent", "covisitation"}
    assert {*result["methods"], *result["same_as"]} == {"model", *baselines}
    assert result["users"] == len(truth)
    model = result["methods"]["model"]
    for name, expected in plain_metrics(lists, truth, 4).items():
        assert model[name] == pytest.approx(expected)
        assert model["intervals"][name][0] < expected < model["intervals"][name][1]
    assert model["coverage"] == len({item for user in truth for item in lists.get(user, [])}) / 30

    short = {user: items for user, items in truth.items() if 3 <= len(past.get(user, [])) <= 5}
    new = {user: set(items) - set(past.get(user, [])) for user, items in truth.items()}
    new = {user: items for user, items in new.items() if items}
    parts = [(result["by_history_length"]["3-5"], short), (result["new_items"]["to_the_user"], new)]
    for part, some in parts:
        assert part["users"] == len(some)
        assert part["methods"]["model"]["ndcg"] == pytest.approx(
            plain_metrics(lists, some, 4)["ndcg"]
        )


@pytest.fixture
def rules(tmp_path):
    """Each store has two thirds of the items, at margins of its own."""
    rng, (store, item) = np.random.default_rng(0), np.divmod(np.arange(40), 20)
    tables = {
        "available": {"store": store, "item_id": item + 10 * store, "margin": 1 + rng.random(40)},
        "users": {"user_id": range(40), "store": np.arange(40) % 2},
        "exclude": {"user_id": rng.integers(40, size=300), "item_id": rng.integers(30, size=300)},
    }
    options = {"available_by": "store", "boost": "margin", "active_since": "2024-01-06"}
    return write(tmp_path, **tables) | options


@pytest.mark.parametrize("kind", ["top_k", "top_users"])
def test_the_jobs_lists_given_as_lists_are_judged_as_the_models(
    kind, backtest, rules, shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(_methods, "_LISTS_AT_ONCE", 17)
    options, sent = backtest | rules | {kind: 4}, tmp_path / "sent.parquet"
    cli("predict", options["model"], **options | {"model": None, "scored_every": None}, output=sent)
    result = figures(**options, lists=sent)
    model = result["methods"]["model"]
    assert result["methods"]["lists"] == model
    assert result["value_differences"]["lists"]["mean"] == 0

    truth = judged_pairs(shop["events"]).to_pandas()
    hits = truth.merge(pd.read_parquet(sent)).merge(pd.read_parquet(rules["users"]))
    margins = hits.merge(pd.read_parquet(rules["available"])).margin
    assert (model["hits"], model["value"]) == (len(hits), pytest.approx(margins.sum()))
    shown = command(**options, lists=sent, report=tmp_path / "r.html").stdout
    assert f"{margins.sum():,.1f}" in shown
    assert "By value, it" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("kind", ["top_k", "top_users"])
@pytest.mark.parametrize("seen", ["only_seen", "exclude_seen"])
def test_every_method_obeys_every_rule(kind, seen, backtest, rules, shop, scorer):
    """In lists without an end, each method finds just the truth that the rules allow."""
    truth = judged_pairs(shop["events"])
    options = {name: rules.pop(name) for name in ("available_by", "boost", "active_since")}
    options |= {seen: True, "as_of": AS_OF}
    allowed = scorer.score(truth, shop["events"], options=Options(**options, top_k=99), **rules)
    length = {"k" if kind == "top_k" else kind: 99}
    methods = dien_batch.backtest(**backtest | rules | options | length)["methods"]
    assert {method["hits"] for method in methods.values()} == {len(allowed.scored)} != {0}


def test_the_baselines_of_audiences_and_boosts(bundle):
    """User n had item 1 on n days, and user 4 then item 2. Users 1 and 4 go on to take item 2."""
    users, days = [1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 1, 4], [0, 0, 1, 0, 1, 2, 0, 1, 2, 3, 4, 9, 9]
    events = {
        "user_id": users,
        "item_id": [1] * 10 + [2] * 3,
        "timestamp": START + DAY * np.array(days),
    }
    tables = {"histories": events, "available": {"item_id": [1, 2], "margin": [1, 500]}}

    def hits(method, **options):
        result = dien_batch.backtest(bundle, as_of=AS_OF, **tables, **options)
        return figures_of(result, method)["hits"]

    assert [hits("active", top_users=k) for k in (1, 3, 4)] == [1, 1, 2]
    assert [hits("popular", k=1, boost=boost) for boost in (None, "margin")] == [0, 2]


def test_the_baselines_read_a_basket_as_a_set(bundle):
    """Item 1 is in three earlier baskets, and twenty others are only in the latest."""
    days = np.array([0, 1, 2, *[3] * 20, 9, 9])
    events = {
        "user_id": [1] * 25,
        "item_id": [1, 1, 1, *range(2, 22), 1, 1],
        "timestamp": START + DAY * days,
    }
    result = dien_batch.backtest(bundle, histories=events, as_of=AS_OF, k=1)
    assert figures_of(result, "frequent")["hits"] == 1


def test_baselines_know_nothing_of_the_future(backtest, tmp_path):
    """Everybody had item 1 and then 2, and next takes item 3, which nobody had before."""
    user, step = np.divmod(np.arange(90), 3)
    events = {"user_id": user, "item_id": step + 1, "timestamp": START + 4 * DAY * step}
    result = figures(**backtest | write(tmp_path, histories=events), k=3)
    for name in ("popular", "trending", "recent", "frequent", "covisitation"):
        assert figures_of(result, name)["hit_rate"] == 0
    assert result["new_items"]["to_the_log"]["users"] == 30


def test_with_a_table_of_truth_only_users_with_a_history_count(backtest, scorer, shop, tmp_path):
    past, future = split(shop["events"])
    strangers = replace(future[:5], user_id=[[500, 501, 502, 503, 504]])
    truth = pa.concat_tables([future, future, strangers])
    result = figures(**backtest | write(tmp_path, histories=past, truth=truth) | NO_CUT_OFF)
    lists = by_user(scorer.score(None, past, options=dien_batch.Options(top_k=10)).scored)
    known = {user: items for user, items in by_user(truth).items() if user in lists}
    expected = plain_metrics(lists, known, 10)
    assert result["methods"]["model"]["recall"] == pytest.approx(expected["recall"])
    assert result["users"] == len(known) <= len(by_user(truth)) - 5
    assert result["share_with_history"] == len(known) / len(by_user(truth))


def test_a_truth_with_labels_is_its_positives_whatever_its_id_type(backtest, tmp_path):
    truth = {"USER_ID": ["1", "2", "3"], "item_id": [4.0, 5.0, 6.0], "label": [1, 0, None]}
    assert figures(**backtest | write(tmp_path, truth=truth) | NO_CUT_OFF)["users"] == 1


def test_the_gate_compares_on_shared_items_and_fails_only_a_worse_model(aisles, untrained):
    tables = {"histories": aisles["events"], "truth": aisles["held_out"], "max_users": 300}
    better = figures(model=aisles["bundle"], against=untrained, **tables)
    assert (better["passed"], better["ndcg_differences"]["against"]["model"]) == (True, "better")
    assert better["items"] <= 600
    alone = figures(model=aisles["bundle"], **tables)
    assert better["methods"]["model"]["hit_rate"] < 0.7 * alone["methods"]["model"]["hit_rate"]

    worse = command(model=untrained, against=aisles["bundle"], **tables)
    assert worse.exit_code == 3
    assert "The model LOSES TO --against" in worse.output
    same = figures(model=untrained, against=untrained, **tables)
    assert same["ndcg_differences"]["against"]["mean"] == 0
    assert "covisitation" in same["worse_than"]
    assert "against" not in same["worse_than"]


def test_a_model_that_has_seen_the_answers_fails_the_gate(backtest, shop, tmp_path):
    shown = command(**backtest, against=backtest["model"], report=tmp_path / "r.html")
    assert shown.exit_code == 4
    assert re.search("answers have been seen.*--until", shown.stderr.splitlines()[-1])
    assert "The answers have been seen" in (tmp_path / "r.html").read_text()
    whole = {"truth": backtest["histories"], **NO_CUT_OFF}
    assert "Take the truth out of the histories" in figures(**backtest | whole)["warnings"][-1]


def test_without_fingerprints_the_times_show_a_leak(bundle, shop, trained_on):
    past, future = split(shop["events"])
    trained_on(shop["events"], has_fingerprints=False)
    result = dien_batch.backtest(bundle, histories=past, truth=future)
    assert "later than any in the histories" in result["warnings"][0]
    assert (result["passed"], result["seen_answers"]) == (False, True)

    trained_on(past, has_fingerprints=False)
    earlier = past.filter(pc.field("timestamp") < START + 6 * DAY)
    assert dien_batch.backtest(bundle, histories=earlier, truth=future)["passed"]


def habits(choices):
    """60 users with 8 events each, a day apart, and each from so many items of their own."""
    rng, (user, step) = np.random.default_rng(0), np.divmod(np.arange(480), 8)
    items = (user + rng.integers(choices, size=480)) % 30
    times = START + DAY * (step + np.where(user, user % 5, 9))  # the first user's come last of all
    return pa.table({"user_id": user, "item_id": items, "timestamp": times}), step


@pytest.mark.parametrize("choices", [1, 3, 30])
@pytest.mark.parametrize("held_out", [1, 3])
def test_held_out_events_are_found_in_training_and_repeats_are_not(
    choices, held_out, bundle, trained_on
):
    events, step = habits(choices)
    is_truth = (step >= 8 - held_out) & (events["user_id"].to_numpy() > 0)
    past, truth = events.filter(~is_truth), events.filter(is_truth).drop_columns("timestamp")

    def reasons(histories):
        return warnings(bundle, histories=histories, truth=truth, k=1)

    trained_on(events)
    assert "trained on the truth" in reasons(past)[0]
    trained_on(past)
    assert reasons(past) == []
    assert reasons(events.filter(~is_truth & (step > 0))) == []  # histories that start later
    assert reasons(past.filter(pc.field("user_id") > 0)) == []  # and end before training did


@pytest.mark.parametrize(("choices", "columns"), [(1, 3), (30, 3), (30, 2)])
def test_a_truth_that_is_still_in_the_histories_is_found(choices, columns, bundle, trained_on):
    events, step = habits(choices)
    trained_on(events.filter(step < 7))
    truth = events.filter(step == 7).select(range(columns))
    (reason,) = warnings(bundle, histories=events, truth=truth, k=1)
    assert "The histories hold the events of the truth" in reason


def test_unknown_items_are_misses_unless_none_is_known(backtest, shop, trained_on, tmp_path):
    trained_on(shop["events"])

    def judged(items, **more):
        tables = write(tmp_path, truth={"user_id": [1, 2, 3], "item_id": items}, **more)
        return figures(**backtest | tables | NO_CUT_OFF, k=30)

    some = judged(["sku3", "sku4", "5"])
    assert (some["passed"], some["methods"]["model"]["hit_rate"]) == (True, pytest.approx(1 / 3))
    none = judged(["sku3", "sku4", "sku5"])
    assert (none["passed"], none["seen_answers"]) == (False, False)
    assert re.search("knows no item of the truth.*'sku3'.*'0'", none["warnings"][0])
    assert "--available" in judged([3, 4, 5], available={"item_id": [1, 2]})["warnings"][0]


@pytest.mark.parametrize("role", ["histories", "truth"])
def test_many_unusable_rows_are_not_trusted(role, bundle, shop, trained_on):
    tables = dict(zip(["histories", "truth"], split(shop["events"]), strict=True))
    trained_on(tables["histories"])
    for kept, trusted in [(0.9, True), (0.4, False)]:
        is_kept = np.random.default_rng(0).random(len(tables[role])) < kept
        holed = replace(tables[role], item_id=pc.if_else(is_kept, tables[role]["item_id"], None))
        reasons = warnings(bundle, **tables | {role: holed})
        assert any(f"of the {role} table for nulls" in each for each in reasons) != trusted


def test_the_truth_ends_at_until_or_with_the_log(backtest, shop, tmp_path):
    assert "The truth is 3.0 days long" in command(**backtest).stdout
    early = shop["events"].filter(pc.field("timestamp") < START + 10 * DAY)
    ended = figures(**backtest, until="2024-01-11")
    assert ended == figures(**backtest | write(tmp_path, histories=early)) | {"until": "2024-01-11"}
    assert ended["truth_period"]["days"] == 1

    past, future = split(shop["events"])
    tables = write(tmp_path, histories=past, truth=future) | NO_CUT_OFF
    given = figures(**backtest | tables, until="2024-01-11")
    assert given["truth_period"] == ended["truth_period"]
    assert given["methods"]["model"]["ndcg"] == pytest.approx(ended["methods"]["model"]["ndcg"])


def test_users_without_a_history_at_the_cut_off_are_not_judged(bundle):
    times = START + DAY * np.array([0, 9, 9, 9, 9])
    events = {"user_id": [1, 1, 2, 3, 4], "item_id": [5] * 5, "timestamp": times}
    result = dien_batch.backtest(bundle, histories=events, as_of=AS_OF, scored_every="1w", k=30)
    assert (result["users"], result["share_with_history"]) == (1, 0.25)
    assert {each["hit_rate"] for each in result["methods"].values()} == {1}


@pytest.mark.parametrize(("labels", "users"), [([0, 0, 1, 1, 0], 1), (["EMI"] * 5, 2)])
def test_impressions_that_were_not_clicked_are_no_truth(labels, users, bundle):
    times = START + DAY * np.array([0, 0, 0, 9, 9])
    events = {"user_id": [1, 2, 2, 1, 2], "item_id": [7, 7, 5, 5, 7], "timestamp": times}
    result = dien_batch.backtest(bundle, histories=events | {"label": labels}, as_of=AS_OF, k=1)
    assert (result["users"], result["methods"]["popular"]["hit_rate"]) == (users, 1 / users)


def test_items_that_left_the_catalog_are_in_no_list(bundle, shop, monkeypatch):
    loaded = Bundle.load(Location.parse(bundle))
    encoders = dataclasses.replace(loaded.encoders, retired=np.arange(1, 21))
    monkeypatch.setattr(Bundle, "load", lambda _: dataclasses.replace(loaded, encoders=encoders))
    result = dien_batch.backtest(bundle, histories=shop["events"], as_of=AS_OF, k=30)
    assert (result["items"], result["methods"]["model"]["coverage"]) == (10, 1)


def test_a_report_that_cannot_be_written_is_refused_before_the_work(backtest, tmp_path):
    (tmp_path / "file").touch()
    changes = {"model": tmp_path / "absent", "report": tmp_path / "file" / "r.html"}
    assert "Cannot write" in refusal("backtest", **backtest | changes)


@pytest.mark.parametrize(("as_of", "seen"), [(7, True), (8, False)])
def test_a_model_has_no_leak_if_its_latest_event_is_before_the_cut_off(
    as_of, seen, aisles, tmp_path
):
    events = {"user_id": [1] * 3, "item_id": [1, 2, 3], "timestamp": [6, 7, 8]}
    result = dien_batch.backtest(aisles["bundle"], **write(tmp_path, histories=events), as_of=as_of)
    assert result["seen_answers"] == seen


def test_a_sample_of_users_does_not_depend_on_row_order(backtest, shop, tmp_path):
    result = figures(**backtest, max_users=9)
    assert result["users"] == 9 < result["users_with_truth"]
    assert result == figures(
        **backtest | write(tmp_path, histories=shop["events"][::-1]), max_users=9
    )
    assert "a sample of 9 users" in command(**backtest, max_users=9).output


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"as_of": None}, "either --as-of"),
        ({"truth": {"user_id": [1], "item_id": [1]}}, "either --as-of"),
        ({"as_of": None, "truth": {"user_id": [1]}, "scored_every": "1d"}, "Drop --scored-every"),
        ({"scored_every": "daily"}, "is no period"),
        ({"as_of": "2030-01-01"}, "no event at or after"),
        ({"as_of": "2020-01-01"}, "no event before"),
        ({"as_of": "2024-01-09T00:00Z"}, "--time-zone"),
        ({"as_of": None, "truth": {"user_id": ["x"], "item_id": [1]}}, "spell user ids"),
        ({"as_of": None, "truth": {"user_id": [1], "item_id": [None]}}, "no usable row"),
        ({"as_of": None, "truth": {"user_id": [1], "product": [1]}}, "--column item_id"),
        ({"histories": {"user_id": [1], "history": [[1, 2]]}}, "lists have no times"),
        ({"until": AS_OF}, "not after --as-of"),
        ({"as_of": "2024-01-08T23:00", "until": "2024-01-08T23:30"}, "and before --until"),
        ({"as_of": None, "until": AS_OF, "truth": {"user_id": [1], "item_id": [1]}}, "timestamp"),
        ({"report": "events.parquet"}, "ends in .html"),
        ({"top_users": 3}, "the items as --available"),
        ({"top_users": 3, "k": 4}, "Run one job for each"),
        ({"exclude": {"user_id": ["x"], "item_id": [1]}}, "No user_id of the exclude table"),
        ({"lists": {"user_id": [1], "item_id": ["x"], "rank": [1]}}, "No item_id of the lists"),
        ({"lists": {"user_id": [1], "item_id": [1], "rank": ["top"]}}, "a number in every row"),
        (
            {"available_by": "s", "available": {"item_id": [1], "s": [1]}}
            | {"users": {"user_id": [1], "s": [2]}},
            "No user has a 's' that",
        ),
    ],
)
def test_what_cannot_be_judged_is_explained(changes, cause, backtest, tmp_path):
    tables = write(tmp_path, **{name: x for name, x in changes.items() if isinstance(x, dict)})
    assert cause in refusal("backtest", **backtest | {"scored_every": None} | changes | tables)


def test_a_model_that_cannot_list_these_items_is_explained(backtest, full_model, shop, tmp_path):
    assert "context features" in refusal("backtest", **backtest | {"model": full_model / "bundle"})
    context = {"device": "phone", "hour": "12"}
    tables = {"histories": shop["events"], "users": shop["users"], "as_of": AS_OF}
    listed = dien_batch.backtest(
        full_model / "bundle", against=backtest["model"], context=context, **tables
    )
    assert listed["methods"]["model"]["hit_rate"] > 0
    events = replace(shop["events"], item_id=pc.add(shop["events"]["item_id"], 1000))
    assert "knows no item" in refusal("backtest", **backtest | write(tmp_path, histories=events))


def test_the_report_stands_alone_and_escapes_text(backtest, shop, tmp_path):
    users = pc.binary_join_element_wise("person", shop["events"]["user_id"].cast(pa.string()), "")
    items = {"item_id": range(30), "title": ["<script>title"] * 30}
    tables = write(tmp_path, histories=replace(shop["events"], user_id=users), items=items)
    command(**backtest | tables, against=backtest["model"], report=tmp_path / "r.html")
    report = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<script" not in report
    assert report.count("A user with") == 5
    assert "person" not in report
    assert "&lt;script&gt;title" in report
    assert report.count("<svg") == 4
    assert not re.search(r'(src|href)="[^#]', report)
