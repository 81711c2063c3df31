"""The anchored negative binomial model, as the functions that the engine calls."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import gammaln

from scribe_dist.anchors.scale import Scale, mean_anchors
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models import lattice
from scribe_dist.models.acceleration import Trail, extrapolate
from scribe_dist.models.contract import Arrays, Cells, Conclusion, Report
from scribe_dist.models.lattice import STENCIL
from scribe_dist.models.nb import capture, genes, likelihood, overdispersion, posterior
from scribe_dist.models.nb.hierarchy import Hyper, Priors
from scribe_dist.models.nb.likelihood import Gaussian, Summary
from scribe_dist.models.padding import padded

LEAST_ANCHORED_COUNTS = 10
SETTLED_SD, SETTLED_CHANGE, SETTLED_SHARE = 0.05, 0.001, 0.99
SLOWEST_ALLOWANCE = 5
"""Of the other genes none may move more than this many times as far: they are the most abundant."""
GENE_TOLERANCE, MOST_ITERATIONS = 0.005, 200
"""How near its optimum, in posterior sd, a global step brings every gene."""
FINAL_TOLERANCE, MOST_FINAL_ITERATIONS = 2e-5, 60
"""And the last one. Rounding changes the path to the optimum, and must not show in the result."""

Tables = tuple[np.ndarray, np.ndarray] | None


class Settled(NamedTuple):
    tables: Tables
    shift: float
    """How far the common scale has moved since the tables were made."""
    shift_variance: float


class State(NamedTuple):
    """Per-gene arrays are padded with unobserved genes to one of a few lengths."""

    n_genes: int
    q: Gaussian
    hyper: Hyper
    priors: Priors
    total_g: np.ndarray
    measured_pg: np.ndarray
    rungs_ig: np.ndarray
    log_factorials: float
    trail: Trail
    optimum: genes.Optimum | None
    cells_q: Gaussian | None = None
    """The one that the cells were last fitted to."""


@dataclass(frozen=True)
class NegativeBinomial:
    scale: Scale
    log_capture_j: np.ndarray
    log_rung_i: np.ndarray
    shared_phi: bool
    anchor_sigma: float | None
    n_panels: int
    max_sampled = 15
    max_passes = 50

    @classmethod
    def for_atlas(
        cls, statistics: Statistics, scale: Scale, shared_phi: bool, anchor_sigma: float | None
    ) -> "NegativeBinomial":
        """`anchor_sigma` is None for no mean anchor."""
        centre_n = np.log(scale.capture(statistics))
        below, above = capture.MARGINS if scale.sigma else (lattice.REACH, lattice.REACH)
        log_capture_j = lattice.nodes_covering(centre_n.min() - below, centre_n.max() + above)
        log_rung_i = likelihood.rung_nodes(statistics.histogram_gk.indices.max(initial=1))
        return cls(
            scale,
            log_capture_j,
            log_rung_i,
            shared_phi,
            anchor_sigma,
            len(statistics.coverage.share_p),
        )

    def start(self, statistics: Statistics, previous: State | None) -> State:
        histogram = statistics.histogram_gk
        total_g = padded(statistics.total_counts_g.astype(float))
        anchor_g = padded(mean_anchors(statistics, self.scale)[0], mode="minimum")
        priors = Priors(
            observed_g=total_g > 0,
            anchored_g=(total_g >= LEAST_ANCHORED_COUNTS) & (self.anchor_sigma is not None),
            log_anchor_g=np.log(anchor_g),
            anchor_sigma=self.anchor_sigma or 0.0,
            shared_phi=self.shared_phi,
            shift_precision=0.0,
            shift_mean=0.0,
        )
        q, hyper = self._by_moments(statistics, priors) if previous is None else previous[1:3]
        rungs_ig = padded(likelihood.rungs_on_lattice(histogram, self.log_rung_i))
        log_factorials = histogram.data @ gammaln(histogram.indices + 1.0)
        of_counts = total_g, padded(statistics.coverage.measured_pg, "edge"), rungs_ig
        return State(
            histogram.shape[0], q, hyper, priors, *of_counts, log_factorials, Trail(), None
        )

    def broadcast(self, state: State) -> Tables:
        return self.tables(state.q, state.priors.observed_g, state.measured_pg[:, : state.n_genes])

    def tables(self, q: Gaussian, observed_g: np.ndarray, measured_pg: np.ndarray) -> Tables:
        """What cells need of the genes: the terms of each count, and of a cell with none."""
        if not self.scale.sigma:
            return None
        tables = jax.device_get(genes.cell_tables(q, observed_g, self.log_capture_j))
        table_gj, exposure_gj = (table[: measured_pg.shape[1]] for table in tables)
        return table_gj, measured_pg @ exposure_gj

    def local_step(self, shared: Any, cells: Cells, own: Arrays | None) -> tuple[Arrays, Arrays]:
        panel_n = cells.given["panel"]
        nodes_j, library_size_n = self.log_capture_j, cells.library_size_n.astype(float)
        # A total of one molecule saturates every cell, which is the model without capture.
        centre_n = np.log(cells.given["size"] / (self.scale.total_mrna or 1))
        # A saturated cell is held at ν = 1, and has no say in the common scale.
        held_n = (centre_n > 0) | (shared is None)
        held_x = np.minimum(centre_n[held_n], 0)
        per_cell = {"log_capture": np.empty((len(held_n), 3), np.float32)}
        first_n, weights_ns = np.empty(len(held_n), np.int32), np.empty((len(held_n), STENCIL))
        sums = {"elbo": 0.0, "offset": 0.0}
        if shared is not None:
            table_gj, exposure_pj = shared
            window_n = lattice.first_node(centre_n, nodes_j, capture.WINDOW, capture.WINDOW_BELOW)
            per_cell, sums = cells.map(
                capture.fit_capture,
                capture.Shared(self.scale.sigma, nodes_j, exposure_pj),
                library_size_n,
                centre_n,
                panel_n,
                window_n,
                cells.gather(table_gj, window_n, capture.WINDOW),
            )
            first_n, weights_ns = per_cell.pop("first"), per_cell.pop("weights")
        first_n[held_n], weights_ns[held_n] = lattice.stencil(held_x, nodes_j)
        per_cell["log_capture"][held_n] = held_x[:, None]
        cells_pj = np.zeros((self.n_panels, len(nodes_j)))
        slots_ns = (panel_n * len(nodes_j) + first_n)[:, None] + np.arange(STENCIL)
        cells_pj.flat = np.bincount(slots_ns.ravel(), weights_ns.ravel(), cells_pj.size)
        summary = {
            "counts_gj": cells.scatter(weights_ns, first_n, len(nodes_j)),
            "cells_pj": cells_pj,
            "free": np.sum(~held_n),
            "offset": sums["offset"],
            "elbo": sums["elbo"] + library_size_n[held_n] @ held_x,
        }
        return summary, per_cell

    def global_step(self, state: State, summary: Arrays) -> tuple[State, Report]:
        whole = self._whole(state, summary)
        priors, n_free = self._priors(state, summary), float(summary["free"])
        optimum = jax.device_get(
            genes.optimize(state.q, state.hyper, priors, whole, GENE_TOLERANCE, MOST_ITERATIONS)
        )

        sd_2g = np.sqrt(np.diagonal(optimum.marginal_covariance_22g).T)
        weight_2g = priors.observed_g / np.maximum(SETTLED_SD * sd_2g, SETTLED_CHANGE)
        moved_g = (weight_2g * np.abs(optimum.q.mean_2g - state.q.mean_2g)).max(axis=0)
        most, slowest = np.quantile(moved_g[priors.observed_g], [SETTLED_SHARE, 1])
        # With fixed capture the summary never changes, so one global step is the whole fit.
        between_rounds = [most, slowest / SLOWEST_ALLOWANCE] if n_free else []
        movement = np.max([*between_rounds, optimum.distance / SETTLED_SD])
        elbo = optimum.elbo + summary["elbo"] - state.log_factorials

        trail, mean_2g = extrapolate(state.trail, state.q.mean_2g, optimum.q.mean_2g, weight_2g)
        q = optimum.q._replace(mean_2g=mean_2g)
        state = state._replace(
            q=q, hyper=optimum.hyper, trail=trail, optimum=optimum, cells_q=state.q
        )
        return state, Report(float(elbo), float(movement))

    def conclude(self, state: State, summary: Arrays) -> Conclusion:
        assert state.optimum is not None
        assert state.cells_q is not None
        whole, priors = self._whole(state, summary), self._priors(state, summary)
        start = state.optimum.q, state.optimum.hyper
        optimum = jax.device_get(
            genes.optimize(*start, priors, whole, FINAL_TOLERANCE, MOST_FINAL_ITERATIONS)
        )
        if not optimum.distance <= max(state.optimum.distance, GENE_TOLERANCE):
            optimum = state.optimum
        log_phi_3g = np.tile(optimum.q.mean_2g[1], (3, 1))
        location, spread = optimum.hyper.location_3[1], 0.0
        if not self.shared_phi:
            inputs = optimum.q, optimum.hyper, state.priors, whole
            log_phi_3g, prior_2 = jax.device_get(overdispersion.integrate(*inputs, optimum.shift))
            location, spread = prior_2[0], np.exp(prior_2[1])
        variables = posterior.gene_variables(optimum, log_phi_3g)
        tables = self.broadcast(state._replace(q=state.cells_q))
        return Conclusion(
            {name: values[: state.n_genes] for name, values in variables.items()},
            {"log_phi_mean": float(location), "log_phi_sd": float(spread)},
            Settled(tables, float(optimum.shift), float(optimum.shift_variance)),
        )

    def cell_variables(self, shared: Settled, cells: Cells, own: Arrays | None) -> Arrays:
        own = own or self.local_step(shared.tables, cells, None)[1]
        return posterior.cell_variables(own["log_capture"], shared.shift, shared.shift_variance)

    def _priors(self, state: State, summary: Arrays) -> Priors:
        """With what the free cells' capture prior says of the common scale."""
        if not (n_free := float(summary["free"])):
            return state.priors
        return state.priors._replace(
            shift_precision=n_free / self.scale.sigma**2,
            shift_mean=float(summary["offset"]) / n_free,
        )

    def _whole(self, state: State, summary: Arrays) -> Summary:
        """The round's summary, joined with the survey's histogram of the same cells."""
        counts_jg = padded(summary["counts_gj"].T)
        # The basis sums to 1, so this removes the rounding of float32 sums from each gene's total.
        counts_jg *= state.total_g / np.maximum(counts_jg.sum(axis=0), 0.5)
        of_counts = state.total_g, state.rungs_ig, self.log_rung_i
        of_cells = likelihood.factored(summary["cells_pj"], state.measured_pg)
        return Summary(*of_counts, counts_jg, *of_cells, self.log_capture_j)

    def _by_moments(self, statistics: Statistics, priors: Priors) -> tuple[Gaussian, Hyper]:
        capture_n = self.scale.capture(statistics)
        total_g = padded(statistics.total_counts_g)
        n_cells_g = padded(statistics.n_measuring_g, "edge")
        mean_g = (total_g + 0.5) / n_cells_g
        excess_g = (padded(statistics.variance_g) - mean_g) / mean_g**2
        inverse_r_g = (1 + excess_g) * capture_n.mean() ** 2 / np.mean(capture_n**2) - 1
        log_mu_g = np.asarray(priors.log_anchor_g)
        log_phi_g = -np.log(inverse_r_g.clip(0.02, 1e4)) - log_mu_g
        # Moments say little of a rare gene, which starts near the well-counted ones.
        trust_g = total_g / (total_g + 100) * (inverse_r_g > 0.02)
        centre = np.average(log_phi_g, weights=trust_g**2 + 1e-9 * priors.observed_g)
        log_phi_g = centre + (not self.shared_phi) * trust_g * (log_phi_g - centre)

        variance_g = 1 / (n_cells_g + 1) + 0.5 / (total_g + 1)
        covariance_22g = np.diag([1, 0 if self.shared_phi else 1])[:, :, None] * variance_g
        observed = log_mu_g[priors.observed_g]
        hyper = Hyper(np.array([observed.mean(), centre, 0]), np.log([observed.std() + 0.2, 1]))
        return Gaussian(np.array([log_mu_g, log_phi_g]), covariance_22g), hyper
