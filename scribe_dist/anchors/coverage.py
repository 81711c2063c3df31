"""Which genes each cell could have shown, and what share of its mRNA they are."""

from typing import NamedTuple

import numpy as np

SHARE_TOLERANCE, MOST_SWEEPS = 1e-7, 2_000


class Coverage(NamedTuple):
    panel_n: np.ndarray
    measured_pg: np.ndarray
    share_p: np.ndarray
    """Of a cell's mRNA, the part that is in its panel's genes."""

    @classmethod
    def full(cls, n_cells: int, n_genes: int) -> "Coverage":
        return cls(np.zeros(n_cells, np.int32), np.ones((1, n_genes), bool), np.ones(1))

    def sum_where_measured(self, value_n: np.ndarray | None = None) -> np.ndarray:
        """For each gene, over the cells that measured it; with no values, their number."""
        return np.bincount(self.panel_n, value_n, len(self.share_p)) @ self.measured_pg


def with_shares(
    panel_n: np.ndarray,
    measured_pg: np.ndarray,
    library_size_n: np.ndarray,
    total_g: np.ndarray,
    whole_n: np.ndarray | None,
) -> Coverage:
    """From the cells' own totals if they are known, and else from the genes that panels share."""
    size_p = np.bincount(panel_n, library_size_n)
    if whole_n is not None:
        return Coverage(panel_n, measured_pg, size_p / np.bincount(panel_n, whole_n))
    # The Poisson fit of counts to panel depth x gene rate, over what was measured.
    weight_pg, share_p = measured_pg.astype(float), np.ones(len(size_p))
    for _ in range(MOST_SWEEPS):
        rate_g = total_g / np.maximum((size_p / share_p) @ weight_pg, 1)
        previous_p, share_p = share_p, weight_pg @ rate_g / rate_g.sum()
        if np.abs(share_p / previous_p - 1).max() < SHARE_TOLERANCE:
            break
    return Coverage(panel_n, measured_pg, np.minimum(share_p, 1))
