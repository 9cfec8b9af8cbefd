"""What a bundle stores for the fused engine: the kernels' weights, and the graph around them.

    inputs -> part 0 -> interest kernel -> part 1 -> head kernel -> part 2 -> outputs

The parts are cut from `model.onnx` at export, and take its large embedding tables as inputs.
"""

import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from dien_batch._config import Settings
from dien_batch.scoring.bundle._graph import Graph
from dien_batch.tables import Arrays


class TablePlace(Settings):
    """Where a float32 table lies in `model.onnx`. The offset is in bytes."""

    offset: int
    shape: tuple[int, ...]


class FusedSettings(Settings):
    """What `fused.npz` holds apart from arrays."""

    version: Literal[1] = 1
    """The version of where the parts are cut, and of how the weights are named."""
    evolution: Literal["augru", "augru_reference", "agru", "aigru"]
    reset_before: bool
    tables: dict[str, TablePlace] = Field(default_factory=dict)
    """Only an older bundle has these, since its embedding tables are inside `model.onnx`."""


@dataclass(frozen=True)
class Fused:
    """A bundle's `fused.npz`."""

    settings: FusedSettings
    parts: list[bytes]
    weights: Arrays

    def tables(self, graph: Graph) -> Arrays:
        """The embedding tables that the parts take as inputs. None of them is copied."""
        return graph.tables | {
            name: np.ndarray(at.shape, "<f4", graph.model, at.offset)
            for name, at in self.settings.tables.items()
        }

    def to_bytes(self) -> bytes:
        texts = [self.settings.model_dump_json().encode(), *self.parts]
        arrays = [np.frombuffer(text, np.uint8) for text in texts]
        np.savez(stream := io.BytesIO(), *arrays, **self.weights)  # type: ignore[arg-type]
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Fused":
        arrays = dict(np.load(io.BytesIO(data)))
        settings, *parts = (arrays.pop(f"arr_{number}").tobytes() for number in range(4))
        return cls(FusedSettings.model_validate_json(settings), parts, arrays)
