"""Embeddings as ONNX external data, and large files that a machine's processes share."""

import hashlib
import json
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import dien_batch
from dien_batch import _formats, _mapping
from dien_batch._storage import Location
from dien_batch.retrieval import ItemVectors, _vectors
from dien_batch.scoring import Bundle

from cloud import BUCKET

TABLE = "embedding-0.npy"


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """Files over 200 kB count as large, and this lists each time that one is hashed."""
    calls, real = [], hashlib.file_digest
    monkeypatch.setattr(_formats, "_MAPPED_BYTES", 200_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(hashlib, "file_digest", lambda *x: calls.append(1) or real(*x))
    return calls


def load(folder):
    return Bundle.load(Location.parse(folder))


def test_a_runtime_that_is_given_only_the_graphs_path_passes_the_probes(aisles):
    path, bundle = aisles["bundle"] / "model.onnx", load(aisles["bundle"])
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < np.load(aisles["bundle"] / TABLE).nbytes
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    bundle.probes.check(lambda name, inputs: session.run([name], inputs)[0], "cpu", 1e-5)


def test_the_models_checksum_covers_its_embeddings(aisles):
    checksums = json.loads((aisles["bundle"] / "manifest.json").read_text())["checksums"]
    assert checksums[TABLE].encode() in (aisles["bundle"] / "model.onnx").read_bytes()


def test_a_large_file_is_mapped_and_hashed_once_until_it_changes(aisles, hashed, tmp_path):
    folder = shutil.copytree(aisles["bundle"], tmp_path / "bundle")
    with ThreadPoolExecutor(3) as pool:
        first, *_ = pool.map(load, [folder] * 3)
    assert len(hashed) == 1

    with open(folder / TABLE, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(7).tobytes())
    assert first.graph.tables[TABLE][-1, -1] == 7  # so it is the file, and no copy
    for _ in range(2):
        with pytest.raises(dien_batch.DienError, match=f"{TABLE} does not match its checksum"):
            load(folder)


def test_a_remote_file_is_fetched_once_and_kept_for_a_day(aisles, object_stores, hashed, tmp_path):
    remote = Location.parse(f"gs://{BUCKET}/{tmp_path.name}")
    for file in aisles["bundle"].iterdir():
        (remote / file.name).write_bytes(file.read_bytes())
    engines = [dien_batch.Scorer(str(remote), device="cpu").engine for _ in range(2)]
    assert (engines, len(hashed)) == (["fused"] * 2, 1)

    [copy] = tmp_path.glob("dien-batch-*/*.kept")
    os.utime(copy, (0, time.time() - 90_000))
    _mapping.made_once("another", lambda _: None)
    assert not copy.exists()

    (remote / TABLE).write_bytes(bytes(300_000))
    with pytest.raises(dien_batch.DienError, match=f"{TABLE} does not match its checksum"):
        Bundle.load(remote)
    assert not copy.exists()


def test_a_shared_folder_of_another_user_is_refused(hashed, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 54_321)
    with pytest.raises(dien_batch.DienError, match="Set TMPDIR"):
        _mapping.made_once("any", lambda _: None)


@pytest.fixture
def vectors(monkeypatch):
    """In clusters, as those of a large catalog are."""
    monkeypatch.setattr(_vectors, "_EXACT_ITEMS", 1)
    return ItemVectors.of(np.eye(4, dtype=np.float32), np.ones(4, np.float32))


def test_a_search_leaves_the_callers_threads_as_they_were(vectors):
    torch.set_num_threads(3)
    try:
        before = faiss.omp_get_max_threads()
        vectors.search(np.ones((1, 5), np.float32), 2)
        assert (torch.get_num_threads(), faiss.omp_get_max_threads()) == (3, before)
    finally:
        torch.set_num_threads(1)


def test_threads_build_one_index(vectors, monkeypatch):
    built, real, together = [], ItemVectors._index.func, threading.Barrier(3)

    def without_a_lock(self):  # as `cached_property` is from Python 3.12
        if not built:
            time.sleep(0.05)
            built.append(real(self))
        return built[0]

    def search(_):
        together.wait()
        return vectors.search(np.ones((1, 5), np.float32), 2)

    monkeypatch.setattr(ItemVectors, "_index", property(without_a_lock))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(search, range(3)))
    assert len(built) == 1
