"""Sums over groups of cells."""

import numpy as np
from scipy import sparse

from scribe_dist.models.contract import Cells


def by_group(values_nk: np.ndarray, group_n: np.ndarray, n_groups: int) -> np.ndarray:
    n_rows = len(group_n)
    members = sparse.csc_array(
        (np.ones(n_rows), group_n, np.arange(n_rows + 1)), (n_groups, n_rows)
    )
    return members @ values_nk


def counts_by_group(cells: Cells, group_n: np.ndarray) -> dict[int, np.ndarray]:
    """Each gene's counts, in each group that occurs."""
    groups, place_n = np.unique(group_n, return_inverse=True)
    first_only_nw = np.tile(np.eye(1, 8), (len(place_n), 1))
    counts_gl = cells.scatter(first_only_nw, place_n, len(groups) + 7).astype(float)
    return dict(zip(groups.tolist(), counts_gl.T, strict=False))
