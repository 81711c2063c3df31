"""Simulated and fitted pairs of the model family."""

import anndata
import numpy as np

import scribe_dist
from tests.helpers import HUMAN, fit

SIMULATED_BY = {"group_key": "n_types", "dataset_key": "n_datasets"}


def simulated(folder, n_cells=1_500, n_genes=500, **options):
    path = scribe_dist.simulate(
        folder / "a.zarr", n_cells, n_genes, overwrite=True, progress=False, **options
    )
    return anndata.read_zarr(path)


def simulated_for(folder, options, *sizes, **more):
    """From the model that these options of a fit name, with three groups or datasets."""
    options = {SIMULATED_BY.get(k, k): 3 if k in SIMULATED_BY else v for k, v in options.items()}
    return simulated(folder, *sizes, **options, **more)


def fit_human(source, **options):
    result = fit(source, **options | {"priors": HUMAN | options.get("priors", {})})
    assert result.attrs["converged"]
    return result


def covered(data, name, true):
    return (data[f"{name}_lower"].values <= true) & (true <= data[f"{name}_upper"].values)


def truth_of(adata, result):
    """By name, each parameter's table and its true values."""
    true = {name: adata.var.get(f"true_{name}") for name in ("phi", "gate", "omega")}
    true = {name: np.asarray(each) for name, each in true.items() if each is not None}
    true["mu"] = adata.varm["true_mu"].T
    if "true_mu_dataset" in adata.varm:
        true["mu_dataset"] = adata.varm["true_mu_dataset"].transpose(1, 2, 0)
    found = {name: (result.genes, values) for name, values in true.items()}
    return found | {"capture": (result.cells, adata.obs["true_capture"].to_numpy())}
