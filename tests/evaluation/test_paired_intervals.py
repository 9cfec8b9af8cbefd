"""Comparing methods: the metrics, their 95% intervals, and the verdicts that follow from them."""

import json

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from dien_batch.evaluation import click_verdicts, compare_clicks, verdicts
from dien_batch.evaluation._intervals import Estimate, wilson_interval


def test_intervals_cover_the_true_mean_95_times_in_100():
    def student_interval(values):
        return Estimate.of_ratio(values, np.ones(200), np.arange(200)).interval(0, 1)

    rng = np.random.default_rng(0)
    hits, gains = rng.random((400, 200)) < 0.1, rng.random((400, 200)) * 0.2
    for intervals in (map(wilson_interval, hits), map(student_interval, gains)):
        assert 0.92 < np.mean([low < 0.1 < high for low, high in intervals]) < 0.98


def test_a_lead_that_comes_from_repeats_alone_is_not_called_a_win():
    def verdict(on_new_items):
        gain = {"mean": 0.1, "interval": [0.05, 0.15], "model": "better"}
        new = {"to_the_user": {"ndcg_differences": {"popular": gain | on_new_items}}}
        return verdicts({"ndcg_differences": {"popular": gain}, "new_items": new})[0]

    assert "beats most popular" in verdict({})
    behind = verdict({"mean": -0.1, "model": "worse"})
    assert "beats" not in behind
    assert "new to the user, it LOSES TO most popular" in behind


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
