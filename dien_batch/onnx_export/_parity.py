"""Comparing ONNX Runtime with PyTorch."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dien_batch.scoring._bundle import TOLERANCES, Parity, Precision
from dien_batch.scoring._devices import open_on_cpu
from dien_batch.scoring._graph import OUTPUTS
from dien_batch.scoring._probes import Probes, largest_difference
from dien_batch.tables._encoders import Encoders
from dien_batch.tables._fields import Field
from dien_batch.tables._vocabulary import UNKNOWN, Indices
from dien_batch.training._run import Run


def measure_parity(run: Run, graph: bytes, precision: Precision) -> Parity:
    """The largest difference in any output, over shapes from the smallest to past the largest."""
    session = open_on_cpu(graph)
    # On a CPU, ONNX Runtime does most fp16 arithmetic in fp32. PyTorch rounds after every
    # operator, as a GPU does, so its error is measured too.
    rounding = replace(run, model=copy.deepcopy(run.model).half()) if precision == "fp16" else None
    longest = run.encoders.max_history
    shapes = [(1, 1, 1), (1, 2, 7), (64, longest, 1), (16, longest, 100), (3, longest + 7, 33)]
    rng = np.random.default_rng(0)
    largest = 0.0
    for shape in shapes:
        inputs = random_inputs(run.encoders, *shape, rng)
        for name, actual in zip(OUTPUTS, session.run(list(OUTPUTS), inputs), strict=True):
            expected = run.compute(name, inputs)
            largest = max(largest, largest_difference(actual, expected))
            if rounding:
                largest = max(largest, largest_difference(rounding.compute(name, inputs), expected))
    return Parity(max_difference=largest, tolerance=TOLERANCES[precision], shapes=shapes)


def record_probes(run: Run) -> Probes:
    inputs = random_inputs(run.encoders, 6, run.encoders.max_history, 8, np.random.default_rng(1))
    return Probes(inputs, run.compute("scores", inputs))


def random_inputs(
    encoders: Encoders, users: int, steps: int, candidates: int, rng: np.random.Generator
) -> dict[str, Indices]:
    """The first users have a full, an empty and a one-step history; some items are unknown."""

    def codes(fields: Sequence[Field], *shape: int) -> Indices:
        return rng.integers([field.size for field in fields], size=(*shape, len(fields)))

    inputs = {
        "history": rng.integers(encoders.items.size, size=(users, steps)),
        "lengths": rng.integers(steps + 1, size=users),
        "candidates": rng.integers(encoders.items.size, size=(users, candidates)),
    }
    inputs["lengths"][:3] = [steps, 0, 1][:users]
    inputs["history"][::2, 1::5] = inputs["candidates"][::2, 1::5] = UNKNOWN
    if encoders.profile:
        inputs["profile"] = codes(encoders.profile, users)
    if encoders.context:
        inputs["context"] = codes(encoders.context, users, candidates)
    return inputs
