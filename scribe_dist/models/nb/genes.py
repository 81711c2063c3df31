"""The global step: natural-gradient ascent of every gene's Gaussian, given the cells' summary.

An iteration takes each stratum's likelihood as a Gaussian site, lets each layer of priors learn
from the sites, and moves each gene toward the posterior that they then give.
"""

from typing import NamedTuple

import numpy as np
import optax

from scribe_dist.models.nb import deviations, levels, shifts
from scribe_dist.models.nb.belief import Belief, Problem, copy_as
from scribe_dist.models.nb.design import ODDS_LOCATION
from scribe_dist.models.nb.group import GroupStep
from scribe_dist.models.nb.trust import TrustRegion
from scribe_dist.models.sites import Cavity
from scribe_dist.models.threads import each_of

RATE = optax.linear_schedule(1.0, 0.2, 60, 20)
"""Of the priors' steps. Full ones settle nearly every fit, and shorter ones end an oscillation."""

ODDS_CENTRE_SD = 3.0


class Optimum(NamedTuple):
    belief: Belief
    groups: list[GroupStep]
    step: shifts.Step
    """The next one, which is not taken."""
    log_gain: float
    distance: float
    """How far the farthest parameter still is from its optimum, in posterior sd."""


def optimize(problem: Problem, start: Belief, tolerance: float, most_iterations: int) -> Optimum:
    regions = [TrustRegion(problem.design, q) for q in start.q]
    first, *rates = np.asarray(RATE(np.arange(most_iterations))).tolist()
    optimum = _iterate(problem, copy_as(float, start), regions, first)
    for rate in rates:
        if optimum.distance <= tolerance:
            break
        belief = shifted(problem, optimum)
        del optimum  # its sites are as large as the next ones
        optimum = _iterate(problem, belief, regions, rate)
    return optimum


def shifted(problem: Problem, optimum: Optimum) -> Belief:
    """Take its step, which uses it up. The priors' locations follow each group's mean shift."""
    design, belief, step = problem.design, optimum.belief, optimum.step
    mean_k = np.bincount(design.group_s, problem.counted.share_s * step.shift_s)
    for (point_dg, prior, learned, odds_2g), mean in zip(belief.groups, mean_k, strict=True):
        point_dg += mean * design.group_shift_d[:, None]
        prior.mean[...] += mean * design.group_shift_d[:, None]
        learned[0] = learned[0]._replace(hyper_3=learned[0].hyper_3 - [mean, 0, 0])
        if odds_2g is not None:
            odds_2g[0] -= mean
    location_k = belief.levels.location_k + mean_k * (not design.canonical)
    return belief._replace(
        shift_s=belief.shift_s + step.shift_s,
        levels=belief.levels._replace(location_k=location_k),
        totals=shifts.moved(design.totals, belief.totals, step),
    )


def elbo(problem: Problem, optimum: Optimum) -> float:
    belief = optimum.belief

    def of_group(k: int) -> float:
        group = optimum.groups[k]
        total_g = sum(problem.evidence[s].log_likelihood(belief.q[s]) for s in group.members)
        total_g -= group.joint.divergence(group.posterior(), group.prior)
        return total_g @ problem.counted.informs_g

    of_cells = shifts.log_gain(problem.design, problem.cells, belief.shift_s, belief.totals)
    return sum(each_of(len(belief.groups), of_group)) + optimum.log_gain + of_cells


def _odds_location(belief: Belief) -> float:
    """The centre of the prior of each group's location of log φ, which groups learn together."""
    if len(belief.groups) == 1:
        return ODDS_LOCATION
    location_k = np.array([group.learned[0].hyper_3[0] for group in belief.groups])
    known_k = np.array([1 - group.learned[0].location_variance for group in belief.groups]).clip(
        0.01
    )
    return float(np.average([*location_k, ODDS_LOCATION], weights=[*known_k, ODDS_CENTRE_SD**-2]))


def _iterate(problem: Problem, belief: Belief, regions: list[TrustRegion], rate: float) -> Optimum:
    design, informs_g, n_groups = problem.design, problem.counted.informs_g, len(belief.groups)
    odds_location = _odds_location(belief)
    groups = list(each_of(n_groups, lambda k: GroupStep(problem, belief, k, odds_location)))

    between, log_gain = belief.deviations, 0.0
    if design.deviations and between and design.compares_datasets:
        cavities = (group.on_deviations() for group in groups)
        between, log_gain = deviations.update(design.deviations, between, cavities, informs_g, rate)

    cavity = Cavity(*np.empty((2, n_groups, len(informs_g))))
    deviation_g = between.variance_g if between else None
    for k, found in enumerate(each_of(n_groups, lambda k: groups[k].on_levels(deviation_g))):
        cavity.slope[k], cavity.bend[k] = found
    learned_levels, level_prior, level_gain = levels.update(belief.levels, cavity, informs_g, rate)

    def solve(k: int) -> tuple[float, list[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        group = groups[k]
        gain = group.learn(level_prior.of(k), rate, regions[group.members[0]])
        posterior = group.posterior()
        return gain, group.move(posterior, regions), group.on_shifts(posterior)

    gains, distances, of_genes = zip(*each_of(n_groups, solve), strict=True)
    step = shifts.newton(design, problem.cells, belief.shift_s, belief.totals, of_genes, rate)
    farthest = np.quantile(np.concatenate(distances), 1 - design.stragglers, method="higher")
    return Optimum(
        belief._replace(levels=learned_levels, deviations=between),
        groups,
        step,
        log_gain + level_gain + sum(gains),
        float(np.max([farthest, step.distance, *(each.sharp_distance for each in regions)])),
    )
