"""A fit's conclusion as labelled tables."""

from typing import Any

import numpy as np
import xarray as xr

from scribe_dist.anchors.scale import pooled_anchors
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.api.record import Census
from scribe_dist.api.strata import Strata
from scribe_dist.models.contract import Arrays, Conclusion
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.posterior import with_interval
from scribe_dist.results.crossed import crossed
from scribe_dist.results.draws import rate_moments
from scribe_dist.results.variables import described, in_order

DIMS = {
    "loading": ("group", "parameter", "factor", "gene"),
    "dataset_loading": ("stratum", "dataset_factor", "gene"),
}
OF_PHI = "log_phi_mean", "log_phi_sd"
COMMON_FACTORS = "scale", "phi_location"


def fit_tables(
    census: Census, statistics: Statistics, strata: Strata, design: Design, found: Conclusion
) -> dict[str, Any]:
    """`genes`, `groups`, `datasets` and `dependence`."""
    units, columns = census.scale.units, found.genes | _counted(census, statistics, design)
    by_stratum = [name for name in columns if name.startswith("mu_dataset")]
    dims = DIMS | dict.fromkeys(by_stratum, ("stratum", "gene"))
    genes = census.genes(
        {
            name: xr.Variable(dims.get(name, ("group", "gene")), each)
            for name, each in columns.items()
        }
    )
    n_cells_kd = np.zeros((len(design.members), strata.dataset_s.max() + 1), int)
    n_cells_kd[strata.group_s, strata.dataset_s] = strata.n_cells_s
    for name in by_stratum:
        genes[name] = crossed(genes[name].values, n_cells_kd > 0, genes[name].attrs)

    parameters = ["mu", "phi", *design.extras]
    of_groups = {
        "scale_sd": found.attrs["scale_sd"],
        **_rates(columns, statistics.total_counts_g > 0),
    }
    dependence = genes[[name for name in DIMS if name in genes]].assign(
        described("group", of_groups, units)
    )
    labels = {"parameter": parameters, "factor": [*COMMON_FACTORS, *parameters]}
    tables = {
        "genes": genes.drop_vars(DIMS, errors="ignore"),
        "dependence": dependence.drop_vars("gene").assign_coords(
            {n: np.array(v, object) for n, v in labels.items()}
        ),
    }
    if strata.datasets is not None:
        per_dataset: dict[str, Any] = {"n_cells": xr.Variable(("group", "dataset"), n_cells_kd)}
        if total := census.scale.total_mrna:
            log_3d = (
                found.attrs["log_ratio_3d"]
                if design.totals
                else np.zeros((3, len(strata.datasets)))
            )
            per_dataset |= with_interval("total_mrna", total * np.exp(log_3d))
        tables["datasets"] = xr.Dataset(described("dataset", per_dataset, units))
        for name in ("genes", "datasets"):
            tables[name].coords["dataset"] = strata.datasets.to_numpy(object)
    if strata.groups is None:
        return {name: in_order(each.isel(group=0)) for name, each in tables.items()}
    per_group = {"n_cells": n_cells_kd.sum(axis=1)} | {name: found.attrs[name] for name in OF_PHI}
    tables["groups"] = xr.Dataset(described("group", per_group, units))
    for name, values in strata.groups.items() if strata.groups.shape[1] > 1 else ():
        # As a variable's name, a column's could clash with ours or with a store's rules.
        place = f"key_{strata.groups.columns.get_loc(name)}"
        tables["groups"][place] = (
            "group",
            values.to_numpy(object),
            {"units": "1", "description": f"obs[{name!r}]"},
        )
    names = strata.groups.index.to_numpy(object)
    return {name: in_order(each.assign_coords(group=names)) for name, each in tables.items()}


def _counted(census: Census, statistics: Statistics, design: Design) -> Arrays:
    strata = statistics.strata or (statistics,)
    groups = [[strata[s] for s in members] for members in design.members]
    total_kg, anchor_kg = zip(*(pooled_anchors(each, census.scale) for each in groups), strict=True)
    columns = {"total_counts": np.array(total_kg), "anchor": np.array(anchor_kg)}
    if statistics.partial:
        n_cells_kg = np.array(
            [sum(each.coverage.sum_where_measured() for each in of) for of in groups]
        )
        columns["anchor"][n_cells_kg == 0] = np.nan
        columns["n_cells_measured"] = n_cells_kg
    return columns


def _rates(columns: Arrays, is_seen_g: np.ndarray) -> Arrays:
    mean_kg, variance_kg = rate_moments(columns)
    return {"rate_mean": mean_kg @ is_seen_g, "rate_variance": variance_kg @ is_seen_g}
