"""New cells' capture, against a fit's fixed genes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from scribe_dist.anchors.missing import ZERO
from scribe_dist.api.census import surveyed
from scribe_dist.api.overlap import Overlap
from scribe_dist.api.record import Census
from scribe_dist.api.strata import Strata, StrataOptions
from scribe_dist.api.transforming import (
    Transformed,
    TransformOptions,
    no_sample,
    scale_attrs,
    scale_of,
)
from scribe_dist.atlas.source import Source
from scribe_dist.engine.population import Population
from scribe_dist.engine.rounds import Rounds
from scribe_dist.errors import InputError, nearest_hint
from scribe_dist.models.nb import cells as local
from scribe_dist.models.nb import fixed
from scribe_dist.models.nb.rows import Rows
from scribe_dist.results.result import Result

SIDES = "", "_lower", "_upper"
KEYS = "group_key", "dataset_key"


@dataclass(frozen=True, kw_only=True)
class _Options(TransformOptions, StrataOptions):
    LABELS_HINT = (
        "The fit used it. Name the new cells' column with group_key or dataset_key; "
        "dataset_key=None takes them as the average dataset."
    )


def transform_by_fit(
    fit: Result,
    dependence: xr.Dataset,
    datasets: xr.Dataset | None,
    source: Source,
    given: Mapping[str, Any],
) -> Transformed:
    options, scale = _options(fit, given), scale_of(fit.attrs)
    if scale.total_mrna is None:
        raise InputError(
            "This fit has no capture to infer: it was made with variable_capture=False."
        )
    weight_g = _weights(fit) / scale.total_mrna
    genes = fit.genes.isel(gene=weight_g > 0)
    with surveyed(source, options, no_sample) as (job, census, progress):
        overlap = Overlap.of(fit.genes, weight_g, census, options.missing_genes == ZERO)
        cells = overlap.population(census, uses_totals=True)
        if objection := scale.objection(cells.statistics):
            raise InputError(objection)
        strata = Strata.of(census.atlas, options, cells.given["index"])
        cells = replace(cells, given=cells.given | {"stratum": strata.stratum_n})
        places, rows = _places(census, strata, genes, datasets), _rows(genes, cells)
        panel_p = np.arange(len(overlap.measured_pg))
        shared = fixed.FixedGenes(
            scale,
            local.capture_nodes(scale, cells.statistics, datasets is not None),
            overlap.measured_pg,
            [
                (
                    local.Stratum(rows, panel_p, _log_ratio(fit, datasets, place)),
                    fixed.gaussian(_variables(genes, place)),
                )
                for place in places
            ],
            np.array(
                [dependence["scale_sd"].isel(place, missing_dims="ignore") for place in places]
            )
            ** 2,
        )
        parts = Rounds(job, progress).over_cells(fixed.cell_variables, shared, cells, "cells")
        columns = {
            "saturated": census.saturated(scale.saturated(cells.statistics)),
            **strata.labels_n,
        }
        attrs = census.attrs(options) | scale_attrs(fit) | {"overlap": overlap.facts}
        found = Transformed(overlap.genes, census.cells(columns), attrs)
        return found._completed(census.pieces(parts, scale.units), options.out, options.overwrite)


def _options(fit: Result, given: Mapping[str, Any]) -> _Options:
    earlier = {name: fit.attrs["options"][name] for name in KEYS}
    options = _Options.parse(earlier | dict(given))
    for name in KEYS:
        if earlier[name] is None and getattr(options, name) is not None:
            raise InputError(f"This fit was made without {name}.")
    if earlier["group_key"] and options.group_key is None:
        raise InputError(
            "This fit's genes are by group: group_key must give the new cells' groups."
        )
    return options


def _weights(fit: Result) -> np.ndarray:
    """The anchors of all genes, reported or not, add up to a cell's mRNA."""
    anchor, total = fit.genes["anchor"], fit.genes["total_counts"]
    if "group" in anchor.dims:
        n_cells = fit.cells["group"].to_series().value_counts().rename_axis("group").to_xarray()
        anchor, total = (
            anchor.weighted(n_cells.reindex_like(anchor)).mean("group"),
            total.sum("group"),
        )
    return (anchor * (total > 0)).values


def _places(
    census: Census, strata: Strata, genes: xr.Dataset, datasets: xr.Dataset | None
) -> list[dict[str, int]]:
    """Of each stratum in the fit's tables. One whose dataset they lack has only its group's."""
    found = {dim: genes.indexes[dim].get_indexer(names) for dim, names in strata.labels_s.items()}
    if "group" in found and len(new := np.unique(strata.labels_s["group"][found["group"] < 0])):
        raise InputError(
            f"{len(new):,} of the groups, such as {new[0]!r}, were not in the fit."
            f"{nearest_hint(new[0], genes.indexes['group'])} Leave them out with `cells`."
        )
    places = [{dim: each[s] for dim, each in found.items()} for s in range(len(strata.group_s))]
    if "dataset" in found and datasets is not None:
        new_s = [at["dataset"] < 0 or not datasets["n_cells"].isel(at) for at in places]
        for s in np.flatnonzero(new_s):
            del places[s]["dataset"]
        if n_cells := strata.n_cells_s[new_s].sum():
            census.notes.append(
                f"{n_cells:,} cells, such as those of {strata.labels_s['dataset'][new_s][0]!r}, "
                "are of a dataset that the fit has no means for. They are taken as the average one."
            )
    return places


def _variables(genes: xr.Dataset, place: dict[str, int]) -> dict[str, np.ndarray]:
    found = {str(name): each.values for name, each in genes.isel(place).items() if each.ndim == 1}
    return found | {f"mu{side}": found[f"mu_dataset{side}"] for side in SIDES if "dataset" in place}


def _log_ratio(fit: Result, datasets: xr.Dataset | None, place: dict[str, int]) -> float:
    if datasets is None or "dataset" not in place:
        return 0.0
    return np.log(datasets["total_mrna"].values[place["dataset"]] / fit.attrs["total_mrna"])


def _rows(genes: xr.Dataset, cells: Population) -> Rows:
    """For the new cells' counts of the fitted genes."""
    assert cells.view
    entries = cells.statistics.histogram_gk.tocoo()
    gene_e = cells.view.gene_of_column[entries.row]
    shape, is_fitted_e = (cells.view.n_genes, entries.shape[1]), gene_e >= 0
    places = gene_e[is_fitted_e], entries.col[is_fitted_e]
    extras = tuple(name for name in ("gate", "omega") if name in genes)
    return Rows.of(extras, sparse.csr_array((entries.data[is_fitted_e], places), shape))
