"""Simulate a small atlas, fit it, and say how well the truth came back."""

import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from scribe_dist.api.fitting import Fit, fit_zarr
from scribe_dist.simulation.anchored import simulate


def recovery(fit: Fit, truth: anndata.AnnData) -> pd.DataFrame:
    """Compare a fit of simulated counts with the parameters that made them."""
    rows = {}
    for name, fitted, frame in [
        ("mu", fit.genes, truth.var),
        ("phi", fit.genes, truth.var),
        ("capture", fit.cells, truth.obs),
    ]:
        true, median = frame[f"true_{name}"].to_numpy(), fitted[name].values
        inside = (fitted[f"{name}_lower"].values <= true) & (true <= fitted[f"{name}_upper"].values)
        rows[name] = {
            "correlation of logs": np.corrcoef(np.log(true), np.log(median))[0, 1],
            "median error": np.median(np.abs(median / true - 1)),
            "truth inside 95% interval": inside.mean(),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def run_demo(seed: int = 0, progress: bool = True) -> str:
    with tempfile.TemporaryDirectory(prefix="scribe-dist-") as folder:
        store = simulate(Path(folder, "demo.zarr"), seed=seed, progress=progress)
        fit = fit_zarr(store, priors={"organism": "human"}, seed=seed, progress=progress)
        table = recovery(fit, anndata.read_zarr(store))
    formats = ["{:.3f}".format, "{:.1%}".format, "{:.1%}".format]
    return f"{fit!r}\n\nThe fit against the simulated truth:\n{table.to_string(formatters=formats)}"
