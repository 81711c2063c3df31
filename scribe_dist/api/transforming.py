"""New cells against a result's fixed genes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.choosing import labels_of
from scribe_dist.anchors.missing import ZERO
from scribe_dist.anchors.scale import Scale
from scribe_dist.api.census import surveyed
from scribe_dist.api.covariates import (
    CAPTURE,
    GIVEN,
    NO_FITTED_GENES,
    CovariateOptions,
    cell_table,
    covariates,
    intensity_units,
)
from scribe_dist.api.factor_options import DEFAULT_SHAPES
from scribe_dist.api.options import Options
from scribe_dist.api.overlap import Overlap
from scribe_dist.api.record import Census
from scribe_dist.atlas.source import Atlas, Source
from scribe_dist.engine.rounds import Rounds
from scribe_dist.errors import InputError
from scribe_dist.models.poisson import prediction
from scribe_dist.models.poisson.factors import Prior
from scribe_dist.results.result import Result

SCALE_ATTRS = (
    "total_mrna",
    "total_mrna_sigma",
    "units",
    "organism",
    "scale_reason",
    "organism_reason",
)
"""In the order of `Scale`'s fields."""


class Transformed(Result):
    """New cells' variables. `.genes` says which of the fitted genes they measured."""

    kind = "transform"

    def _facts(self) -> dict[str, str]:
        overlap = self.attrs["overlap"]
        text = (
            f"{overlap['n_genes']:,} of the {overlap['n_fitted_genes']:,} fitted genes, matched by "
            f"{overlap['matched_by']}, with {overlap['share_of_fitted_counts']:.1%} of the "
            "fitted counts"
        )
        return super()._facts() | {"overlap": text, "units": self.attrs["units"]}


@dataclass(frozen=True, kw_only=True)
class TransformOptions(Options):
    PRIORS = frozenset[str]()
    WITHOUT = frozenset({"variable_capture", "priors", "seed"})
    FITS_POOLED_GENE = False
    LABELS_HINT = ""

    def check(self, atlas: Atlas) -> None:
        super().check(atlas)
        try:
            for name in self.label_columns:
                labels_of(atlas, name)
        except InputError as error:
            raise InputError(f"{error} {self.LABELS_HINT}") from None

    @property
    def uses_scale(self) -> bool:
        return False  # the result's own stands


@dataclass(frozen=True, kw_only=True)
class _ProgramsTransformOptions(TransformOptions, CovariateOptions):
    LABELS_HINT = (
        "It is the programs' dataset_key. Name the new cells' column, or pass dataset_key=None to "
        "take them as the average dataset."
    )


def transform_by_programs(
    result: Result, programs: xr.Dataset, source: Source, given: Mapping[str, Any]
) -> Transformed:
    options = _programs_options(result, given)
    is_capture = options.exposure_name == CAPTURE
    weight_g = (
        programs["share"].values @ result.genes["rate"].values * _fitted_share(result, is_capture)
    )
    genes = result.genes.isel(gene=weight_g > 0)
    with surveyed(source, options, no_sample) as (job, census, progress):
        overlap = Overlap.of(result.genes, weight_g, census, options.missing_genes == ZERO)
        cells, scale = overlap.population(census, uses_totals=is_capture), census.scale
        if is_capture:
            scale = scale_of(result.attrs | {"units": result.attrs["scale_units"]})
        known = covariates(census, options, cells.statistics, scale)
        cells, rounds = replace(cells, given=cells.given | known.given), Rounds(job, progress)
        multiplier_lg = _multipliers(genes, known.datasets, census)[known.dataset_l]
        reach_lg = overlap.measured_pg[known.panel_l] * multiplier_lg
        units = intensity_units(options.exposure_name, scale.units)
        attrs = (
            census.attrs(options) | scale_attrs(result) | {"units": units, "overlap": overlap.facts}
        )
        table = cell_table(census, known, rounds, cells, programs["program"].values)
        shared = _fixed_programs(genes, programs, result.attrs, reach_lg.T)
        parts = rounds.over_cells(prediction.cell_variables, shared, cells, "cells")
        found = Transformed(overlap.genes, table, attrs)
        return found._completed(census.pieces(parts, units), options.out, options.overwrite)


def _programs_options(result: Result, given: Mapping[str, Any]) -> _ProgramsTransformOptions:
    earlier = {
        name: result.attrs.get("options", {}).get(name) for name in ("exposure", "dataset_key")
    }
    options = _ProgramsTransformOptions.parse(earlier | dict(given))
    if earlier["exposure"] == GIVEN and "exposure" not in given:
        raise InputError(
            "The programs were fitted with an array as exposure. Give the new cells' too."
        )
    if options.dataset_key is not None and "multiplier" not in result.genes:
        raise InputError(
            "The programs were fitted without dataset_key, and so have no multipliers."
        )
    if options.exposure_name == CAPTURE and "total_mrna" not in result.attrs:
        raise InputError('exposure="capture" needs a total mRNA, which given factors do not have.')
    return options


def _fitted_share(result: Result, of_totals: bool) -> float:
    """Of the fitted cells' counts, the part that is in the programs' genes."""
    if "total_counts" not in result.genes:
        return 1.0
    names = {"library_size", *["pooled_counts"] * of_totals} & set(result.cells)
    is_kept_n = np.isin(result.cells["excluded"].values, ["", NO_FITTED_GENES])
    whole = sum(result.cells[name].values[is_kept_n].sum() for name in names)
    return float(result.genes["total_counts"].sum() / whole)


def _fixed_programs(
    genes: xr.Dataset, programs: xr.Dataset, attrs: Mapping[str, Any], reach_gl: np.ndarray
) -> prediction.Settled:
    scale_k, shape_gk = np.ones(1), None
    prior = Prior(DEFAULT_SHAPES["theta"], 1e-6, True)  # so small a rate assumes no scale
    if "scale" in programs:
        scale_k, prior = programs["scale"].values, Prior(*attrs["theta_prior"])
        shape_gk = attrs["options"]["priors"]["beta"][0] + genes["program_counts"].values.T
    usage_k = (programs["share"].values + 1e-6) / scale_k
    return prediction.fixed_programs(
        genes["rate"].values.T * scale_k, shape_gk, reach_gl, usage_k, prior
    )


def _multipliers(genes: xr.Dataset, datasets: pd.Index | None, census: Census) -> np.ndarray:
    """Those of the datasets that were fitted, and 1 for any other."""
    ones_g = np.ones((1, genes.sizes["gene"]), np.float32)
    if datasets is None:
        return ones_g
    place_d = genes.indexes["dataset"].get_indexer(datasets)
    if len(new := datasets[place_d < 0]):
        census.notes.append(
            f"{len(new):,} of the datasets, such as {new[0]!r}, were not in the fit. They are "
            "taken as the average one, with multipliers of 1."
        )
    return np.concatenate([genes["multiplier"].values, ones_g])[place_d]


def no_sample(n_cells: int, nonzeros: int) -> float:
    return 0


def scale_attrs(result: Result) -> dict[str, Any]:
    return {name: result.attrs[name] for name in SCALE_ATTRS if name in result.attrs}


def scale_of(attrs: Mapping[str, Any]) -> Scale:
    return Scale(*(attrs[name] for name in SCALE_ATTRS))
