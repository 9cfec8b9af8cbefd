"""The paper's equations as two kernels. `model/` has the same layers in PyTorch.

The code reads as if for one user, but each number is a SIMD vector with one user in each lane.
Whatever does not depend on the candidate is computed once for such a block of users, and stays in
the core's cache. `k` is always the `Program` being written.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

import numpy as np

from dien_batch.kernel._functions import LOG2_E, decay2, prelu, sigmoid2, tanh2
from dien_batch.kernel._machine import Axes, Kernel, Target
from dien_batch.kernel._products import linear, products
from dien_batch.kernel._program import Program
from dien_batch.kernel._values import Index, Lanes, Series, Vector

Weights = Mapping[str, np.ndarray]
"""Named as in `onnx_export/_fused.py`. A GRU's gates are stacked in the order r, u, c."""
_PADDING = -1e30  # the attention logit of a padded step


@dataclass(frozen=True)
class Cell:
    """Which of the recurrent layers' variants a model has."""

    kind: Literal["augru", "augru_reference", "agru", "aigru"]
    reset_before: bool


def interest_kernel(weights: Weights, cell: Cell, used: Container[str], target: Target) -> Kernel:
    """Attention and the interest evolving layer, after the extractor if the weights have one.

    Args:
        used: the names of the values that the rest of the graph gives or reads. The kernel has the
            input "bias" and the output "interests" only if they are among them.
    """
    width = weights["attention.W" if "attention.W" in weights else "query.W"].shape[1]
    size, extracts = weights["evolution.U"].shape[1], "extractor.W" in weights
    interests: dict[str, Axes] = {"interests": ("users", "steps", size)}
    inputs: dict[str, Axes] = {
        **({"behaviors": ("users", "steps", width)} if extracts else interests),
        "mask": ("users", "steps"),
        "targets": ("users", "candidates", width),
    }
    if "bias" in used:
        inputs["bias"] = "users", "candidates", "steps"
    outputs: dict[str, Axes] = {
        "attention": ("users", "candidates", "steps"),
        "evolved": ("users", "candidates", size),
        **(interests if extracts and "interests" in used else {}),
    }
    k = Program(target, inputs, outputs)
    evolution = _GRU(k, weights, "evolution", cell)
    for _ in k.blocks():
        mask = k.read("mask")
        h = (
            _extract(k, _GRU(k, weights, "extractor", cell))
            if extracts
            else _read_interests(k, size)
        )
        relevance = (_bilinear if "attention.W" in weights else _mlp)(k, weights, h)
        x = k.series(3 * size)
        for t in k.loop(k.steps):
            if "interests" in outputs:
                k.write("interests", t, h[t])
            linear(k, evolution.W, h[t], evolution.b, into=x[t])

        for candidate in k.loop(k.candidates):
            logits = relevance(k.read("targets", candidate))
            if "bias" in used:
                bias = k.read("bias", candidate)
                for t in k.loop(k.steps):
                    logits[t] += bias[t]
            a = _softmax(k, logits, mask)
            k.write("attention", candidate, a)
            k.write("evolved", candidate, _evolve(k, evolution, cell, x, a, mask))
    return k.compile()


def head_kernel(weights: Weights, target: Target) -> Kernel:
    """The MLP from features to logits. Here each lane is one (user, candidate) row."""
    layers = _numbered(weights, "head")
    features, logits = weights["head.0.W"].shape[1], len(weights[f"{layers[-1]}.W"])
    k = Program(target, {"features": ("users", features)}, {"logits": ("users", logits)})
    for _ in k.blocks():
        x = k.read("features")
        for layer in layers[:-1]:
            x = _dense(k, weights, layer, x)
        k.write("logits", 0, linear(k, weights[f"{layers[-1]}.W"], x, weights[f"{layers[-1]}.b"]))
    return k.compile()


def _dense(k: Program, weights: Weights, layer: str, x: Vector) -> Vector:
    """A linear layer, followed by Dice if it has Dice's statistics, and otherwise by PReLU."""
    y = linear(k, weights[f"{layer}.W"], x, weights[f"{layer}.b"])
    alpha = k.constants(weights[f"{layer}.alpha"])
    for j in k.loop(y.size):
        if f"{layer}.scale" in weights:
            scale, shift = (
                k.constants(weights[f"{layer}.{name}"] * LOG2_E) for name in ("scale", "shift")
            )
            y[j] *= alpha[j] + (1 - alpha[j]) * sigmoid2(scale[j] * y[j] + shift[j])
        else:
            y[j] = prelu(y[j], alpha[j])
    return y


class _GRU:
    """A recurrent layer. Its weights are multiplied by the factors of `sigmoid2` and `tanh2`."""

    def __init__(self, k: Program, weights: Weights, layer: str, cell: Cell) -> None:
        self._k, self._reset_before = k, cell.reset_before
        self.size = size = weights[f"{layer}.U"].shape[1]
        factors = np.repeat([LOG2_E, LOG2_E, 2 * LOG2_E], size)
        self.W, self._U, self.b, b_state = (
            (weights[f"{layer}.{name}"].T * factors).T for name in ("W", "U", "b", "b_state")
        )
        # The state's bias is added to the input's, except where the reset gate multiplies it.
        joined = slice(3 * size if cell.reset_before else 2 * size)
        self.b[joined] += b_state[joined]
        self._b_c = b_state[2 * size :]
        # States lie in [-1, 1], and so do the evolving layer's inputs, which bounds its gates.
        is_bounded = layer == "evolution"
        self._bound = _bound(self.W, self._U, self.b, b_state) if is_bounded else np.inf

    def gates(self, x: Vector, h: Vector, t: Index) -> Iterator[tuple[Index, Lanes, Lanes]]:
        """A loop over the state's units j, which yields j, its update gate u and its proposal c.

        Args:
            x: W e + b, for the step's input e.
            h: the previous state, which is zero at t = 0. Do not write to it during the loop.
        """
        k, (U_r, U_u, U_c) = self._k, np.split(self._U, 3)
        x_r, x_u, x_c = (x.part(gate, self.size) for gate in range(3))
        r, c = k.vector(self.size), k.vector(self.size)
        if self._reset_before:
            for j, z in products(k, U_r, h, x_r, step=t):
                r[j] = sigmoid2(z, self._bound) * h[j]
            for j, z in products(k, U_c, r, x_c, step=t):
                c[j] = tanh2(z, self._bound)
        else:
            for j, z in products(k, U_r, h, x_r, step=t):
                r[j] = sigmoid2(z, self._bound)
            for j, z in products(k, U_c, h, k.constants(self._b_c), step=t):
                c[j] = tanh2(x_c[j] + r[j] * z, self._bound)
        for j, z in products(k, U_u, h, x_u, step=t):
            yield j, sigmoid2(z, self._bound), c[j]


def _extract(k: Program, gru: _GRU) -> Series:
    """The interest states h(t): a GRU over the behaviors e(t)."""
    h = k.series(gru.size, spare=1)  # for the zero state before the first step
    for j in k.loop(gru.size):
        h[0][j] = 0
    for t in k.loop(k.steps):
        x = linear(k, gru.W, k.read("behaviors", t), gru.b)
        old, new = h[t], h[t + 1]
        for j, u, c in gru.gates(x, old, t):
            new[j] = c + u * (old[j] - c)
    return Series(h[1], gru.size)


def _read_interests(k: Program, size: int) -> Series:
    """The interest states h(t) of a model whose extractor runs in ONNX Runtime."""
    h = k.series(size)
    for t in k.loop(k.steps):
        state, kept = k.read("interests", t), h[t]
        for j in k.loop(size):
            kept[j] = state[j]
    return h


def _evolve(k: Program, gru: _GRU, cell: Cell, x: Series, a: Vector, mask: Vector) -> Vector:
    """The AUGRU's last state, from attention a(t) and the projected inputs x(t) = W h(t) + b."""
    h = Series(k.vector(2 * gru.size, 0), gru.size)  # each step reads one and writes the other
    for t in k.loop(k.steps):
        x_t, old, new = x[t], h[t % 2], h[(t + 1) % 2]
        if cell.kind == "aigru":  # W (a h) + b
            x_t, b = k.vector(x.size), k.constants(gru.b)
            for j in k.loop(x.size):
                x_t[j] = a[t] * (x[t][j] - b[j]) + b[j]
        for j, u, c in gru.gates(x_t, old, t):
            match cell.kind:
                case "augru":
                    share = a[t] * u
                case "augru_reference":
                    share = mask[t] * (1 - (1 - a[t]) * u)
                case "agru":
                    share = a[t]
                case "aigru":
                    share = mask[t] * u
            new[j] = old[j] + share * (c - old[j])
    return h[k.steps % 2]


def _bilinear(k: Program, weights: Weights, h: Series) -> Callable[[Vector], Vector]:
    """The paper's relevance of each step to a target e_a: h(t) W e_a."""

    def relevance(target: Vector) -> Vector:
        query, logits = linear(k, weights["attention.W"], target), k.by_step()
        for t in k.loop(k.steps):
            logits[t] = k.dot(h[t], query)
        return logits

    return relevance


def _mlp(k: Program, weights: Weights, h: Series) -> Callable[[Vector], Vector]:
    """The relevance in the authors' code: an MLP on [q, h, q - h, q * h].

    Its first layer is split by input, so that only q * h is computed for each (candidate, step).
    """
    first, *hidden, last = _numbered(weights, "attention")
    of_q, of_h, of_difference, of_product = np.split(weights[f"{first}.W"] * LOG2_E, 4, axis=1)
    from_h = k.series(len(of_h))
    for t in k.loop(k.steps):
        linear(k, of_h - of_difference, h[t], into=from_h[t])

    def relevance(target: Vector) -> Vector:
        q = _dense(k, weights, "query", target)
        from_q = linear(k, of_q + of_difference, q, weights[f"{first}.b"] * LOG2_E)
        product, logits = k.vector(h.size), k.by_step()
        for t in k.loop(k.steps):
            for j in k.loop(h.size):
                product[j] = q[j] * h[t][j]
            x = k.vector(len(of_product))
            for j, z in products(k, of_product, product, from_q):
                x[j] = sigmoid2(z + from_h[t][j])
            for layer in hidden:
                weight, bias = (weights[f"{layer}.{name}"] * LOG2_E for name in ("W", "b"))
                before, x = x, k.vector(len(weight))
                for j, z in products(k, weight, before, k.constants(bias)):
                    x[j] = sigmoid2(z, _bound(weight, bias))
            logits[t] = linear(k, weights[f"{last}.W"], x, weights[f"{last}.b"])[0]
        return logits

    return relevance


def _softmax(k: Program, logits: Vector, mask: Vector) -> Vector:
    """Softmax over the real steps, in place. Padding and empty histories get exactly zero."""
    largest, total = k.vector(1, _PADDING), k.vector(1, 0)
    for t in k.loop(k.steps):
        logits[t] += (1 - mask[t]) * _PADDING
        largest[0] = largest[0].at_least(logits[t])
    for t in k.loop(k.steps):
        logits[t] = decay2((largest[0] - logits[t]) * LOG2_E) * mask[t]
        total[0] += logits[t]
    for t in k.loop(k.steps):
        logits[t] /= total[0].at_least(1)  # the largest term is 1, if there is any
    return logits


def _bound(*weights: np.ndarray) -> float:
    """The largest |W x + b| that these matrices and biases can give for inputs in [-1, 1]."""
    return np.abs(np.column_stack(weights)).sum(axis=1).max()


def _numbered(weights: Weights, module: str) -> list[str]:
    """The names of a module's linear layers, in order."""
    return list(takewhile(lambda name: f"{name}.W" in weights, (f"{module}.{n}" for n in count())))
