import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

import dien_batch
from dien_batch.evaluation import click_verdicts, compare_clicks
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


def impressions(rng, users):
    """Users differ in how much they click, so one user's rows are far from independent."""
    user = np.repeat(np.arange(users), rng.integers(1, 20, users))
    taste, appeal = rng.normal(size=users)[user] * 1.5, rng.normal(size=len(user))
    chances = 1 / (1 + np.exp(1 - taste - appeal))
    scores = {"model": chances.round(2).clip(0.01, 0.99), "rates": 1 / (1 + np.exp(1 - appeal / 2))}
    return rng.random(len(user)) < chances, scores, user


@pytest.mark.parametrize("has_requests", [False, True])
def test_click_figures_equal_scikit_learns(has_requests):
    labels, scores, users = impressions(np.random.default_rng(0), 60)
    requests = np.arange(len(users)) % 2 * has_requests
    figures = compare_clicks(labels, scores, users * 1000, requests if has_requests else None)
    groups, model = users * 2 + requests, scores["model"]
    mixed = [own for group in set(groups) if len(set(labels[own := groups == group])) == 2]
    aucs = [roc_auc_score(labels[own], model[own]) for own in mixed]
    expected = {
        "auc": roc_auc_score(labels, model),
        "grouped_auc": np.average(aucs, weights=np.sum(mixed, axis=1)),
        "log_loss": log_loss(labels, model),
        "calibration": model.mean() / labels.mean(),
    }
    assert {key: figures["methods"]["model"][key] for key in expected} == pytest.approx(expected)
    gain = figures["differences"]["rates"]["log_loss"]
    assert (gain["mean"] < 0, gain["model"]) == (True, "better")
    assert click_verdicts(figures)[0].startswith("The model beats counted rates: AUC +")


def test_click_intervals_cover_the_true_figure_95_times_in_100():
    def intervals(figures):
        model, gains = figures["methods"]["model"], figures["differences"]["rates"].values()
        return [*model["intervals"].values(), *(gain["interval"] for gain in gains)]

    rng = np.random.default_rng(0)
    bounds = np.array([intervals(compare_clicks(*impressions(rng, 100))) for _ in range(200)])
    truth = bounds.mean(axis=(0, 2))
    covered = ((bounds[..., 0] < truth) & (truth < bounds[..., 1])).mean(axis=0)
    assert ((covered > 0.89) & (covered < 0.99)).all(), covered


@pytest.mark.parametrize("labels", [[], [0, 0], [1, 1], [0, 1]])
def test_click_figures_of_too_few_rows_are_still_json(labels):
    scores = dict.fromkeys(["model", "rates"], np.full(len(labels), 0.5))
    figures = compare_clicks(np.array(labels), scores, np.zeros(len(labels), int))
    assert (figures["methods"]["model"]["auc"] is None) == (labels != [0, 1])
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures
