"""Joint posterior draws from a fit's tables.

Each parameter keeps its reported median and interval, as a normal with one sd for each side on its
unconstrained scale. The scores that place the draws are sums of independent normal factors: two
that all of a group's genes and cells share, and then each gene's own.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import expit, logit

from scribe_dist.models.quantiles import Z95
from scribe_dist.results.variables import described

LOG, LOGIT = (np.log, np.exp), (logit, expit)


def rate_moments(genes: Mapping[Any, Any]) -> tuple[Any, Any]:
    """The mean and variance over cells of the rate that a gene's molecules are Poisson with."""
    mu, open_ = genes["mu"], 1 - genes.get("gate", 0)
    variance = (1 + genes.get("omega", 0)) * mu / genes["phi"]
    return open_ * mu, open_ * (variance + (1 - open_) * mu**2)


def of_genes(
    rng: np.random.Generator,
    common: xr.DataArray,
    genes: xr.Dataset,
    dependence: xr.Dataset,
    stratum: xr.DataArray | None,
) -> dict[str, xr.DataArray]:
    """`common` has the draws of the shared factors. `stratum` numbers the pairs that occur."""
    loading = dependence["loading"]
    own = _normal(rng, common, factor=loading.sizes["parameter"], gene=genes.sizes["gene"])

    def score(weights: xr.DataArray) -> xr.DataArray:
        shared, rest = (
            weights.isel(factor=slice(2)),
            weights.isel(factor=slice(2, 2 + own.sizes["factor"])),
        )
        return xr.dot(common, shared, dim="factor") + xr.dot(own, rest, dim="factor")

    draws = {}
    for name in loading["parameter"].values:
        weights = loading.sel(parameter=name, drop=True).drop_vars("factor")
        draws[name] = placed(genes, name, score(weights))
    draws |= {"r": draws["mu"] * draws["phi"], "p": 1 / (1 + draws["phi"])}
    if stratum is not None:
        weights = (
            dependence["dataset_loading"].rename(dataset_factor="factor").isel(stratum=stratum)
        )
        alone = _normal(rng, common, dataset=genes.sizes["dataset"], gene=genes.sizes["gene"])
        scores = score(weights) + alone * weights.isel(factor=-1)
        draws["mu_dataset"] = placed(genes, "mu_dataset", scores)
    draws["composition"] = _composition(rng, draws, common, genes, dependence)
    return draws


def of_cells(
    rng: np.random.Generator, scale: xr.DataArray, scale_sd: xr.DataArray, cells: xr.Dataset
) -> dict[str, xr.DataArray]:
    """Of each cell, `scale` has its group's draws of the first factor."""
    sd = xr.ufuncs.log(cells["capture_upper"] / cells["capture_lower"]) / (2 * Z95)
    share = (scale_sd / sd.where(sd > 0, np.inf)).clip(max=1)
    own = xr.DataArray(rng.normal(size=(scale.sizes["draw"], len(sd))), dims=("draw", "cell"))
    capture = placed(cells, "capture", own * np.sqrt(1 - share**2) - share * scale).clip(max=1)
    return {"capture": capture, "eta": -xr.ufuncs.log(capture), "capture_odds": 1 / capture - 1}


def placed(data: xr.Dataset, name: str, score: xr.DataArray) -> xr.DataArray:
    there, back = LOGIT if name == "gate" else LOG
    lower, median, upper = (there(data[name + side]) for side in ("_lower", "", "_upper"))
    return back(score / Z95 * xr.where(score < 0, median - lower, upper - median) + median)


def as_tree(draws: dict[str, xr.DataArray], units: str) -> xr.DataTree:
    """As ArviZ takes it, with one chain."""
    data = xr.Dataset(draws).expand_dims(chain=[0])
    order = [
        dim for dim in ("chain", "draw", "group", "dataset", "gene", "cell") if dim in data.dims
    ]
    data = data.transpose(*order).assign_coords(draw=np.arange(data.sizes["draw"]))
    variables = described("draw", {str(name): each.variable for name, each in data.items()}, units)
    return xr.DataTree.from_dict({"posterior": data.assign(variables)})


def _normal(rng: np.random.Generator, common: xr.DataArray, **sizes: int) -> xr.DataArray:
    shape = {str(dim): size for dim, size in common.sizes.items() if dim != "factor"} | sizes
    return xr.DataArray(rng.normal(size=tuple(shape.values())), dims=tuple(shape))


def _composition(
    rng: np.random.Generator,
    draws: dict[str, xr.DataArray],
    common: xr.DataArray,
    genes: xr.Dataset,
    dependence: xr.Dataset,
) -> xr.DataArray:
    """One new cell's shares. The genes that were not chosen are one gamma with their moments."""

    def gamma(mean: xr.DataArray, odds: xr.DataArray) -> xr.DataArray:
        return xr.apply_ufunc(rng.gamma, (mean * odds).fillna(0)) / odds

    rate = gamma(draws["mu"], draws["phi"] / (1 + draws.get("omega", 0)))
    if "gate" in draws:
        rate = rate * (
            xr.apply_ufunc(lambda gate: rng.random(gate.shape), draws["gate"]) > draws["gate"]
        )
    is_seen = (
        genes["total_counts"].sum([dim for dim in genes["total_counts"].dims if dim != "gene"]) > 0
    )
    mean, variance = (
        (dependence[name] - each.where(is_seen).sum("gene")).clip(1e-9 * dependence[name])
        for name, each in zip(("rate_mean", "rate_variance"), rate_moments(genes), strict=True)
    )
    scale = np.exp(common.isel(factor=0) * dependence["scale_sd"])
    return rate / (rate.sum("gene") + gamma(scale * mean, mean / variance / scale))
