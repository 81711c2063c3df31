"""The global step's mathematics: programs and multipliers, given what the cells allocated."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scribe_dist.models.contract import Leaf
from scribe_dist.models.poisson import curvature
from scribe_dist.models.poisson.factors import (
    Gamma,
    Prior,
    elbo_n,
    extrapolated,
    posterior,
    product,
    ridge,
)

MULTIPLIER_SWEEPS = 2


class Layout(NamedTuple):
    """A stratum is the cells of one dataset that measured one panel of genes."""

    measured_gl: Leaf
    dataset_l: Leaf


class Evidence(NamedTuple):
    """All that the genes need from the cells."""

    counts_gk: Leaf
    usage_lk: Leaf
    """Σ exposure × θ over each stratum's cells."""
    counts_gd: Leaf
    """It is None without datasets."""


class Priors(NamedTuple):
    theta: Prior
    beta: Prior
    multiplier: Prior


class Genes(NamedTuple):
    mean_gk: Leaf
    geometric_gk: Leaf
    multiplier_gd: Leaf
    log_multiplier_gd: Leaf
    """Its expectation."""
    elbo: Leaf


def reach_gl(multiplier_gd: Leaf, layout: Layout) -> Leaf:
    """What multiplies each gene's rate in each stratum."""
    return layout.measured_gl * multiplier_gd[:, layout.dataset_l]


@jax.jit
def fitted(evidence: Evidence, multiplier_gd: Array, priors: Priors, layout: Layout) -> Genes:
    """`multiplier` is where the multipliers start from."""
    log_multiplier_gd, elbo_g = jnp.zeros_like(multiplier_gd), jnp.zeros(())
    if evidence.counts_gd is not None:
        for _ in range(MULTIPLIER_SWEEPS):
            q = _multipliers(
                evidence, _programs(evidence, multiplier_gd, priors, layout), priors, layout
            )
            multiplier_gd = q.mean_nk
        log_multiplier_gd, elbo_g = jnp.log(q.geometric_nk), elbo_n(q, priors.multiplier)
    q = _programs(evidence, multiplier_gd, priors, layout)
    is_measured_g = layout.measured_gl.any(axis=1)
    return Genes(
        q.mean_nk * is_measured_g[:, None],
        q.geometric_nk,
        multiplier_gd,
        log_multiplier_gd,
        jnp.where(is_measured_g, elbo_g + elbo_n(q, priors.beta), 0).sum(),
    )


@jax.jit
def balanced(
    evidence: Evidence,
    multiplier_gd: Array,
    priors: Priors,
    layout: Layout,
    n_cells: Array,
    prior_rates: Array,
    prior_terms_k: Array,
) -> tuple[Evidence, Priors]:
    """Put each program's scale, and the laws of the priors' rates, where the ELBO is highest.

    The last two are sums over the cells: of the rate of θ's prior over its law's mean, and of
    that rate times θ.
    """
    q = _programs(evidence, multiplier_gd, priors, layout)
    is_measured_g = layout.measured_gl.any(axis=1)
    n_genes, prior_rate_g = is_measured_g.sum(), q.prior_rate_n * is_measured_g
    shapes = n_cells * priors.theta.shape - n_genes * priors.beta.shape
    scale_k = ridge(shapes, prior_terms_k, product(prior_rate_g, q.mean_nk))

    def learned(prior: Prior, rate: Array) -> Prior:
        return prior._replace(rate=jnp.where(prior.varies, rate.astype(jnp.float32), prior.rate))

    return evidence._replace(usage_lk=(evidence.usage_lk * scale_k).astype(jnp.float32)), Priors(
        learned(priors.theta, priors.theta.rate * n_cells / prior_rates),
        learned(priors.beta, n_genes / prior_rate_g.sum()),
        priors.multiplier,
    )


@jax.jit
def by_momentum(now: Evidence, before: Evidence, momentum: Array, prior: Prior) -> Evidence:
    ratio_lk = jnp.where(before.usage_lk > 0, now.usage_lk / before.usage_lk, 1)
    return now._replace(
        counts_gk=extrapolated(now.counts_gk, before.counts_gk, momentum, prior),
        usage_lk=now.usage_lk * ratio_lk**momentum,
    )


@jax.jit
def variables(evidence: Evidence, genes: Genes, prior: Prior, sketch_mk: Array) -> dict[str, Array]:
    """Each program sums to 1. The intervals take the cells' intensities as known."""
    covariance_kkg = curvature.log_covariance(evidence.counts_gk, sketch_mk, prior.shape)
    rate_gk = genes.mean_gk / genes.mean_gk.sum(axis=0)
    return curvature.with_interval("rate", rate_gk, covariance_kkg)


def _programs(evidence: Evidence, multiplier_gd: Array, priors: Priors, layout: Layout) -> Gamma:
    usage_gk = product(reach_gl(multiplier_gd, layout), evidence.usage_lk)
    return posterior(evidence.counts_gk, usage_gk, priors.beta)


def _multipliers(evidence: Evidence, beta: Gamma, priors: Priors, layout: Layout) -> Gamma:
    usage_gl = layout.measured_gl * product(beta.mean_nk, evidence.usage_lk.T)
    usage_gd = jnp.zeros_like(evidence.counts_gd).at[:, layout.dataset_l].add(usage_gl)
    shape, rate, _ = priors.multiplier
    q = Gamma(shape + evidence.counts_gd, rate + usage_gd, jnp.full(len(usage_gd), rate))
    shapes = (
        usage_gd.shape[1] * priors.multiplier.shape - beta.shape_nk.shape[1] * priors.beta.shape
    )
    terms = (each.prior_rate_n * each.mean_nk.sum(axis=1) for each in (q, beta))
    return q._replace(rate_nk=q.rate_nk / ridge(shapes, *terms)[:, None])
