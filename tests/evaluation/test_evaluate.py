"""`evaluate`: the metrics of a scored table, against scikit-learn's."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

import dien_batch
from dien_batch.retrieval import list_metrics

from helpers import cli, refusal, replace, write


def scored(folder, users, labels, scores):
    return write(folder, scored={"user_id": users, "label": labels, "score": scores})["scored"]


@pytest.mark.parametrize("seed", range(3))
def test_metrics_equal_scikit_learns_user_by_user(seed, tmp_path):
    rng = np.random.default_rng(seed)
    users, labels, scores = rng.integers(40, size=600), rng.random(600) < 0.15, rng.random(600)
    metrics = json.loads(cli("evaluate", scored(tmp_path, users, labels, scores), "--json").output)
    lists = [(labels[users == user], scores[users == user]) for user in np.unique(users)]
    lists = [(y, s) for y, s in lists if y.any()]
    expected = {
        "rows": 600,
        "auc": roc_auc_score(labels, scores),
        "log_loss": log_loss(labels, scores),
        "user_auc": np.mean([roc_auc_score(y, s) for y, s in lists]),
        "ndcg_at_10": np.mean([ndcg_score([y], [s], k=10) for y, s in lists]),
        "hit_rate_at_10": np.mean([y[np.argsort(-s)[:10]].any() for y, s in lists]),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_a_constant_score_earns_no_hits(tmp_path):
    metrics = dien_batch.evaluate(scored(tmp_path, [1] * 4, [1, 0, 0, 0], [0.75] * 4), k=2)
    assert (metrics["user_auc"], metrics["hit_rate_at_2"]) == (0.5, 0)
    assert metrics["calibration_error"] == 0.5


def test_metrics_of_one_label_are_undefined(tmp_path):
    shown = cli("evaluate", scored(tmp_path, [1, 2], [0, 0], [0.1, 0.2])).output
    assert shown.count("undefined") == 4


@pytest.mark.parametrize(
    ("labels", "scores", "cause"),
    [([1, 5], [0.1, 0.2], "0 or 1"), ([0, 1], [-1.0, 3.0], "outside"), ([0, 1], [1, 2], "floats")],
)
def test_wrong_values_are_named(labels, scores, cause, tmp_path):
    assert cause in refusal("evaluate", scored(tmp_path, [1, 1], labels, scores))


def test_a_jobs_column_names_are_remembered(job, shop, tmp_path):
    labels = np.arange(len(shop["candidates"])) % 2
    job |= write(tmp_path, candidates=replace(shop["candidates"], label=[labels]))
    cli("score", **job, column="score=p")
    table = pq.read_table(job["output"])
    assert dien_batch.evaluate(job["output"])["auc"] == roc_auc_score(table["label"], table["p"])


def test_a_top_k_result_has_no_ranking_metrics(job, shop, tmp_path):
    labels = np.arange(len(shop["candidates"])) % 2
    job |= write(tmp_path, candidates=shop["candidates"].append_column("label", [labels]))
    cli("score", **job, top_k=3)
    metrics = dien_batch.evaluate(job["output"])
    assert metrics["auc"] is not None
    assert (metrics["hit_rate_at_10"], metrics["ndcg_at_10"]) == (None, None)


def test_list_metrics_of_single_targets_and_of_several():
    single = list_metrics(np.array([1, 3, 4, np.inf]), 3)
    assert single["ndcg"].tolist() == [1, 0.5, 0, 0]
    several = list_metrics(np.array([3, 1, np.inf, 1]), 3, lists=np.array([9, 9, 9, 4]))
    assert several["ndcg"] == pytest.approx([1, 1.5 / (1.5 + 1 / np.log2(3))])
    assert several["recall"] == pytest.approx([1, 2 / 3])
