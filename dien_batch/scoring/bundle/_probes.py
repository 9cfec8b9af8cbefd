"""A few rows with PyTorch's scores, stored in the bundle to catch a bad driver or provider."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from dien_batch._errors import DienError
from dien_batch.tables import CANDIDATES, Arrays, Encoders, Floats, Input

Compute = Callable[[str, Arrays], Floats]
"""Runs the model: it takes the name of an output and the inputs, and gives that output."""


@dataclass(frozen=True)
class Probes:
    """The inputs of one call, and the outputs that it must give."""

    inputs: Arrays
    outputs: Arrays

    def to_json(self) -> bytes:
        inputs = {name: values.tolist() for name, values in self.inputs.items()}
        outputs = {name: values.tolist() for name, values in self.outputs.items()}
        return json.dumps({"inputs": inputs, **outputs}).encode()

    @classmethod
    def from_json(cls, data: bytes, declared: Iterable[Input]) -> "Probes":
        stored = json.loads(data)
        inputs = stored.pop("inputs")
        return cls(
            {each.name: np.array(inputs[each.name], each.dtype) for each in declared},
            {name: np.array(values, np.float32) for name, values in stored.items()},
        )

    def repeated(self, encoders: Encoders, users: int, candidates: int) -> "Probes":
        """The same rows, repeated to fill a call of `users` x `candidates`."""
        axes = {each.name: each.axes for each in encoders.inputs} | encoders.outputs

        def grown(name: str, values: np.ndarray) -> np.ndarray:
            values = values.take(np.arange(users), 0, mode="wrap")
            if CANDIDATES in axes[name]:
                values = values.take(np.arange(candidates), 1, mode="wrap")
            return values

        return Probes(
            {name: grown(name, values) for name, values in self.inputs.items()},
            {name: grown(name, values) for name, values in self.outputs.items()},
        )

    def check(self, compute: Compute, where: str, tolerance: float) -> None:
        """Raise if `compute` fails on these rows, or scores them wrongly. `where` is its device."""
        fix = "Check this machine's driver and onnxruntime version, or try another --device."
        try:
            results = [compute(name, self.inputs) for name in self.outputs]
        except DienError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no narrower common base.
            cause = " ".join(str(error).split())
            raise DienError(f"The bundle does not run on {where}: {cause}. {fix}") from error
        difference = max(map(largest_difference, results, self.outputs.values()))
        if difference > tolerance:
            raise DienError(
                f"On {where}, the bundle's probe rows differ from PyTorch's scores by "
                f"{difference:.1e}, more than {tolerance:.0e}. {fix}"
            )


def largest_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Between two arrays of probabilities. A NaN must fail the comparison, so it counts as 1."""
    return float(np.nan_to_num(np.abs(actual - expected), nan=1.0).max())
