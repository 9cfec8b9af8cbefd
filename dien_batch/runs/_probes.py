"""Random rows with a network's outputs, by which another copy of it is checked."""

import numpy as np

from dien_batch.scoring import Compute, Probes
from dien_batch.signals import random_signals
from dien_batch.tables import Arrays, Encoders, random_inputs


def record_probes(encoders: Encoders, compute: Compute) -> Probes:
    inputs = lifelike_inputs(encoders, (6, encoders.spec.max_history, 8), np.random.default_rng(1))
    # A next-item model's scores are mostly tiny. Its lift shows an error that they would hide.
    outputs = [name for name in encoders.outputs if name != "attention"]
    return Probes(inputs, {name: compute(name, inputs) for name in outputs})


def lifelike_inputs(
    encoders: Encoders, shape: tuple[int, int, int], rng: np.random.Generator
) -> Arrays:
    """Random inputs for so many users, steps and candidates."""
    inputs = random_inputs(encoders.inputs, *shape, rng)
    if encoders.spec.signals:
        inputs["signals"] = random_signals(encoders, inputs["candidates"].shape, rng)
    return inputs
