"""Gaussian factors over each gene's few coordinates, with the genes on the last axis."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from scribe_dist.models.contract import Leaf

LEAST_GAIN = 0.05
"""Keeps a step finite while a prior is still too wide for a likelihood that curves upward."""


class Normal(NamedTuple):
    """Independent in each coordinate."""

    mean: Leaf
    variance: Leaf

    def of(self, axis: int) -> "Normal":
        return Normal(self.mean[axis], self.variance[axis])

    def toward(self, other: "Normal", share: Leaf) -> "Normal":
        """In the natural parameters."""
        own, others = (1 - share) / self.variance, share / other.variance
        return Normal((own * self.mean + others * other.mean) / (own + others), 1 / (own + others))


class Cavity(NamedTuple):
    """exp(slope x − bend x² / 2): what all but its own prior says of one coordinate."""

    slope: Leaf
    bend: Leaf

    def pull(self, prior: Normal) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the negative curvature of the log evidence, in the prior's mean."""
        gain = 1 / np.maximum(1 + self.bend * prior.variance, LEAST_GAIN)
        return gain * (self.slope - self.bend * prior.mean), gain * self.bend

    def scores(self, prior: Normal, informs_g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log evidence's gradient and information, in the prior's mean and its log sd."""
        pull_g, stiffness_g = self.pull(prior)
        informed_g, square_g = prior.variance * stiffness_g, prior.variance * pull_g**2
        gradient_2 = np.array([pull_g @ informs_g, (square_g - informed_g) @ informs_g])
        cross, expected = 2 * (informed_g * pull_g) @ informs_g, 2 * informed_g**2 @ informs_g
        observed = 4 * (informed_g * square_g) @ informs_g - expected - 2 * gradient_2[1]
        bends = [[stiffness_g @ informs_g, cross], [cross, max(observed, expected)]]
        return gradient_2, np.array(bends)

    def mapped(self, offset: Leaf, factor: Leaf) -> "Cavity":
        """As a function of offset + factor x."""
        bend = self.bend / factor**2
        return Cavity(self.slope / factor + bend * offset, bend)

    def within(self, radius: float, point: np.ndarray, prior: Normal) -> "Cavity":
        """Weakened so that the posterior stays near the point at which the site was taken.

        From farther away it would widen a learned prior, and so its own next move, without end.
        """
        move = prior.mean + prior.variance * self.pull(prior)[0] - point
        if np.abs(move).max() <= radius:
            return self
        share = 1 / np.maximum(np.abs(move) / radius, 1)
        bend = np.maximum(self.bend, share * self.bend)
        gradient = self.slope - self.bend * point
        trusted = bend * share * move + (point + share * move - prior.mean) / prior.variance
        trusted = trusted.clip(np.minimum(gradient, 0), np.maximum(gradient, 0))
        return Cavity(np.where(share < 1, trusted + bend * point, self.slope), bend)

    def peaking_within(self, reach: float, point: np.ndarray) -> "Cavity":
        """For a heavy tail, into which a nearly straight site would promise gains without end."""
        gradient = self.slope - self.bend * point
        bend = np.maximum(self.bend, np.abs(gradient) / reach)
        return Cavity(gradient + bend * point, bend)


class Site(NamedTuple):
    """exp(slope · x − x · bend x / 2)."""

    slope_dg: np.ndarray
    bend_ddg: np.ndarray

    def gradient(self, point_dg: np.ndarray) -> np.ndarray:
        return self.slope_dg - times(self.bend_ddg, point_dg)

    def along(self, direction_d: np.ndarray) -> np.ndarray:
        """bend @ direction."""
        return np.tensordot(direction_d, self.bend_ddg, 1)

    def moved(self, offset_d: np.ndarray) -> "Site":
        """As a function of x − offset."""
        return Site(self.slope_dg - self.along(offset_d), self.bend_ddg)

    def mapped(self, matrix_dd: np.ndarray) -> "Site":
        """As a function of y, where x = matrix @ y."""
        if (matrix_dd == np.eye(len(matrix_dd))).all():
            return self
        return Site(matrix_dd.T @ self.slope_dg, sandwiched(matrix_dd.T, self.bend_ddg))

    def blurred(self, axis: int, variance_g: np.ndarray) -> "Site":
        """With a normal error in one coordinate integrated out."""
        row_dg = self.bend_ddg[axis]
        share_dg = row_dg * (variance_g / np.maximum(1 + variance_g * row_dg[axis], LEAST_GAIN))
        return Site(
            self.slope_dg - share_dg * self.slope_dg[axis],
            self.bend_ddg - share_dg[:, None] * row_dg,
        )

    def cavity(self, axis: int, prior: Normal) -> Cavity:
        """With each other coordinate integrated out under its prior, and dropped."""
        order = np.roll(np.arange(len(self.slope_dg)), -axis)
        slope_dg, bend_ddg = (
            self if axis == 0 else (self.slope_dg[order], self.bend_ddg[np.ix_(order, order)])
        )
        for other in order[:0:-1]:
            mean_g, variance_g, row_eg = prior.mean[other], prior.variance[other], bend_ddg[-1, :-1]
            variance_g = variance_g / np.maximum(1 + variance_g * bend_ddg[-1, -1], LEAST_GAIN)
            mean_g = mean_g + variance_g * (slope_dg[-1] - bend_ddg[-1, -1] * mean_g)
            slope_dg = slope_dg[:-1] - row_eg * mean_g
            bend_ddg = bend_ddg[:-1, :-1] - variance_g * row_eg * row_eg[:, None]
        return Cavity(slope_dg[0], bend_ddg[0, 0])

    def posterior(self, prior: Normal) -> tuple[np.ndarray, np.ndarray]:
        covariance_ddg = inverse(
            self.bend_ddg + np.eye(len(prior.mean))[:, :, None] / prior.variance
        )
        return prior.mean + times(covariance_ddg, self.gradient(prior.mean)), covariance_ddg


def product(sites: Iterable[Site]) -> Site:
    return functools.reduce(lambda one, other: Site(*map(np.add, one, other)), sites)


def times(matrix_ddg: np.ndarray, vector_dg: np.ndarray) -> np.ndarray:
    return np.einsum("ijg,jg->ig", matrix_ddg, vector_dg)


def sandwiched(outer_dd: np.ndarray, matrix_ddg: np.ndarray) -> np.ndarray:
    """outer @ matrix @ outer.T"""
    return outer_dd @ np.tensordot(outer_dd, matrix_ddg, 1)


def inverse(matrix_ddg: np.ndarray) -> np.ndarray:
    """Of symmetric matrices that should be positive definite, by sweeping each pivot in turn."""
    swept_ddg = matrix_ddg.copy()
    for axis in range(len(matrix_ddg)):
        row_dg = swept_ddg[axis].copy()
        pivot_g = 1 / np.maximum(row_dg[axis], 1e-10 * np.abs(matrix_ddg[axis, axis]))
        share_dg = row_dg * pivot_g
        swept_ddg -= share_dg[:, None] * row_dg
        swept_ddg[axis] = swept_ddg[:, axis] = share_dg
        swept_ddg[axis, axis] = -pivot_g
    return -swept_ddg


def semidefinite(matrix_ddg: np.ndarray) -> np.ndarray:
    """Pivot by pivot, with none below 0 and no partial correlation beyond 1."""
    rest_ddg, found_ddg = matrix_ddg.copy(), np.zeros_like(matrix_ddg)
    for axis in range(len(matrix_ddg)):
        sd_eg = np.sqrt(np.einsum("iig->ig", rest_ddg)[axis:].clip(0))
        column_eg = (rest_ddg[axis, axis:] / (sd_eg[0] + 1e-150)).clip(-sd_eg, sd_eg)
        outer_eeg = column_eg[:, None] * column_eg
        rest_ddg[axis:, axis:] -= outer_eeg
        found_ddg[axis:, axis:] += outer_eeg
    return found_ddg


def cholesky(matrix_ddg: np.ndarray) -> np.ndarray:
    """The lower factor, with any negative pivot taken as 0."""
    rest_ddg, factor_ddg = matrix_ddg.copy(), np.zeros_like(matrix_ddg)
    for axis in range(len(matrix_ddg)):
        pivot_g = rest_ddg[axis, axis]
        column_dg = rest_ddg[axis:, axis] * (pivot_g > 0) / np.sqrt(np.maximum(pivot_g, 1e-300))
        factor_ddg[axis:, axis] = column_dg
        rest_ddg[axis:, axis:] -= column_dg[:, None] * column_dg
    return factor_ddg
