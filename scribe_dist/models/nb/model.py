"""The anchored count models, as the functions that the engine calls."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from scribe_dist.anchors.scale import Scale
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models.acceleration import Trail
from scribe_dist.models.contract import Arrays, Cells, Conclusion, Report, Summary
from scribe_dist.models.nb import cells as local
from scribe_dist.models.nb import genes, posterior, settling, shifts, start
from scribe_dist.models.nb.belief import Belief, Counted, Problem, copy_as
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.threads import each_of

STEP, LOOSER_STEP = (0.005, 200), (0.02, 40)
"""How near its optimum a global step brings the genes, in posterior sd; and its most iterations."""
FINAL_STEP, LOOSER_FINAL_STEP = (2e-5, 60), (0.005, 15)
"""And the last one. Rounding changes the path to the optimum, and must not show in the result."""


class Offered(NamedTuple):
    """The genes and the totals that cells are fitted to."""

    q: list[Gaussian]
    log_ratio_s: np.ndarray


class State(NamedTuple):
    counted: Counted
    belief: Belief
    offered: Offered
    trails: list[Trail]
    offered_before: Offered | None = None


class Settled(NamedTuple):
    counted: Counted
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
    def for_atlas(cls, design: Design, scale: Scale, statistics: Statistics) -> Self:
        return cls(design, scale, local.capture_nodes(scale, statistics, bool(design.totals)))

    def start(self, statistics: Statistics, previous: State | None) -> State:
        counted = Counted.of(self.design, self.scale, statistics)
        trails = [Trail()] * len(self.design.members)
        if previous is not None:
            return State(counted, previous.belief, previous.offered, trails)
        belief = start.by_moments(self.design, self.scale, statistics, counted.share_s)
        belief = copy_as(np.float32, belief)
        return State(counted, belief, Offered(belief.q, 0 * counted.share_s), trails)

    def broadcast(self, state: State) -> local.Shared:
        return self._shared(state.counted, state.offered, range(len(state.offered.q)))

    def local_step(self, shared: Any, cells: Cells, own: Arrays | None) -> tuple[Summary, Arrays]:
        return local.local_step(shared, cells)

    def global_step(self, state: State, summary: Arrays) -> tuple[State, Report]:
        design, counted, offered = self.design, state.counted, state.offered
        problem = self._problem(counted, offered, summary)
        belief = state.belief._replace(q=offered.q, shift_s=0 * counted.share_s)
        optimum = genes.optimize(problem, belief, *(STEP if design.is_plain else LOOSER_STEP))
        elbo = genes.elbo(problem, optimum) + summary["elbo"] - counted.log_factorials
        belief = genes.shifted(problem, optimum)
        q, trails, movement = settling.advance(problem, optimum, belief, offered.q, state.trails)
        next_offered = Offered(q, shifts.log_ratios(design, belief.totals))
        del problem, optimum  # with many strata they hold gigabytes
        state = State(counted, copy_as(np.float32, belief), next_offered, trails, offered)
        return state, Report(float(elbo), movement)

    def conclude(self, state: State, summary: Arrays) -> Conclusion:
        counted, offered = state.counted, state.offered_before
        assert offered is not None
        problem = self._problem(counted, offered, summary)
        limits = FINAL_STEP if self.design.is_plain else LOOSER_FINAL_STEP
        optimum = genes.optimize(problem, state.belief, *limits)
        variance_s = np.diag(optimum.step.covariance)[: len(offered.q)]
        slim = counted._replace(histograms=[], anchors=[])
        settled = Settled(slim, offered, optimum.belief.shift_s, variance_s)
        return Conclusion(*posterior.gene_variables(problem, optimum), settled)

    def cell_variables(self, shared: Settled, cells: Cells, own: Arrays | None) -> Arrays:
        stratum_n = cells.given["stratum"]
        if own is None:
            tables = self._shared(shared.counted, shared.offered, np.unique(stratum_n).tolist())
            own = local.local_step(tables, cells)[1]
        shift_n, variance_n = shared.shift_s[stratum_n], shared.shift_variance_s[stratum_n]
        return posterior.cell_variables(own["log_capture"], shift_n, variance_n)

    def _shared(self, counted: Counted, offered: Offered, numbers: Iterable[int]) -> local.Shared:
        strata = {
            s: (counted.strata[s]._replace(log_ratio=offered.log_ratio_s[s]), offered.q[s])
            for s in numbers
        }
        return local.share(self.scale, self.log_capture_j, counted.used_pg, strata)

    def _problem(self, counted: Counted, offered: Offered, summary: Arrays) -> Problem:
        def evidence_of(s: int) -> Evidence:
            rows, panel_p, _ = counted.strata[s]
            of_cells = summary[f"rows {s}"], summary[f"cells {s}"], counted.measured_pg[panel_p]
            return Evidence(rows, counted.histograms[s], *of_cells, self.log_capture_j)

        evidence = list(each_of(len(counted.strata), evidence_of))
        n_free_s, sum_s = np.array([summary[f"free {s}"] for s in range(len(evidence))]).T
        precision_s, offset_s = n_free_s / (self.scale.sigma or 1) ** 2, sum_s / n_free_s.clip(1)
        cells = shifts.Cells(precision_s, offset_s - offered.log_ratio_s, offset_s)
        return Problem(self.design, counted, evidence, cells)
