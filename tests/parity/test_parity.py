"""Every variant gives the same outputs in PyTorch, in ONNX Runtime, in the fused kernels, and in
the float64 equations of tests/support/numpy_dien.py. Run these alone with `pytest tests/parity`.
"""

from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import get_args

import numpy as np
import onnx
import pytest
import torch
from llvmlite import binding as llvm

from dien_batch._config import Evolution
from dien_batch.kernel import Target
from dien_batch.onnx_export._fused import cut_graph
from dien_batch.onnx_export._graph import export_graph
from dien_batch.runs import lifelike_inputs
from dien_batch.scoring import Bundle
from dien_batch.scoring.engines._devices import Hardware, gpu_count, open_on_cpu
from dien_batch.scoring.engines._fused import FusedEngine
from dien_batch.scoring.engines._onnx import GpuEngine
from dien_batch.training import choose_task
from dien_batch.training._trainer import Trainer

from cuda_kernels import without_cuda_kernel
from helpers import RICH_FEATURES, ROOT, lively_run, read_dataset, rich_tables, write
from numpy_dien import NumpyDIEN

SMALL = {"embedding_size": 5, "head_sizes": (24, 12)}
VARIANTS = {
    "paper": {"preset": "paper"},
    "default": {"preset": "default", "features": RICH_FEATURES, "evolution_steps": 20},
    "default with a profile, no GRU": {
        "preset": "default",
        "features": {"user_id": True},
        "evolution": "din",
        "time": False,
        **SMALL,
    },
    "default for labels": {"preset": "clicks", "features": RICH_FEATURES, "embedding_size": 8},
    "reference": {"preset": "reference"},
    "a wide extractor for labels": {
        "preset": "clicks",
        "features": RICH_FEATURES,
        "extractor_width": 11,
        "evolution_steps": 4,
        "reset_gate": "before",
        **SMALL,
    },
    "every feature": {"features": {"user_id": True}, "state_width": 12, **SMALL},
    "reference gating": {"evolution": "augru_reference", "activation": "prelu", **SMALL},
    "agru": {
        "evolution": "agru",
        "reset_gate": "before",
        "auxiliary": "off",
        "evolution_steps": 9,
        **SMALL,
    },
    "aigru": {"evolution": "aigru", "attention": "mlp", **SMALL},
    "state bias": {"state_bias": True, "attention": "mlp", "attention_sizes": (7,), **SMALL},
    "two grus": {"evolution": "two_grus", "state_width": 12, "head_norm": True, **SMALL},
    "head norm": {"head_norm": True, "state_width": 26, "embedding_size": 3, "head_sizes": (25,)},
    "din": {"evolution": "din", "attention": "mlp", **SMALL},
    "pooled": {"evolution": "pooled", "features": RICH_FEATURES, "time": True, **SMALL},
}
# Lengths of each user, and candidates for each. The export's example is 2 x 3 x 5.
SHAPES = {
    "empty history": ([0], 1),
    "one step": ([1], 1),
    "two steps": ([2, 2], 3),
    "one candidate": ([0, 3, 8, 1], 1),
    "longest": ([50, 50], 4),
    "mixed": ([50, 0, 1, 2, 17, 33, 5], 12),
    "past the longest": ([120, 64], 2),
    "several blocks of SIMD lanes": ([3, 0, 5] * 23, 2),
}


def variant_run(name, paths):
    settings = VARIANTS[name]
    tables = (
        paths if "features" in settings else {name: paths[name] for name in ("events", "items")}
    )
    if settings.get("features") is RICH_FEATURES:
        tables = write(paths["events"].parent / "rich", **rich_tables())
        if settings.get("preset") == "clicks":
            tables["samples"] = paths["samples"]
            settings = {**settings, "training": {"labels": ["label", "liked"]}}
    elif settings.get("preset") == "default":
        tables = {name: path for name, path in tables.items() if name != "samples"}
    run = lively_run(tables, **{"features": {"item": ["category"]}, **settings, "max_history": 50})
    return run, tables


class Variant:
    """One model, which is exported once for all of its tests."""

    def __init__(self, name, paths):
        self.run, self.tables = variant_run(name, paths)
        self.graph = export_graph(self.run.model, self.run.encoders)
        self.in_onnx = open_on_cpu(self.graph)
        self.evolves = self.run.config.model.evolution not in ("two_grus", "din", "pooled")

    @cached_property
    def cases(self):
        """For each of the shapes: inputs, and the outputs that the equations give."""
        inputs = {name: inputs_for(self.run, *shape) for name, shape in SHAPES.items()}
        equations = NumpyDIEN(self.run)
        return {name: (each, equations.grid(**each)) for name, each in inputs.items()}

    @cached_property
    def bundle(self):
        run, fused = self.run, cut_graph(self.run.model, self.graph)
        return Bundle(None, self.graph, run.encoders, run.probes(), None, fused, None, 0, None)


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, paths):
    return Variant(request.param, paths)


def inputs_for(run, lengths, candidates, seed=0):
    rng = np.random.default_rng(seed)
    inputs = lifelike_inputs(run.encoders, (len(lengths), max(*lengths, 1), candidates), rng)
    return {**inputs, "lengths": np.array(lengths)}


def test_the_suite_has_every_evolution():
    tested = {settings.get("evolution", "augru") for settings in VARIANTS.values()}
    assert tested == set(get_args(Evolution))


@pytest.mark.parametrize("shape", SHAPES)
def test_onnx_pytorch_and_the_equations_agree(variant, shape):
    inputs, outputs = variant.cases[shape]
    for name, expected in outputs.items():
        from_torch, from_onnx = variant.run.compute(name, inputs), variant.in_onnx(name, inputs)
        np.testing.assert_allclose(from_onnx, from_torch, atol=1e-5, rtol=0)
        np.testing.assert_allclose(from_torch, expected, atol=1e-5, rtol=0)
        np.testing.assert_allclose(from_onnx, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("vectors", ["", "avx2", "sse", "16 floats"])
def test_the_fused_engine_agrees_with_the_equations(variant, vectors, monkeypatch):
    assert (variant.bundle.fused is not None) == variant.evolves
    if not variant.evolves:
        pytest.skip("the kernels cover only models with an evolving layer")
    if "16" in vectors:  # the blocks of AVX-512, which LLVM splits for a CPU without it
        target = replace(Target.of_this_machine(), floats=16, registers=32)
        if target == Target.of_this_machine():
            pytest.skip("this CPU has AVX-512, so the first case covers it")
        monkeypatch.setattr(Target, "of_this_machine", lambda: target)
    elif vectors and not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("needs a CPU with AVX2")
    else:
        monkeypatch.setenv("DIEN_BATCH_VECTORS", vectors)
    engine = FusedEngine(variant.bundle)
    for inputs, outputs in variant.cases.values():
        for name, expected in outputs.items():
            np.testing.assert_allclose(engine.compute(name, inputs), expected, atol=1e-5, rtol=0)


def test_the_compared_scores_spread_and_follow_the_history(variant):
    run = variant.run
    inputs = inputs_for(run, *SHAPES["mixed"])
    output = "lift" if "lift" in run.encoders.outputs else "scores"
    scores = run.compute(output, inputs)
    assert (inputs["candidates"] == 0).any()
    assert (inputs["history"] == 0).any()
    assert np.ptp(np.quantile(scores, [0.1, 0.9])) > 0.15
    other = run.compute(output, {**inputs, "history": inputs["history"][::-1].copy()})
    assert np.abs(other - scores).max() > 0.002  # 200 times the tolerance of parity


@pytest.mark.parametrize("seed", range(3))
def test_a_score_ignores_padding_and_other_rows(variant, seed):
    run = variant.run
    rng = np.random.default_rng(seed)
    lengths = rng.integers(12, size=6).tolist()
    inputs = inputs_for(run, [*lengths, 20], 7, seed)  # padding holds random items
    for compute in (run.compute, variant.in_onnx):
        together = compute("scores", inputs)
        for user, length in enumerate(lengths):
            column = rng.integers(7)
            alone = {name: array[[user]] for name, array in inputs.items()}
            for name in {"history", "events", "gaps", "ages"} & set(alone):
                alone[name] = alone[name][:, : max(length, 1)]
            for name in {"candidates", "context", "signals"} & set(alone):
                alone[name] = alone[name][:, [column]]
            assert compute("scores", alone)[0, 0] == pytest.approx(together[user, column], abs=3e-6)


def test_the_graph_is_standard_dynamic_and_holds_no_local_path(variant):
    run, graph = variant.run, variant.graph
    model = onnx.load_from_string(graph.whole)
    onnx.checker.check_model(model, full_check=True)
    assert not model.functions
    assert not any(str(ROOT).encode() in data for data in graph.files.values())
    assert [axis.dim_param for axis in model.graph.input[0].type.tensor_type.shape.dim] == [
        "users",
        "steps",
    ]

    scans = [node for node in model.graph.node if node.op_type == "Scan"]
    assert len(scans) == variant.evolves + (run.config.model.reset_gate == "before")
    steps = [onnx.helper.get_node_attr_value(scan, "body") for scan in scans]
    for step in steps:  # as OpenVINO needs them
        assert all(each.type.tensor_type.elem_type for each in step.input)
        own = {each.name for each in [*step.input, *step.initializer]}
        own |= {name for node in step.node for name in node.output}
        assert {name for node in step.node for name in node.input} <= own
    bodies = [node for step in steps for node in step.node]
    assert {node.domain for node in [*model.graph.node, *bodies]} == {""}
    assert "If" not in {node.op_type for node in [*model.graph.node, *bodies]}


def test_the_interest_vector_has_a_part_without_the_evolving_layer(variant):
    run, graph = variant.run, variant.graph
    assert (graph.interest is not None) == ("interest" in run.encoders.outputs)
    if graph.interest:
        part = onnx.load_from_string(graph.interest).graph
        assert not {node.op_type for node in part.node} & {"Scan", "Softmax"}
        assert "candidates" not in [each.name for each in part.input]


def test_every_operator_has_a_cuda_kernel(variant):
    assert without_cuda_kernel(variant.graph.whole) == []


@pytest.mark.parametrize("name", ["paper", "default", "reference", "pooled"])
def test_fp16_is_close_and_has_cuda_kernels_too(name, paths):
    run, _ = variant_run(name, paths)
    half = export_graph(run.model, run.encoders, "fp16")
    assert without_cuda_kernel(half.whole) == []
    inputs, in_onnx = inputs_for(run, *SHAPES["mixed"]), open_on_cpu(half)
    for output in run.encoders.outputs:
        actual = in_onnx(output, inputs)
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, run.compute(output, inputs), atol=1e-2, rtol=0)


def test_it_trains_and_every_weight_takes_part(variant):
    run, tables = variant.run, variant.tables
    config = run.config
    steady = config.model.model_dump() | {"dropout": 0}
    given = {"features": config.features.model_dump(), "training": config.training.model_dump()}
    model = lively_run(tables, **given, **steady).model
    task = choose_task(config, "samples" in tables)(read_dataset(tables, config), config, "cpu")
    trainer, moved = Trainer.start(model.train(), 0.01), set()
    batches = list(islice(task.batches(np.random.default_rng(0)), 3))
    losses = []

    def note_gradients(*_):
        for name, weight in model.named_parameters():
            if weight.grad is not None and weight.grad.to_dense().abs().max() > 1e-7:
                moved.add(name)

    trainer.optimizers[0].register_step_pre_hook(note_gradients)
    for seed, batch in 2 * list(enumerate(batches)):
        torch.manual_seed(seed)  # so that both rounds hide the same values
        losses.append(trainer.step(task.loss(model, batch)))
    assert sum(losses[3:]) < sum(losses[:3])
    idle = {name for name, _ in model.named_parameters()} - moved
    # The ranker is fitted separately. A bias that shifts all logits of a softmax has no gradient.
    shifts = {"head.output.bias"} if "lift" in run.encoders.outputs else set()
    shifts |= {f"attention.rest.{2 * len(config.model.attention_sizes) - 1}.bias"}
    assert {name for name in idle if not name.startswith("ranker.")} <= shifts


@pytest.mark.skipif(not gpu_count(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2)])
def test_on_a_gpu_onnx_agrees_with_pytorch(variant, precision, tolerance):
    run = variant.run
    graph = export_graph(run.model, run.encoders, precision)
    gpu, *_ = Hardware("cuda").open_on_gpus(graph)
    large = [([50] * 160, 100), ([1] * 2047, GpuEngine.user_cells), ([500] * 16, 100)]
    for shape in [*SHAPES.values(), *large]:
        inputs = inputs_for(run, *shape)
        scores = gpu("scores", inputs)
        np.testing.assert_allclose(scores, run.compute("scores", inputs), atol=tolerance, rtol=0)
