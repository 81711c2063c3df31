"""Every variable of a result, with its units and meaning."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

SCALE = "the scale's units"
"""Stands for the result's own units, such as molecules per cell."""
ASSUMED_TOTAL = "It scales with the total mRNA assumed per cell."

VARIABLES = {
    "mu": (SCALE, f"Mean expression, per cell of total_mrna molecules. {ASSUMED_TOTAL}"),
    "mu_dataset": (SCALE, "Mean expression in one dataset, per cell of its own total_mrna."),
    "phi": (
        "1",
        "Odds r / mu; smaller is more overdispersed. In one cell type 1 / phi is the burst size, "
        "which scales with the total mRNA assumed; over mixed types it measures the mixture.",
    ),
    "r": ("1", "Negative binomial shape, phi * mu. It does not depend on the scale."),
    "p": ("1", "Negative binomial probability, 1 / (1 + phi)."),
    "gate": (
        "1",
        "The chance that a count is 0 whatever the gene's rate. mu is of the other cells.",
    ),
    "omega": ("1", "The beta negative binomial's variance over the negative binomial's, less 1."),
    "composition": (
        "1",
        "The gene's share of one new cell's mRNA; Dirichlet(r) under a shared phi.",
    ),
    "total_mrna": (SCALE, "The mRNA of a typical cell of the dataset."),
    "log_phi_mean": ("1", "The centre of the prior of log phi over genes."),
    "log_phi_sd": (
        "1",
        "The scale of that prior: the sd of a Gaussian, or the tau of a horseshoe.",
    ),
    "loading": ("1", "A parameter's posterior correlation with independent normal factors."),
    "dataset_loading": ("1", "The same of mu_dataset, whose last factor is its own."),
    "scale_sd": (
        "1",
        "The posterior sd of the log of the common scale, which is the first factor.",
    ),
    "rate_mean": (SCALE, "The mean of a cell's molecules over all genes, reported or not."),
    "rate_variance": ("1", "The variance of that total."),
    "anchor": (
        SCALE,
        "Mean count over mean capture. It comes from the same counts as the fit, so it is no "
        "further evidence.",
    ),
    "anchor_cv": ("1", "The anchor's coefficient of variation."),
    "total_counts": ("counts", "The gene's counts over the cells that are not excluded."),
    "n_cells": ("cells", "The number of cells in it; of a gene, those with a count."),
    "n_cells_measured": ("cells", "The number of counted cells in which the gene was measured."),
    "mean": ("counts per cell", "Mean count over the counted cells that measured the gene."),
    "variance": ("counts squared", "Sample variance of the count over those cells."),
    "capture": (
        "1",
        "Capture probability times the cell's size relative to total_mrna: counts cannot tell a "
        "large cell from a well-captured one.",
    ),
    "eta": ("1", "Minus the log of capture."),
    "capture_odds": ("1", "Molecules missed per molecule captured, exp(eta) - 1."),
    "library_size": ("counts", "The sum of the cell's mRNA counts in the matrix."),
    "pooled_counts": ("counts", "The cell's counts in genes that were cut from the matrix."),
    "matched_counts": ("counts", "The cell's counts in the genes that were fitted."),
    "n_genes": ("genes", "The number of genes with a count in the cell."),
    "saturated": ("1", "The cell has more counts than total_mrna, and its capture is held at 1."),
    "rate": ("1", "The gene's share of the program's counts: each program sums to 1."),
    "program_counts": ("counts", "The part of the gene's counts that the program accounts for."),
    "multiplier": ("1", "What the dataset multiplies the gene's rate by, in every program."),
    "intensity": (SCALE, "The program's expected count in the cell, per unit of exposure."),
    "proportion": ("1", "The program's share of the cell's intensity: the weight that LDA gives."),
    "log_likelihood": ("nats", "The log probability of the cell's counts, given their total."),
    "exposure": ("1", "What multiplies the cell's intensities to give its expected counts."),
    "group": ("1", "The cell's level of group_key."),
    "dataset": ("1", "The cell's level of dataset_key."),
    "share": ("1", "The program's share of all the counts."),
    "scale": ("1", "The sum of the program's fitted beta, which rate has been divided by."),
    "score": ("nats", "Held-out log likelihood per UMI over the mean profile's, over restarts."),
    "restart_score": ("nats", "The held-out score of each restart."),
    "stability": ("1", "Mean correlation of a program with its matches in the other restarts."),
    "gene_id": ("1", "The gene's identifier, without its version."),
    "symbol": ("1", "The gene's symbol."),
    "file": ("1", "The file that the cell came from."),
    "excluded": ("1", "Why it was left out; empty if it was not."),
    "elbo": (
        "nats",
        "Evidence lower bound, up to a constant; a sample's is scaled to the atlas.",
    ),
    "movement": ("1", "How far the fit moved in the round, in tolerances."),
    "n_workers": ("workers", "The number of workers that took part in the round."),
    "seconds": ("s", "The round's wall time."),
}


Columns = Mapping[str, np.ndarray | xr.Variable]


def table(dim: str, labels: pd.Index, columns: Columns, units: str = "") -> xr.Dataset:
    """A Dataset with every variable described. A plain array lies along `dim`."""
    values = labels.to_numpy(object if labels.dtype.kind == "O" else None)
    return in_order(xr.Dataset(described(dim, columns, units), coords={dim: values}))


def described(dim: str, columns: Columns, units: str) -> dict[str, xr.Variable]:
    return {
        name: xr.Variable(getattr(each, "dims", dim), each, _describe(name, units))
        for name, each in columns.items()
    }


def in_order(data: xr.Dataset) -> xr.Dataset:
    """The variables as `VARIABLES` lists them, each before its interval, and a user's own last."""
    known = [base + side for base in VARIABLES for side in ("", "_lower", "_upper")]
    names = [name for name in dict.fromkeys([*known, *data]) if name in data.data_vars]
    return data[names].assign_coords(data.coords)


def _describe(name: str, scale_units: str) -> dict[str, str]:
    base, _, side = name.rpartition("_")
    if side in ("lower", "upper"):
        units, description = VARIABLES[base][0], f"The {side} end of {base}'s central 95% interval."
    else:
        units, description = VARIABLES[name]
    return {"units": scale_units if units == SCALE else units, "description": description}
