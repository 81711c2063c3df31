"""The Gamma posterior of one factor given the other. It is the same for cells and for genes.

A row is a cell or a gene. Its `counts` are those allocated to each program, and its `usage` is
the rate at which one unit of the factor would yield them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, gammaln

from scribe_dist.models.contract import Leaf

NEWTON_STEPS = 5


class Prior(NamedTuple):
    shape: Leaf
    rate: Leaf
    varies: Leaf
    """If so, each row has a rate of its own, and `rate` is that of their exponential law."""


class Gamma(NamedTuple):
    shape_nk: Array
    rate_nk: Array
    prior_rate_n: Array

    @property
    def mean_nk(self) -> Array:
        return self.shape_nk / self.rate_nk

    @property
    def geometric_nk(self) -> Array:
        """exp E[log], by which a count is allocated."""
        return jnp.exp(digamma(self.shape_nk)) / self.rate_nk


def posterior(counts_nk: Array, usage_nk: Array, prior: Prior) -> Gamma:
    shape_nk, target = prior.shape + counts_nk, 1 + counts_nk.shape[1] * prior.shape
    # A row's rate x solves x (rate + Σ shape / (usage + x)) = target. The left side is concave, so
    # Newton's steps rise to the root from a point below it.
    x_n = jnp.maximum(
        target / (prior.rate + (shape_nk / usage_nk).sum(axis=1)),
        (target - shape_nk.sum(axis=1)) / prior.rate,
    )
    for _ in range(NEWTON_STEPS):
        inverse_nk = 1 / (usage_nk + x_n[:, None])
        excess_n = x_n * (prior.rate + (shape_nk * inverse_nk).sum(axis=1)) - target
        x_n -= excess_n / (
            prior.rate + (shape_nk * inverse_nk * (usage_nk * inverse_nk)).sum(axis=1)
        )
    x_n = jnp.where(prior.varies, x_n, prior.rate)
    return Gamma(shape_nk, usage_nk + x_n[:, None], x_n)


def elbo_n(q: Gamma, prior: Prior) -> Array:
    """Minus each row's divergence from the prior, its own rate's included."""
    shape_nk, n_programs = q.shape_nk, q.shape_nk.shape[1]
    terms_nk = (
        _entropy(shape_nk, prior.shape)
        + prior.shape * jnp.log(q.prior_rate_n[:, None] / q.rate_nk)
        - q.prior_rate_n[:, None] * q.mean_nk
        - gammaln(prior.shape)
    )
    target, scaled_n = 1.0 + n_programs * prior.shape, prior.rate * q.prior_rate_n
    of_rate_n = jnp.log(scaled_n) - scaled_n + gammaln(target) + target * (1 - jnp.log(target))
    return terms_nk.sum(axis=1).astype(float) + jnp.where(prior.varies, of_rate_n, 0)


def _entropy(shape: Array, prior_shape: Array) -> Array:
    """Against x^(prior_shape - 1) dx. Stirling's series spares float32 a cancellation."""
    exact = gammaln(shape) + shape - shape * digamma(shape)
    series = 0.5 * (1 + jnp.log(2 * jnp.pi / shape)) + (1 - 1 / (15 * shape**2)) / (6 * shape)
    return jnp.where(shape < 8, exact, series) + prior_shape * digamma(shape)


def extrapolated(counts_nk: Array, before_nk: Array, momentum: Array, prior: Prior) -> Array:
    """Onward in log shape, keeping each row's total. A momentum of -1 goes back to `before`."""
    shape_nk = prior.shape + counts_nk
    growth_nk = jnp.expm1(momentum * jnp.log(shape_nk / (prior.shape + before_nk)))
    return with_totals(jnp.maximum(counts_nk + shape_nk * growth_nk, 0), counts_nk)


def with_totals(moved_nk: Leaf, counts_nk: Leaf) -> Leaf:
    return moved_nk * (counts_nk.sum(axis=1) / moved_nk.sum(axis=1).clip(1e-20))[:, None]


def product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")


def ridge(shapes: Array, grown: Array, shrunk: Array) -> Array:
    """The c that maximizes shapes × log c - grown × c - shrunk / c.

    One factor times c and another over c leave the likelihood as it is, and updates in turn only
    crawl along that line. These are the priors' terms, which choose the place on it.
    """
    root = jnp.sqrt(shapes**2 + 4 * grown * shrunk)
    return jnp.where(shapes > 0, (root + shapes) / (2 * grown), 2 * shrunk / (root - shapes))
