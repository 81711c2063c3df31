"""Between rounds: how far the genes moved, and where the cells should meet them next."""

from typing import NamedTuple

import numpy as np

from scribe_dist.models.acceleration import Trail, extrapolate
from scribe_dist.models.nb.belief import Belief, Problem, copy_as
from scribe_dist.models.nb.genes import Optimum
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.trust import SHARP_VARIANCE

SETTLED_SD, SETTLED_CHANGE, SETTLED_SHARE = 0.05, 0.001, 0.99
SLOWEST_ALLOWANCE = 5
"""Of the other genes none may move more than this many times as far: they are the most abundant."""


class Advance(NamedTuple):
    q: list[Gaussian]
    trails: list[Trail]
    movement: float


def advance(
    problem: Problem, optimum: Optimum, belief: Belief, given: list[Gaussian], trails: list[Trail]
) -> Advance:
    """`belief` is the optimum's after its step, and `given` what the cells were fitted to."""
    design, informs_g = problem.design, problem.counted.informs_g
    q, next_trails, moved, slowest = list(given), [], [], 0.0
    for group, trail in zip(optimum.groups, trails, strict=True):
        members = group.members
        found_sdg = np.array([belief.shifted_mean(design, s) for s in members])
        given_s2g = np.array([given[s].mean_dg[:2] for s in members])
        own_s2g = np.array([group.own_variances(belief.q[s]) for s in members])
        sd_s2g = np.sqrt(own_s2g + np.diag(optimum.step.covariance)[members, None, None])
        weight_s2g = informs_g / np.maximum(SETTLED_SD * sd_s2g, SETTLED_CHANGE)
        moved_s2g = weight_s2g * np.abs(found_sdg[:, :2] - given_s2g)
        moved.append(moved_s2g.max(axis=1)[:, informs_g > 0].astype(np.float32))
        slowest = np.max(moved_s2g[:, 0], where=own_s2g[:, 0] < SHARP_VARIANCE, initial=slowest)
        trail, found_sdg[:, :2] = extrapolate(trail, given_s2g, found_sdg[:, :2].copy(), weight_s2g)
        next_trails.append(copy_as(np.float32, trail))
        for s, mean_dg in zip(members, found_sdg, strict=True):
            q[s] = copy_as(np.float32, belief.q[s]._replace(mean_dg=mean_dg))
    shares = SETTLED_SHARE, 1 - design.stragglers
    most, nearly_all = np.quantile(np.concatenate(moved), shares, method="higher")
    between_rounds = [most, nearly_all / SLOWEST_ALLOWANCE, slowest / SLOWEST_ALLOWANCE]
    # With fixed capture the summary never changes, so one global step is the whole fit.
    between_rounds *= bool(problem.cells.precision_s.any())
    return Advance(q, next_trails, float(np.max([*between_rounds, optimum.distance / SETTLED_SD])))
