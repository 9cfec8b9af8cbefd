"""A random order for more samples than memory holds.

Samples lie on disk by user. They are cut into blocks, a *pool* of blocks is drawn from all over the
log, and the pool is shuffled in memory. So an epoch reads each block once, and in one piece.
"""

import math
from collections.abc import Iterator

import numpy as np

from dien_batch.tables import Floats, Indices

POOL_SAMPLES = 1_000_000
_POOL_BLOCKS = 500


def shuffle_pools(count: int, rng: np.random.Generator) -> Iterator[Indices]:
    """The numbers below `count`, each once. A pool's are in order, and a small log is one pool."""
    if count <= POOL_SAMPLES:
        yield np.arange(count)
        return
    size = math.ceil(POOL_SAMPLES / _POOL_BLOCKS)
    firsts = rng.permutation(np.arange(0, count, size))
    for own in np.array_split(firsts, math.ceil(count / POOL_SAMPLES)):
        pool = (np.sort(own)[:, None] + np.arange(size)).ravel()
        yield pool[pool < count]


def draw_by_weight(
    samples: Indices, weights: Floats, rng: np.random.Generator
) -> Iterator[Indices]:
    """As many samples in all, drawn in proportion to their entries of `weights`."""
    pools = np.array_split(samples, math.ceil(len(samples) / POOL_SAMPLES))
    totals = np.array([weights[pool].sum(dtype=np.float64) for pool in pools])
    for pool, count in zip(
        pools, rng.multinomial(len(samples), totals / totals.sum()), strict=True
    ):
        chances = weights[pool].astype(np.float64)
        while count:
            yield rng.choice(pool, min(count, POOL_SAMPLES), p=chances / chances.sum())
            count = max(count - POOL_SAMPLES, 0)
