import os
import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import zarr

import scribe_dist

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"
HUMAN = {"organism": "human"}


def read_real(name):
    path = SHARED / "real" / f"{name}.h5ad"
    if not path.exists():
        pytest.skip(f"the real data set {name} is not in ../shared/data")
    return anndata.read_h5ad(path)


def with_our_programs(**variables):
    """An environment in which `dask` and `scribe-dist` are this Python's."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, **variables}


def named(matrix, genes=None, **fields):
    """An AnnData whose cells are c0, c1, ... and whose genes are g0, g1, ... unless given."""
    n_cells, n_genes = matrix.shape
    obs = pd.DataFrame(fields.pop("obs", {}), pd.Index([f"c{n}" for n in range(n_cells)], object))
    names = [f"g{g}" for g in range(n_genes)] if genes is None else genes
    var = pd.DataFrame(fields.pop("var", {}), pd.Index(names, object))
    return anndata.AnnData(matrix, obs, var, **fields)


def write_store(path, adata, zarr_format=3, **chunking):
    """`chunking` applies to the arrays of X."""
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    with anndata.settings.override(auto_shard_zarr_v3=False):
        anndata.io.write_elem(root, "/", adata)
        if chunking:
            anndata.io.write_elem(root, "X", adata.X, dataset_kwargs=chunking)
    return path


def fit(source, **options):
    return scribe_dist.fit_zarr(source, **{"progress": False, **options})


def survey(source, **options):
    return scribe_dist.survey(source, **{"progress": False, **options})


def log_sd(data, name):
    return np.log(data[f"{name}_upper"] / data[f"{name}_lower"]) / (2 * 1.96)


def distance_in_sd(first, second, name):
    """Between two fits' medians, matched by gene or cell name."""
    return np.abs(np.log(first[name] / second[name])) / log_sd(first, name)


def assert_same_fit(first, second, rtol):
    for group, name in [("genes", "mu"), ("genes", "phi"), ("cells", "capture")]:
        for variable in (name, f"{name}_lower", f"{name}_upper"):
            values = [getattr(each, group)[variable].values for each in (first, second)]
            np.testing.assert_allclose(*values, rtol=rtol, err_msg=variable)
