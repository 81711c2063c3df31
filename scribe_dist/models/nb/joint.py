"""One group's genes as a Gaussian: its strata's sites, tied by their deviations."""

from typing import NamedTuple

import numpy as np

from scribe_dist.models import sites
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.sites import Normal, Site


class Anchors(NamedTuple):
    """A normal prior on the log of a group's mean count at full capture."""

    log_anchor_g: np.ndarray
    precision_g: np.ndarray
    """0 where there is none."""

    def site(self, n_coordinates: int) -> Site:
        first_d1 = np.eye(n_coordinates, 1)
        return Site(
            first_d1 * (self.precision_g * self.log_anchor_g),
            first_d1[:, None] * first_d1 * self.precision_g,
        )


class Posterior(NamedTuple):
    mean_dg: np.ndarray
    covariance_ddg: np.ndarray


class Joint:
    def __init__(
        self,
        design: Design,
        strata: list[Site],
        deviation_g: np.ndarray | None,
        anchors: Anchors | None,
    ) -> None:
        """The sites are on the common scale. `deviation` is the variance between datasets."""
        self._design, self.strata, self._deviation_g = design, strata, deviation_g
        self._factors = [
            each if deviation_g is None else each.blurred(0, deviation_g) for each in strata
        ]
        self.counts = self.whole = sites.product(self._factors).mapped(design.to_stratum)
        if anchors is not None:
            self._factors.append(anchors.site(len(design.shift_d)))
            self.whole = sites.product([self.counts, self._factors[-1].mapped(design.to_stratum)])

    def posterior(self, prior: Normal) -> Posterior:
        return Posterior(*self.whole.posterior(prior))

    def deviation(self, stratum: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Given the group's point in a stratum's coordinates: its mean at 0, slope and variance."""
        slope_dg, bend_ddg = self.strata[stratum]
        assert self._deviation_g is not None
        variance_g = self._deviation_g / (1 + self._deviation_g * bend_ddg[0, 0])
        return variance_g * slope_dg[0], -variance_g * bend_ddg[0], variance_g

    def of_strata(self, posterior: Posterior) -> list[Gaussian]:
        matrix_dd, covariance_ddg = self._design.to_stratum, posterior.covariance_ddg
        if self._design.canonical or self._design.extras:
            covariance_ddg = sites.sandwiched(matrix_dd, covariance_ddg)
        group = Gaussian(matrix_dd @ posterior.mean_dg, covariance_ddg)
        if self._deviation_g is None:
            return [group._replace(covariance_22g=covariance_ddg[:2, :2])]
        return [self._with_deviation(group, stratum) for stratum in range(len(self.strata))]

    def _with_deviation(self, group: Gaussian, stratum: int) -> Gaussian:
        at_zero_g, slope_dg, variance_g = self.deviation(stratum)
        mean_dg, covariance_22g = group.mean_dg.copy(), group.covariance_22g[:2, :2].copy()
        mean_dg[0] += at_zero_g + (slope_dg * group.mean_dg).sum(axis=0)
        row_dg = slope_dg + np.eye(len(slope_dg), 1)
        first_dg = sites.times(group.covariance_22g, row_dg)
        covariance_22g[0, 0] = (row_dg * first_dg).sum(axis=0) + variance_g
        covariance_22g[0, 1] = covariance_22g[1, 0] = first_dg[1]
        return Gaussian(mean_dg, covariance_22g)

    def on_shifts(
        self, posterior: Posterior, share_s: np.ndarray, informs_g: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and information in the strata's shifts.

        The locations of the group's priors follow the mean shift, which `share` weighs.
        """
        if len(self._factors) == 1:
            return np.zeros(1), np.zeros((1, 1))
        shift_d, point_dg = self._design.shift_d, self._design.to_stratum @ posterior.mean_dg
        gradient_f = [shift_d @ each.gradient(point_dg) @ informs_g for each in self._factors]
        coupling_fdg, response_fdg = self._responses(posterior, shift_d)
        own_f = self._design.group_shift_d @ coupling_fdg @ informs_g
        information_ff = np.diag(own_f) - np.tensordot(
            coupling_fdg * informs_g, response_fdg, ((1, 2), (1, 2))
        )
        relative_fs = self._relative(share_s)
        return -np.array(gradient_f) @ relative_fs, relative_fs.T @ information_ff @ relative_fs

    def shift_effects(self, posterior: Posterior, share_s: np.ndarray) -> np.ndarray:
        """The derivative of the posterior's mean in each stratum's shift."""
        followed_sd1 = np.outer(share_s, self._design.group_shift_d)[:, :, None]
        return followed_sd1 + np.tensordot(
            self._relative(share_s).T, self._responses(posterior, self._design.shift_d)[1], 1
        )

    def deviation_effects(self, posterior: Posterior) -> np.ndarray:
        """The derivative of the posterior's mean in each stratum's deviation, but for its sign."""
        return self._responses(posterior, np.eye(len(posterior.mean_dg))[0])[1][: len(self.strata)]

    def _responses(
        self, posterior: Posterior, direction_d: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        matrix_dd = self._design.to_stratum
        coupling_fdg = np.array([matrix_dd.T @ each.along(direction_d) for each in self._factors])
        return coupling_fdg, np.einsum("ijg,fjg->fig", posterior.covariance_ddg, coupling_fdg)

    def _relative(self, share_s: np.ndarray) -> np.ndarray:
        """How far each factor moves against the priors. The anchors stay where they are."""
        return np.eye(len(self._factors), len(share_s)) - share_s

    def divergence(self, posterior: Posterior, prior: Normal) -> np.ndarray:
        """Of each gene's posterior from its priors, the anchor's included, up to a constant."""
        mean_dg, covariance_ddg = posterior
        scatter_dg = np.einsum("iig->ig", covariance_ddg) + (mean_dg - prior.mean) ** 2
        log_sd_dg = np.log(np.einsum("iig->ig", sites.cholesky(covariance_ddg)) + 1e-150)
        total_g = ((scatter_dg / prior.variance + np.log(prior.variance) - 1) / 2 - log_sd_dg).sum(
            axis=0
        )
        point_dg = self._design.to_stratum @ mean_dg
        spread_ddg = sites.sandwiched(self._design.to_stratum, covariance_ddg)
        if self._design.extras:  # their likelihood is averaged over the first coordinate alone
            bend_ddg = sites.product(self._factors[: len(self.strata)]).bend_ddg
            total_g += (
                (bend_ddg * spread_ddg).sum(axis=(0, 1)) - bend_ddg[0, 0] * spread_ddg[0, 0]
            ) / 2
        for anchor in self._factors[len(self.strata) :]:
            bend_g = anchor.bend_ddg[0, 0]
            total_g += (
                bend_g * spread_ddg[0, 0] + anchor.gradient(point_dg)[0] ** 2 / (bend_g + 1e-300)
            ) / 2
        for stratum in range(len(self.strata) * (self._deviation_g is not None)):
            at_zero_g, slope_dg, variance_g = self.deviation(stratum)
            square_g = (at_zero_g + (slope_dg * point_dg).sum(axis=0)) ** 2 + variance_g
            square_g += (slope_dg * sites.times(spread_ddg, slope_dg)).sum(axis=0)
            total_g += (
                square_g / self._deviation_g - 1 - np.log(variance_g / self._deviation_g)
            ) / 2
        return total_g
