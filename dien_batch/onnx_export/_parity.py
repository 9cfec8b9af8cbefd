"""Comparing ONNX Runtime with PyTorch."""

from collections.abc import Sequence

import numpy as np

from dien_batch.scoring._bundle import Parity
from dien_batch.scoring._graph import OUTPUTS
from dien_batch.scoring._session import open_session
from dien_batch.tables._encoders import Encoders
from dien_batch.tables._fields import Field
from dien_batch.tables._vocabulary import UNKNOWN, Indices
from dien_batch.training._run import Run

TOLERANCE = 1e-5


def measure_parity(run: Run, graph: bytes) -> Parity:
    """The largest difference in any output, over shapes from the smallest to past the largest."""
    session = open_session(graph, "cpu")
    longest = run.encoders.max_history
    shapes = [(1, 1, 1), (1, 2, 7), (64, longest, 1), (16, longest, 100), (3, longest + 7, 33)]
    rng = np.random.default_rng(0)
    differences = []
    for shape in shapes:
        inputs = random_inputs(run.encoders, *shape, rng)
        for name, actual in zip(OUTPUTS, session.run(list(OUTPUTS), inputs), strict=True):
            differences.append(np.abs(actual - run.compute(name, inputs)).max())
    # A NaN must fail the comparison, so it counts as the largest possible difference.
    largest = float(np.nan_to_num(differences, nan=1.0).max())
    return Parity(max_difference=largest, tolerance=TOLERANCE, shapes=shapes)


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
