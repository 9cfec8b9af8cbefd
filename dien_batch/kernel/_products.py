"""Matrix products, a tile of outputs at a time, whose sums stay in registers."""

from collections.abc import Iterator

import numpy as np

from dien_batch.kernel._program import Constants, Program
from dien_batch.kernel._values import Index, Lanes, Vector

Units = Iterator[tuple[Index, Lanes]]
"""A loop over a product's outputs, each while it is still in a register."""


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
    (outputs, terms), tile = weight.shape, k.target.tile(len(weight))
    # Tile after tile, so that the kernel reads the weights in their order.
    tiles = np.split(weight, range(tile, outputs, tile))
    weights = k.constants(np.concatenate([w.T.ravel() for w in tiles]))

    def multiply(first: Index, count: int) -> Units:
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
