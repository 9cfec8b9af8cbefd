"""Matrix products, a tile of outputs at a time, whose sums stay in registers.

A plain product leaves a CPU's adders idle, if it has them beside its multipliers. There, two of
every three terms are taken as a pair (Winograd, 1968), which saves a third of the multiplications:

    w0 x0 + w1 x1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

All outputs share the sum of x0 x1, and that of w0 w1 is known beforehand. The subtraction would
lose digits to large numbers, so this is only for small weights and inputs between -1 and 1.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dien_batch.kernel._program import Constants, Program
from dien_batch.kernel._values import Count, Index, Lanes, Vector

Units = Iterator[tuple[Index, Lanes]]
"""A loop over a product's outputs, each while it is still in a register."""
_MOST_OF_WEIGHTS = 32  # of an output's sum of |w0 w1|


def linear(
    k: Program,
    weight: np.ndarray,
    x: Vector,
    bias: np.ndarray | None = None,
    into: Vector | None = None,
) -> Vector:
    """weight @ x + bias."""
    result = into or k.vector(len(weight))
    start = k.constants(np.zeros(len(weight)) if bias is None else bias)
    for unit, total in products(k, weight, x, start):
        result[unit] = total
    return result


def products(
    k: Program,
    weight: np.ndarray,
    x: Vector,
    start: Vector | Constants,
    is_used: Index | None = None,
) -> Units:
    """weight @ x + start. Where `is_used` is 0, x is known to be zero and no product is made."""
    used = 1 if is_used is None else is_used.at_most(1)
    (outputs, inputs), third = weight.shape, -(-weight.shape[1] // 3)
    # The thirds may overlap, so the last has no weight on what the second holds.
    w2 = np.where(np.arange(inputs) < 2 * third, 0, weight)[:, -third:]
    w0, w1 = weight[:, :third], weight[:, third : 2 * third]
    can_pair = k.target.adds_beside and x.is_bounded and inputs > 1
    if not (can_pair and np.abs(w0 * w1).sum(axis=1).max() <= _MOST_OF_WEIGHTS):
        return _tiled(k, [weight], [x], used, start.__getitem__)

    x1, x2 = x.after(third), x.after(inputs - third)
    of_inputs = k.dot(replace(x, size=used * third), x1)
    of_weights = k.constants(np.outer([0, 1], (w0 * w1).sum(axis=1))) + used * outputs
    sums = _tiled(k, [w2, w0, w1], [x2, x, x1], used, lambda j: start[j] - of_weights[j])
    return ((j, total - of_inputs) for j, total in sums)


def _tiled(
    k: Program,
    matrices: Sequence[np.ndarray],
    vectors: Sequence[Vector],
    used: Count,
    start: Callable[[Index], Lanes],
) -> Units:
    """`start` plus the first matrix times the first vector, and plus any other two as pairs."""
    weight = np.stack(matrices, axis=2)
    (outputs, terms, each), tile = weight.shape, k.target.tile(len(weight))
    # Tile after tile, so that the kernel reads the weights in their order.
    tiles = np.split(weight, range(tile, outputs, tile))
    weights = k.constants(np.concatenate([w.swapaxes(0, 1).ravel() for w in tiles]))

    def multiply(first: Index, count: int) -> Units:
        sums = [start(first + i) for i in range(count)]
        for term, running in k.carrying_loop(used * terms, 1, sums):
            w = weights + (first * terms + term * count) * each
            x, *pair = (vector[term] for vector in vectors)
            for i in range(count):
                if pair:
                    running[i] += (pair[0] + w[i * each + 2]) * (pair[1] + w[i * each + 1])
                running[i] += w[i * each] * x
        return ((first + i, total) for i, total in enumerate(sums))

    whole = outputs - outputs % tile
    if whole:
        for first in k.loop(whole, tile):
            yield from multiply(first, tile)
    if whole < outputs:
        yield from multiply(k.index(whole), outputs - whole)
