"""`Fit.sample`: which genes and cells to draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.choosing import mask_of
from scribe_dist.errors import InputError, check_integer
from scribe_dist.results import draws
from scribe_dist.results.result import Result

MOST_DRAWS = 50_000_000
"""Of one parameter. All of them then take about 5 GB."""


def sample(
    fit: Result,
    dependence: xr.Dataset,
    datasets: xr.Dataset | None,
    n: int,
    genes: Any,
    cells: Any,
    seed: int,
) -> xr.DataTree:
    check_integer("n", n, 1)
    check_integer("seed", seed, 0)
    is_gene_g, is_cell_n = _chosen("gene", fit.genes, genes), _chosen("cell", fit.cells, cells)
    if genes is None and cells is None:
        is_gene_g = fit.genes["excluded"].values == ""
    n_means = np.prod([fit.genes.sizes.get(dim, 1) for dim in ("group", "dataset")])
    if (size := n * int(n_means * is_gene_g.sum() + is_cell_n.sum())) > MOST_DRAWS:
        raise InputError(
            f"That is {size:,} draws of a parameter, and the limit is {MOST_DRAWS:,}. Choose fewer "
            "with `n`, `genes` or `cells`."
        )
    # Drawn first, so that calls with one seed and n share their common factors.
    rng, scale_sd = np.random.default_rng(seed), dependence["scale_sd"]
    common = xr.DataArray(
        rng.normal(size=(n, 2, *scale_sd.shape)), dims=("draw", "factor", *scale_sd.dims)
    )
    found: dict[str, xr.DataArray] = {}
    if is_gene_g.any():
        stratum = None
        if datasets is not None:
            occurs = datasets["n_cells"] > 0
            stratum = occurs.copy(data=occurs.values.cumsum().reshape(occurs.shape) - 1)
        chosen = fit.genes.isel(gene=is_gene_g), dependence.isel(gene=is_gene_g)
        found |= draws.of_genes(rng, common, *chosen, stratum)
    if is_cell_n.any():
        some, where = fit.cells.isel(cell=is_cell_n), {}
        if "group" in some:
            group_n = fit.genes.indexes["group"].get_indexer(some["group"].values)
            where = {"group": xr.Variable("cell", group_n)}
        scale_sd = scale_sd.drop_vars("group", errors="ignore").isel(where)
        found |= draws.of_cells(rng, common.isel(factor=0).isel(where), scale_sd, some)
    return draws.as_tree(found, fit.attrs["units"])


def _chosen(what: str, data: xr.Dataset, given: Any) -> np.ndarray:
    if given is None:
        return np.zeros(data.sizes[what], bool)
    if isinstance(given, Mapping):
        raise InputError(f"To sample, `{what}s` must be a boolean mask or a list of names.")
    aliases = [pd.Index(data[name].values) for name in ("symbol", "gene_id") if name in data]
    if not (mask := mask_of(what, given, [data.indexes[what], *aliases])).any():
        raise InputError(f"`{what}s` chooses none of the {len(mask):,} {what}s.")
    return mask
