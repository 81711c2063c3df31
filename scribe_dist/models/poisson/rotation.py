"""A first guess at the programs: the leading components of some cells, turned to be sparse.

A program is on in some cells and off in the rest, so the components are turned until the cells'
scores are as nearly nonnegative as they can be. That also serves mixed cells, where k-means fails.
"""

import numpy as np
from scipy import linalg

from scribe_dist.models.contract import Cells
from scribe_dist.models.poisson.groups import by_group

POWER_STEPS, SPARE_COMPONENTS, TURNS = 3, 4, 40
EVEN_SHARE = 0.1
"""Of each cell's counts, this is spread over all programs, so that none starts at zero."""
RARE_COUNTS = 0.05
"""A gene with fewer counts per cell weighs less than its Pearson residual would."""


def first_allocation(
    cells: Cells, reach_gl: np.ndarray, n_programs: int, rng: np.random.Generator, resampled: bool
) -> np.ndarray:
    """Each cell's shares. If `resampled`, cells get random weights, so that restarts differ."""
    size_n = cells.library_size_n + 1.0
    weight_n = rng.exponential(size=len(size_n)) if resampled else np.ones(len(size_n))
    scores_nk, weight_n = _components(cells, reach_gl, n_programs - 1, weight_n, rng)
    root_n = np.sqrt(weight_n * np.sqrt(size_n))[:, None]
    white_nk = _orthonormal(np.column_stack([root_n, root_n * scores_nk]))
    turn_kk = _orthonormal(rng.normal(size=(n_programs, n_programs)))
    for _ in range(TURNS):
        left, _, right = np.linalg.svd(white_nk.T @ np.maximum(white_nk @ turn_kk, 0))
        turn_kk = left @ right
    on_nk = np.maximum(white_nk @ turn_kk, 0) + 1e-12
    return (1 - EVEN_SHARE) * on_nk / on_nk.sum(axis=1, keepdims=True) + EVEN_SHARE / n_programs


def _components(
    cells: Cells, reach_gl: np.ndarray, count: int, given_n: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of the Pearson residuals from each stratum's profile, by randomized SVD; and the weights.

    An outlying cell loses weight, since squared residuals overstate what it adds to a likelihood.
    """
    size_n, stratum_n = cells.library_size_n + 1.0, cells.given["stratum"]
    n_strata, total_g = reach_gl.shape[1], cells.totals(np.ones((len(size_n), 1))) + 0.5
    profile_gl = (
        reach_gl
        * total_g
        / np.maximum(reach_gl @ by_group(size_n[:, None], stratum_n, n_strata), 1)
    )
    profile_gl /= np.maximum(profile_gl.sum(axis=0), 1e-30)
    scale_g = (total_g + RARE_COUNTS * len(size_n)) ** -0.5

    def scores(loadings_gk: np.ndarray) -> np.ndarray:
        table_gk = loadings_gk * scale_g
        return cells.sums(table_gk) / size_n[:, None] - (profile_gl.T @ table_gk)[stratum_n]

    def loadings(weighted_nk: np.ndarray) -> np.ndarray:
        expected_gk = profile_gl @ by_group(weighted_nk * size_n[:, None], stratum_n, n_strata)
        return _orthonormal((cells.totals(weighted_nk) - expected_gk) * scale_g)

    width = min(8 * -(-(count + SPARE_COMPONENTS) // 8), len(total_g))
    scores_nk, weight_n = scores(rng.normal(size=(len(total_g), width))), given_n
    for _ in range(POWER_STEPS):
        scores_nk = scores(loadings(scores_nk * weight_n[:, None]))
        norm_n = (scores_nk**2).sum(axis=1) + 1e-30
        weight_n = given_n / (1 + norm_n / np.median(norm_n))
    leading = np.linalg.eigh((scores_nk.T * (weight_n * size_n)) @ scores_nk)[1][:, ::-1]
    return scores_nk @ leading[:, :count], weight_n


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    return linalg.qr(columns, mode="economic", check_finite=False)[0]
