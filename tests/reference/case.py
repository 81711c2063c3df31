"""The real cells and genes on which the fit is compared with NUTS."""

from pathlib import Path

import numpy as np

SAVED = Path(__file__).with_name("nuts.json")
N_CELLS, N_GENES = 300, 100
ANCHOR_SIGMAS = {"default": None, "anchored": 0.3}


def choose(pbmc):
    """Mixed cells, genes from the most abundant to the rare, and those genes' share of the mRNA."""
    cells = pbmc[np.linspace(0, pbmc.n_obs - 1, N_CELLS).astype(int)]
    total_g = np.asarray(cells.X.sum(axis=0)).ravel()
    ranked = np.argsort(-total_g, kind="stable")[: np.sum(total_g >= 3)]
    ranks = np.arange(N_GENES) + np.linspace(0, 1, N_GENES) ** 4 * (len(ranked) - N_GENES)
    case = cells[:, ranked[ranks.astype(int)]].copy()
    return case, round(200_000 * case.X.sum() / total_g.sum())
