"""What fitted programs say of cells: their reported variables, and their held-out counts."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import digamma, gammaln

from scribe_dist.models.contract import Arrays, Cells
from scribe_dist.models.poisson import curvature
from scribe_dist.models.poisson.cells import Allocator, Programs, Rates
from scribe_dist.models.poisson.factors import Prior
from scribe_dist.models.together import of_member

BASELINE_SHARE = 0.001


class Settled(NamedTuple):
    programs: Programs
    counts_gk: np.ndarray | None = None
    own: str = ""
    """Which of a cell's own values these programs were fitted to."""
    order_k: np.ndarray | None = None
    """Where each program is among those values."""

    def counts_nk(self, cells: Cells, own: Arrays | None) -> np.ndarray:
        return own[self.own][:, self.order_k] if own else Allocator(self.programs, cells).settled()


def fixed_programs(
    beta_gk: np.ndarray,
    shape_gk: np.ndarray | None,
    reach_gl: np.ndarray,
    usage_k: np.ndarray,
    prior: Prior,
) -> Settled:
    """From a result. Without the posterior's shapes, β is exact."""
    gap_gk = 1 if shape_gk is None else np.exp(digamma(shape_gk)) / shape_gk
    programs = Programs(beta_gk, beta_gk * gap_gk, reach_gl, usage_k, prior)
    return Settled(jax.tree.map(lambda each: np.asarray(each, np.float32, order="C"), programs))


def cell_variables(settled: Settled, cells: Cells, own: Arrays | None) -> Arrays:
    """The intervals take the programs as known."""
    programs, given = settled.programs, (cells.given["exposure"], cells.given["stratum"])
    is_measured_g = programs.reach_gl.any(axis=1, keepdims=True)
    genes_m, sketch_mk = curvature.gene_sketch(programs.mean_gk * is_measured_g)
    shared = programs.rates, programs.mean_gk.sum(axis=0), sketch_mk, programs.reach_gl[genes_m].T
    counts_nk = settled.counts_nk(cells, own)
    variables, weights_nk = cells.map(_with_intervals, shared, counts_nk, *given)[0]
    log_n = _log_probability(cells, programs, programs.mean_gk, weights_nk)
    log_ways_n = gammaln(cells.library_size_n + 1.0) - cells.log_factorials_n()
    variables["log_likelihood"] = log_n + log_ways_n
    for values in variables.values():
        values[cells.library_size_n == 0] = np.nan
    return variables


def held_out_sums(runs: list[Settled], cells: Cells, own: Arrays | None) -> Arrays:
    """Each run's sum of log(q / baseline) over the held-out UMIs; see docs/programs.md."""
    test = cells.held_out()
    gains = [_gain(each, cells, of_member(own, run), test) for run, each in enumerate(runs)]
    return {"gain_r": np.array(gains), "umis": test.library_size_n.sum()}


def _gain(settled: Settled, cells: Cells, own: Arrays, test: Cells) -> float:
    assert settled.counts_gk is not None
    programs, stratum_n = settled.programs, cells.given["stratum"]
    inputs = settled.counts_nk(cells, own), cells.given["exposure"], stratum_n
    weights_nk = cells.map(_normalized, programs.rates, *inputs)[0]
    baseline_g = settled.counts_gk.sum(axis=1) + 0.5
    # Over the baseline, its own part in q is one more program that is the same in every gene.
    table_gk = np.column_stack([programs.mean_gk / baseline_g[:, None], np.ones(len(baseline_g))])
    even_n = 1 / (baseline_g @ programs.reach_gl)[stratum_n]
    weights_nk = np.column_stack([(1 - BASELINE_SHARE) * weights_nk, BASELINE_SHARE * even_n])
    weights_nk *= (baseline_g @ (programs.reach_gl > 0))[stratum_n, None]
    return _log_probability(test, programs, table_gk, weights_nk).sum()


def _log_probability(
    cells: Cells, programs: Programs, table_gk: np.ndarray, weights_nk: np.ndarray
) -> np.ndarray:
    """Each cell's Σ count × log(multiplier × weights @ table)."""
    log_n = cells.quotients(table_gk)(weights_nk, logs=True).log_n
    log_gl = np.log(np.where(programs.reach_gl > 0, programs.reach_gl, 1))
    if log_gl.any():
        log_n += cells.gather(np.pad(log_gl, [(0, 0), (0, 7)]), cells.given["stratum"], 8)[:, 0]
    return log_n


def _normalized(rates: Rates, counts_nk: Array, exposure_n: Array, stratum_n: Array) -> tuple:
    """θ over the counts that it yields, so that a cell's rates sum to 1."""
    theta_nk = rates.posterior(counts_nk, exposure_n, stratum_n).mean_nk
    return theta_nk / (theta_nk * rates.exposure_lk[stratum_n]).sum(axis=1, keepdims=True), None


def _with_intervals(shared: tuple, counts_nk: Array, *given: Array) -> tuple:
    rates, total_k, sketch_mk, reach_lm = shared
    intensity_nk = rates.posterior(counts_nk, *given).mean_nk * total_k
    covariance_kkn = curvature.log_covariance(
        counts_nk, sketch_mk, rates.prior.shape, reach_lm[given[1]]
    )
    variables = {
        **curvature.with_interval("intensity", intensity_nk, covariance_kkn),
        **curvature.shares_with_interval("proportion", intensity_nk, covariance_kkn),
    }
    return (variables, _normalized(rates, counts_nk, *given)[0]), None
