"""What a stratum's cells say of its genes: its likelihood, and that as a Gaussian site."""

import functools

import jax
import numpy as np
from jax import Array
from scipy import sparse

from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models.lattice import STENCIL
from scribe_dist.models.nb import extras, likelihood, rungs
from scribe_dist.models.nb.likelihood import Gaussian, OnNodes, Summary
from scribe_dist.models.nb.rows import Rows
from scribe_dist.models.padding import padded
from scribe_dist.models.sites import Site, semidefinite, times

SLACK = 0.5
"""The share of the precision of φ's prior that a likelihood which curves upward may take."""
LEAST_BEND = 1e-9

_curves = jax.jit(likelihood.exposure_curves)


class Evidence:
    def __init__(
        self,
        rows: Rows,
        histogram_gk: sparse.csr_array,
        rows_rj: np.ndarray,
        cells_pj: np.ndarray,
        measured_pg: np.ndarray,
        log_capture_j: np.ndarray,
    ) -> None:
        """The histogram is the survey's, of the same cells as the round's `rows` and `cells`."""
        n_genes, band = rows.n_genes, _band(cells_pj)
        rows_rj, cells_pj, log_capture_j = rows_rj[:, band], cells_pj[:, band], log_capture_j[band]
        of_genes = Statistics(histogram_gk, np.zeros(0))
        total_g, present_g = (
            padded(each.astype(float)) for each in (of_genes.total_counts_g, of_genes.n_cells_g)
        )
        cells_kj, share_kg = likelihood.factored(cells_pj, padded(measured_pg, "edge"))
        counts = OnNodes.of(rows_rj[:n_genes].T, total_g)
        steps = OnNodes.of(padded(rungs.on_nodes(histogram_gk)), total_g - present_g)
        self._extras = rows.extras
        if rows.extras:
            present = OnNodes.of(rows_rj[n_genes : 2 * n_genes].T, present_g)
            by_gene = counts.wide(), present.wide(), cells_kj.T @ share_kg
            weights = extras.Weights(
                np.stack(by_gene, axis=1), rows_rj[2 * n_genes :].T, steps.wide()
            )
            n_cells_g = by_gene[2].sum(axis=0).clip(1)
            self._least_gate_g = np.sqrt((n_cells_g - present_g).clip(0) + 1) / (n_cells_g + 10)
            self._known = jax.device_put((log_capture_j, rows.ladder(), weights))
        else:
            summary = Summary(total_g, steps, counts, cells_kj, share_kg, log_capture_j)
            self._known = jax.device_put((summary, _curves(cells_kj, log_capture_j)))

    def log_likelihood(self, q: Gaussian, is_coarse: bool = False) -> np.ndarray:
        """Averaged over `q`, and less the terms that hold no parameter of a gene."""
        if self._extras:
            return extras.expected_log_likelihood(self._extras, q, *self._known)
        return np.asarray(_value(q, *self._known, is_coarse))

    def derivatives(self, q: Gaussian) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the negative Hessian, averaged over `q`."""
        if self._extras:
            gradient_dg, bend_ddg = extras.expected_derivatives(self._extras, q, *self._known)
        else:
            gradient_dg, bend_ddg = _derivatives(q, *self._known)
        return np.asarray(gradient_dg), np.array(bend_ddg)

    def site(self, q: Gaussian, precision_g: np.ndarray) -> Site:
        """`precision` is this stratum's part of the prior's for log φ."""
        gradient_dg, bend_ddg = self.derivatives(q)
        bend_ddg = _proper(bend_ddg, SLACK * precision_g)
        return Site(gradient_dg + times(bend_ddg, q.mean_dg), bend_ddg)

    def warped_site(self, q: Gaussian, odds_d: np.ndarray, warp_bend_g: np.ndarray) -> Site:
        """Quadratic in a function of log φ = odds @ x, whose tangent then stands for log φ.

        `warp_bend` is that function's second derivative over its first.
        """
        if "gate" in self._extras:
            # Far below what the zeros can resolve, the lattice's error would be all the curvature.
            q = q._replace(mean_dg=q.mean_dg.copy())
            q.mean_dg[2] = np.maximum(q.mean_dg[2], self._least_gate_g)
        gradient_dg, bend_ddg = self.derivatives(q)
        bend_ddg += np.outer(odds_d, odds_d)[:, :, None] * (gradient_dg[1] * warp_bend_g)
        bend_ddg = semidefinite(_proper(bend_ddg, np.abs(bend_ddg[1, 1]) * 2 + LEAST_BEND))
        return Site(gradient_dg + times(bend_ddg, q.mean_dg), bend_ddg)


def _proper(bend_ddg: np.ndarray, slack_g: np.ndarray) -> np.ndarray:
    """Add the least curvature along log r, where alone the negative binomial's is negative."""
    first_g, cross_g, second_g = bend_ddg[0, 0], bend_ddg[0, 1], bend_ddg[1, 1] + slack_g
    at_fixed_r_g = np.maximum(first_g + second_g - 2 * cross_g, slack_g)
    bend_ddg[:2, :2] += np.maximum((cross_g**2 - first_g * second_g) / at_fixed_r_g, 0)
    bend_ddg[0, 0] = np.maximum(bend_ddg[0, 0], 0) + LEAST_BEND
    return bend_ddg


def _band(cells_pj: np.ndarray) -> slice:
    """The nodes that have cells, as a multiple of `STENCIL` so that few shapes are compiled."""
    first, last = np.flatnonzero(cells_pj.any(axis=0))[[0, -1]]
    width = STENCIL * ((last - first) // STENCIL + 1)
    first = min(first, cells_pj.shape[1] - width)
    return slice(first, first + width)


@functools.partial(jax.jit, static_argnums=3)
def _value(q: Gaussian, summary: Summary, curves: Array, is_coarse: bool) -> Array:
    rule = likelihood.COARSE if is_coarse else likelihood.FINE
    return likelihood.expected_log_likelihood(q, summary, curves, rule)


@jax.jit
def _derivatives(q: Gaussian, summary: Summary, curves: Array) -> tuple[Array, Array]:
    return likelihood.expected_derivatives(q, summary, curves)
