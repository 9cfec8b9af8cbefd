"""`info` tells what a model or a table was made from, and `on_epoch` how training goes."""

import json
import re
import shutil
import sys
from contextlib import nullcontext
from importlib.metadata import version
from types import SimpleNamespace

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dien_batch
from dien_batch.manifests._provenance import public_path

from helpers import DAY, ROOT, START, cli, model_files, refusal, replace, write

SMALL = {"config": {"model": {"embedding_size": 4}}}


def test_a_table_tells_its_whole_lineage_and_no_user(shop, tmp_path, quick_training):
    users = pc.binary_join_element_wise("secret", shop["events"]["user_id"].cast("string"), "-")
    paths = write(tmp_path, events=replace(shop["events"], user_id=users), items=shop["items"])
    run, bundle, fresh, lists = (tmp_path / name for name in ("run", "bundle", "fresh", "lists"))
    until = START + 9 * DAY
    ndcg = dien_batch.train(**paths, output=run, until=until, scored_every="1d", epochs=1, **SMALL)
    dien_batch.export(run, bundle)
    dien_batch.refresh(bundle, fresh, events=paths["events"], as_of=until + DAY)
    dien_batch.refresh(fresh, fresh, events=paths["events"], overwrite=True)
    job = {"histories": paths["events"], "top_k": 2}
    cli("score", model=fresh, **job, output=lists)
    cli("predict", fresh, **job, output=tmp_path / "lists.parquet")
    scored_by = dien_batch.info(fresh)
    shutil.rmtree(fresh)

    for table in (lists, tmp_path / "lists.parquet"):
        facts = json.loads(cli("info", table, json=True).output)
        assert facts["model"] == scored_by
        assert facts["model_checksum"] == scored_by["model_checksum"]
        assert facts["tables"]["histories"]["rows"] == len(shop["events"])
        assert "secret" not in json.dumps(facts) + cli("info", table).output

    trained, exported, refreshed = scored_by["steps"]
    events, times = trained["tables"]["events"], shop["events"]["timestamp"]
    assert (events["path"], events["rows"]) == (str(paths["events"]), len(times))
    assert events["last"].startswith(str(pc.max(times.filter(times.to_numpy() < until))))
    assert exported["made_from"]["model_checksum"] == dien_batch.info(run)["model_checksum"]
    assert refreshed["release"] == scored_by["release"] == version("dien-batch")
    assert scored_by["watermark"] > dien_batch.info(bundle)["watermark"]
    assert scored_by["validation"]["methods"]["model"]["ndcg"] == ndcg
    assert "popular" in scored_by["validation"]["methods"]
    assert scored_by["features"] == dien_batch.info(run)["features"]
    assert scored_by["features"]["item"]["price"] == "number"


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/formats").iterdir()), ids=lambda x: x.name)
def test_every_stored_format_is_described(stored):
    for name, kind in [("run", "run"), ("bundle", "bundle"), ("scored", "table")]:
        facts = dien_batch.info(stored / name)
        assert facts["kind"] == kind
        assert facts["model_checksum"][:12] in cli("info", stored / name).output


def test_a_stored_path_has_no_credentials():
    assert public_path("s3://KEY:ab/cd@bucket/x?session_token=y") == "s3://bucket/x"
    assert public_path("abfs://container@account/x") == "abfs://container@account/x"


def test_anything_else_is_refused(paths, tmp_path):
    (tmp_path / "notes.txt").write_text("not Parquet")
    for path in (tmp_path, tmp_path / "notes.txt", paths["events"]):
        assert "is no run, bundle or scored table" in refusal("info", path)
    assert "does not exist" in refusal("info", tmp_path / "absent")


def test_an_error_in_on_epoch_stops_training_and_the_same_call_goes_on(paths, tmp_path):
    flags, seen = {"preset": "paper", "epochs": 2, **SMALL}, []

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


def test_the_docs_example_for_mlflow(run_example):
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


def test_the_docs_example_for_optuna(run_example):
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
