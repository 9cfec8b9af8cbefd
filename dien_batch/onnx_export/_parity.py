"""Comparing ONNX Runtime with PyTorch."""

import copy
from dataclasses import replace

import numpy as np

from dien_batch.runs import Run, lifelike_inputs
from dien_batch.scoring import (
    TOLERANCES,
    Graph,
    Parity,
    Precision,
    largest_difference,
    open_on_cpu,
)


def measure_parity(run: Run, graph: Graph, precision: Precision) -> Parity:
    """The largest difference in any output, over shapes from the smallest to past the largest."""
    compute = open_on_cpu(graph)
    # On a CPU, ONNX Runtime does most fp16 arithmetic in fp32. PyTorch rounds after every
    # operator, as a GPU does, so its error is measured too.
    rounding = replace(run, model=copy.deepcopy(run.model).half()) if precision == "fp16" else None
    longest = run.encoders.spec.max_history
    shapes = [(1, 1, 1), (1, 2, 7), (64, longest, 1), (16, longest, 100), (3, longest + 7, 33)]
    rng = np.random.default_rng(0)
    largest = 0.0
    for shape in shapes:
        inputs = lifelike_inputs(run.encoders, shape, rng)
        for name in run.encoders.outputs:
            expected = run.compute(name, inputs)
            largest = max(largest, largest_difference(compute(name, inputs), expected))
            if rounding:
                largest = max(largest, largest_difference(rounding.compute(name, inputs), expected))
    return Parity(max_difference=largest, tolerance=TOLERANCES[precision], shapes=shapes)
