"""One group's part of an iteration. It writes into the belief, so that old tables are freed."""

from dataclasses import replace

import numpy as np

from scribe_dist.models.families import GAUSSIAN, SHARED
from scribe_dist.models.nb import shapes
from scribe_dist.models.nb.belief import Belief, Problem
from scribe_dist.models.nb.joint import Joint, Posterior
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.trust import RADIUS, TrustRegion, share_within_radius
from scribe_dist.models.sites import Cavity, Normal, Site

FLAT_VARIANCE = 1e6
"""Of an anchored gene's level, since the anchor takes the place of that prior."""


class GroupStep:
    """Making it takes the sites. Its methods then follow in the order in which they stand."""

    joint: Joint

    def __init__(self, problem: Problem, belief: Belief, k: int, odds_location: float) -> None:
        self._problem, self._design, self._belief = problem, problem.design, belief
        self.members, self._anchors = problem.design.members[k], problem.counted.anchors[k]
        self.share_s = problem.counted.share_s[self.members]
        self.point_dg, self.prior, self.learned, self._odds_2g = belief.groups[k]
        odds, *extras = self._design.shapes.values()
        self._families = [replace(odds, location=odds_location), *extras]
        self._odds_location, self.warp = odds_location, None
        self._tilt: Cavity | None = None
        if self._design.is_warped:
            self.warp = self._moved_warp(problem.counted.log_capture_k[k])
        self.sites = [self._site(s) for s in self.members]
        """On the common scale."""

    def on_deviations(self) -> tuple[Cavity, list[Cavity]]:
        """The prior and each stratum's likelihood, as functions of a change in the mean."""
        centre_g, strata = self._design.to_stratum[0] @ self.point_dg, []
        for s, site in zip(self.members, self.sites, strict=True):
            own_dg = self._belief.shifted_mean(self._design, s)
            bend_g, deviation_g = site.bend_ddg[0, 0], own_dg[0] - centre_g
            cavity = Cavity(site.gradient(own_dg)[0] + bend_g * deviation_g, bend_g)
            is_heavy = self._design.mean_expression != GAUSSIAN
            strata.append(cavity.peaking_within(shapes.REACH, deviation_g) if is_heavy else cavity)
        bend_g = 1 / self.prior.variance[0]
        slope_g = bend_g * (self.prior.mean[0] - self.point_dg[0])
        if anchors := self._anchors:
            slope_g += anchors.precision_g * (anchors.log_anchor_g - centre_g)
            bend_g += anchors.precision_g
        return Cavity(slope_g, bend_g), strata

    def on_levels(self, deviation_g: np.ndarray | None) -> Cavity:
        """Anchored genes do not follow the levels' prior, but they inform it.

        Learned from the rare genes alone, which are chosen by their counts, its sd would collapse.
        """
        self.joint = Joint(self._design, self.sites, deviation_g, self._anchors)
        cavity = self._trusted_cavity(self.joint.counts, 0)
        if self._odds_2g is None:
            return cavity
        return Cavity(*cavity.pull(Normal(-self._odds_2g[0], self._odds_2g[1])))

    def learn(self, level: Normal, rate: float, region: TrustRegion) -> float:
        """Each coordinate's prior in turn. Returns what they add to the ELBO."""
        prior, informs_g, log_gain = self.prior, self._problem.counted.informs_g, 0.0
        prior.mean[0], prior.variance[0] = (
            level if self._odds_2g is None else self._shared_out(level)
        )
        if self._anchors:
            prior.variance[0, self._anchors.precision_g > 0] = FLAT_VARIANCE
        for axis, (hyper_3, _) in enumerate(self.learned, 1):
            layer, damping = self.layer(axis), region.dampings[axis - 1]
            found = layer.update(
                hyper_3, prior.of(axis), informs_g, rate * damping.size, region.size_g
            )
            damping.observe(found[0].hyper_3 - hyper_3)
            if axis == 1 and self._odds_2g is not None:
                self._odds_2g[...] = layer.untilted_moments(found[0].hyper_3)
            self.learned[axis - 1], (prior.mean[axis], prior.variance[axis]), gain = found
            log_gain += gain
        return log_gain

    def move(self, posterior: Posterior, regions: list[TrustRegion]) -> list[np.ndarray]:
        """Toward the posterior. Returns how far each stratum's genes were from it, in sd."""
        belief, move_dg, distances = self._belief, posterior.mean_dg - self.point_dg, []
        move_dg[1] *= self.warp is None  # a warp's point stays where its tangent is
        self.point_dg += share_within_radius(move_dg) * move_dg
        variance_dg = np.einsum("iig->ig", posterior.covariance_ddg).copy()
        for s, target in zip(self.members, self.joint.of_strata(posterior), strict=True):
            variance_dg[:2] = self.own_variances(target)
            mean_dg = target.mean_dg - belief.shift_s[s] * self._design.shift_d[:, None]
            target = target._replace(mean_dg=mean_dg)
            belief.q[s], distance_g = regions[s].move(belief.q[s], target, variance_dg)
            distances.append(distance_g)
        return distances

    def on_shifts(self, posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
        """The genes' gradient and information, and those of the prior of φ's location."""
        share_s, informs_g = self.share_s, self._problem.counted.informs_g
        gradient_s, information_ss = self.joint.on_shifts(posterior, share_s, informs_g)
        if self._design.totals:  # or it would drag the totals' common level through their tails
            return gradient_s, information_ss
        pull = self.learned[0].hyper_3[0] - self._odds_location
        return gradient_s + pull * share_s, information_ss + np.outer(share_s, share_s)

    def posterior(self) -> Posterior:
        return self.joint.posterior(self.prior)

    def layer(self, axis: int) -> shapes.Layer:
        family, site = self._families[axis - 1], self.joint.whole
        warp = self.warp if axis == 1 else shapes.Warp()
        cavity = site.cavity(axis, self.prior) if warp else self._trusted_cavity(site, axis)
        return shapes.Layer(
            family, warp, cavity, self.point_dg[axis], self._tilt if axis == 1 else None
        )

    def own_variances(self, q: Gaussian) -> np.ndarray:
        """Of log μ and log φ. A shared φ has only that of the location."""
        of_location = self.learned[0].location_variance * (self._design.odds_ratio == SHARED)
        return np.einsum("iig->ig", q.covariance_22g) + np.array([[0], [of_location]])

    def _shared_out(self, level: Normal) -> Normal:
        """The prior of log r, as a tilt of log φ, and as the prior of log μ that is returned."""
        assert self._odds_2g is not None
        pull_g, stiffness_g = self._trusted_cavity(self.joint.counts, 0).pull(level)
        follows_g = self._anchors.precision_g == 0 if self._anchors else 1
        self._tilt = Cavity(-pull_g * follows_g, stiffness_g * follows_g)
        return Normal(level.mean - self._odds_2g[0], level.variance + self._odds_2g[1])

    def _moved_warp(self, log_capture: float) -> shapes.Warp:
        """Put the prior of φ on the tangent at which its sites are about to be taken."""
        design, prior = self._design, self.prior
        old = shapes.Warp.of_odds(log_capture, self.point_dg[1])
        odds_sg = [design.odds_d @ self._belief.shifted_mean(design, s) for s in self.members]
        self.point_dg[1] = self.share_s @ odds_sg
        new = shapes.Warp.of_odds(log_capture, self.point_dg[1])
        prior.mean[1] = (old.offset + old.factor * prior.mean[1] - new.offset) / new.factor
        prior.variance[1] *= (old.factor / new.factor) ** 2
        return new

    def _site(self, s: int) -> Site:
        design, evidence, q = self._design, self._problem.evidence[s], self._belief.q[s]
        if design.extras:
            bend_g = -1 - self.warp.factor if self.warp else np.zeros(1)
            site = evidence.warped_site(q, design.odds_d, bend_g)
        else:
            site = evidence.site(q, self._problem.counted.share_s[s] / self.prior.variance[1])
        return site.moved(-self._belief.shift_s[s] * design.shift_d)

    def _trusted_cavity(self, site: Site, axis: int) -> Cavity:
        return site.cavity(axis, self.prior).within(
            RADIUS, self.point_dg[axis], self.prior.of(axis)
        )
