"""Exporting a run to a bundle."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import dien_batch
from dien_batch.onnx_export import _layers

from helpers import assert_same_scores, cli, refusal, visible, write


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
