"""New cells against a result's fixed genes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.missing import UNMEASURED, ZERO
from scribe_dist.anchors.scale import Scale
from scribe_dist.api.census import surveyed
from scribe_dist.api.covariates import CAPTURE, GIVEN, CovariateOptions, covariates, intensity_units
from scribe_dist.api.factor_options import DEFAULT_SHAPES
from scribe_dist.api.options import Options
from scribe_dist.api.record import Census
from scribe_dist.atlas.alignment import LEAST_OVERLAP, match
from scribe_dist.atlas.files import described_genes
from scribe_dist.atlas.intake import DROPPED
from scribe_dist.atlas.source import Source
from scribe_dist.atlas.view import View
from scribe_dist.engine.population import Population
from scribe_dist.engine.rounds import Rounds
from scribe_dist.errors import InputError
from scribe_dist.models.nb import fixed
from scribe_dist.models.poisson import prediction
from scribe_dist.models.poisson.factors import Prior
from scribe_dist.results.result import Result
from scribe_dist.results.variables import described, in_order, table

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
class _FitTransformOptions(Options):
    PRIORS = frozenset[str]()
    WITHOUT = frozenset({"variable_capture", "priors", "seed"})
    FITS_POOLED_GENE = False

    @property
    def uses_scale(self) -> bool:
        return False  # the result's own stands


@dataclass(frozen=True, kw_only=True)
class _ProgramsTransformOptions(_FitTransformOptions, CovariateOptions):
    pass


class _Overlap(NamedTuple):
    genes: xr.Dataset
    """Those of the result that were fitted."""
    view: View
    measured_pg: np.ndarray
    weight_g: np.ndarray
    """Each one's share of the fitted counts."""
    matched_by: str

    @classmethod
    def of(
        cls, genes: xr.Dataset, weight_g: np.ndarray, census: Census, options: Options
    ) -> "_Overlap":
        var, labels = census.atlas.var, [name for name in ("gene_id", "symbol") if name in genes]
        frame = pd.DataFrame({name: genes[name].values for name in labels}, genes.indexes["gene"])
        place_g, key = match(described_genes(frame, np.full(len(frame), "", object)), var)
        is_listed_g, is_used_g = place_g >= 0, census.gene_exclusions == ""
        is_matched_g = is_listed_g & is_used_g
        if is_matched_g.sum() < LEAST_OVERLAP * min(census.chosen_g.sum(), len(frame)):
            raise InputError(
                f"Only {is_matched_g.sum():,} genes of {census.atlas.name} are among the "
                f"{len(frame):,} that were fitted. Its genes begin with {list(var.index[:2])}, and "
                f"the result's with {list(frame.index[:2])}. Give them one kind of identifier."
            )
        own_pg = census.population.statistics.coverage.measured_pg
        measured_pg = np.full((len(own_pg), len(frame)), options.missing_genes == ZERO)
        measured_pg[:, place_g[is_listed_g]] = (own_pg & is_used_g)[:, is_listed_g]
        view = View(len(frame), np.where(is_matched_g, place_g, DROPPED))
        return cls(genes, view, measured_pg, weight_g, key)

    def population(self, census: Census) -> Population:
        return replace(census.population, view=self.view)

    def result(self, census: Census, columns: dict[str, Any], attrs: dict[str, Any]) -> Transformed:
        is_measured_g = self.measured_pg.any(axis=0)
        reason_g = np.where(is_measured_g, "", UNMEASURED).astype(object)
        overlap = {
            "n_genes": int(is_measured_g.sum()),
            "n_fitted_genes": len(is_measured_g),
            "share_of_fitted_counts": float(self.weight_g @ is_measured_g / self.weight_g.sum()),
            "matched_by": self.matched_by,
        }
        genes = table("gene", self.genes.indexes["gene"], {"excluded": reason_g})
        return Transformed(genes, census.cells(columns), attrs | {"overlap": overlap})


def transform_by_fit(fit: Result, source: Source, given: Mapping[str, Any]) -> Transformed:
    options, scale = _FitTransformOptions.parse(given), _scale_of(fit.attrs)
    if scale.total_mrna is None:
        raise InputError(
            "This fit has no capture to infer: it was made with variable_capture=False."
        )
    genes = fit.genes.isel(gene=fit.genes["total_counts"].values > 0)
    variables = {
        str(name): each.values
        for name, each in genes.items()
        if str(name).startswith(("mu", "phi"))
    }
    with surveyed(source, options, _no_sample) as (job, census, progress):
        # The anchors of all genes, reported or not, add up to a cell's mRNA.
        overlap = _Overlap.of(genes, genes["anchor"].values / scale.total_mrna, census, options)
        share_p = np.minimum(overlap.measured_pg @ overlap.weight_g, 1)
        n_fitted = int((fit.cells["excluded"] == "").sum())
        shared = fixed.FixedGenes(variables, scale, n_fitted, overlap.measured_pg, share_p)
        parts = Rounds(job, progress).over_cells(
            fixed.cell_variables, shared, overlap.population(census), "cells"
        )
        result = overlap.result(census, {}, census.attrs(options) | _scale_attrs(fit))
        cells = result._completed(census.pieces(parts, scale.units), None, False).cells
    cells["excluded"].values[cells["matched_counts"].values == 0] = "no fitted genes"
    is_saturated_n = cells["capture_lower"].values == 1
    if objection := scale.objection_to(is_saturated_n[cells["excluded"].values == ""]):
        raise InputError(objection)
    result.cells = in_order(
        cells.assign(described("cell", {"saturated": census.saturated(is_saturated_n)}, ""))
    )
    if options.out is not None:
        result.save(options.out, options.overwrite)
    return result


def transform_by_programs(
    result: Result, programs: xr.Dataset, source: Source, given: Mapping[str, Any]
) -> Transformed:
    fitted = result.attrs.get("options", {})
    earlier = {name: fitted.get(name) for name in ("exposure", "dataset_key")}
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
    genes = result.genes.isel(gene=np.nansum(result.genes["rate"].values, axis=0) > 0)
    with surveyed(source, options, _no_sample) as (job, census, progress):
        overlap = _Overlap.of(
            genes, programs["share"].values @ genes["rate"].values, census, options
        )
        scale = census.scale
        if "total_mrna" in result.attrs:
            scale = _scale_of(result.attrs | {"units": result.attrs["scale_units"]})
        known = covariates(census, options, scale)
        reach_lg = (
            overlap.measured_pg[known.panel_l]
            * _multipliers(genes, known.datasets, census)[known.dataset_l]
        )
        population = overlap.population(census)
        population = replace(population, given=population.given | known.given)
        shared = _fixed_programs(genes, programs, result.attrs, reach_lg.T)
        parts = Rounds(job, progress).over_cells(
            prediction.cell_variables, shared, population, "cells"
        )
        units = intensity_units(options.exposure_name, scale.units)
        found = overlap.result(
            census, known.columns, census.attrs(options) | _scale_attrs(result) | {"units": units}
        )
        found.cells = found.cells.assign_coords(program=programs["program"].values)
        return found._completed(census.pieces(parts, units), options.out, options.overwrite)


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


def _no_sample(n_cells: int, nonzeros: int) -> float:
    return 0


def _scale_attrs(result: Result) -> dict[str, Any]:
    return {name: result.attrs[name] for name in SCALE_ATTRS if name in result.attrs}


def _scale_of(attrs: Mapping[str, Any]) -> Scale:
    return Scale(*(attrs[name] for name in SCALE_ATTRS))
