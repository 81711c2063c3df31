"""The entry point `fit_zarr`."""

import warnings
from typing import Any

import pandas as pd

from scribe_dist.anchors.scale import RELATIVE, mean_anchors
from scribe_dist.anchors.total import GET_MOLECULES
from scribe_dist.api.census import surveyed
from scribe_dist.api.options import FitOptions
from scribe_dist.api.record import Census
from scribe_dist.atlas.source import Source
from scribe_dist.engine.rounds import Outcome, run_rounds
from scribe_dist.engine.scan import as_population
from scribe_dist.errors import InputError
from scribe_dist.models.nb.model import NegativeBinomial
from scribe_dist.results.result import Fit
from scribe_dist.results.variables import table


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
    with surveyed(source, chosen, fitting=True) as (job, census, progress):
        model = _model(census, chosen)
        sample = None
        if census.sample.blocks:
            sample = as_population(job, census.sample, census.population)
            census.sample.blocks.clear()  # the workers have them now
        outcome = run_rounds(job, model, census.population, sample, progress)
        job.finish()
        result = _result(census, outcome, chosen)
        if chosen.out is not None:
            result.save(chosen.out, chosen.overwrite)
    if not outcome.converged:
        message = f"The fit did not converge in {outcome.passes} passes; see its history."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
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
    saturated_n = scale.saturated(statistics)
    if saturated_n.any():
        census.notes.append(
            f"Cells with more counts than total_mrna are held at a capture of 1 and flagged as "
            f"saturated: {saturated_n.sum():,} of them."
        )
    rounds = pd.DataFrame(outcome.history)
    history = {name: rounds[name].to_numpy() for name in rounds}
    progress = {"converged": outcome.converged, "passes": outcome.passes}
    return Fit(
        census.genes(
            outcome.genes | {"anchor": anchor_g, "total_counts": statistics.total_counts_g}
        ),
        census.cells(outcome.cells | {"saturated": saturated_n}),
        census.attrs(options) | outcome.attrs | progress,
        table("round", rounds.index + 1, history, scale.units),
    )
