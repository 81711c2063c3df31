"""The entry point `fit_zarr`, and its result."""

from dataclasses import dataclass
from typing import Any

import xarray as xr

from scribe_dist.anchors.scale import RELATIVE, mean_anchors
from scribe_dist.anchors.total import GET_MOLECULES
from scribe_dist.api.census import surveyed
from scribe_dist.api.options import FitOptions
from scribe_dist.api.record import Census, history_of, progress_of, warn_unless_converged
from scribe_dist.api.transforming import Transformed, transform_by_fit
from scribe_dist.atlas.source import Source
from scribe_dist.engine.rounds import Outcome, Rounds
from scribe_dist.engine.scan import as_population, sample_share
from scribe_dist.errors import InputError
from scribe_dist.models.nb.model import NegativeBinomial
from scribe_dist.results.result import Result


@dataclass(repr=False, eq=False)
class Fit(Result):
    """The posterior: each parameter's median, with `NAME_lower` and `NAME_upper` at 95%."""

    history: xr.Dataset
    kind = "fit"

    def transform(self, source: Source, **options: Any) -> Transformed:
        """Infer new cells' capture, with the genes held as they were fitted.

        Genes are matched by identifier, in any order, and those that `source` lacks count as
        unmeasured. The options are those of `fit_zarr` that say what to read and where to work.
        """
        return transform_by_fit(self, source, options)

    def _facts(self) -> dict[str, str]:
        options = self.attrs["options"]
        model = [
            "negative binomial",
            "variable capture" if options["variable_capture"] else "no capture",
            f"{options['priors']['odds_ratio']} phi",
            *["mean anchor"] * options["expression_anchor"],
        ]
        facts = {"status": self._status(), "model": ", ".join(model)}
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
        `"odds_ratio"`: "gaussian" (the default) for a phi per gene, or "shared" for one phi.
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
        model = _model(census, chosen)
        samples = []
        if census.sample.blocks:
            samples.append(as_population(job, census.sample, census.population))
            census.sample.blocks.clear()  # the workers have them now
        rounds = Rounds(job, progress)
        outcome = rounds.fit(model, census.population, samples)
        result = _result(census, outcome, chosen)
        parts = rounds.over_cells(
            model.cell_variables, outcome.conclusion.shared, census.population, "cells"
        )
        result = result._completed(census.pieces(parts, census.scale.units), None, False)
        job.finish()
        if chosen.out is not None:
            result.save(chosen.out, chosen.overwrite)
    warn_unless_converged(outcome)
    return result


fit = fit_zarr


def _model(census: Census, options: FitOptions) -> NegativeBinomial:
    statistics, scale = census.population.statistics, census.scale
    if objection := scale.objection(statistics):
        raise InputError(objection)
    if options.expression_anchor and scale.units == RELATIVE:
        raise InputError(
            f"expression_anchor needs a cell's total mRNA, which is unknown: {scale.reason}. "
            f"{GET_MOLECULES}"
        )
    anchor_sigma = options.expression_anchor_sigma if options.expression_anchor else None
    return NegativeBinomial.for_atlas(
        statistics, scale, options.odds_ratio == "shared", anchor_sigma
    )


def _result(census: Census, outcome: Outcome, options: FitOptions) -> Fit:
    statistics, scale = census.population.statistics, census.scale
    anchor_g = mean_anchors(statistics, scale)[0]
    genes, attrs, _ = outcome.conclusion
    return Fit(
        census.genes(genes | {"anchor": anchor_g, "total_counts": statistics.total_counts_g}),
        census.cells({"saturated": census.saturated(scale.saturated(statistics))}),
        census.attrs(options) | attrs | progress_of(outcome),
        history_of(outcome),
    )
