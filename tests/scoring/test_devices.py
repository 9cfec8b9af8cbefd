"""Choosing a device, and all that a GPU changes. A stand-in plays the GPU where there is none."""

import json
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch

import dien_batch
from dien_batch.cli import _gpu_report
from dien_batch.scoring import Engine
from dien_batch.scoring.engines import _base, _devices, _onnx
from dien_batch.scoring.engines._onnx import GpuEngine
from dien_batch.tables import Rows, random_inputs
from dien_batch.training import choose_device

from helpers import (
    RICH_FEATURES,
    ROOT,
    assert_same_scores,
    cli,
    context_columns,
    refusal,
    replace,
    summary,
)

needs_gpu = pytest.mark.skipif(not _devices.gpu_count(), reason="needs an NVIDIA GPU")
needs_cuda_torch = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch"
)
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def gpus(monkeypatch):
    """Two pretended GPUs that compute on the CPU, with switches for their faults."""
    state = SimpleNamespace(sessions=[], provider=CUDA, error=0, capacity=np.inf, on_run=None)
    state.uploads = []
    monkeypatch.setattr(GpuEngine, "max_cells", 4096)  # a CPU would take a while over a real call
    real = onnxruntime.InferenceSession

    class Session:
        def __init__(self, graph, options, providers, **more):
            self.inner, self.calls = real(graph, options, [CPU], **more), 0
            self.settings = None if providers[0] == CPU else providers[0][1]
            self.get_inputs, self.get_outputs = self.inner.get_inputs, self.inner.get_outputs
            state.sessions.append(self)

        def get_providers(self):
            return [state.provider]

        def run(self, outputs, inputs):
            if self.calls and np.size(inputs.get("candidates")) > state.capacity:
                raise RuntimeError("Available memory of 8 is smaller than requested bytes of 9")
            if state.on_run:
                state.on_run(inputs)
            self.calls += 1
            return [output + state.error for output in self.inner.run(outputs, inputs)]

    def upload(table, _, gpu):
        state.uploads.append(gpu)
        return table

    monkeypatch.setattr(_devices, "gpu_count", lambda: 2)
    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", upload)
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    return state


def test_without_a_gpu_cuda_is_refused_and_auto_says_cpu(job, monkeypatch):
    monkeypatch.setattr(_devices, "gpu_count", lambda: 0)
    assert "No NVIDIA GPU" in refusal("score", **{**job, "device": "cuda"})
    assert not job["output"].exists()
    assert "CPU: no NVIDIA GPU" in cli("score", **{**job, "device": "auto"}).output
    assert summary(job["output"])["device"] == "cpu"


@pytest.mark.skipif(_devices.gpu_count() > 0, reason="needs a machine without a GPU")
def test_the_real_provider_without_its_libraries_gives_one_message(job, monkeypatch, capfd):
    monkeypatch.setattr(_devices, "gpu_count", lambda: 1)
    assert "`cuda` extra" in refusal("score", **{**job, "device": "cuda"})
    output = cli("score", **{**job, "device": "auto"}).output
    assert output.count("Scoring on the CPU.") == 1
    assert "Failed to load" not in output
    assert summary(job["output"])["device"] == "cpu"
    assert capfd.readouterr() == ("", "")


def test_a_silent_fallback_to_the_cpu_is_noticed(job, gpus):
    gpus.provider = CPU
    assert "could not load CUDA" in refusal("score", **{**job, "device": "cuda"})


@pytest.mark.parametrize("fault", ["no code", "wrong scores"])
def test_auto_falls_back_from_a_card_that_cannot_run_the_model(
    fault, job, clean, gpus, monkeypatch
):
    def run(session, outputs, inputs):
        if session.settings and fault == "no code":
            raise RuntimeError("no kernel image is available for execution on the device")
        return [x + bool(session.settings) for x in session.inner.run(outputs, inputs)]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    assert "--device" in refusal("score", **job | {"device": "cuda"})
    assert "Scoring on the CPU." in cli("score", **job | {"device": "auto"}).output
    assert summary(job["output"])["device"] == "cpu"
    assert_same_scores(job["output"], clean)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_training_falls_back_from_a_card_that_is_only_available(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device("auto") == "cpu"
    assert "Training on the CPU" in caplog.text
    with pytest.raises(dien_batch.DienError, match="cannot run on the GPU"):
        choose_device("cuda")


def test_workers_of_one_process_share_one_session(job, gpus, many_buckets):
    cli("score", "--direct_num_workers=3", **job, engine="onnxruntime")
    assert [session.settings for session in gpus.sessions] == [None]


@pytest.mark.parametrize("tf32", [None, True])
def test_each_gpu_gets_one_session_and_a_share(job, clean, gpus, many_buckets, tf32):
    cli("score", "--direct_num_workers=3", **{**job, "device": "cuda"}, allow_tf32=tf32)
    limit = pytest.approx(4e9, rel=1e-3)
    assert [session.settings for session in gpus.sessions] == [
        {"device_id": gpu, "use_tf32": int(bool(tf32)), "gpu_mem_limit": limit} for gpu in (0, 1)
    ]
    assert min(session.calls for session in gpus.sessions) > 2
    assert summary(job["output"])["device"] == "cuda"
    assert_same_scores(job["output"], clean)


def test_retrieval_has_its_own_part_and_a_gpu_one_copy_of_the_items(aisles, gpus):
    def lists(scorer):
        events = pq.read_table(aisles["events"])[:80]
        return scorer.score(None, events, options=dien_batch.Options(top_k=3)).scored["item_id"]

    on_gpus = dien_batch.Scorer(aisles["bundle"], device="cuda")
    assert gpus.uploads == [0, 1]
    assert sum(session.settings["gpu_mem_limit"] for session in gpus.sessions[:2]) < 6e9
    with_candidates = []
    gpus.on_run = lambda inputs: with_candidates.append("candidates" in inputs)
    found = lists(on_gpus)
    assert with_candidates[0] is False
    assert True in with_candidates
    assert found == lists(dien_batch.Scorer(aisles["bundle"], device="cpu"))


def test_embeddings_that_a_gpu_cannot_hold_are_named(aisles, gpus, monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUDA failure 2: out of memory")

    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_numpy", refuse)
    with pytest.raises(dien_batch.DienError, match=r"GB of embeddings: CUDA failure 2.* fp16"):
        dien_batch.Scorer(aisles["bundle"], device="cuda")


def test_the_probe_finds_what_fits_and_calls_grow_again(bundle, gpus, monkeypatch):
    gpus.capacity = 3000
    engine = dien_batch.Scorer(bundle, device="cuda")._engine
    assert engine.max_cells == 2048

    gpus.capacity = np.inf
    monkeypatch.setattr(_onnx, "_CALLS_BEFORE_GROWING", 10)
    inputs, sizes = random_inputs(engine.encoders.inputs, 1, 1, 1, np.random.default_rng(0)), []
    for _ in range(30):
        engine.compute("scores", inputs)
        sizes.append(engine.max_cells)
    assert (sizes[0], sizes[-1]) == (2048, 4096)


def test_calls_are_halved_when_memory_runs_out(full_model, shop, gpus):
    context = context_columns(len(shop["candidates"]), np.random.default_rng(0))
    candidates = replace(shop["candidates"], **{k: [v] for k, v in context.items()})
    tables = candidates, shop["events"], shop["users"], dien_batch.Options(explain=2)
    expected = dien_batch.Scorer(full_model / "bundle").score(*tables).scored

    gpus.capacity = 1500
    scorer = dien_batch.Scorer(full_model / "bundle", device="cuda")
    gpus.capacity = 9  # less than one user's candidates
    assert_same_scores(scorer.score(*tables).scored, expected)
    assert scorer._engine.max_cells == 1024
    gpus.capacity = 0
    with pytest.raises(dien_batch.DienError, match="even one row"):
        scorer.score(*tables)


@pytest.mark.parametrize(("steps", "each"), [(1, 1), (50, 1), (50, 100), (500, 100), (999, 70_000)])
def test_no_call_is_larger_than_the_probe_or_than_cudnn_takes(steps, each, scorer):
    engine = GpuEngine.__new__(GpuEngine)
    Engine.__init__(engine, scorer._engine.encoders, None)
    users = np.arange(140_000) // each
    ends, lengths = np.full((2, len(users)), steps)
    none, events = np.empty((len(users), 0), int), {"item": np.ones(steps, int)}
    rows = Rows(events, users, ends, lengths, lengths * 0, none, none)
    grids = [grid for grid, _ in engine._calls(rows, None)]
    assert len(np.unique(np.concatenate([grid.ravel() for grid in grids]))) == len(users)

    cells = engine.cells_of_a_call(steps)
    assert min(60_000, 3_500_000 // steps) < cells < 65_536
    assert cells * steps * 80 < 2**31  # MLP attention's first layer
    assert 0.8 * cells < max(max(grid.size, 32 * len(grid)) for grid in grids) <= cells


def test_a_fault_in_large_calls_shows_before_any_work(job, gpus):
    def refuse_large(inputs):
        if inputs["candidates"].size > 4000:
            raise RuntimeError("CUDNN failure 3000:\n CUDNN_STATUS_NOT_SUPPORTED")

    gpus.on_run = refuse_large
    assert "4,096 rows: CUDNN failure 3000: CUDNN" in refusal("score", **{**job, "device": "cuda"})
    assert not job["output"].exists()


def test_an_error_in_a_later_call_is_one_message(job, gpus):
    def fail_later(_):
        if sum(session.calls for session in gpus.sessions) > 5:
            raise RuntimeError("CUDA failure 719:\n unspecified launch failure")

    gpus.on_run = fail_later
    message = refusal("score", **{**job, "device": "cuda"})
    assert message.startswith("The GPU failed on a call of")
    assert "719: unspecified launch failure. Check `nvidia-smi`" in message


def test_training_on_a_gpu_that_is_not_there_is_refused(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    message = refusal("train", events=paths["events"], output=tmp_path / "run", device="cuda")
    assert "PyTorch sees no GPU" in message


def test_the_next_grid_is_prepared_while_one_runs(bundle, shop, gpus, monkeypatch):
    prepared, real, overlaps = [], _base.encode_inputs, []
    second = threading.Event()

    def prepare(*arguments):
        prepared.append(1)
        if len(prepared) == 2:
            second.set()
        return real(*arguments)

    monkeypatch.setattr(_base, "encode_inputs", prepare)
    monkeypatch.setattr(GpuEngine, "max_cells", 100)
    scorer = dien_batch.Scorer(bundle, device="cuda")
    gpus.on_run = lambda _: overlaps.append(second.wait(10))
    scorer.score(shop["candidates"], shop["events"])
    assert len(overlaps) > 2
    assert all(overlaps)


@pytest.mark.parametrize("device", ["cpu", "cuda", "auto"])
@pytest.mark.parametrize("error", [3e-5, np.nan])
def test_a_provider_that_computes_wrongly_fails_the_probe(job, gpus, device, error):
    gpus.error = error
    assert "probe rows differ" in refusal("score", **{**job, "device": device})
    assert not list(job["output"].glob("*.parquet"))


def test_tf32_is_probed_with_its_own_tolerance(job, gpus):
    gpus.error = 1e-3
    cli("score", **{**job, "device": "cuda"}, allow_tf32=True)
    assert "probe rows differ" in refusal("score", **job, allow_tf32=True, overwrite=True)


def test_an_fp16_bundle_records_its_error_and_scores(plain_model, job, clean, tmp_path):
    half = tmp_path / "half"
    assert (
        "tolerance 1e-02"
        in cli("export", plain_model / "run", output=half, precision="fp16").output
    )
    manifest = json.loads((half / "manifest.json").read_text())
    assert manifest["precision"] == "fp16"
    assert 1e-5 < manifest["parity"]["max_difference"] < manifest["parity"]["tolerance"]
    cli("score", **{**job, "model": half})
    assert pq.read_table(job["output"]).schema == clean.schema
    assert_same_scores(job["output"], clean, manifest["parity"]["tolerance"])


def test_check_gpu_says_what_is_right_and_how_fast(gpus, quick_training, monkeypatch):
    monkeypatch.setattr(_gpu_report, "_USERS", 50)
    lines = cli("check-gpu", seconds=0).output.splitlines()
    findings = {line[:22].strip(): line[22:] for line in lines}
    assert findings["driver"].startswith("ok, and sees 2")
    assert "the install and the probe rows are ok" in findings["GPU, fp32"]
    for name in ("GPU, TF32", "GPU, fp16", "CPU, fused", "the feed alone"):
        assert int(findings[name].split()[0].replace(",", "")) > 0
    assert {session.settings["use_tf32"] for session in gpus.sessions if session.settings} == {0, 1}
    assert "limit" in findings


def test_check_gpu_names_a_missing_card_before_any_work(monkeypatch):
    monkeypatch.setattr(_devices, "gpu_count", lambda: 0)
    monkeypatch.setattr(dien_batch, "train", None)
    assert "No NVIDIA GPU" in refusal("check-gpu")


def test_changed_probes_count_as_damage(bundle, job, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    (copy / "probes.json").write_text("{}")
    assert "probes.json does not match" in refusal("score", **{**job, "model": copy})


@needs_gpu
def test_on_a_gpu_the_job_equals_the_cpu(job, clean, many_buckets):
    cli("score", **{**job, "device": "cuda"})
    assert summary(job["output"])["device"] == "cuda"
    assert_same_scores(job["output"], clean, 1e-5)


@needs_gpu
def test_on_a_gpu_lists_equal_the_cpus(aisles, tmp_path):
    flags = {"model": aisles["bundle"], "histories": aisles["events"], "top_k": 5}
    scores = {}
    for device in ("cuda", "cpu"):
        cli("score", **flags, output=tmp_path / device, device=device)
        assert summary(tmp_path / device)["device"] == device
        lists = pq.read_table(tmp_path / device)
        # By rank and not by item, since two items whose scores all but tie may swap places.
        scores[device] = lists.sort_by([("user_id", "ascending"), ("rank", "ascending")])["score"]
    np.testing.assert_allclose(scores["cuda"], scores["cpu"], atol=1e-5, rtol=0)


@needs_gpu
@pytest.mark.parametrize("version", ["1", "2", "3"])
def test_on_a_gpu_a_stored_bundle_passes_its_call_of_full_size(version):
    bundle = ROOT / "tests" / "formats" / version / "bundle"
    assert dien_batch.Scorer(bundle, device="cuda").device == "cuda"


@needs_cuda_torch
def test_on_a_gpu_the_default_model_trains_and_exports(rich, tmp_path):
    tables, config = {"items": rich["items"]}, {"features": RICH_FEATURES}
    dien_batch.train(rich["events"], tmp_path / "run", **tables, config=config, device="cuda")
    assert dien_batch.export(tmp_path / "run", tmp_path / "bundle") <= 1e-5


@needs_cuda_torch
def test_on_a_gpu_the_click_model_trains_and_exports(paths, tmp_path):
    tables = {name: paths[name] for name in ("samples", "items", "users")}
    dien_batch.train(paths["events"], tmp_path / "run", **tables, epochs=2, device="cuda")
    assert dien_batch.export(tmp_path / "run", tmp_path / "bundle") <= 1e-5
