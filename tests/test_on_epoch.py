"""`on_epoch` reports each epoch's metrics, and may stop the training."""

import json
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import dien_batch

from helpers import ROOT, model_files


def test_an_error_in_on_epoch_stops_training_and_the_same_call_resumes(paths, tmp_path):
    flags, seen = {"preset": "paper", "epochs": 2, "config": {"model": {"embedding_size": 4}}}, []

    def stop_once(figures):
        seen.append(figures)
        if len(seen) == 1:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        dien_batch.train(paths["events"], tmp_path / "stopped", on_epoch=stop_once, **flags)
    dien_batch.train(paths["events"], tmp_path / "stopped", on_epoch=stop_once, **flags)
    dien_batch.train(paths["events"], tmp_path / "plain", **flags)
    stopped, plain = (model_files(tmp_path / name) for name in ("stopped", "plain"))
    assert stopped == plain
    assert [(x["epoch"], x["loss"]) for x in seen] == [
        (x["number"], x["loss"]) for x in plain["run.json"]["epochs"]
    ]


@pytest.fixture
def run_example(paths, tmp_path, monkeypatch, quick_training):
    """Runs the example of docs/python.md that imports a library, with a stand-in for that."""

    def run(library, **names):
        monkeypatch.setitem(sys.modules, library, SimpleNamespace(**names))
        monkeypatch.chdir(tmp_path)
        pq.write_table(pq.read_table(paths["events"]), "events.parquet")
        text = (ROOT / "docs/python.md").read_text()
        exec(re.search(rf"```python\n(import {library}\n.*?)```", text, re.DOTALL)[1], {})

    return run


def test_the_docs_example_logs_each_epoch_to_mlflow(run_example):
    logged = {}
    run_example(
        "mlflow",
        start_run=nullcontext,
        log_metrics=lambda figures, step: logged.update({step: figures}),
        log_metric=logged.__setitem__,
        log_dict=lambda facts, name: logged.update({name: json.dumps(facts)}),
    )
    assert list(logged) == [1, 2, "ndcg", "info.json"]
    assert all(isinstance(value, int | float) for value in logged[2].values())


def test_the_docs_example_lets_optuna_prune_a_trial(run_example):
    reports, results = [], []

    class Pruned(Exception):
        pass

    def optimize(objective, n_trials):
        for number in range(n_trials):
            trial = SimpleNamespace(number=number, should_prune=lambda number=number: number > 0)
            trial.report = lambda _, step: reports.append(step)
            trial.suggest_float = lambda _, low, __: low
            try:
                results.append(objective(trial))
            except Pruned:
                results.append(None)

    study = SimpleNamespace(optimize=optimize, best_params={})
    run_example("optuna", TrialPruned=Pruned, create_study=lambda **_: study)
    assert (reports, results[0] > 0, results[1]) == ([1, 2, 1], True, None)
