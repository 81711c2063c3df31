"""The negative binomial log likelihood of any number of cells, from a summary of fixed size.

With s(x) = log(1 + x), a count u adds

    u log μ + Σ_{0<i<u} s(i / r) − u s(ν / φ) − μφ s(ν / φ) + u log ν − lnΓ(u + 1).

Each s is smooth in log i or log ν, so its sum over cells is a weighted sum over lattice nodes.
No term cancels as r grows. The last two terms hold no gene parameter, and are left to the caller.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.models.contract import Leaf
from scribe_dist.models.nb import rungs

LOG_PHI_REACH, LOG_PHI_STEP = 40.0, 1 / 256


class Rule(NamedTuple):
    """Gauss-Hermite quadrature under a standard normal."""

    points: np.ndarray
    weights: np.ndarray


FINE, COARSE = (Rule(x, w / w.sum()) for x, w in map(np.polynomial.hermite_e.hermegauss, (5, 2)))


class Gaussian(NamedTuple):
    """Each gene's posterior over (log μ, log φ), and the mean of any further coordinates."""

    mean_dg: Leaf
    covariance_22g: Leaf


class OnNodes(NamedTuple):
    """Weights on nodes, in float32 as the kernels summed them, with each gene's total exact."""

    rounded_jg: Leaf
    factor_g: Leaf

    @classmethod
    def of(cls, weights_jg: np.ndarray, total_g: np.ndarray) -> "OnNodes":
        rounded_jg = weights_jg.astype(np.float32, "C")
        return cls(rounded_jg, total_g / rounded_jg.sum(axis=0, dtype=float).clip(0.5))

    def wide(self) -> np.ndarray:
        return self.rounded_jg * self.factor_g


class Summary(NamedTuple):
    total_g: Leaf
    """Σ_c u_gc."""
    rungs: OnNodes
    """Σ_c Σ_{0<k<u_gc} B_i(log k): the count histogram, on the rungs' nodes."""
    counts: OnNodes
    """Σ_c u_gc B_j(log ν_c)."""
    cells_kj: Leaf
    share_kg: Leaf
    """With `cells`, the factors of Σ_c B_j(log ν_c) over the cells that measured each gene."""
    log_capture_j: Leaf


def factored(cells_pj: np.ndarray, measured_pg: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A summary's `cells` and `share`: by panel, or by node if there are fewer of those."""
    if len(cells_pj) <= cells_pj.shape[1]:
        spare = [(0, 2 ** (len(cells_pj) - 1).bit_length() - len(cells_pj)), (0, 0)]  # few shapes
        return np.pad(cells_pj, spare), np.pad(measured_pg.astype(float), spare)
    return np.eye(cells_pj.shape[1]), cells_pj.T @ measured_pg


def exposure_curves(cells_kj: Array, log_capture_j: Array) -> Array:
    """Σ_c φ s(ν_c / φ) and its first two derivatives, on a fine grid of log φ.

    All genes share these curves, so they look them up and take no logarithms of their own.
    """
    phi_p = jnp.exp(jnp.arange(-LOG_PHI_REACH, LOG_PHI_REACH, LOG_PHI_STEP))
    ratio_jp = jnp.exp(log_capture_j)[:, None] / phi_p
    share_jp = ratio_jp / (1 + ratio_jp)
    terms = jnp.stack([jnp.log1p(ratio_jp), -share_jp, -(share_jp**2)])
    return phi_p * jnp.cumsum(cells_kj @ terms, axis=0)


def expected_log_likelihood(
    q: Gaussian, summary: Summary, curves: Array, rule: Rule = FINE
) -> Array:
    """Each gene's terms, averaged over its posterior."""
    log_r_qg, log_phi_qg = _quadrature_points(q, rule)

    def softplus_sum(weights: OnNodes, log_node_j: Array, point_qg: Array) -> Array:
        inverse_qg = jnp.exp(-point_qg)

        def add_node(total_g: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            terms = zip(rule.weights, inverse_qg, strict=True)
            return total_g + node[0] * sum(w * jnp.log1p(node[1] * x) for w, x in terms), None

        nodes = weights.rounded_jg, jnp.exp(log_node_j)
        return weights.factor_g * jax.lax.scan(add_node, jnp.zeros_like(point_qg[0]), nodes)[0]

    return (
        summary.total_g * q.mean_dg[0]
        + softplus_sum(summary.rungs, _log_rung_i(summary), log_r_qg)
        - softplus_sum(summary.counts, summary.log_capture_j, log_phi_qg)
        - _expected_exposure(q, curves[:1], summary.share_kg, rule)[0]
    )


def expected_derivatives(q: Gaussian, summary: Summary, curves: Array) -> tuple[Array, Array]:
    """The gradient and the negative Hessian in (log μ, log φ), averaged over the posterior."""
    log_r_qg, log_phi_qg = _quadrature_points(q, FINE)
    rung_slope, rung_bend = _softplus_derivatives(summary.rungs, _log_rung_i(summary), log_r_qg)
    slope, bend = _softplus_derivatives(summary.counts, summary.log_capture_j, log_phi_qg)
    exposure, exposure_slope, exposure_bend = _expected_exposure(q, curves, summary.share_kg, FINE)
    gradient_2g = jnp.stack(
        [summary.total_g + rung_slope - exposure, rung_slope - slope - exposure_slope]
    )
    curvature_22g = [[exposure, exposure_slope], [exposure_slope, exposure_bend + bend]]
    return gradient_2g, jnp.array(curvature_22g) - rung_bend


def expected_terms(q: Gaussian, log_capture_j: Array) -> tuple[Array, Array]:
    """What a count adds at each node, less log ν, and what a cell does.

    They use the points of the genes' own objective, so both steps climb the same function.
    """
    log_phi_qg = _quadrature_points(q, FINE)[1]
    capture_j1, count_jg, cell_jg = jnp.exp(log_capture_j)[:, None], 0.0, 0.0
    for weight, log_phi_g in zip(FINE.weights, log_phi_qg, strict=True):
        shifted_g = jnp.exp(log_phi_g + q.covariance_22g[0, 1])
        count_jg -= weight * jnp.log1p(capture_j1 * jnp.exp(-log_phi_g))
        cell_jg -= weight * shifted_g * jnp.log1p(capture_j1 / shifted_g)
    return jnp.asarray(count_jg), cell_jg * _mean_mu(q)


def _log_rung_i(summary: Summary) -> Array:
    return jnp.log(rungs.NODES[: len(summary.rungs.rounded_jg)])


def _mean_mu(q: Gaussian) -> Array:
    return jnp.exp(q.mean_dg[0] + q.covariance_22g[0, 0] / 2)


def _quadrature_points(q: Gaussian, rule: Rule) -> tuple[Array, Array]:
    """Each term varies along log r or log φ alone, so its quadrature has one dimension."""
    log_r_sd_g = jnp.sqrt(q.covariance_22g.sum(axis=(0, 1)))
    log_phi_sd_g = jnp.sqrt(q.covariance_22g[1, 1])
    return (
        q.mean_dg[:2].sum(axis=0) + rule.points[:, None] * log_r_sd_g,
        q.mean_dg[1] + rule.points[:, None] * log_phi_sd_g,
    )


def _expected_exposure(q: Gaussian, curves: Array, share_kg: Array, rule: Rule) -> Array:
    """E[μ curve(log φ)]: the factor μ integrates exactly, and shifts log φ by the covariance."""
    log_phi_qg = _quadrature_points(q, rule)[1] + q.covariance_22g[0, 1]
    position = ((log_phi_qg + LOG_PHI_REACH) / LOG_PHI_STEP).clip(0, curves.shape[2] - 2)
    left = position.astype(jnp.int32)

    def read(curve_kp: Array) -> Array:
        values_kqg = curve_kp[:, left] + (position - left) * (
            curve_kp[:, left + 1] - curve_kp[:, left]
        )
        return (share_kg[:, None] * values_kqg).sum(axis=0)

    values = jnp.stack([read(curve_kp) for curve_kp in curves])
    return _mean_mu(q) * (rule.weights[:, None] * values).sum(axis=1)


def _softplus_derivatives(weights: OnNodes, log_node_j: Array, point_qg: Array) -> Array:
    """The first two derivatives of Σ_j weight_j s(node_j / e^z) in z, averaged over the points."""
    exp_qg = jnp.exp(point_qg)

    def add_node(totals_2g: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
        weight_g, value = node
        shares = [(w, value / (value + exp_qg[q])) for q, w in enumerate(FINE.weights)]
        slope_g = -sum(w * share for w, share in shares)
        bend_g = sum(w * share * (1 - share) for w, share in shares)
        return totals_2g + weight_g * jnp.stack([slope_g, bend_g]), None

    nodes = weights.rounded_jg, jnp.exp(log_node_j)
    return weights.factor_g * jax.lax.scan(add_node, jnp.zeros_like(exp_qg[:2]), nodes)[0]
