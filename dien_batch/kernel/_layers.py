"""The paper's equations as two kernels. `model/` has the same layers in PyTorch.

Each number here stands for a block of users at once, one in each lane of a vector register. What
does not depend on the candidate is worked out once for a block, and stays in the core's cache.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

import numpy as np

from dien_batch.kernel._functions import exp, prelu, sigmoid, tanh
from dien_batch.kernel._machine import Axes, Kernel, Target
from dien_batch.kernel._program import Program
from dien_batch.kernel._values import Index, Lanes, Series, Vector

Weights = Mapping[str, np.ndarray]
"""By the names of `onnx_export/_fused.py`. A GRU's gates are stacked in the order r, u, c."""
_PADDING = -1e30


@dataclass(frozen=True)
class Cell:
    """Which of the recurrent layers' variants a model has."""

    kind: Literal["augru", "augru_reference", "agru", "aigru"]
    reset_before: bool


def interest_kernel(weights: Weights, cell: Cell, used: Container[str], target: Target) -> Kernel:
    """The interest extractor, attention, and the interest evolving layer.

    Args:
        used: whether the model has a "bias" on attention, and any other use for the "interests".
    """
    width, size = weights["extractor.W"].shape[1], weights["extractor.U"].shape[1]
    inputs: dict[str, Axes] = {
        "behaviors": ("users", "steps", width),
        "mask": ("users", "steps"),
        "targets": ("users", "candidates", width),
    }
    if "bias" in used:
        inputs["bias"] = "users", "candidates", "steps"
    outputs: dict[str, Axes] = {
        "attention": ("users", "candidates", "steps"),
        "evolved": ("users", "candidates", size),
    }
    if "interests" in used:
        outputs["interests"] = "users", "steps", size
    k = Program(target, inputs, outputs)
    for _ in k.blocks():
        mask, h = k.read("mask"), _extract(k, weights, cell)
        relevance = (_bilinear if "attention.W" in weights else _mlp)(k, weights, h)
        x = k.series(3 * size)
        for t in k.loop(k.steps):
            if "interests" in used:
                k.write("interests", t, h[t])
            k.linear(weights["evolution.W"], h[t], weights["evolution.b"], into=x[t])

        for candidate in k.loop(k.candidates):
            logits = relevance(k.read("targets", candidate))
            if "bias" in used:
                bias = k.read("bias", candidate)
                for t in k.loop(k.steps):
                    logits[t] += bias[t]
            a = _softmax(k, logits, mask)
            k.write("attention", candidate, a)
            k.write("evolved", candidate, _evolve(k, weights, cell, x, a, mask))
    return k.compile()


def head_kernel(weights: Weights, target: Target) -> Kernel:
    """The MLP from features to logits. Its "users" are all rows of a grid."""
    layers = _numbered(weights, "head")
    features, logits = weights["head.0.W"].shape[1], len(weights[f"{layers[-1]}.W"])
    k = Program(target, {"features": ("users", features)}, {"logits": ("users", logits)})
    for _ in k.blocks():
        x = k.read("features")
        for layer in layers[:-1]:
            x = k.linear(weights[f"{layer}.W"], x, weights[f"{layer}.b"])
            alpha = k.constants(weights[f"{layer}.alpha"])
            for j in k.loop(x.size):
                if f"{layer}.scale" in weights:  # Dice
                    scale, shift = (
                        k.constants(weights[f"{layer}.{n}"]) for n in ("scale", "shift")
                    )
                    p = sigmoid(scale[j] * x[j] + shift[j])
                    x[j] *= alpha[j] + (1 - alpha[j]) * p
                else:
                    x[j] = prelu(x[j], alpha[j])
        k.write("logits", 0, k.linear(weights[f"{layers[-1]}.W"], x, weights[f"{layers[-1]}.b"]))
    return k.compile()


def _extract(k: Program, weights: Weights, cell: Cell) -> Series:
    """The interest states h(t): a GRU over the behaviors e(t)."""
    size = weights["extractor.U"].shape[1]
    h, states = k.vector(size, 0), k.series(size)
    for t in k.loop(k.steps):
        x = k.linear(weights["extractor.W"], k.read("behaviors", t), weights["extractor.b"])
        for j, u, c in _gates(k, weights, "extractor", cell.reset_before, x, h, t):
            states[t][j] = h[j] = c + u * (h[j] - c)
    return states


def _evolve(k: Program, weights: Weights, cell: Cell, x: Series, a: Vector, mask: Vector) -> Vector:
    """The last state of a GRU that attention a(t) steers. x(t) is W h(t) + b."""
    h = k.vector(x.size // 3, 0)
    for t in k.loop(k.steps):
        x_t, a_t, is_real = x[t], a[t], mask[t]
        if cell.kind == "aigru":  # W (a h) + b
            x_t, b = k.vector(x.size), k.constants(weights["evolution.b"])
            for j in k.loop(x.size):
                x_t[j] = a_t * (x[t][j] - b[j]) + b[j]
        for j, u, c in _gates(k, weights, "evolution", cell.reset_before, x_t, h, t):
            match cell.kind:
                case "augru":
                    share = a_t * u
                case "augru_reference":
                    share = is_real * (1 - (1 - a_t) * u)
                case "agru":
                    share = a_t
                case "aigru":
                    share = is_real * u
            h[j] += share * (c - h[j])
    return h


def _gates(
    k: Program, weights: Weights, layer: str, reset_before: bool, x: Vector, h: Vector, t: Index
) -> Iterator[tuple[Index, Lanes, Lanes]]:
    """A loop over the state's units j, with each one's update gate u and proposal c."""
    weight, bias = weights[f"{layer}.U"], weights[f"{layer}.b_state"]
    size = weight.shape[1]
    rows = slice(2 * size if reset_before else 3 * size)
    recalled = k.linear(weight[rows], h, bias[rows], is_used=t)  # the first state is zero
    x_r, x_u, x_c = (x.part(gate, size) for gate in range(3))
    h_r, h_u, h_c = (recalled.part(gate, size) for gate in range(3))
    if reset_before:
        for j in k.loop(size):
            h_r[j] = sigmoid(x_r[j] + h_r[j]) * h[j]
        h_c = k.linear(weight[2 * size :], h_r, bias[2 * size :], is_used=t)
    else:
        for j in k.loop(size):
            h_c[j] *= sigmoid(x_r[j] + h_r[j])
    for j in k.loop(size):
        yield j, sigmoid(x_u[j] + h_u[j]), tanh(x_c[j] + h_c[j])


def _bilinear(k: Program, weights: Weights, h: Series) -> Callable[[Vector], Vector]:
    """The paper's relevance of each step to a target e_a: h(t) W e_a."""

    def relevance(target: Vector) -> Vector:
        query, logits = k.linear(weights["attention.W"], target), k.by_step()
        for t in k.loop(k.steps):
            logits[t] = k.dot(h[t], query)
        return logits

    return relevance


def _mlp(k: Program, weights: Weights, h: Series) -> Callable[[Vector], Vector]:
    """The authors' code's: an MLP on [q, h, q - h, q * h], whose first layer is made in parts."""
    of_q, of_h, of_difference, of_product = np.split(weights["attention.0.W"], 4, axis=1)
    from_h = k.series(len(of_h))
    for t in k.loop(k.steps):
        k.linear(of_h - of_difference, h[t], into=from_h[t])

    def relevance(target: Vector) -> Vector:
        q = k.linear(weights["query.W"], target, weights["query.b"])
        slope = k.constants(weights["query.alpha"])
        for j in k.loop(q.size):
            q[j] = prelu(q[j], slope[j])
        from_q = k.linear(of_q + of_difference, q, weights["attention.0.b"])
        product, logits = k.vector(h.size), k.by_step()
        for t in k.loop(k.steps):
            for j in k.loop(h.size):
                product[j] = q[j] * h[t][j]
            x = k.linear(of_product, product)
            for number, layer in enumerate(_numbered(weights, "attention")[1:]):
                for j in k.loop(x.size):
                    x[j] = sigmoid(x[j] if number else x[j] + from_q[j] + from_h[t][j])
                x = k.linear(weights[f"{layer}.W"], x, weights[f"{layer}.b"])
            logits[t] = x[0]
        return logits

    return relevance


def _softmax(k: Program, logits: Vector, mask: Vector) -> Vector:
    """Over the real steps, in place. Padding gets exactly zero, and so does an empty history."""
    largest, total = k.vector(1, _PADDING), k.vector(1, 0)
    for t in k.loop(k.steps):
        logits[t] += (1 - mask[t]) * _PADDING
        largest[0] = largest[0].at_least(logits[t])
    for t in k.loop(k.steps):
        logits[t] = exp(logits[t] - largest[0]) * mask[t]
        total[0] += logits[t]
    for t in k.loop(k.steps):
        logits[t] /= total[0].at_least(1)  # the largest term is 1, if there is any
    return logits


def _numbered(weights: Weights, module: str) -> list[str]:
    """The names of a module's linear layers, in order."""
    return list(takewhile(lambda name: f"{name}.W" in weights, (f"{module}.{n}" for n in count())))
