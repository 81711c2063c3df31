"""The entry point `fit_zarr`, and its result."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from scribe_dist.anchors.scale import RELATIVE
from scribe_dist.anchors.total import GET_MOLECULES
from scribe_dist.api.census import surveyed
from scribe_dist.api.fit_options import FitOptions
from scribe_dist.api.fit_tables import OF_PHI, fit_tables
from scribe_dist.api.fit_transforming import transform_by_fit
from scribe_dist.api.record import Census, history_of, progress_of, warn_unless_converged
from scribe_dist.api.sampling import sample
from scribe_dist.api.strata import Strata
from scribe_dist.api.transforming import Transformed
from scribe_dist.atlas.source import Source
from scribe_dist.engine.job import Job
from scribe_dist.engine.population import Population
from scribe_dist.engine.rounds import Outcome, Rounds
from scribe_dist.engine.scan import as_population, sample_share
from scribe_dist.engine.strata import stratified
from scribe_dist.errors import InputError
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.model import NegativeBinomial
from scribe_dist.progress import Progress
from scribe_dist.results.result import Result

LEAST_SAMPLED_CELLS, MOST_SAMPLED_MEANS = 20, 1_000_000
"""With more means, a sample's global steps cost more than the pass that they save."""


@dataclass(repr=False, eq=False)
class Fit(Result):
    """The posterior: each parameter's median, with `NAME_lower` and `NAME_upper` at 95%."""

    history: xr.Dataset
    dependence: xr.Dataset
    """How the parameters covary, which `sample` needs."""
    groups: xr.Dataset | None = None
    datasets: xr.Dataset | None = None
    kind = "fit"

    def sample(
        self, n: int = 1000, *, genes: Any = None, cells: Any = None, seed: int = 0
    ) -> xr.DataTree:
        """`n` joint posterior draws, as a tree with a `posterior` group that ArviZ takes.

        `genes` and `cells` are masks or lists of names; with neither, all genes are drawn. A gene's
        `composition` is its share of one new cell's mRNA.
        """
        return sample(self, self.dependence, self.datasets, n, genes, cells, seed)

    def transform(self, source: Source, **options: Any) -> Transformed:
        """Infer new cells' capture, with the genes held as they were fitted.

        Genes are matched by identifier, in any order, and those that `source` lacks count as
        unmeasured. The options are those of `fit_zarr` that say what to read and where to work,
        and `group_key` and `dataset_key`, which are by default the fit's.
        """
        return transform_by_fit(self, self.dependence, self.datasets, source, options)

    def _facts(self) -> dict[str, str]:
        options, priors = self.attrs["options"], self.attrs["options"]["priors"]
        families = {
            "phi": priors["odds_ratio"],
            "gate": priors["zero_inflation"],
            "omega": priors["overdispersion"],
            "dataset means": priors["mean_expression"],
            "capture scaling": options["capture_scaling_prior"],
        }
        model = [
            "zero-inflated " * options["zero_inflation"]
            + "beta " * (options["overdispersion"] == "bnb")
            + "negative binomial",
            "variable capture" if options["variable_capture"] else "no capture",
            *(
                f"{family} {name}"
                for name, family in families.items()
                if family not in (None, "none")
            ),
            *["canonical"] * (options["parameterization"] == "canonical"),
            *["mean anchor"] * options["expression_anchor"],
        ]
        facts = {"status": self._status(), "model": ", ".join(model)}
        if self.groups is not None:
            n_cells_k, keys = self.groups["n_cells"].values, " and ".join(options["group_key"])
            facts["groups"] = (
                f"{len(n_cells_k):,} by {keys}, of {n_cells_k.min():,} to {n_cells_k.max():,} cells"
            )
        if self.datasets is not None:
            facts["datasets"] = f"{self.datasets.sizes['dataset']:,} by {options['dataset_key']}"
            if options["capture_scaling_prior"] != "none":
                total_d = self.datasets["total_mrna"].values
                facts["datasets"] += (
                    f", with totals of {total_d.min():,.0f} to {total_d.max():,.0f}"
                )
        return facts | super()._facts() | self._scale_facts()


def fit_zarr(source: Source, **options: Any) -> Fit:
    """Infer each gene's expression and overdispersion, and each cell's capture.

    Parameters
    ----------
    source
        Raw UMI counts: a path or URL (Zarr, h5ad, h5mu or Cell Ranger's), an `AnnData`, or a list
        or glob of them.
    variable_capture : bool, default True
        Fit a capture probability per cell. Without it, `mu` is in counts per cell.
    priors : dict, optional
        `"organism"`: "human", "mouse", "yeast" or "ecoli"; read from the data by default.
        `"eta_capture"`: (log of the mRNA molecules per cell, its sd), in place of an organism's.
        `"odds_ratio"`, `"zero_inflation"`, `"overdispersion"` and `"mean_expression"`: the prior
        over genes of phi, the gate, omega and the datasets' means. Each is "gaussian", "horseshoe"
        or "neg": by default "horseshoe" for omega and else "gaussian". phi may also be "shared".
    group_key : str or list of str, optional
        The obs column or columns whose levels each get their own parameters, such as cell types.
    dataset_key : str, optional
        The obs column of datasets, or "file". Each gets its own means, tied to the others'.
    capture_scaling_prior : "none", "gaussian", "horseshoe" or "neg", default "none"
        Give each dataset its own total mRNA, with this prior.
    zero_inflation : bool, default False
        Let a count be 0 with a chance, `gate`, for each gene.
    overdispersion : "none" or "bnb", default "none"
        The beta negative binomial has heavier tails, and 1 + `omega` times the variance.
    parameterization : "mean_odds", "mean_prob" or "canonical", default "mean_odds"
        The first two are one model. The last learns its prior over genes on log r, not log mu.
    expression_anchor : bool, default False
        Centre each gene's prior on its mean count over the mean capture.
    expression_anchor_sigma : float, default 0.3
        That prior's sd, in log mu.
    layer : str, optional
        Where the counts are: "X", "raw", a layer's name or a path in the file. Found by default.
    cells : mask, list of names, or {obs column: allowed values}, optional
        The cells to fit. By default all but repeats, read-count assays and stray organisms.
    genes : mask or list of names, optional
        The genes to report. All of them inform capture.
    missing_genes : "auto", "zero" or "unmeasured", default "auto"
        What a gene is in a file that lacks it.
    measured : (obs column, mask), optional
        For one joined store: a DataFrame of datasets x genes that says what each dataset
        measured, or the key in `varm` of a DataFrame with a column per dataset.
    storage_options : dict, optional
        For URLs, such as {"anon": True}. They never reach a result or a log.
    min_counts : int, optional
        The least library size of a cell: by default 1, or the knee in raw droplets.
    client : Client or str, optional
        A Dask client, or a scheduler's address or .json file: by default the current client, else
        this machine.
    out : path, optional
        Where to save the result.
    overwrite : bool, default False
        Replace an earlier result at `out`.
    seed : int, default 0
        Chooses the cells of the early, sampled rounds.
    progress : bool, default True
        Show progress on standard error.

    Raises
    ------
    InputError
        For anything that the caller can mend.
    """
    chosen = FitOptions.parse(options)
    with surveyed(source, chosen, sample_share) as (job, census, progress):
        _check_scale(census, chosen)
        whole = census.population
        strata = Strata.of(census.atlas, chosen, whole.given["index"])
        whole = replace(whole, given=whole.given | {"stratum": strata.stratum_n})
        samples, whole = _samples(job, census, whole, progress), stratified(job, whole, progress)
        model = NegativeBinomial.for_atlas(chosen.design(strata), census.scale, whole.statistics)
        rounds = Rounds(job, progress)
        outcome = rounds.fit(model, whole, samples)
        result = _result(census, whole, strata, model.design, outcome, chosen)
        parts = rounds.over_cells(model.cell_variables, outcome.conclusion.shared, whole, "cells")
        result = result._completed(census.pieces(parts, census.scale.units), None, False)
        job.finish()
        if chosen.out is not None:
            result.save(chosen.out, chosen.overwrite)
    warn_unless_converged(outcome)
    return result


fit = fit_zarr


def _check_scale(census: Census, options: FitOptions) -> None:
    statistics, scale = census.population.statistics, census.scale
    if objection := scale.objection(statistics):
        raise InputError(objection)
    if options.expression_anchor and scale.units == RELATIVE:
        raise InputError(
            f"expression_anchor needs a cell's total mRNA, which is unknown: {scale.reason}. "
            f"{GET_MOLECULES}"
        )


def _samples(job: Job, census: Census, whole: Population, progress: Progress) -> list[Population]:
    """None unless it can give every stratum a start."""
    samples, stratum_n = [], whole.given["stratum"]
    if census.sample.blocks:
        n_cells_s = np.bincount(
            census.sample.given(whole)["stratum"], minlength=stratum_n.max() + 1
        )
        n_means = len(n_cells_s) * whole.choice.width
        if n_cells_s.min() >= LEAST_SAMPLED_CELLS and n_means <= MOST_SAMPLED_MEANS:
            samples.append(stratified(job, as_population(job, census.sample, whole), progress))
    census.sample.blocks.clear()  # the workers have them now
    return samples


def _result(
    census: Census,
    whole: Population,
    strata: Strata,
    design: Design,
    outcome: Outcome,
    options: FitOptions,
) -> Fit:
    saturated_n, found = (
        census.saturated(census.scale.saturated(whole.statistics)),
        outcome.conclusion,
    )
    of_phi = OF_PHI if strata.groups is None else ()
    return Fit(
        cells=census.cells({"saturated": saturated_n, **strata.labels_n}),
        attrs=census.attrs(options)
        | {name: float(found.attrs[name][0]) for name in of_phi}
        | progress_of(outcome),
        history=history_of(outcome),
        **fit_tables(census, whole.statistics, strata, design, found),
    )
