"""Counts of planted gene programs."""

import os
from collections.abc import Mapping
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from scribe_dist.errors import InputError, check_choice, check_number
from scribe_dist.simulation.store import checked, names, write


def simulate_programs(
    path: str | os.PathLike[str],
    n_cells: int = 5_000,
    n_genes: int = 2_000,
    n_programs: int = 10,
    *,
    priors: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Draw Poisson counts with the means theta @ beta, and return the store's path.

    `priors` has the (shape, rate) of the Gamma laws of `"theta"` and `"beta"`. By default both
    shapes are 0.3, and a cell has 2,000 counts on average. The truth is in `obsm["true_theta"]`
    and, genes by programs, in `varm["true_beta"]`.
    """
    target = checked(path, seed, overwrite, n_cells=n_cells, n_genes=n_genes, n_programs=n_programs)
    laws = {"theta": (0.3, 0.3 * n_programs / 2_000), "beta": (0.3, 0.3 * n_genes)}
    for name, law in (priors or {}).items():
        check_choice("key of priors", name, laws)
        if np.shape(law) != (2,):
            raise InputError(f'priors["{name}"] must be (shape, rate), not {law!r}.')
        for value in law:
            check_number(f'Each of priors["{name}"]', value, 1e-9, 1e9)
        laws[name] = law
    rng = np.random.default_rng(seed)
    theta_nk, beta_gk = (
        rng.gamma(shape, 1 / rate, (size, n_programs)).astype(np.float32)
        for (shape, rate), size in zip(laws.values(), (n_cells, n_genes), strict=True)
    )
    truth = anndata.AnnData(
        obs=pd.DataFrame(index=names("cell", n_cells)),
        var=pd.DataFrame(index=names("gene", n_genes)),
        obsm={"true_theta": theta_nk},
        varm={"true_beta": beta_gk},
    )

    def draw(stream: np.random.Generator, rows: slice) -> sparse.csr_array:
        return sparse.csr_array(stream.poisson(theta_nk[rows] @ beta_gk.T))

    return write(target, truth, draw, seed, overwrite, progress)
