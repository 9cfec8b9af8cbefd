"""What any release stored opens in this one, and what a later one stores is refused clearly."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import dien_batch
from dien_batch.manifests import BundleManifest, RunManifest
from dien_batch.retrieval import Retriever
from dien_batch.tables.parquet import _scored

from helpers import ROOT, assert_same_scores, cli, refusal, scores_by_row, write

STORED = sorted((ROOT / "tests" / "formats").iterdir())
FILES = {"run": "run.json", "bundle": "manifest.json", "scored": "_summary.json"}
each_release = pytest.mark.parametrize("stored", STORED, ids=lambda folder: folder.name)


def inputs(stored):
    return {name: stored / f"{name}.parquet" for name in ("candidates", "histories", "users")}


@each_release
@pytest.mark.parametrize("kind", ["run", "bundle"])
def test_a_stored_model_gives_the_scores_that_it_gave(stored, kind, tmp_path):
    assert np.ptp(scores_by_row(stored / "scored")) > 0.05
    cli("predict", stored / kind, **inputs(stored), output=tmp_path / "now.parquet")
    assert_same_scores(tmp_path / "now.parquet", stored / "scored", 1e-5)


@each_release
def test_a_stored_run_exports_and_a_stored_table_is_replaced(stored, tmp_path):
    dien_batch.export(stored / "run", tmp_path / "bundle")
    output = shutil.copytree(stored / "scored", tmp_path / "out")
    candidates = pq.read_metadata(inputs(stored)["candidates"])
    assert dien_batch.evaluate(output)["rows"] == candidates.num_rows
    cli("score", **inputs(stored), model=tmp_path / "bundle", output=output, overwrite=True)
    assert_same_scores(output, stored / "scored", 1e-5)


@pytest.mark.parametrize("stored", STORED[1:], ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", ["run", "bundle"])
def test_a_stored_model_retrieves_the_lists_that_it_gave(stored, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(Retriever, "is_worthwhile", lambda *_: True)
    tables = {**inputs(stored), "candidates": None}
    cli("predict", stored / kind, **tables, top_k=3, output=tmp_path / "now.parquet")
    now, then = pq.read_table(tmp_path / "now.parquet"), pq.read_table(stored / "lists.parquet")
    places = ["user_id", "item_id", "rank"]
    assert now.column_names == then.column_names
    assert now.select(places).equals(then.select(places))


def test_a_stored_bundle_still_runs_on_the_fused_engine():
    assert dien_batch.Scorer(STORED[2] / "bundle", device="cpu").engine == "fused"


def test_a_run_of_version_1_starts_a_new_one(shop, tmp_path):
    tables = write(tmp_path, **{name: shop[name] for name in shop if name != "candidates"})
    cli("train", **tables, init=STORED[0] / "run", epochs=1, output=tmp_path / "run")
    stored = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (stored["config"]["model"]["auxiliary"], stored["latest_event"]) == ("softmax", None)


def test_the_present_versions_are_stored():
    present = [RunManifest.VERSION, BundleManifest.VERSION, _scored.FORMAT_VERSION]
    files = [STORED[-1] / kind / name for kind, name in FILES.items()]
    assert [json.loads(file.read_text())["format_version"] for file in files] == present


@pytest.mark.parametrize("kind", FILES)
def test_a_newer_version_is_refused(kind, tmp_path):
    folder = shutil.copytree(STORED[-1] / kind, tmp_path / kind)
    fields = json.loads((folder / FILES[kind]).read_text())
    fields |= {"format_version": fields["format_version"] + 1, "something_new": True}
    (folder / FILES[kind]).write_text(json.dumps(fields))
    if kind == "scored":
        message = refusal("evaluate", folder)
    else:
        message = refusal("predict", folder, **inputs(STORED[-1]), output=tmp_path / "x.parquet")
    assert "Upgrade dien-batch" in message
