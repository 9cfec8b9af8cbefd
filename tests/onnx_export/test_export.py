"""Exporting a run, and using the bundle without this package."""

import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import dien_batch
from dien_batch.onnx_export import _layers

from helpers import ROOT, START, assert_same_scores, cli, refusal, visible, write


def test_the_manifest_records_parity(bundle):
    parity = json.loads((bundle / "manifest.json").read_text())["parity"]
    assert 0 < parity["max_difference"] <= parity["tolerance"] == 1e-5
    assert len(parity["shapes"]) > 3


def test_a_wrong_graph_leaves_no_bundle(plain_model, tmp_path, monkeypatch):
    monkeypatch.setattr(_layers, "_onnx_gate_order", lambda weight: weight[None])
    assert "differs from PyTorch" in refusal("export", plain_model / "run", output=tmp_path / "b")
    assert not (tmp_path / "b").exists()


def test_a_bundle_is_replaced_only_on_request(plain_model, full_model, clean, shop, tmp_path):
    bundle = shutil.copytree(full_model / "bundle", tmp_path / "bundle")
    before = visible(bundle)
    assert "--overwrite" in refusal("export", plain_model / "run", output=bundle)
    assert visible(bundle) == before

    cli("export", plain_model / "run", output=bundle, overwrite=True)
    scores = dien_batch.Scorer(bundle).score(shop["candidates"], shop["events"])
    assert_same_scores(scores.scored, clean)


def test_export_refuses_a_folder_of_another_kind(plain_model, bundle):
    assert "not a bundle" in refusal("export", plain_model / "run", output=plain_model)
    assert "not a run" in refusal("export", bundle, output=plain_model / "new")


def test_new_items_get_a_vector_from_their_features(plain_model, shop, scorer, tmp_path):
    items = {"item_id": [100, 101, 102], "category": ["a", "a", "b"]}
    output = cli(
        "export", plain_model / "run", **write(tmp_path, items=items), output=tmp_path / "b"
    )
    assert "3 items are new" in output.output
    candidates = pa.table({"user_id": [1] * 5, "item_id": [3, 100, 101, 102, 103]})
    before, after = (
        model.score(candidates, shop["events"]).scored["score"].to_numpy()
        for model in (scorer, dien_batch.Scorer(tmp_path / "b"))
    )
    assert len(set(before[1:])) == 1
    np.testing.assert_allclose(after[[0, 4]], before[[0, 4]], atol=1e-6)
    assert after[1] == pytest.approx(after[2], abs=1e-6)
    assert np.diff(np.sort(after[2:])).min() > 1e-3


@pytest.mark.parametrize("history", [[], [4, 99, *range(10, 20)]])
def test_the_example_scores_as_the_package_does(history, full_model):
    items, context = [3, 7, 99], {"device": "phone", "hour": 9.5}
    profile = {"user_id": 5, "country": "JP", "age": 33.0}
    command = [sys.executable, ROOT / "export" / "score_bundle.py", full_model / "bundle"]
    command += ["--history", *map(str, history), "--candidates", *map(str, items)]
    command += [f"--feature={name}={value}" for name, value in (profile | context).items()]
    lines = subprocess.check_output(command, text=True).splitlines()

    expected = dien_batch.Scorer(full_model / "bundle").score(
        pa.Table.from_pylist([{"user_id": 5, "item_id": item, **context} for item in items]),
        pa.table(
            {
                "user_id": np.full(len(history), 5),
                "item_id": np.array(history, int),
                "timestamp": START + np.arange(len(history)),
            }
        ),
        pa.Table.from_pylist([profile]),
    )
    scores = [float(line.split("\t")[1]) for line in lines]
    np.testing.assert_allclose(scores, expected.scored["score"], atol=1e-6)


def test_the_example_reads_a_bundle_whose_files_are_links(aisles, tmp_path):
    assert list(aisles["bundle"].glob("embedding-*.npy"))
    for file in aisles["bundle"].iterdir():
        (stored := tmp_path / f"cache-{file.stem}" / f"0{file.suffix}").parent.mkdir(exist_ok=True)
        (tmp_path / file.name).symlink_to(shutil.copy(file, stored))
    example = runpy.run_path(str(ROOT / "export/score_bundle.py"))
    linked, plain = (
        example["score"](bundle, example["History"](["1"], [0]), ["2", "3"], {})
        for bundle in (tmp_path, aisles["bundle"])
    )
    np.testing.assert_array_equal(linked, plain)
