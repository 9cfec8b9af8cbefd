"""The backtest: its figures against plain Python, the gate, leaks, bad input and the report."""

import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import dien_batch
from dien_batch._storage import Location
from dien_batch.cli import main
from dien_batch.evaluation import _backtest
from dien_batch.evaluation._intervals import Estimate, share_interval
from dien_batch.evaluation.lists import _past_and_future

from helpers import DAY, START, cli, flags, lively_run, refusal, replace, write

AS_OF = "2024-01-09"


@pytest.fixture
def backtest(bundle, paths):
    return {"model": bundle, "histories": paths["events"], "as_of": AS_OF, "device": "cpu"}


@pytest.fixture(scope="module")
def untrained(aisles, tmp_path_factory):
    """A bundle that knows only the first half of the aisles, and nothing about them."""
    folder, events = tmp_path_factory.mktemp("untrained"), pq.read_table(aisles["events"])
    paths = write(folder, events=events.filter(pc.less(events["item_id"], 600)))
    lively_run(paths, embedding_size=4, head_sizes=[4]).save(Location.parse(folder / "run"))
    dien_batch.export(folder / "run", folder / "bundle")
    return folder / "bundle"


def figures(**values):
    return json.loads(cli("backtest", "--json", **values).stdout)


def by_user(table):
    items = {}
    for row in table.to_pylist():
        items.setdefault(row["user_id"], []).append(row["item_id"])
    return items


def split(events):
    is_past = pc.less(events["timestamp"], pa.scalar(START + 8 * DAY))
    return events.filter(is_past), events.filter(pc.invert(is_past))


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
    monkeypatch.setattr(_backtest, "_COHORT_USERS", 7)
    options = {**backtest, "top_k": 4, "exclude_seen": exclude_seen}
    cli("score", **options, output=tmp_path / "out")
    lists = by_user(pq.read_table(tmp_path / "out").sort_by("rank"))
    past, truth = map(by_user, split(shop["events"]))
    result = figures(**options)

    assert set(result["methods"]) == {"model", "popular", "recent", "covisitation"}
    assert result["users"] == len(truth)
    model = result["methods"]["model"]
    for name, expected in plain_metrics(lists, truth, 4).items():
        assert model[name] == pytest.approx(expected)
        assert model["intervals"][name][0] < expected < model["intervals"][name][1]
    assert model["coverage"] == len({item for user in truth for item in lists[user]}) / 30

    short = {user: items for user, items in truth.items() if 3 <= len(past.get(user, [])) <= 5}
    new = {user: set(items) - set(past.get(user, [])) for user, items in truth.items()}
    new = {user: items for user, items in new.items() if items}
    parts = [(result["by_history_length"]["3-5"], short), (result["new_items"]["to_the_user"], new)]
    for part, some in parts:
        assert part["users"] == len(some)
        assert part["methods"]["model"]["ndcg"] == pytest.approx(
            plain_metrics(lists, some, 4)["ndcg"]
        )


def test_baselines_know_nothing_of_the_future(backtest, tmp_path):
    """Everybody had item 1 and then 2, and next takes item 3, which nobody had before."""
    user, step = np.divmod(np.arange(90), 3)
    events = {"user_id": user, "item_id": step + 1, "timestamp": START + 4 * DAY * step}
    result = figures(**backtest | write(tmp_path, histories=events), k=3)
    assert [
        result["methods"][name]["hit_rate"] for name in ("popular", "recent", "covisitation")
    ] == [0] * 3
    assert result["new_items"]["to_the_log"]["users"] == 30


def test_with_a_table_of_truth_a_user_without_a_list_is_a_miss(backtest, scorer, shop, tmp_path):
    past, future = split(shop["events"])
    strangers = replace(future[:5], user_id=[[500, 501, 502, 503, 504]])
    truth = pa.concat_tables([future, future, strangers])
    result = figures(**backtest | write(tmp_path, histories=past, truth=truth) | {"as_of": None})
    lists = by_user(scorer.score(None, past, options=dien_batch.Options(top_k=10)).scored)
    expected = plain_metrics(lists, by_user(truth), 10)
    assert result["methods"]["model"]["recall"] == pytest.approx(expected["recall"])
    missing = len(set(by_user(truth)) - set(lists))
    assert missing >= 5
    assert {method["users_without_list"] for method in result["methods"].values()} == {missing}


def test_a_truth_with_labels_is_its_positives_whatever_its_id_type(backtest, tmp_path):
    truth = {"USER_ID": ["1", "2", "3"], "item_id": [4.0, 5.0, 6.0], "label": [1, 0, None]}
    assert figures(**backtest | write(tmp_path, truth=truth) | {"as_of": None})["users"] == 1


def test_the_gate_compares_on_shared_items_and_fails_only_a_worse_model(aisles, untrained):
    tables = {"histories": aisles["events"], "truth": aisles["held_out"], "max_users": 300}
    better = figures(model=aisles["bundle"], against=untrained, **tables)
    assert (better["passed"], better["ndcg_differences"]["against"]["model"]) == (True, "better")
    assert better["items"] <= 600
    alone = figures(model=aisles["bundle"], **tables)
    assert better["methods"]["model"]["hit_rate"] < 0.7 * alone["methods"]["model"]["hit_rate"]

    arguments = flags(model=untrained, against=aisles["bundle"], **tables)
    worse = CliRunner().invoke(main, ["backtest", *arguments])
    assert worse.exit_code == 3
    assert "The model LOSES TO --against" in worse.output
    same = figures(model=untrained, against=untrained, **tables)
    assert (same["passed"], same["ndcg_differences"]["against"]["mean"]) == (True, 0)


def test_a_model_that_has_seen_the_answers_is_named_loudly(backtest, shop, tmp_path):
    shown = cli("backtest", **backtest, report=tmp_path / "r.html")
    assert "THE ANSWERS HAVE BEEN SEEN" in shown.stdout
    assert "--until" in shown.stderr
    assert "The answers have been seen" in (tmp_path / "r.html").read_text()

    past, future = split(shop["events"])
    tables = write(tmp_path, histories=past, truth=future) | {"as_of": None}
    assert "later than any in the histories" in figures(**backtest | tables)["warnings"][0]
    whole = {"truth": backtest["histories"], "as_of": None}
    assert "Take the truth out" in figures(**backtest | whole)["warnings"][0]


@pytest.mark.parametrize(("as_of", "seen"), [(7, True), (8, False)])
def test_a_model_is_clean_if_its_latest_event_is_before_the_cut(as_of, seen, aisles, tmp_path):
    events = {"user_id": [1] * 3, "item_id": [1, 2, 3], "timestamp": [6, 7, 8]}
    result = dien_batch.backtest(aisles["bundle"], **write(tmp_path, histories=events), as_of=as_of)
    assert result["seen_answers"] == seen


def test_a_sample_of_users_does_not_depend_on_row_order(backtest, shop, tmp_path, monkeypatch):
    monkeypatch.setattr(_past_and_future, "_MAX_EVENTS", 200)
    result = figures(**backtest, max_users=9)
    assert result["users"] == 9 < result["users_with_truth"] < 30
    assert result == figures(
        **backtest | write(tmp_path, histories=shop["events"][::-1]), max_users=9
    )
    assert "a sample of 9 users" in cli("backtest", **backtest, max_users=9).output


def test_intervals_cover_the_true_mean_95_times_in_100():
    rng = np.random.default_rng(0)
    for estimate, values in [
        (share_interval, rng.random((400, 200)) < 0.1),
        (lambda row: Estimate.of_mean(row).interval(0, 1), rng.random((400, 200)) * 0.2),
    ]:
        covered = [low < 0.1 < high for low, high in map(estimate, values)]
        assert 0.92 < np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"as_of": None}, "either --as-of"),
        ({"truth": {"user_id": [1], "item_id": [1]}}, "either --as-of"),
        ({"as_of": "2030-01-01"}, "no event at or after"),
        ({"as_of": "2020-01-01"}, "no event before"),
        ({"as_of": "2024-01-09T00:00Z"}, "--time-zone"),
        ({"as_of": None, "truth": {"user_id": ["x"], "item_id": [1]}}, "spell user ids"),
        ({"as_of": None, "truth": {"user_id": [1], "item_id": [None]}}, "no usable row"),
        ({"as_of": None, "truth": {"user_id": [1], "product": [1]}}, "--column item_id"),
        ({"histories": {"user_id": [1], "history": [[1, 2]]}}, "lists have no times"),
        ({"report": "events.parquet"}, "ends in .html"),
    ],
)
def test_what_cannot_be_judged_is_explained(changes, cause, backtest, tmp_path):
    tables = write(tmp_path, **{name: x for name, x in changes.items() if isinstance(x, dict)})
    assert cause in refusal("backtest", **backtest | changes | tables)


def test_a_model_that_cannot_list_these_items_is_explained(backtest, full_model, shop, tmp_path):
    assert "context features" in refusal("backtest", **backtest | {"model": full_model / "bundle"})
    events = replace(shop["events"], item_id=pc.add(shop["events"]["item_id"], 1000))
    assert "knows no item" in refusal("backtest", **backtest | write(tmp_path, histories=events))


def test_the_report_stands_alone_and_escapes_text(backtest, shop, tmp_path):
    users = pc.binary_join_element_wise("<script>", shop["events"]["user_id"].cast(pa.string()), "")
    items = {"item_id": range(30), "title": ["<script>title"] * 30}
    tables = write(tmp_path, histories=replace(shop["events"], user_id=users), items=items)
    cli("backtest", **backtest | tables, against=backtest["model"], report=tmp_path / "r.html")
    report = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<script" not in report
    assert report.count("User &lt;script&gt;") == 5
    assert "&lt;script&gt;title" in report
    assert report.count("<svg") == 4
    assert not re.search(r'(src|href)="[^#]', report)
