"""Comparing ONNX Runtime with PyTorch."""

import numpy as np

from dien_batch.scoring._bundle import Parity
from dien_batch.scoring._graph import OUTPUTS
from dien_batch.scoring._session import open_session
from dien_batch.tables._vocabulary import UNKNOWN
from dien_batch.training._run import Run

TOLERANCE = 1e-5


def measure_parity(run: Run, graph: bytes) -> Parity:
    """The largest difference in any output, over shapes from the smallest to past the largest."""
    session = open_session(graph, "cpu")
    longest = run.max_history
    shapes = [(1, 1, 1), (1, 2, 7), (64, longest, 1), (16, longest, 100), (3, 2 * longest, 33)]
    rng = np.random.default_rng(0)
    differences = []
    for users, steps, candidates in shapes:
        lengths = rng.integers(steps + 1, size=users)
        lengths[:3] = [steps, 0, 1][:users]
        inputs = {
            "history": rng.integers(run.items.size, size=(users, steps)),
            "lengths": lengths,
            "candidates": rng.integers(run.items.size, size=(users, candidates)),
        }
        inputs["history"][::2, 1::5] = inputs["candidates"][::2, 1::5] = UNKNOWN
        for name, actual in zip(OUTPUTS, session.run(list(OUTPUTS), inputs), strict=True):
            differences.append(np.abs(actual - run.compute(name, **inputs)).max())
    # A NaN must fail the comparison, so it counts as the largest possible difference.
    largest = float(np.nan_to_num(differences, nan=1.0).max())
    return Parity(max_difference=largest, tolerance=TOLERANCE, shapes=shapes)
