"""The graph's inputs (int64) and outputs (float32), and what can compute them."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dien_batch.tables._encoders import Encoders
from dien_batch.tables._vocabulary import Indices

Shape = tuple[str | int, ...]
"""A named axis is dynamic."""

OUTPUTS: dict[str, Shape] = {
    "scores": ("users", "candidates"),
    "attention": ("users", "candidates", "steps"),
}


def input_shapes(encoders: Encoders) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {
        "history": ("users", "steps"),
        "lengths": ("users",),
        "candidates": ("users", "candidates"),
    }
    if encoders.profile:
        shapes["profile"] = ("users", len(encoders.profile))
    if encoders.context:
        shapes["context"] = ("users", "candidates", len(encoders.context))
    return shapes


class Model(Protocol):
    """A bundle on ONNX Runtime, or a run on PyTorch."""

    @property
    def encoders(self) -> Encoders: ...

    @property
    def device(self) -> str: ...

    @property
    def max_cells(self) -> int:
        """How many users x candidates one call should hold."""

    def compute(self, output: str, inputs: Mapping[str, Indices]) -> NDArray[np.float32]: ...
