"""What a stratum's cells say of its genes: its likelihood, and a Gaussian site near any posterior."""

import functools

import jax
import numpy as np
from jax import Array
from scipy import sparse

from scribe_dist.models.nb import extras, likelihood, rungs
from scribe_dist.models.nb.likelihood import Gaussian, Summary
from scribe_dist.models.nb.rows import Rows
from scribe_dist.models.padding import padded
from scribe_dist.models.sites import Site, times

SLACK, EXTRA_SLACK = 0.4, 0.55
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
        n_genes, entries = rows.n_genes, histogram_gk.tocoo()
        total_g = np.bincount(entries.row, entries.data * entries.col.astype(float), n_genes)
        cells_kj, share_kg = likelihood.factored(cells_pj, padded(measured_pg, "edge"))
        rungs_ig = padded(rungs.on_nodes(histogram_gk))
        # The counts stay where the scheduler has them: for many strata a copy is gigabytes.
        self._summary = Summary(
            total_g, rungs_ig, rows_rj[:n_genes], cells_kj, share_kg, log_capture_j
        )
        self._curves, self._extras = _curves(cells_kj, log_capture_j), rows.extras
        if rows.extras:
            present_g = np.bincount(entries.row, entries.data, n_genes)
            by_gene = (
                _exact(rows_rj[:n_genes], total_g),
                _exact(rows_rj[n_genes : 2 * n_genes], present_g),
                cells_kj.T @ share_kg,
            )
            weights = extras.Weights(np.stack(by_gene, axis=1), rows_rj[2 * n_genes :].T)
            self._added = jax.device_put((log_capture_j, rows.ladder(), weights))

    def log_likelihood(self, q: Gaussian, is_coarse: bool = False) -> np.ndarray:
        """Averaged over `q`, and less the terms that hold no parameter of a gene."""
        value_g = np.asarray(_value(q, self._summary, self._curves, is_coarse))
        if self._extras:
            return value_g + extras.expected_log_likelihood(self._extras, q, *self._added)
        return value_g

    def derivatives(self, q: Gaussian) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the negative Hessian, averaged over `q`."""
        plain = _derivatives(q, self._summary, self._curves)
        if not self._extras:
            return np.array(plain[0]), np.array(plain[1])
        added = extras.expected_derivatives(self._extras, q, *self._added)
        gradient_dg, bend_ddg = map(np.array, added)
        gradient_dg[:2] += np.asarray(plain[0])
        bend_ddg[:2, :2] += np.asarray(plain[1])
        return gradient_dg, bend_ddg

    def site(self, q: Gaussian, precision_g: np.ndarray) -> Site:
        """`precision` is this stratum's part of the prior's for log φ."""
        gradient_dg, bend_ddg = self.derivatives(q)
        _make_proper(bend_ddg, precision_g)
        return Site(gradient_dg + times(bend_ddg, q.mean_dg), bend_ddg)


def _make_proper(bend_ddg: np.ndarray, precision_g: np.ndarray) -> None:
    """Add the least curvature: along log r, where alone the NB's is negative, and then by pivot."""
    first_g, cross_g, second_g = (
        bend_ddg[0, 0],
        bend_ddg[0, 1],
        bend_ddg[1, 1] + SLACK * precision_g,
    )
    at_fixed_r_g = np.maximum(first_g + second_g - 2 * cross_g, SLACK * precision_g)
    bend_ddg[:2, :2] += np.maximum((cross_g**2 - first_g * second_g) / at_fixed_r_g, 0)
    bend_ddg[0, 0] = np.maximum(bend_ddg[0, 0], 0) + LEAST_BEND
    if len(bend_ddg) == 2:
        return
    rest_ddg = bend_ddg.copy()
    rest_ddg[1, 1] += EXTRA_SLACK * precision_g
    for axis in range(len(bend_ddg)):
        least_g = (EXTRA_SLACK - SLACK) * precision_g if axis == 1 else LEAST_BEND
        if axis == 2 < len(bend_ddg) - 1:  # or the last pivot would have to be vast
            least_g = least_g + np.abs(rest_ddg[2, 3]) / 10
        pivot_g = np.maximum(rest_ddg[axis, axis], least_g)
        bend_ddg[axis, axis] += pivot_g - rest_ddg[axis, axis]
        rest_ddg -= rest_ddg[axis][:, None] * (rest_ddg[axis] / pivot_g)


def _exact(weights_gj: np.ndarray, total_g: np.ndarray) -> np.ndarray:
    """The basis sums to 1, so this removes the rounding of float32 sums from each gene's total."""
    return weights_gj.T * (total_g / weights_gj.sum(axis=1).clip(0.5))


@functools.partial(jax.jit, static_argnums=3)
def _value(q: Gaussian, summary: Summary, curves: Array, is_coarse: bool) -> Array:
    summary = summary._replace(counts_jg=_exact(summary.counts_jg, summary.total_g))
    rule = likelihood.COARSE if is_coarse else likelihood.FINE
    return likelihood.expected_log_likelihood(q, summary, curves, rule)


@jax.jit
def _derivatives(q: Gaussian, summary: Summary, curves: Array) -> tuple[Array, Array]:
    summary = summary._replace(counts_jg=_exact(summary.counts_jg, summary.total_g))
    return likelihood.expected_derivatives(q, summary, curves)
