"""Matrix products. Outputs are computed a tile at a time, so that their sums stay in registers."""

from collections.abc import Iterator

import numpy as np

from dien_batch.kernel._program import Program
from dien_batch.kernel._values import Constants, Index, Lanes, Vector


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
    step: Index | None = None,
) -> Iterator[tuple[Index, Lanes]]:
    """A loop over weight @ x + start, which yields each output's index and value in a register.

    Args:
        step: the time step, if x is a recurrent state. At step 0 it is zero, and is not multiplied.
    """
    used = 1 if step is None else step.at_most(1)
    (outputs, terms), tile = weight.shape, k.target.tile(len(weight))
    # The weights are stored tile by tile, in the order in which the kernel reads them.
    tiles = np.split(weight, range(tile, outputs, tile))
    weights = k.constants(np.concatenate([w.T.ravel() for w in tiles]))

    def multiply(first: Index, count: int) -> Iterator[tuple[Index, Lanes]]:
        sums = [start[first + i] for i in range(count)]
        for term, running in k.carrying_loop(used * terms, 1, sums):
            w, value = weights + (first * terms + term * count), x[term]
            for i in range(count):
                running[i] += w[i] * value
        return ((first + i, total) for i, total in enumerate(sums))

    whole = outputs - outputs % tile
    if whole:
        for first in k.loop(whole, tile):
            yield from multiply(first, tile)
    if whole < outputs:
        yield from multiply(k.index(whole), outputs - whole)
