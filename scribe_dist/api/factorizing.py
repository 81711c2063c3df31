"""The entry point `factorize`."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.choosing import as_list
from scribe_dist.api.census import surveyed
from scribe_dist.api.covariates import Covariates, cell_table, covariates, intensity_units
from scribe_dist.api.factor_options import FactorOptions
from scribe_dist.api.programs import Programs
from scribe_dist.api.record import Census, history_of, progress_of, warn_unless_converged
from scribe_dist.api.sweeping import Sweep, run_sweep, warmed
from scribe_dist.atlas.choice import Choice
from scribe_dist.atlas.intake import DROPPED
from scribe_dist.atlas.source import Source
from scribe_dist.atlas.view import View
from scribe_dist.engine.job import Job
from scribe_dist.engine.population import Population, Portion
from scribe_dist.engine.rounds import Outcome, Rounds, on_few_cells
from scribe_dist.engine.scan import as_population
from scribe_dist.errors import InputError
from scribe_dist.models.poisson.genes import Layout
from scribe_dist.models.poisson.model import Factorization, Guess
from scribe_dist.models.poisson.prediction import cell_variables
from scribe_dist.models.poisson.start import guesses
from scribe_dist.results.variables import table

SAMPLE_CELLS, SAMPLE_NONZEROS, LEAST_CELLS_PER_PROGRAM = 2**15, 2**24, 250
GROWTH = 8
"""From one of the larger samples to the next, and to the atlas."""


def factorize(source: Source, n_programs: Any = None, **options: Any) -> Programs:
    """Find gene programs by Poisson factorization.

    Parameters
    ----------
    source
        Raw UMI counts, as for `fit_zarr`.
    n_programs : int or list of int
        The number of programs, up to 200. Of a list, the one that best predicts held-out UMIs.
    restarts : int, default 1
        Runs from different starts. With several, the result is their consensus, and each program
        gets a stability.
    exposure : "library_size", "capture", obs column or array, optional
        What multiplies a cell's expected counts; 1 by default. "capture" is library size over a
        cell's total mRNA, which puts intensities in molecules.
    dataset_key : str, optional
        The obs column of datasets, each of which gets a multiplier for each gene. With several
        files it may be "file".
    priors : dict, optional
        `"theta"` and `"beta"`: (shape, rate) of the Gamma priors on the cells' and the genes'
        factors. A shape alone lets the rate vary by cell or gene, as the defaults 0.5 and 1 do.
        `"multiplier"`: the shape of the multipliers' prior, whose mean is 1; 4 by default.
        `"organism"` and `"eta_capture"`: as for `fit_zarr`.
    genes : mask or list of names, optional
        The genes to factorize. Library sizes stay those of all the genes.
    tolerance : float, optional
        Stop when a pass gains less than this, in nats per count. By default from 3e-5 for a small
        sample to 1e-3 for an atlas, whose programs have by then settled on samples.
    max_passes : int, default 300
        Stop after so many passes over all the cells, converged or not.
    out : path, optional
        Where to save the result. The cells' tables then stream to it, and stay out of memory.
    layer, cells, missing_genes, measured, storage_options, min_counts, client, overwrite, progress
        As for `fit_zarr`.
    seed : int, default 0
        Chooses the starts, the samples and the held-out UMIs.

    Raises
    ------
    InputError
        For anything that the caller can mend.
    """
    if n_programs is None:
        raise InputError("Say how many programs to find: n_programs=20, or [10, 20, 40] to choose.")
    sizes = as_list(n_programs) if pd.api.types.is_list_like(n_programs) else n_programs
    chosen = FactorOptions.parse({"n_programs": sizes, **options})
    sampling = partial(_sample_share, chosen.sizes[-1])
    with surveyed(source, chosen, sampling) as (job, census, progress):
        design, rounds = _Design(job, census, chosen), Rounds(job, progress)
        model = Factorization(design.view.n_genes, chosen.max_passes, chosen.tolerance)
        atlas = first = design.population(design.view)
        if chosen.is_sweep:
            first = design.population(design.view._replace(split_seed=chosen.seed))
        starts, samples, sweep = design.guesses(first), design.samples(first), None
        starts = warmed(rounds, model, [*samples, first][0], starts)
        if chosen.is_sweep:
            sweep = run_sweep(rounds, model, first, samples, starts, chosen.sizes)
            starts, samples = [sweep.consensus], []
        program_k = np.arange(starts[0].evidence.counts_gk.shape[1])
        cells = cell_table(census, design.covariates, rounds, atlas, program_k)
        outcome = rounds.fit(model, atlas, samples, starts[0])
        result = _result(census, design, cells, outcome, sweep, chosen)
        parts = rounds.over_cells(cell_variables, outcome.conclusion.shared, atlas, "cells")
        result._completed(census.pieces(parts, result.attrs["units"]), chosen.out, chosen.overwrite)
    warn_unless_converged(outcome)
    return result


def _sample_share(n_programs: int, n_cells: int, nonzeros: int) -> float:
    wanted = min(SAMPLE_CELLS, SAMPLE_NONZEROS * n_cells / max(nonzeros, 1))
    return min(max(wanted, LEAST_CELLS_PER_PROGRAM * n_programs) / n_cells, 1)


class _Design:
    """The cells and genes as the model meets them."""

    def __init__(self, job: Job, census: Census, options: FactorOptions) -> None:
        self._job, self._census, self._options = job, census, options
        statistics, reason_g = census.population.statistics, census.gene_exclusions
        self.covariates: Covariates = covariates(census, options, statistics, census.scale)
        counted_g = statistics.total_counts_g > 0
        sizes = {"cells": statistics.n_cells, "genes with counts": counted_g[reason_g == ""].sum()}
        for what, size in sizes.items():
            if size < options.sizes[-1]:
                raise InputError(
                    f"n_programs={options.sizes[-1]} is more than the {size:,} {what}."
                )
        # Taking genes out means packing the blocks again, which those with no counts are not worth.
        self.has_place_g = (reason_g == "") | (not counted_g[reason_g != ""].any())
        place_g = np.where(self.has_place_g, np.cumsum(self.has_place_g) - 1, DROPPED)
        self.view = View(int(self.has_place_g.sum()), place_g)
        measured_pg = statistics.coverage.measured_pg & (reason_g == "")
        measured_lg = measured_pg[:, self.has_place_g][self.covariates.panel_l]
        self._layout = Layout(measured_lg.T, self.covariates.dataset_l)

    def population(self, view: View) -> Population:
        whole = self._census.population
        return replace(whole, given=whole.given | self.covariates.given, view=view)

    def guesses(self, atlas: Population) -> list[Guess]:
        sample, options = self._census.sample, self._options
        runs = list(product(options.sizes, range(options.restarts)))
        everything = Choice(np.ones(len(sample.cells), bool), atlas.choice.width)
        portion = Portion("start", everything, sample.given(atlas), atlas.view)
        guess = partial(guesses, self._layout, options.factor_priors, runs, options.seed)
        return on_few_cells(self._job, guess, sample.blocks, portion)

    def samples(self, atlas: Population) -> list[Population]:
        """The survey's own, unless it is much of the atlas; then larger ones, where they lie."""
        sample, found = self._census.sample, list[Population]()
        draw_n, share = np.random.default_rng([self._options.seed, 1]).random(atlas.n_cells), 1.0
        while (share := share / GROWTH) * atlas.n_cells >= 2 * len(sample.cells):
            found.insert(0, atlas.subset(draw_n < share))
        if 3 * len(sample.cells) <= atlas.n_cells:
            found.insert(0, as_population(self._job, sample, atlas))
        sample.blocks.clear()  # the workers have them now
        return found


def _result(
    census: Census,
    design: _Design,
    cells: xr.Dataset,
    outcome: Outcome,
    sweep: Sweep | None,
    options: FactorOptions,
) -> Programs:
    found, of_programs, settled = outcome.conclusion
    datasets, prior = design.covariates.datasets, settled.programs.prior
    columns: dict[str, Any] = {"total_counts": census.population.statistics.total_counts_g}
    for name, values in found.items():
        if name != "multiplier" or datasets is not None:
            spread = np.full((len(values), len(design.has_place_g)), np.nan, values.dtype)
            spread[:, design.has_place_g] = values
            columns[name] = xr.Variable(
                ("dataset" if name == "multiplier" else "program", "gene"), spread
            )
    programs = {
        "share": of_programs["share"],
        "scale": settled.programs.mean_gk.sum(axis=0, dtype=float),
    }
    if sweep and options.restarts > 1:
        programs["stability"] = sweep.stability(found["program_counts"].T)
    labels = pd.RangeIndex(len(programs["share"]))
    genes = census.genes(columns).assign_coords(program=labels.to_numpy())
    if datasets is not None:
        genes = genes.assign_coords(dataset=datasets.to_numpy(object))
    if sweep and not sweep.has_converged:
        census.notes.append("Not every run of the sweep converged, so its scores may be too low.")
    attrs = census.attrs(options) | progress_of(outcome)
    attrs |= {
        "scale_units": census.scale.units,
        "n_programs": len(labels),
        "units": intensity_units(options.exposure_name, census.scale.units),
        "theta_prior": [float(prior.shape), float(prior.rate), bool(prior.varies)],
    }
    return Programs(
        genes,
        cells,
        attrs,
        table("program", labels, programs),
        history_of(outcome),
        sweep and sweep.table,
    )
