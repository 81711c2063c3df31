"""The priors over genes, and the step for what all genes share.

The shared locations are the means of log μ and log φ over genes, and a shift along the direction
(log μ + s, log φ − s, log ν − s) that the likelihood cannot see. Given each gene's likelihood as
a Gaussian site, their marginal likelihood is Gaussian, so one Newton step solves for all three.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.models import pairs
from scribe_dist.models.contract import Leaf

SHIFT_DIRECTION = np.array([1.0, -1.0])
LOCATION_PRIOR_SD = np.array([10.0, 1.0])
MU_SPREAD_PRIOR_SD, PHI_SPREAD_PRIOR_SD = 5.0, 0.5


class Hyper(NamedTuple):
    location_3: Leaf
    """The mean of log μ, the mean of log φ, and the shift."""
    log_spread_2: Leaf
    """The log of the sd over genes of log μ and of log φ."""


class Priors(NamedTuple):
    observed_g: Leaf
    """Genes with a count. The others follow the hierarchy but do not inform it."""
    anchored_g: Leaf
    log_anchor_g: Leaf
    anchor_sigma: float
    shared_phi: bool
    shift_precision: Leaf
    """The capture prior's precision for the shift; 0 where capture is fixed."""
    shift_mean: Leaf


def moments(hyper: Hyper, priors: Priors) -> tuple[Array, Array]:
    """The mean and variance of each gene's prior, shifted to the scale of the cells' summary."""
    mean_2g = (hyper.location_3[None, :, None] * _design(priors)).sum(axis=1)
    mean_2g = mean_2g.at[0].add(priors.anchored_g * priors.log_anchor_g)
    variance_2 = jnp.exp(2 * hyper.log_spread_2)[:, None]
    variance_2g = _learned(priors) * variance_2
    return mean_2g, variance_2g.at[0].add(priors.anchored_g * priors.anchor_sigma**2)


def natural_gradient(
    hyper: Hyper, priors: Priors, log_mu_g: Array, pull_2g: Array, stiffness_22g: Array
) -> tuple[Hyper, Array]:
    """The Fisher scoring step, and the covariance of the three locations.

    `pull` and `stiffness` are the gradient and negative Hessian, in the prior's mean, of each
    gene's log marginal likelihood.
    """
    pull_2g, stiffness_22g = pull_2g * priors.observed_g, stiffness_22g * priors.observed_g
    design_23g = _design(priors)
    prior_gradient = jax.grad(
        lambda hyper: log_hyperprior(hyper, priors) + _anchored_evidence(hyper, priors, log_mu_g)
    )(hyper)
    n_anchored_2 = jnp.array([priors.anchored_g.sum(), 0])
    variance_2 = jnp.exp(2 * hyper.log_spread_2)

    gradient_3 = jnp.einsum("itg,ig->t", design_23g, pull_2g) + prior_gradient.location_3
    information_33 = jnp.einsum("isg,itg->st", design_23g, pairs.product(stiffness_22g, design_23g))
    # Away from the optimum the sites can sum to negative curvature: take its size.
    values, vectors = jnp.linalg.eigh(information_33)
    information_33 = (vectors * jnp.abs(values)) @ vectors.T
    information_33 += jnp.diag(jnp.append(LOCATION_PRIOR_SD**-2, priors.shift_precision))
    information_33 += n_anchored_2[0] / variance_2[0] * np.outer([1, 0, -1], [1, 0, -1])
    is_free_3 = jnp.array([True, True, priors.shift_precision > 0])
    are_free_33 = jnp.outer(is_free_3, is_free_3)
    covariance_33 = are_free_33 * jnp.linalg.inv(jnp.where(are_free_33, information_33, jnp.eye(3)))

    variance_2g = _learned(priors) * variance_2[:, None]
    informed_2g = variance_2g * jnp.stack([stiffness_22g[0, 0], stiffness_22g[1, 1]])
    gradient_2 = (variance_2g * pull_2g**2 - informed_2g).sum(axis=1) + prior_gradient.log_spread_2
    prior_bend_2 = jnp.diag(jax.hessian(_log_spread_prior)(hyper.log_spread_2))
    information_2 = 2 * ((informed_2g**2).sum(axis=1) + n_anchored_2)
    information_2 += jnp.maximum(-prior_bend_2, 1)
    return Hyper(covariance_33 @ gradient_3, gradient_2 / information_2), covariance_33


def shared_covariance(priors: Priors, response_22g: Array, covariance_33: Array) -> Array:
    """What the locations' uncertainty adds to each gene's covariance, the common scale included.

    `response` is the derivative of a gene's posterior mean in its prior's mean.
    """
    effect_23g = pairs.product(response_22g, _design(priors))
    effect_23g = effect_23g.at[:, 2].add(SHIFT_DIRECTION[:, None])
    weighted_23g = jnp.einsum("st,jtg->jsg", covariance_33, effect_23g)
    return (effect_23g[:, None] * weighted_23g[None]).sum(axis=2)


def log_hyperprior(hyper: Hyper, priors: Priors) -> Array:
    """Up to a constant; the shift's term is the change in the cells' log prior."""
    shift = hyper.location_3[2]
    return (
        _log_spread_prior(hyper.log_spread_2)
        - 0.5 * jnp.sum((hyper.location_3[:2] / LOCATION_PRIOR_SD) ** 2)
        + priors.shift_precision * shift * (priors.shift_mean - shift / 2)
    )


def _anchored_evidence(hyper: Hyper, priors: Priors, log_mu_g: Array) -> Array:
    """Anchored genes do not follow the prior of log μ, but they inform it.

    Learned from the rare genes alone, which are chosen by their counts, its sd would collapse,
    and their intervals with it.
    """
    (location, _, shift), log_spread = hyper.location_3, hyper.log_spread_2[0]
    score_g = (log_mu_g + shift - location) * jnp.exp(-log_spread)
    return -jnp.sum(priors.anchored_g * (score_g**2 / 2 + log_spread))


def _log_spread_prior(log_spread_2: Array) -> Array:
    """A half-normal sd for log μ and a softplus-normal one for log φ, as densities of the logs."""
    mu_spread, phi_spread = jnp.exp(log_spread_2)
    log_jacobian = log_spread_2.sum() - jnp.log(-jnp.expm1(-phi_spread))
    before_softplus = phi_spread + jnp.log(-jnp.expm1(-phi_spread))
    scores = jnp.array([mu_spread / MU_SPREAD_PRIOR_SD, before_softplus / PHI_SPREAD_PRIOR_SD])
    return log_jacobian - 0.5 * jnp.sum(scores**2)


def _learned(priors: Priors) -> Array:
    """Where a gene's prior variance is the learned one."""
    phi_varies_g = jnp.full_like(priors.anchored_g, jnp.logical_not(priors.shared_phi))
    return jnp.stack([~priors.anchored_g, phi_varies_g])


def _design(priors: Priors) -> Array:
    """The derivative of each gene's prior mean in the three locations."""
    ones_g = jnp.ones(len(priors.anchored_g))
    return jnp.array(
        [[ones_g - priors.anchored_g, 0 * ones_g, -ones_g], [0 * ones_g, ones_g, ones_g]]
    )
