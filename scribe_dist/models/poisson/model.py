"""Hierarchical Poisson factorization, as the functions that the engine calls."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models.contract import Arrays, Cells, Conclusion, Report
from scribe_dist.models.padding import padded
from scribe_dist.models.poisson import curvature, genes
from scribe_dist.models.poisson.cells import LONGEST_STRIDE, Allocator, Programs
from scribe_dist.models.poisson.genes import Evidence, Genes, Layout, Priors
from scribe_dist.models.poisson.groups import by_group, counts_by_group
from scribe_dist.models.poisson.prediction import Settled

COLD_STEPS, WARM_STEPS = 3, 2
"""Of the cells alone, before the step that they take with the genes."""
MOST_MOMENTUM, BACK = 0.9, -1.0
TOLERANCES, SMALL_COUNTS = (3e-5, 1e-3), 5e6
"""The least gain that is worth a round, in nats per count. It rises with the root of the counts."""
FIRST_FALL = 8
"""The first gain on new cells is their settling in. The next was 8 to 40 times as small."""


class Guess(NamedTuple):
    """Per-gene arrays are padded with unmeasured genes to one of a few lengths."""

    layout: Layout
    priors: Priors
    evidence: Evidence
    multiplier_gd: np.ndarray

    def genes(self) -> Genes:
        return jax.device_get(
            genes.fitted(self.evidence, self.multiplier_gd, self.priors, self.layout)
        )


class State(NamedTuple):
    best: Guess
    """From the last round that raised the ELBO."""
    genes: Genes
    """For the next round to try: those of `best`, or a leap beyond them."""
    momentum: float = 0.0
    streak: int = 0
    elbo: float = -np.inf
    gains: tuple[float, ...] = ()
    """Of the last few rounds on these cells, in nats per count."""
    sketch_mk: np.ndarray | None = None


class Shared(NamedTuple):
    programs: Programs
    momentum: float
    dataset_l: np.ndarray | None
    """Given when each dataset's counts are wanted."""


@dataclass(frozen=True)
class Factorization:
    n_genes: int
    max_passes: int
    tolerance: float | None = None
    is_trial: bool = False
    """One that is only scored, and needs no intervals."""
    leaps: bool = True
    """Without them it is plain coordinate ascent."""
    max_sampled = 100

    def start(self, statistics: Statistics, previous: State | Guess) -> State:
        best = previous.best if isinstance(previous, State) else previous
        return State(best, best.genes())

    def broadcast(self, state: State) -> Shared:
        best = state.best
        wants_counts = best.evidence.counts_gd is not None and state.elbo == -np.inf
        dataset_l = best.layout.dataset_l if wants_counts else None
        return Shared(self._programs(best, state.genes), state.momentum, dataset_l)

    def local_step(self, shared: Shared, cells: Cells, own: Arrays | None) -> tuple[Arrays, Arrays]:
        programs, stratum_n = shared.programs, cells.given["stratum"]
        allocator, goes_back = Allocator(programs, cells), shared.momentum == BACK
        if own:
            point, n_steps = allocator.at(own["counts"], own["before"], shared.momentum), WARM_STEPS
        else:
            point, n_steps = allocator.cold_start(), COLD_STEPS
        longest = LONGEST_STRIDE if self.leaps and not (own and goes_back) else 1
        summary, counts_nk, usage_nk = allocator.summary(allocator.climb(point, n_steps, longest))
        summary |= {
            "cells": np.array(len(counts_nk)),
            "usage_lk": by_group(usage_nk, stratum_n, programs.reach_gl.shape[1]),
            "sketch_mk": curvature.cell_sketch(usage_nk / programs.usage_k, cells.given["index"]),
        }
        if shared.dataset_l is not None:
            # Each under its own name, so that a summary holds only the datasets that it met.
            of_dataset = counts_by_group(cells, shared.dataset_l[stratum_n])
            summary |= {f"dataset {d}": counts_g for d, counts_g in of_dataset.items()}
        before_nk = own["before" if goes_back else "counts"] if own else counts_nk
        return summary, {"counts": counts_nk, "before": before_nk}

    def global_step(self, state: State, summary: Arrays) -> tuple[State, Report]:
        best, tried, is_first = state.best, state.genes, state.elbo == -np.inf
        evidence = self._evidence(best.evidence, summary, is_first)
        elbo, n_counts = float(summary["elbo"] + tried.elbo), max(summary["counts_gk"].sum(), 1)
        if evidence.counts_gd is not None:
            elbo += np.sum(evidence.counts_gd * tried.log_multiplier_gd, dtype=float)
        tolerance = self.tolerance or np.clip(
            TOLERANCES[0] * np.sqrt(n_counts / SMALL_COUNTS), *TOLERANCES
        )
        # A leap that fell short is taken back. After that only a lost worker can lower the ELBO.
        if self.leaps and state.momentum != BACK and not elbo >= state.elbo:
            state = state._replace(genes=best.genes(), momentum=BACK, streak=state.streak // 3)
            return state, Report(state.elbo, max(_next_gain(state.gains) / tolerance, 2))

        sums = (summary[name] for name in ("cells", "prior_rates", "prior_terms_k"))
        inputs = evidence, tried.multiplier_gd, best.priors, best.layout
        evidence, priors = jax.device_get(genes.balanced(*inputs, *sums))
        found = leap = Guess(best.layout, priors, evidence, tried.multiplier_gd)
        if momentum := min(state.streak / (state.streak + 3), MOST_MOMENTUM) * self.leaps:
            onward = genes.by_momentum(evidence, best.evidence, np.float32(momentum), priors.beta)
            leap = found._replace(evidence=onward)
        gains = () if is_first else (*state.gains[-3:], abs(elbo - state.elbo) / n_counts)
        sketch_mk = summary["sketch_mk"].astype(np.float32)
        state = State(found, leap.genes(), momentum, state.streak + 1, elbo, gains, sketch_mk)
        return state, Report(elbo, 2 if is_first else _next_gain(gains) / tolerance)

    def conclude(self, state: State, summary: Arrays) -> Conclusion:
        """The programs come in order of falling share."""
        best = state.best
        fitted = best.genes()
        usage_lk = best.evidence.usage_lk
        counts_l = (usage_lk * self._programs(best, fitted).rates.exposure_lk).sum(axis=1)
        fitted = _for_the_average_dataset(fitted, best.layout, counts_l)
        programs = self._programs(best, fitted)
        yield_k = usage_lk.sum(axis=0, dtype=float) * programs.mean_gk.sum(axis=0, dtype=float)
        order_k = np.argsort(-yield_k, kind="stable")
        found = {"program_counts": best.evidence.counts_gk}
        if not self.is_trial:
            found |= jax.device_get(
                genes.variables(best.evidence, fitted, best.priors.beta, state.sketch_mk)
            )
        found = {name: values[: self.n_genes, order_k].T for name, values in found.items()}
        programs = programs._replace(
            mean_gk=programs.mean_gk[:, order_k],
            geometric_gk=programs.geometric_gk[:, order_k],
            usage_k=programs.usage_k[order_k],
        )
        own = "before" if state.momentum == BACK else "counts"
        return Conclusion(
            found | {"multiplier": fitted.multiplier_gd[: self.n_genes].T},
            {"share": yield_k[order_k] / yield_k.sum(), "guess": best if self.is_trial else None},
            Settled(programs, found["program_counts"].T, own, order_k),
        )

    def _evidence(self, last: Evidence, summary: Arrays, is_first: bool) -> Evidence:
        counts_gd = last.counts_gd
        if is_first and counts_gd is not None:
            counts_gd = np.zeros_like(counts_gd)
            for dataset, counts_g in enumerate(counts_gd.T):
                counts_g[: self.n_genes] = summary.get(f"dataset {dataset}", 0)
        counts_gk = padded(summary["counts_gk"].astype(np.float32), axis=0)
        return Evidence(counts_gk, summary["usage_lk"].astype(np.float32), counts_gd)

    def _programs(self, best: Guess, fitted: Genes) -> Programs:
        reach_gl = genes.reach_gl(fitted.multiplier_gd, best.layout)
        real, usage_k = slice(self.n_genes), best.evidence.usage_lk.sum(axis=0)
        return Programs(
            fitted.mean_gk[real],
            fitted.geometric_gk[real],
            reach_gl[real],
            usage_k,
            best.priors.theta,
        )


def _next_gain(gains: tuple[float, ...]) -> float:
    if len(gains) < 2:
        return sum(gains) / FIRST_FALL
    # One small gain among large ones is a stumble, not the summit.
    return max(gain / 3**age for age, gain in enumerate(gains[:0:-1]))


def _for_the_average_dataset(fitted: Genes, layout: Layout, counts_l: np.ndarray) -> Genes:
    """Move a factor from each gene's multipliers to its rates, so that they average 1 by counts."""
    if fitted.multiplier_gd.shape[1] == 1:
        return fitted
    sums = (
        each @ counts_l + 1e-9
        for each in (genes.reach_gl(fitted.multiplier_gd, layout), layout.measured_gl)
    )
    mean_g = np.divide(*sums)[:, None]
    return fitted._replace(
        mean_gk=fitted.mean_gk * mean_g,
        geometric_gk=fitted.geometric_gk * mean_g,
        multiplier_gd=fitted.multiplier_gd / mean_g,
    )
