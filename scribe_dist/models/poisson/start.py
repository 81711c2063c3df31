"""Where a factorization starts, from a few cells."""

from collections.abc import Sequence

import jax
import numpy as np

from scribe_dist.models.contract import Cells
from scribe_dist.models.padding import padded
from scribe_dist.models.poisson.genes import Evidence, Layout, Priors, reach_gl
from scribe_dist.models.poisson.groups import by_group, counts_by_group
from scribe_dist.models.poisson.model import Guess
from scribe_dist.models.poisson.rotation import first_allocation


def guesses(
    layout: Layout, priors: Priors, runs: Sequence[tuple[int, int]], seed: int, cells: Cells
) -> list[Guess]:
    """One for each run, which is a number of programs and the number of a restart."""
    stratum_n, size_n = cells.given["stratum"], cells.library_size_n
    n_genes, n_strata = layout.measured_gl.shape
    depth_gl = layout.measured_gl * np.bincount(stratum_n, size_n, n_strata)
    counts_gd = np.zeros((n_genes, layout.dataset_l.max() + 1))
    for dataset, counts_g in counts_by_group(cells, layout.dataset_l[stratum_n]).items():
        counts_gd[:, dataset] = counts_g
    rate_g = (counts_gd.sum(axis=1) + 0.5) / (depth_gl.sum(axis=1) + 1)
    multiplier_gd, has_datasets = np.ones((n_genes, 1)), counts_gd.shape[1] > 1
    if has_datasets:
        expected_gd = (by_group(depth_gl.T, layout.dataset_l, counts_gd.shape[1]) * rate_g).T
        shape = priors.multiplier.shape
        multiplier_gd = (shape + counts_gd) / (shape + expected_gd)
    reach = reach_gl(multiplier_gd, layout)
    usage_n = (size_n + 0.5) / np.maximum(rate_g @ reach, 1e-30)[stratum_n]

    def guess(n_programs: int, restart: int) -> Guess:
        rng = np.random.default_rng([seed, n_programs, restart])
        share_nk = first_allocation(cells, reach, n_programs, rng, resampled=restart > 0)
        evidence = Evidence(
            _padded(cells.totals(share_nk)),
            by_group(share_nk * usage_n[:, None], stratum_n, n_strata).astype(np.float32),
            _padded(counts_gd) if has_datasets else None,
        )
        # The laws of the priors' rates start as those of a typical cell and gene.
        typical_theta = np.median(usage_n / cells.given["exposure"]) / n_programs
        typical_beta = np.median(rate_g[layout.measured_gl.any(axis=1)])
        theta, beta = (
            prior._replace(rate=typical / prior.shape) if prior.varies else prior
            for prior, typical in [(priors.theta, typical_theta), (priors.beta, typical_beta)]
        )
        return Guess(
            layout._replace(measured_gl=padded(layout.measured_gl, axis=0)),
            jax.tree.map(np.float32, Priors(theta, beta, priors.multiplier)),
            evidence,
            _padded(multiplier_gd, "edge"),
        )

    return [guess(*run) for run in runs]


def _padded(values_gk: np.ndarray, mode: str = "constant") -> np.ndarray:
    return padded(values_gk.astype(np.float32), mode, axis=0)
