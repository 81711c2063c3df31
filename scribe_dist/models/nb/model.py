"""The anchored count models, as the functions that the engine calls."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse
from scipy.special import gammaln

from scribe_dist.anchors.scale import Scale, pooled_anchors
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models.acceleration import Trail, extrapolate
from scribe_dist.models.contract import Arrays, Cells, Conclusion, Report, Summary
from scribe_dist.models.nb import cells as local
from scribe_dist.models.nb import genes, posterior, shifts, start
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.joint import Anchors
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.rows import Rows
from scribe_dist.models.padding import padded
from scribe_dist.models.quantiles import widened
from scribe_dist.models.threads import each_of

LEAST_ANCHORED_COUNTS = 10
SETTLED_SD, SETTLED_CHANGE, SETTLED_SHARE = 0.05, 0.001, 0.99
SLOWEST_ALLOWANCE = 5
"""Of the other genes none may move more than this many times as far: they are the most abundant."""
STEP, LOOSER_STEP = (0.005, 200), (0.02, 40)
"""How near its optimum, in posterior sd, a global step brings the genes; and its most iterations."""
FINAL_STEP, LOOSER_FINAL_STEP = (2e-5, 60), (0.005, 15)
"""And the last one. Rounding changes the path to the optimum, and must not show in the result."""


class Counted(NamedTuple):
    """What the survey found of the cells that are being fitted."""

    histograms: list[sparse.csr_array]
    strata: list[local.Stratum]
    share_s: np.ndarray
    log_capture_k: np.ndarray
    anchors: list[Anchors | None]
    measured_pg: np.ndarray
    informs_g: np.ndarray
    log_factorials: float


class Offered(NamedTuple):
    """The genes and the totals that cells are fitted to."""

    q: list[Gaussian]
    log_ratio_s: np.ndarray


class State(NamedTuple):
    """Per-gene arrays are padded with unobserved genes to one of a few lengths."""

    counted: Counted
    belief: genes.Belief
    offered: Offered
    trails: list[Trail]
    offered_before: Offered | None = None


class Settled(NamedTuple):
    strata: list[local.Stratum]
    used_pg: np.ndarray
    offered: Offered
    shift_s: np.ndarray
    """How far the common scale has moved since the cells were fitted."""
    shift_variance_s: np.ndarray


@dataclass(frozen=True)
class NegativeBinomial:
    design: Design
    scale: Scale
    log_capture_j: np.ndarray
    max_sampled = 15
    max_passes = 50

    @classmethod
    def for_atlas(cls, design: Design, scale: Scale, statistics: Statistics) -> "NegativeBinomial":
        return cls(design, scale, local.capture_nodes(scale, statistics, bool(design.totals)))

    def start(self, statistics: Statistics, previous: State | None) -> State:
        design, strata = self.design, statistics.strata or (statistics,)
        size_s = np.array([each.library_size_n.sum() for each in strata])
        share_s = size_s / np.bincount(design.group_s, size_s)[design.group_s]
        counted = Counted(
            [each.histogram_gk for each in strata],
            [
                local.Stratum(
                    Rows.of(design.extras, each.histogram_gk), np.unique(each.coverage.panel_n)
                )
                for each in strata
            ],
            share_s,
            np.log(
                np.bincount(
                    design.group_s, share_s * [self.scale.capture(each).mean() for each in strata]
                )
            ),
            [self._anchors([strata[s] for s in members]) for members in design.members],
            statistics.coverage.measured_pg,
            padded(statistics.total_counts_g > 0).astype(float),
            statistics.histogram_gk.data @ gammaln(statistics.histogram_gk.indices + 1.0),
        )
        if previous is not None:
            return State(
                counted, previous.belief, previous.offered, [Trail()] * len(design.members)
            )
        belief = _compact(start.by_moments(design, self.scale, statistics, share_s))
        return State(
            counted, belief, Offered(belief.q, 0 * share_s), [Trail()] * len(design.members)
        )

    def broadcast(self, state: State) -> local.Shared:
        strata = state.counted.strata
        return self._shared(strata, _used(state.counted), state.offered, range(len(strata)))

    def local_step(self, shared: Any, cells: Cells, own: Arrays | None) -> tuple[Summary, Arrays]:
        return local.local_step(shared, cells)

    def global_step(self, state: State, summary: Arrays) -> tuple[State, Report]:
        design, offered = self.design, state.offered
        problem = self._problem(state.counted, offered, summary)
        belief = _wide(state.belief._replace(q=offered.q, shift_s=0 * offered.log_ratio_s))
        optimum = genes.optimize(problem, belief, *(STEP if design.is_plain else LOOSER_STEP))
        elbo = genes.elbo(problem, optimum) + summary["elbo"] - state.counted.log_factorials
        belief, distance = genes.shifted(problem, optimum.belief, optimum.step), optimum.distance
        variance_s, is_free = np.diag(optimum.step.covariance), problem.cells.precision_s.any()
        informs_g, count = problem.informs_g, optimum.iterations
        del problem, optimum  # with many strata they hold gigabytes

        q, trails, moved = list(belief.q), [], []
        for group, members, trail in zip(belief.groups, design.members, state.trails, strict=True):
            found_sdg = np.array(
                [q[s].mean_dg + belief.shift_s[s] * design.shift_d[:, None] for s in members]
            )
            given_s2g = np.array([offered.q[s].mean_dg[:2] for s in members])
            variance_s2g = np.array([genes.own_variances(design, group, q[s]) for s in members])
            variance_s2g += variance_s[members, None, None]
            weight_s2g = informs_g / np.maximum(SETTLED_SD * np.sqrt(variance_s2g), SETTLED_CHANGE)
            moved_sg = (weight_s2g * np.abs(found_sdg[:, :2] - given_s2g)).max(axis=1)
            moved.append(moved_sg[:, informs_g > 0].astype(np.float32))
            trail, found_sdg[:, :2] = extrapolate(
                trail, given_s2g, found_sdg[:, :2].copy(), weight_s2g
            )
            trails.append(_compact(trail))
            for s, mean_dg in zip(members, found_sdg, strict=True):
                q[s] = q[s]._replace(mean_dg=mean_dg)
        shares = [SETTLED_SHARE, 1 - genes.stragglers(design)]
        most, slowest = np.quantile(np.concatenate(moved), shares, method="higher")
        # With fixed capture the summary never changes, so one global step is the whole fit.
        between_rounds = [most, slowest / SLOWEST_ALLOWANCE] if is_free else []
        movement = np.max([*between_rounds, distance / SETTLED_SD])
        print("step", count, distance, most, slowest, elbo, flush=True) if DEBUG else 0
        next_offered = Offered(_compact(q), shifts.log_ratios(design, belief.totals))
        state = State(state.counted, _compact(belief), next_offered, trails, offered)
        return state, Report(float(elbo), float(movement))

    def conclude(self, state: State, summary: Arrays) -> Conclusion:
        design, counted, offered = self.design, state.counted, state.offered_before
        assert offered is not None
        problem = self._problem(counted, offered, summary)
        optimum = genes.optimize(
            problem, _wide(state.belief), *(FINAL_STEP if design.is_plain else LOOSER_FINAL_STEP)
        )
        print("final", optimum.iterations, optimum.distance, flush=True) if DEBUG else 0
        variables: Arrays = {}
        priors, scale_sd_k = [], []

        def put(found: Arrays, place: int, n_places: int) -> None:
            for name, values in found.items():
                values = values[..., : counted.measured_pg.shape[1]]
                if name not in variables:
                    variables[name] = np.empty((n_places, *values.shape), values.dtype)
                variables[name][place] = values

        describe = partial(posterior.describe, problem, optimum)
        for k, described in enumerate(each_of(len(design.members), describe)):
            put(described.genes, k, len(design.members))
            for s, found in zip(design.members[k], described.strata, strict=False):
                put(found, s, len(design.group_s))
            priors.append(described.phi_prior_3)
            scale_sd_k.append(described.scale_sd)

        variance_s, variance_d = np.split(np.diag(optimum.step.covariance), [len(design.group_s)])
        log_ratio_3d = widened(np.tile(optimum.belief.totals.log_ratio_d, (3, 1)), variance_d)
        facts = {
            "log_phi_mean": np.array(priors)[:, 0],
            "log_phi_sd": np.exp(np.array(priors)[:, 1]) * (design.odds_ratio != "shared"),
            "scale_sd": np.array(scale_sd_k),
            "log_ratio_3d": log_ratio_3d,
        }
        settled = Settled(
            counted.strata, _used(counted), offered, optimum.belief.shift_s, variance_s
        )
        return Conclusion(variables, facts, settled)

    def cell_variables(self, shared: Settled, cells: Cells, own: Arrays | None) -> Arrays:
        stratum_n = cells.given["stratum"]
        if own is None:
            own = local.local_step(self._shared(*shared[:3], np.unique(stratum_n).tolist()), cells)[
                1
            ]
        shift_n, variance_n = shared.shift_s[stratum_n], shared.shift_variance_s[stratum_n]
        return posterior.cell_variables(own["log_capture"], shift_n, variance_n)

    def _shared(
        self, strata: list[local.Stratum], used_pg: np.ndarray, offered: Offered, numbers: Any
    ) -> local.Shared:
        chosen = {
            s: (strata[s]._replace(log_ratio=offered.log_ratio_s[s]), offered.q[s]) for s in numbers
        }
        return local.share(self.scale, self.log_capture_j, used_pg, chosen)

    def _anchors(self, strata: list[Statistics]) -> Anchors | None:
        if (sigma := self.design.anchor_sigma) is None:
            return None
        total_g, anchor_g = pooled_anchors(strata, self.scale)
        precision_g = (total_g >= LEAST_ANCHORED_COUNTS) / sigma**2
        return Anchors(padded(np.log(anchor_g)), padded(precision_g))

    def _problem(self, counted: Counted, offered: Offered, summary: Arrays) -> genes.Problem:
        def evidence_of(s: int) -> Evidence:
            (rows, panel_p, _), of_cells = (
                counted.strata[s],
                (summary[f"rows {s}"], summary[f"cells {s}"]),
            )
            return Evidence(
                rows,
                counted.histograms[s],
                *of_cells,
                counted.measured_pg[panel_p],
                self.log_capture_j,
            )

        evidence = list(each_of(len(counted.strata), evidence_of))
        n_free_s, sum_s = np.array([summary[f"free {s}"] for s in range(len(evidence))]).T
        offset_s = sum_s / np.maximum(n_free_s, 1)
        cells = shifts.Cells(
            n_free_s / (self.scale.sigma or 1) ** 2, offset_s - offered.log_ratio_s, offset_s
        )
        return genes.Problem(
            self.design,
            evidence,
            cells,
            counted.anchors,
            counted.share_s,
            counted.log_capture_k,
            counted.informs_g,
        )


import os

DEBUG = os.environ.get("DBG")


def _used(counted: Counted) -> np.ndarray:
    return counted.measured_pg & (counted.informs_g[: counted.measured_pg.shape[1]] > 0)


def _compact(tree: Any) -> Any:
    """Between steps the genes' tables are float32: with many strata they are gigabytes."""
    return jax.tree.map(lambda leaf: leaf.astype(np.float32) if np.ndim(leaf) > 1 else leaf, tree)


def _wide(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(float) if np.ndim(leaf) > 1 else leaf, tree)
