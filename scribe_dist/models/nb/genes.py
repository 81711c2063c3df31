"""The global step: natural-gradient ascent of every gene's Gaussian, given the cells' summary.

An iteration takes each stratum's likelihood as a Gaussian site, lets each layer of priors learn
from the sites, and moves each gene toward the posterior that they then give.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import optax

from scribe_dist.models.families import GAUSSIAN, Learned
from scribe_dist.models.nb import deviations, extras, levels, shapes, shifts
from scribe_dist.models.nb.design import ODDS_LOCATION, Design
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.joint import Anchors, Joint
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.sites import Cavity, Normal, Site

TRUST_RADIUS = 1.0
"""The most that one iteration moves a gene's log μ or log φ."""
FLAT_VARIANCE = 1e6
RATE = optax.linear_schedule(1.0, 0.2, 60, 20)
"""Of the priors' steps. Full ones settle nearly every fit; shorter ones end the rare oscillation."""
STRAGGLERS = 1e-4
"""The share of the genes that a step need not wait for."""


class Problem(NamedTuple):
    design: Design
    evidence: list[Evidence]
    cells: shifts.Cells
    anchors: list[Anchors | None]
    share_s: np.ndarray
    """Of its group's counts."""
    informs_g: np.ndarray
    """1 for a gene with a count in the atlas. The others follow the priors but do not inform them."""


class Group(NamedTuple):
    point_dg: np.ndarray
    prior: Normal
    """The normals that stand for its priors."""
    learned: list[Learned]
    """Of the coordinates after the first."""


class Belief(NamedTuple):
    q: list[Gaussian]
    """Of each stratum, on the scale of its summary. All else is on the common scale."""
    shift_s: np.ndarray
    groups: list[Group]
    levels: levels.Levels
    deviations: deviations.Deviations | None
    totals: shifts.Totals


class Optimum(NamedTuple):
    belief: Belief
    joints: list[Joint]
    step: shifts.Step
    """The next one, which is not taken."""
    log_gain: float
    distance: float
    """How far the farthest parameter still is from its optimum, in posterior sd."""
    iterations: int


def optimize(problem: Problem, belief: Belief, tolerance: float, most_iterations: int) -> Optimum:
    regions = [TrustRegion(problem.design, q) for q in belief.q]
    rates_i = np.asarray(RATE(np.arange(most_iterations)))
    for count in range(1, most_iterations + 1):
        optimum = _iterate(problem, belief, regions, float(rates_i[count - 1]))
        if optimum.distance <= tolerance or count == most_iterations:
            break
        belief = shifted(problem, optimum.belief, optimum.step)
        del optimum  # its sites are as large as the next ones
    return optimum._replace(iterations=count)


def shifted(problem: Problem, belief: Belief, step: shifts.Step) -> Belief:
    design, groups = problem.design, []
    mean_k = np.bincount(design.group_s, problem.share_s * step.shift_s)
    for (point_dg, prior, (odds, *others)), mean in zip(belief.groups, mean_k, strict=True):
        move_d1 = mean * design.group_shift_d[:, None]
        odds = odds._replace(hyper_3=odds.hyper_3 - [mean, 0, 0])
        groups.append(
            Group(point_dg + move_d1, prior._replace(mean=prior.mean + move_d1), [odds, *others])
        )
    location_k = belief.levels.location_k + mean_k * design.group_shift_d[0]
    return belief._replace(
        shift_s=belief.shift_s + step.shift_s,
        groups=groups,
        levels=belief.levels._replace(location_k=location_k),
        totals=shifts.moved(design.totals, belief.totals, step),
    )


def elbo(problem: Problem, optimum: Optimum) -> float:
    belief = optimum.belief
    total_g = sum(
        each.log_likelihood(q) for each, q in zip(problem.evidence, belief.q, strict=True)
    )
    for joint, group in zip(optimum.joints, belief.groups, strict=True):
        total_g -= joint.divergence(joint.posterior(group.prior), group.prior)
    of_cells = shifts.log_gain(problem.design, problem.cells, belief.shift_s, belief.totals)
    return float(total_g @ problem.informs_g) + optimum.log_gain + of_cells


class TrustRegion:
    """For each gene of a stratum. It tightens while the gene keeps overshooting."""

    def __init__(self, design: Design, q: Gaussian) -> None:
        self._least_e1 = np.array([extras.LEAST[name] for name in design.extras])[:, None]
        self._size_g = np.ones(q.mean_dg.shape[1], np.float32)
        self._heading_hg = np.zeros((len(q.mean_dg) + 1, len(self._size_g)), np.float32)

    def move(
        self, q: Gaussian, target: Gaussian, floor_d1: np.ndarray
    ) -> tuple[Gaussian, np.ndarray]:
        """Also how far the target is, in sd. `floor` is added to each coordinate's variance."""
        move_dg, widening_22g = target.mean_dg - q.mean_dg, target.covariance_22g - q.covariance_22g
        move_dg[2:] = (
            np.maximum(target.mean_dg[2:], (q.mean_dg[2:] / 10).clip(self._least_e1))
            - q.mean_dg[2:]
        )
        heading_hg = np.concatenate([move_dg, np.trace(widening_22g)[None]])
        turn_g = np.einsum("hg,hg->g", heading_hg + 0.3 * self._heading_hg, self._heading_hg)
        self._size_g = np.minimum(
            self._size_g * np.where(turn_g < 0, np.float32(0.6), np.float32(1.1)), 1
        )
        self._heading_hg = heading_hg.astype(np.float32)
        step_g = self._size_g * trusted_share(heading_hg)
        variance_2g = np.einsum("iig->ig", target.covariance_22g)
        distance_g = np.maximum(
            np.sqrt((move_dg[:2] ** 2 / (variance_2g + floor_d1[:2])).max(axis=0)),
            np.abs(heading_hg[-1]) / variance_2g.sum(axis=0) / 2,
        )
        if len(move_dg) > 2:
            distance_g = np.maximum(
                distance_g, (np.abs(move_dg[2:]) / np.sqrt(floor_d1[2:])).max(axis=0)
            )
        moved = Gaussian(q.mean_dg + step_g * move_dg, q.covariance_22g + step_g * widening_22g)
        return moved, distance_g


def trusted_share(move_dg: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(np.abs(move_dg).max(axis=0) / TRUST_RADIUS, 1)


def _iterate(problem: Problem, belief: Belief, regions: list[TrustRegion], rate: float) -> Optimum:
    design, informs_g, log_gain = problem.design, problem.informs_g, 0.0
    sites = [list(_sites(problem, belief, k)) for k in range(len(design.members))]
    between = belief.deviations
    if design.deviations and between:
        each_group = (_on_deviations(problem, belief, k, each) for k, each in enumerate(sites))
        between, log_gain = deviations.update(
            design.deviations, between, each_group, informs_g, rate
        )
    joints = [
        Joint(design, each, between and between.variance_g, anchors)
        for each, anchors in zip(sites, problem.anchors, strict=True)
    ]
    # Anchored genes do not follow the levels' prior, but they inform it. Learned from the rare
    # genes alone, which are chosen by their counts, its sd would collapse.
    cavity = Cavity(*np.empty((2, len(joints), len(informs_g))))
    for k, (joint, group) in enumerate(zip(joints, belief.groups, strict=True)):
        cavity.slope[k], cavity.bend[k] = _trusted_cavity(joint.counts, group, 0)
    learned_levels, level_prior, gain = levels.update(belief.levels, cavity, informs_g, rate)
    log_gain += gain

    q, groups, of_genes, distances = list(belief.q), [], [], []
    for k, (joint, members) in enumerate(zip(joints, design.members, strict=True)):
        level = Normal(level_prior.mean[k], level_prior.variance[k])
        group, gain = _with_priors(
            problem, belief.groups[k], joint, level, problem.anchors[k], rate
        )
        posterior, log_gain = joint.posterior(group.prior), log_gain + gain
        move_dg = posterior.mean_dg - group.point_dg
        groups.append(group._replace(point_dg=group.point_dg + trusted_share(move_dg) * move_dg))

        floor_dg = np.einsum("iig->ig", posterior.covariance_ddg).copy()
        floor_dg[:2] = [[0], [group.learned[0].location_variance * (design.odds_ratio == "shared")]]
        for s, target in zip(members, joint.of_strata(posterior), strict=True):
            mean_dg = target.mean_dg - belief.shift_s[s] * design.shift_d[:, None]
            q[s], distance_g = regions[s].move(q[s], target._replace(mean_dg=mean_dg), floor_dg)
            distances.append(distance_g.astype(np.float32))
        share_s = problem.share_s[members]
        gradient_s, information_ss = joint.on_shifts(posterior, share_s, informs_g)
        odds_pull = group.learned[0].hyper_3[0] - ODDS_LOCATION
        of_genes.append(
            (gradient_s + odds_pull * share_s, information_ss + np.outer(share_s, share_s))
        )

    step = shifts.newton(design, problem.cells, belief.shift_s, belief.totals, of_genes, rate)
    distance = np.max([np.quantile(distances, 1 - STRAGGLERS, method="higher"), step.distance])
    belief = belief._replace(q=q, groups=groups, levels=learned_levels, deviations=between)
    return Optimum(belief, joints, step, log_gain, float(distance), 0)


def _sites(problem: Problem, belief: Belief, k: int) -> Iterator[Site]:
    """On the common scale."""
    design, variance_dg = problem.design, belief.groups[k].prior.variance
    precision_g = 1 / (np.abs(design.to_stratum[1]) @ variance_dg)
    for s in design.members[k]:
        site = problem.evidence[s].site(belief.q[s], problem.share_s[s] * precision_g)
        yield site.moved(-belief.shift_s[s] * design.shift_d)


def _on_deviations(
    problem: Problem, belief: Belief, k: int, sites: list[Site]
) -> tuple[Cavity, list[Cavity]]:
    design, (point_dg, prior, _), strata = problem.design, belief.groups[k], []
    centre_g = design.to_stratum[0] @ point_dg
    for s, site in zip(design.members[k], sites, strict=True):
        own_dg = belief.q[s].mean_dg + belief.shift_s[s] * design.shift_d[:, None]
        bend_g, deviation_g = site.bend_ddg[0, 0], own_dg[0] - centre_g
        cavity = Cavity(site.gradient(own_dg)[0] + bend_g * deviation_g, bend_g)
        is_heavy = design.mean_expression != GAUSSIAN
        strata.append(cavity.peaking_within(shapes.REACH, deviation_g) if is_heavy else cavity)
    slope_g, bend_g = (prior.mean[0] - point_dg[0]) / prior.variance[0], 1 / prior.variance[0]
    if anchors := problem.anchors[k]:
        slope_g = slope_g + anchors.precision_g * (anchors.log_anchor_g - centre_g)
        bend_g = bend_g + anchors.precision_g
    return Cavity(slope_g, bend_g), strata


def _trusted_cavity(site: Site, group: Group, axis: int) -> Cavity:
    own = Normal(group.prior.mean[axis], group.prior.variance[axis])
    return site.cavity(axis, group.prior).within(TRUST_RADIUS, group.point_dg[axis], own)


def _with_priors(
    problem: Problem,
    group: Group,
    joint: Joint,
    level: Normal,
    anchors: Anchors | None,
    rate: float,
) -> tuple[Group, float]:
    """Each coordinate's prior in turn, given the others as they then stand."""
    prior, log_gain = Normal(*map(np.copy, group.prior)), 0.0
    group = Group(group.point_dg, prior, list(group.learned))
    prior.mean[0], prior.variance[0] = level
    if anchors:
        prior.variance[0, anchors.precision_g > 0] = FLAT_VARIANCE
    for axis, family in enumerate(problem.design.shapes.values(), 1):
        cavity = (
            joint.whole.cavity(axis, prior) if axis > 1 else _trusted_cavity(joint.whole, group, 1)
        )
        before = Normal(prior.mean[axis], prior.variance[axis])
        inputs = group.learned[axis - 1].hyper_3, cavity, group.point_dg[axis], before
        found = shapes.update(family, axis > 1, *inputs, problem.informs_g, rate)
        group.learned[axis - 1], log_gain = found.learned, log_gain + found.log_gain
        prior.mean[axis], prior.variance[axis] = found.prior
    return group, log_gain
