"""An atlas from any of the anchored count models."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.special import expit

from scribe_dist.anchors.organism import ORGANISMS
from scribe_dist.errors import InputError, check_choice, check_number
from scribe_dist.prior_options import PriorOptions
from scribe_dist.simulation.counts import draw_counts
from scribe_dist.simulation.store import checked, names, write

MARKER_SHARE, GAINING_SHARE = 0.05, 0.02
SHAPES = {"phi": (1e-9, 1e9), "gate": (0, 0.999), "omega": (0, 1e3)}
"""What can be planted, and within what limits."""
LEAST_OMEGA, BALANCING_STEPS = 1e-6, 20


def simulate(
    path: str | os.PathLike[str],
    n_cells: int = 5_000,
    n_genes: int = 2_000,
    *,
    organism: str = "human",
    capture: float = 0.02,
    n_types: int = 1,
    n_datasets: int = 1,
    capture_scaling_prior: str = "none",
    zero_inflation: bool = False,
    overdispersion: str = "none",
    parameterization: str = "mean_odds",
    priors: Mapping[str, str] | None = None,
    planted: Mapping[str, Any] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Draw counts from the model that `fit_zarr`'s options of the same names fit.

    `capture` is the median capture probability. Each of `n_types` has its own markers, and the
    cells are sorted by `obs["cell_type"]`. Each of `n_datasets` has its own depth and means, and
    `obs["dataset"]` is in no order. `planted` sets `"phi"`, `"gate"` or `"omega"` outright, to a
    number or to one for each gene.

    The truth is in `obs["true_capture"]`; in `var` as `true_mu` (averaged over the types),
    `true_phi`, `true_gate` and `true_omega`; in `varm` as `true_mu` (by type) and `true_mu_dataset`
    (by type and dataset); and in `uns["true_total_mrna"]` (by dataset). Returns the store's path.
    """
    check_choice("organism", organism, ORGANISMS)
    check_number("capture", capture, 1e-6, 0.9)
    sizes = {"n_cells": n_cells, "n_genes": n_genes, "n_types": n_types, "n_datasets": n_datasets}
    target = checked(path, seed, overwrite, **sizes)
    laws = PriorOptions(
        priors or {},
        zero_inflation,
        overdispersion,
        n_datasets > 1,
        capture_scaling_prior,
        parameterization,
    )

    rng, more = np.random.default_rng(seed), np.random.default_rng([seed, 2])
    total_mrna = ORGANISMS[organism].total_mrna
    mu_tg = np.exp(rng.normal(0, 1.8, n_genes)) * np.ones((n_types, 1))
    shapes = _shapes(rng, more, laws, n_genes) | _planted(planted or {}, n_genes)
    odds_n = capture / (1 - capture) * np.exp(rng.normal(0, 0.5, n_cells))
    if laws.canonical:
        mu_tg /= shapes["phi"]
    if n_types > 1:
        is_marker_tg = rng.random(mu_tg.shape) < MARKER_SHARE
        mu_tg *= np.exp(is_marker_tg * rng.normal(1.5, 1.0, mu_tg.shape))
    type_n = np.sort(rng.choice(n_types, n_cells, p=rng.dirichlet(np.full(n_types, 3.0))))
    dataset_n = more.integers(n_datasets, size=n_cells)
    if n_datasets > 1:
        odds_n *= np.exp(more.normal(0, 0.5, n_datasets))[dataset_n]
    capture_n, open_g = odds_n / (1 + odds_n), 1 - shapes.get("gate", np.zeros(n_genes))
    mu_tdg = _by_dataset(more, laws, mu_tg, open_g, n_datasets)
    scale_t1 = total_mrna / stats.gmean((mu_tdg * open_g).sum(axis=2), axis=1)[:, None]
    mu_tg, mu_tdg = mu_tg * scale_t1, mu_tdg * scale_t1[:, :, None]

    obs = {"true_capture": capture_n, "cell_type": _labels("type", type_n, n_types)}
    var = {"mu": np.bincount(type_n, minlength=n_types) @ mu_tg / n_cells, **shapes}
    truth = anndata.AnnData(
        obs=pd.DataFrame(obs, names("cell", n_cells)),
        var=pd.DataFrame(var, names("gene", n_genes)).add_prefix("true_"),
        varm={"true_mu": mu_tg.T},
        uns={"organism": organism, "total_mrna": total_mrna},
    )
    if n_datasets > 1:
        truth.obs["dataset"] = _labels("dataset", dataset_n, n_datasets)
        truth.varm["true_mu_dataset"] = mu_tdg.transpose(2, 0, 1)
        truth.uns["true_total_mrna"] = stats.gmean(mu_tdg @ open_g, axis=0)
    stratum_n, mu_sg = type_n * n_datasets + dataset_n, mu_tdg.reshape(-1, n_genes)
    shapes_3g = np.array([shapes.get(name, np.zeros(n_genes)) for name in SHAPES])
    shapes_3g[2] *= shapes_3g[2] >= LEAST_OMEGA  # below it lnΓ cancels, and no count could tell

    def draw(stream: np.random.Generator, rows: slice) -> sparse.csr_array:
        parts = draw_counts(stream, mu_sg, shapes_3g, stratum_n[rows], capture_n[rows])
        return sparse.csr_array(parts, shape=(len(stratum_n[rows]), n_genes))

    return write(target, truth, draw, seed, overwrite, progress)


def _deviations(
    rng: np.random.Generator, family: str, scale: float, shape: tuple[int, ...], limit: float
) -> np.ndarray:
    """With a local scale for each of the last axis. A horseshoe's τ is a fifth of `scale`."""
    local: Any = scale * (family != "shared")
    if family == "horseshoe":
        local = 1 / np.hypot(5 / (scale * rng.standard_cauchy(shape[-1])), 1 / 2)
    if family == "neg":
        local = np.sqrt(rng.exponential(1 / rng.gamma(1, 1, shape[-1])))
    return (local * rng.normal(size=shape)).clip(-limit, limit)


def _shapes(
    rng: np.random.Generator, more: np.random.Generator, laws: PriorOptions, n_genes: int
) -> dict[str, np.ndarray]:
    shapes = {"phi": np.exp(-1.3 + _deviations(rng, laws.odds_ratio, 1, (n_genes,), 7))}
    if laws.gate:
        shapes["gate"] = expit(-3 + _deviations(more, laws.gate, 1, (n_genes,), 5))
    if laws.omega:
        shapes["omega"] = np.exp(-2 + _deviations(more, laws.omega, 1, (n_genes,), 5))
    return shapes


def _planted(planted: Mapping[str, Any], n_genes: int) -> dict[str, np.ndarray]:
    for name, values in planted.items():
        check_choice("key of planted", name, SHAPES)
        if np.shape(values) not in [(), (n_genes,)]:
            raise InputError(f'planted["{name}"] must be a number, or one for each of the genes.')
        for value in np.unique(values).tolist():
            check_number(f'Each of planted["{name}"]', value, *SHAPES[name])
    return {name: np.full(n_genes, values, float) for name, values in planted.items()}


def _by_dataset(
    rng: np.random.Generator,
    laws: PriorOptions,
    mu_tg: np.ndarray,
    open_g: np.ndarray,
    n_datasets: int,
) -> np.ndarray:
    mu_tdg = np.repeat(mu_tg[:, None], n_datasets, axis=1)
    if laws.mean_expression:
        deviation_tdg = _deviations(rng, laws.mean_expression, 0.2, mu_tdg.shape, 3)
        mu_tdg, variance_g = mu_tdg * np.exp(deviation_tdg), np.mean(deviation_tdg**2, axis=(0, 1))
        # Conditioned on equal totals, which the model asserts: the abundant, variable genes yield.
        for _ in range(BALANCING_STEPS):
            total_td1 = (mu_tdg @ open_g)[:, :, None]
            share_tdg, excess_td1 = (
                mu_tdg * open_g / total_td1,
                np.log(total_td1 / (mu_tg @ open_g)[:, None, None]),
            )
            step_tdg = excess_td1 * share_tdg * variance_g / (share_tdg**2 @ variance_g)[:, :, None]
            mu_tdg *= np.exp(-step_tdg / np.abs(step_tdg).max(axis=2, keepdims=True).clip(1))
    if laws.capture_scaling:
        # A larger total is in a few genes: one that raised them all alike would be capture.
        log_ratio_d = _deviations(rng, laws.capture_scaling, 0.3, (n_datasets,), 0.7)
        gains_g = rng.permutation(len(open_g)) < GAINING_SHARE * len(open_g)
        share_td = mu_tdg @ (open_g * gains_g) / (mu_tdg @ open_g)
        mu_tdg *= 1 + gains_g * (np.expm1(log_ratio_d - log_ratio_d.min()) / share_td)[:, :, None]
    return mu_tdg


def _labels(prefix: str, code_n: np.ndarray, n_levels: int) -> pd.Categorical:
    return pd.Categorical.from_codes(code_n, [f"{prefix}{level}" for level in range(n_levels)])
