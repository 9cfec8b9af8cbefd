"""The public Python API, and what importing it costs."""

import ast
import inspect
import json
import runpy
import subprocess
import sys

import apache_beam as beam
import polars as pl
import pyarrow as pa
import pytest
from apache_beam.metrics import MetricsFilter
from apache_beam.testing.util import assert_that

import dien_batch
from dien_batch.cli import main

from helpers import ROOT, assert_same_scores, model_files, replace


@pytest.mark.parametrize("convert", [pa.Table.to_pandas, pl.from_arrow], ids=["pandas", "polars"])
def test_a_scorer_takes_dataframes(convert, scorer, shop, clean):
    scores = scorer.score(convert(shop["candidates"]), convert(shop["events"]))
    assert scores.scored["row"].equals(shop["candidates"]["row"])
    assert_same_scores(scores.scored, clean, tolerance=0)
    assert scores.counts["rows_written"] == len(clean)


def test_training_takes_tables_in_memory_and_gives_the_same_run(
    shop, paths, tmp_path, quick_training
):
    settings = {"config": {"model": {"embedding_size": 4}}, "epochs": 1}
    dien_batch.train(paths["events"], tmp_path / "files", items=paths["items"], **settings)
    items = shop["items"].to_pandas().set_index("item_id")
    dien_batch.train(pl.from_arrow(shop["events"]), tmp_path / "frames", items=items, **settings)
    assert model_files(tmp_path / "frames") == model_files(tmp_path / "files")


@pytest.mark.parametrize(
    "wrong",
    [{"time_unit": "sec"}, {"config": {"modle": {}}}, {"config": 3}, {"items": [1]}, {"epochs": 0}],
    ids=str,
)
def test_a_wrong_value_for_training_is_a_clear_error(wrong, paths, tmp_path):
    with pytest.raises(dien_batch.DienError):
        dien_batch.train(paths["events"], tmp_path / "run", **wrong)


def test_each_flag_of_a_command_is_a_keyword_of_its_function():
    for name in ("train", "export", "score", "related", "backtest", "evaluate", "vectors", "info"):
        flags = {flag.name for flag in main.commands[name].params} - {"as_json"}
        assert flags == set(inspect.signature(getattr(dien_batch, name)).parameters) - {"on_epoch"}


def test_a_misspelt_or_missing_keyword_is_refused():
    with pytest.raises(TypeError, match=r"no keyword 'topk'\. Did you mean 'top_k'"):
        dien_batch.score("bundle", "out", histories="events", topk=3)
    with pytest.raises(TypeError, match="histories"):
        dien_batch.score("bundle", "out", top_k=3)


def test_the_templates_metadata_is_made_from_the_flags():
    made = runpy.run_path(str(ROOT / "beam_jobs" / "template.py"))["metadata"]()
    stored = json.loads((ROOT / "beam_jobs" / "metadata.json").read_text())
    assert stored == made, "Run: python beam_jobs/template.py metadata > beam_jobs/metadata.json"


def test_the_transform_scores_inside_a_users_own_pipeline(bundle, scorer, shop):
    candidates = shop["candidates"]
    candidates = replace(candidates, item_id=[[None, *candidates["item_id"].to_pylist()[1:]]])
    options = dien_batch.Options(top_k=3)
    expected = scorer.score(candidates, shop["events"], options=options).scored

    def check_scored(tables):
        assert_same_scores(pa.concat_tables(tables), expected)

    def check_rejected(tables):
        assert pa.concat_tables(tables)["reason"].to_pylist() == ["missing item_id"]

    pipeline = beam.Pipeline("FnApiRunner")
    tables = {
        "candidates": pipeline | "Candidates" >> beam.Create(candidates.to_batches(100)),
        "histories": pipeline | "Histories" >> beam.Create([shop["events"]]),
    }
    outputs = tables | dien_batch.ScoreCandidates(bundle, options=options, buckets=50)
    assert_that(outputs["scored"], check_scored, label="Scored")
    assert_that(outputs["rejected"], check_rejected, label="Rejected")
    counters = pipeline.run().metrics().query(MetricsFilter().with_namespace("dien_batch"))
    totals = {counter.key.metric.name: counter.result for counter in counters["counters"]}
    assert totals["rows_read"] == len(candidates)
    assert totals["rows_written"] == len(expected)


def test_a_wrong_device_is_named(bundle):
    with pytest.raises(dien_batch.DienError, match="auto, cpu or cuda"):
        dien_batch.Scorer(bundle, device="gpu")


def test_every_public_name_has_a_docstring_of_its_own():
    # Not `__doc__`, which a dataclass makes up and a subclass may inherit.
    public = [getattr(module, x) for module in (dien_batch, dien_batch.nn) for x in module.__all__]
    for each in public:
        source = ast.parse(inspect.getsource(each))
        assert ast.get_docstring(source if inspect.ismodule(each) else source.body[0]), each


def test_every_class_says_what_it_is_for():
    trees = [ast.parse(file.read_bytes()) for file in (ROOT / "dien_batch").rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert len(classes) > 50
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


@pytest.mark.parametrize(
    ("name", "absent"),
    [("Scorer", "torch apache_beam"), ("ScoreCandidates", "torch"), ("train", "apache_beam")],
)
def test_a_public_name_loads_only_what_it_needs(name, absent):
    code = f"import sys; from dien_batch import {name}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(loaded) & set(absent.split())


def test_help_imports_nothing_heavy():
    code = """if True:
        from dien_batch.cli import main
        for command in [], ["train"], ["score"], ["prepare", "amazon"]:
            main([*command, "--help"], standalone_mode=False)
    """
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "apache_beam", "pyarrow", "numpy", "onnxruntime"}
