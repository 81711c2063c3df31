"""The global step: natural-gradient ascent of every gene's Gaussian, given the cells' summary.

An iteration takes each stratum's likelihood as a Gaussian site, lets each layer of priors learn
from the sites, and moves each gene toward the posterior that they then give.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import optax

from scribe_dist.memory import trim
from scribe_dist.models.families import GAUSSIAN, SHARED, Learned
from scribe_dist.models.nb import deviations, extras, levels, shapes, shifts
from scribe_dist.models.nb.design import ODDS_LOCATION, Design
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.joint import Anchors, Joint
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.trust import RADIUS, TrustRegion, share_within_radius
from scribe_dist.models.threads import each_of
from scribe_dist.models.sites import Cavity, Normal, Site

FLAT_VARIANCE = 1e6
MANY_STRATA = 30
RATE = optax.linear_schedule(1.0, 0.2, 60, 20)
"""Of the priors' steps. Full ones settle nearly every fit; shorter ones end the rare oscillation."""


class Problem(NamedTuple):
    design: Design
    evidence: list[Evidence]
    cells: shifts.Cells
    anchors: list[Anchors | None]
    share_s: np.ndarray
    """Of its group's counts."""
    log_capture_k: np.ndarray
    """Of each group's typical cell."""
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
    warps: Sequence[shapes.Warp | None]
    """Of each group's φ."""
    step: shifts.Step
    """The next one, which is not taken."""
    log_gain: float
    distance: float
    """How far the farthest parameter still is from its optimum, in posterior sd."""
    iterations: int


def optimize(problem: Problem, belief: Belief, tolerance: float, most_iterations: int) -> Optimum:
    """It uses up `belief`."""
    regions = [TrustRegion(problem.design, q) for q in belief.q]
    rates_i = np.asarray(RATE(np.arange(most_iterations)))
    for count in itertools.count(1):
        optimum = _iterate(problem, belief, regions, float(rates_i[count - 1]))
        if optimum.distance <= tolerance or count == most_iterations:
            return optimum._replace(iterations=count)
        belief = shifted(problem, optimum.belief, optimum.step)
        del optimum  # its sites are as large as the next ones
        if len(regions) > MANY_STRATA:
            trim()
    raise AssertionError


def shifted(problem: Problem, belief: Belief, step: shifts.Step) -> Belief:
    """It uses up `belief`."""
    design = problem.design
    mean_k = np.bincount(design.group_s, problem.share_s * step.shift_s)
    for (point_dg, prior, learned), mean in zip(belief.groups, mean_k, strict=True):
        point_dg += mean * design.group_shift_d[:, None]
        prior.mean[...] += mean * design.group_shift_d[:, None]
        learned[0] = learned[0]._replace(hyper_3=learned[0].hyper_3 - [mean, 0, 0])
    location_k = belief.levels.location_k + mean_k * design.group_shift_d[0]
    return belief._replace(
        shift_s=belief.shift_s + step.shift_s,
        levels=belief.levels._replace(location_k=location_k),
        totals=shifts.moved(design.totals, belief.totals, step),
    )


def elbo(problem: Problem, optimum: Optimum) -> float:
    belief = optimum.belief

    def of_group(k: int) -> float:
        joint, prior, members = optimum.joints[k], belief.groups[k].prior, problem.design.members[k]
        total_g = sum(problem.evidence[s].log_likelihood(belief.q[s]) for s in members)
        return (total_g - joint.divergence(joint.posterior(prior), prior)) @ problem.informs_g

    of_cells = shifts.log_gain(problem.design, problem.cells, belief.shift_s, belief.totals)
    return sum(each_of(len(belief.groups), of_group)) + optimum.log_gain + of_cells


def _iterate(problem: Problem, belief: Belief, regions: list[TrustRegion], rate: float) -> Optimum:
    """It writes into the lists of `belief`, so that each old table is freed as it is replaced."""
    design, informs_g, n_groups = problem.design, problem.informs_g, len(belief.groups)

    def sites_of(k: int) -> tuple[shapes.Warp | None, list[Site]]:
        belief.groups[k], warp = _warped(problem, belief, k)
        return warp, list(_sites(problem, belief, k, warp))

    warps, sites = zip(*each_of(n_groups, sites_of), strict=True)
    log_gain = 0.0
    if design.deviations and belief.deviations:
        each_group = (_on_deviations(problem, belief, k, each) for k, each in enumerate(sites))
        found = deviations.update(design.deviations, belief.deviations, each_group, informs_g, rate)
        belief, log_gain = belief._replace(deviations=found[0]), found[1]

    # Anchored genes do not follow the levels' prior, but they inform it. Learned from the rare
    # genes alone, which are chosen by their counts, its sd would collapse.
    cavity = Cavity(*np.empty((2, n_groups, len(informs_g))))

    def joint_of(k: int) -> Joint:
        joint = Joint(
            design, sites[k], belief.deviations and belief.deviations.variance_g, problem.anchors[k]
        )
        cavity.slope[k], cavity.bend[k] = _trusted_cavity(joint.counts, belief.groups[k], 0)
        return joint

    joints = list(each_of(n_groups, joint_of))
    learned_levels, level_prior, gain = levels.update(belief.levels, cavity, informs_g, rate)
    distance_sg = np.empty((len(belief.q), len(informs_g)), np.float32)

    def solve(k: int) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
        joint, members = joints[k], design.members[k]
        level, step_g = (
            Normal(level_prior.mean[k], level_prior.variance[k]),
            regions[members[0]].size_g,
        )
        group, gain = _with_priors(
            problem, k, belief.groups[k], joint, level, warps[k], rate, step_g
        )
        posterior = joint.posterior(group.prior)
        move_dg = posterior.mean_dg - group.point_dg
        move_dg[1] *= warps[k] is None  # a warp's point stays where its tangent is
        belief.groups[k] = group._replace(
            point_dg=group.point_dg + share_within_radius(move_dg) * move_dg
        )
        for s, target in zip(members, joint.of_strata(posterior), strict=True):
            variance_dg = np.einsum("iig->ig", posterior.covariance_ddg).copy()
            variance_dg[:2] = own_variances(design, group, target)
            target = target._replace(
                mean_dg=target.mean_dg - belief.shift_s[s] * design.shift_d[:, None]
            )
            belief.q[s], distance_sg[s] = regions[s].move(belief.q[s], target, variance_dg)
        share_s, odds_pull = problem.share_s[members], group.learned[0].hyper_3[0] - ODDS_LOCATION
        gradient_s, information_ss = joint.on_shifts(posterior, share_s, informs_g)
        return gain, (gradient_s + odds_pull * share_s, information_ss + np.outer(share_s, share_s))

    gains, of_genes = zip(*each_of(n_groups, solve), strict=True)
    step = shifts.newton(design, problem.cells, belief.shift_s, belief.totals, of_genes, rate)
    distance = np.max(
        [np.quantile(distance_sg, 1 - stragglers(design), method="higher"), step.distance]
    )
    belief, log_gain = belief._replace(levels=learned_levels), log_gain + gain + sum(gains)
    return Optimum(belief, joints, warps, step, log_gain, float(distance), 0)


def stragglers(design: Design) -> float:
    """The share of the genes that a fit need not wait for: those between two modes, or on a ridge."""
    return 0.005 if design.extras else 1e-3 * (len(design.group_s) > 1)


def own_variances(design: Design, group: Group, q: Gaussian) -> np.ndarray:
    """Of log μ and log φ. A shared φ has only that of the location."""
    of_location = group.learned[0].location_variance * (design.odds_ratio == SHARED)
    return np.einsum("iig->ig", q.covariance_22g) + np.array([[0], [of_location]])


def _warped(problem: Problem, belief: Belief, k: int) -> tuple[Group, shapes.Warp | None]:
    """With the prior of φ on the tangent at which its sites are about to be taken."""
    design, (point_dg, prior, learned) = problem.design, belief.groups[k]
    if not design.extras or design.odds_ratio == SHARED:
        return belief.groups[k], None
    old = shapes.Warp.of_odds(problem.log_capture_k[k], point_dg[1])
    point_dg, prior = point_dg.copy(), Normal(*map(np.copy, prior))
    point_dg[1] = sum(
        problem.share_s[s] * (design.odds_d @ belief.q[s].mean_dg - belief.shift_s[s])
        for s in design.members[k]
    )
    new = shapes.Warp.of_odds(problem.log_capture_k[k], point_dg[1])
    prior.mean[1] = (old.offset + old.factor * prior.mean[1] - new.offset) / new.factor
    prior.variance[1] *= (old.factor / new.factor) ** 2
    return Group(point_dg, prior, learned), new


def _sites(problem: Problem, belief: Belief, k: int, warp: shapes.Warp | None) -> Iterator[Site]:
    """On the common scale."""
    design, precision_g = problem.design, 1 / belief.groups[k].prior.variance[1]
    for s in design.members[k]:
        evidence, q = problem.evidence[s], belief.q[s]
        if design.extras:
            site = evidence.warped_site(q, design.odds_d, -1 - warp.factor if warp else np.zeros(1))
        else:
            site = evidence.site(q, problem.share_s[s] * precision_g)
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
    return site.cavity(axis, group.prior).within(RADIUS, group.point_dg[axis], own)


def _with_priors(
    problem: Problem,
    k: int,
    group: Group,
    joint: Joint,
    level: Normal,
    warp: shapes.Warp | None,
    rate: float,
    step_g: np.ndarray,
) -> tuple[Group, float]:
    """Each coordinate's prior in turn, given the others as they then stand."""
    prior, log_gain = Normal(*map(np.copy, group.prior)), 0.0
    group = Group(group.point_dg, prior, list(group.learned))
    prior.mean[0], prior.variance[0] = level
    if anchors := problem.anchors[k]:
        prior.variance[0, anchors.precision_g > 0] = FLAT_VARIANCE
    for axis in range(1, len(prior.mean)):
        before, (hyper_3, _) = (
            Normal(prior.mean[axis], prior.variance[axis]),
            group.learned[axis - 1],
        )
        found = layer(problem.design, group, joint, warp, axis).update(
            hyper_3, before, problem.informs_g, rate, step_g
        )
        group.learned[axis - 1], (prior.mean[axis], prior.variance[axis]), gain = found
        log_gain += gain
    return group, log_gain


def layer(
    design: Design, group: Group, joint: Joint, warp: shapes.Warp | None, axis: int
) -> shapes.Layer:
    """`warp` is that of φ."""
    family, warp = list(design.shapes.values())[axis - 1], warp if axis == 1 else shapes.Warp()
    cavity = (
        joint.whole.cavity(axis, group.prior) if warp else _trusted_cavity(joint.whole, group, axis)
    )
    return shapes.Layer(family, warp, cavity, group.point_dg[axis])
