"""Rows are packed into grids with little padding."""

import numpy as np
import pytest

from dien_batch.tables import pack_grids


@pytest.mark.parametrize("seed", range(10))
def test_grids_hold_every_row_once_with_little_padding(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, rng.choice([3, 40, 500]), size=200)
    groups, lengths = np.arange(200).repeat(counts), rng.integers(50, size=200).repeat(counts)
    grids = list(pack_grids(groups, lengths, 300))
    held = np.concatenate([np.unique(grid) for grid in grids])
    assert np.array_equal(np.sort(held), np.arange(len(groups)))
    assert all(grid.size <= 300 and (groups[grid] == groups[grid[:, :1]]).all() for grid in grids)
    assert sum(grid.size for grid in grids) <= 1.2 * len(groups)


def test_grids_are_sorted_by_history_length():
    lengths = np.random.default_rng(0).permutation(40).repeat(10)
    grids = pack_grids(np.arange(40).repeat(10), lengths, 100)
    assert [lengths[grid].max() for grid in grids] == [9, 19, 29, 39]
