"""The priors of φ, the gate and ω, by expectation propagation.

Each is a mixture of normals in the coordinate that the likelihood is quadratic in, so its product
with a cavity is known. The genes are solved under the one normal that gives the same moments.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr
from scipy.special import expit

from scribe_dist.models import families
from scribe_dist.models.families import GAUSSIAN, SHARED, Family, Learned
from scribe_dist.models.quantiles import LEVELS
from scribe_dist.models.sites import LEAST_GAIN, Cavity, Normal

STEP = 0.3
BANK = np.arange(-20, 4.1, STEP)
"""Values of logit gate or log ω. Their prior is a mixture of one narrow normal for each."""
BANK_MEAN, BANK_VARIANCE = np.logaddexp(0, BANK), (0.6 * STEP * expit(BANK)) ** 2
REACH, MOST_GROWTH, LEAST_SHARE = 3.0, 1.65, 0.01
BANK_STEPS, BISECTIONS = 4, 22


class Mixture(NamedTuple):
    log_weight_lg: Array
    mean_lg: Array
    variance_lg: Array


class Update(NamedTuple):
    learned: Learned
    prior: Normal
    log_gain: float
    """What the family and its hyperprior add to the ELBO under the normal that stands for them."""


def update(
    family: Family,
    is_extra: bool,
    hyper_3: np.ndarray,
    cavity: Cavity,
    point_g: np.ndarray,
    before: Normal,
    informs_g: np.ndarray,
    rate: float,
) -> Update:
    cavity = tempered(family, is_extra, cavity, point_g)
    if is_extra:
        learned, mean_g, variance_g, log_z_g = _update_bank(
            family, hyper_3, cavity, informs_g, rate
        )
        least_g = 1.0
    else:
        learned, mean_g, variance_g, log_z_g = _update_scales(
            family, hyper_3, cavity, informs_g, rate
        )
        least_g = np.maximum(1 / (MOST_GROWTH * before.variance), 0.01)
    learned, mean_g, variance_g, log_z_g = jax.device_get((learned, mean_g, variance_g, log_z_g))
    if not is_extra and family.name in (GAUSSIAN, SHARED):
        variance = (
            families.POINT_VARIANCE if family.name == SHARED else np.exp(2 * learned.hyper_3[1])
        )
        prior = Normal(np.full_like(mean_g, learned.hyper_3[0]), np.full_like(mean_g, variance))
        return Update(learned, prior, float(log_z_g[-1]))
    precision_g = np.maximum(1 / variance_g - cavity.bend, LEAST_SHARE * cavity.bend + least_g)
    prior = Normal(mean_g + (mean_g * cavity.bend - cavity.slope) / precision_g, 1 / precision_g)
    at_mean_g = mean_g * (cavity.slope - cavity.bend * mean_g / 2)
    own_g = (
        at_mean_g
        - (precision_g * (mean_g - prior.mean) ** 2 + np.log1p(cavity.bend / precision_g)) / 2
    )
    return Update(learned, prior, float((log_z_g[:-1] - own_g) @ informs_g + log_z_g[-1]))


def tempered(family: Family, is_extra: bool, cavity: Cavity, point_g: np.ndarray) -> Cavity:
    if is_extra:
        return Cavity(cavity.slope - np.minimum(cavity.bend, 0) * point_g, cavity.bend.clip(0))
    return cavity if family.name in (GAUSSIAN, SHARED) else cavity.peaking_within(REACH, point_g)


@functools.partial(jax.jit, static_argnums=(0, 1))
def quantiles(family: Family, is_extra: bool, learned: Learned, cavity: Cavity) -> Array:
    """Under the prior as it is widened by the uncertainty of its location."""
    if is_extra:
        log_weight_lg, mean_lg, variance_lg = _times(cavity, BANK_MEAN, BANK_VARIANCE, True)
        log_weight_lg += jnp.log(_bank_weights(family, *learned))[:, None]
    else:
        log_weight_lg, mean_lg, variance_lg = scale_mixture(family, learned.hyper_3, cavity)
    weight_lg, sd_lg = jax.nn.softmax(log_weight_lg, axis=0), jnp.sqrt(variance_lg)
    # By bisection, and on the log scale for an extra, whose quantiles span many decades.
    there, back = (jnp.log, jnp.exp) if is_extra else (jnp.asarray, jnp.asarray)
    matters_lg = weight_lg > 1e-4
    low_g = jnp.where(matters_lg, mean_lg - 3 * sd_lg, jnp.inf).min(axis=0)
    high_g = jnp.where(matters_lg, mean_lg + 3 * sd_lg, -jnp.inf).max(axis=0)
    ends = there(jnp.maximum(low_g, BANK_MEAN[0] / 10) if is_extra else low_g), there(high_g)

    def quantile(level: Array) -> Array:
        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle_g = (ends[0] + ends[1]) / 2
            scores_lg = ((back(middle_g) - mean_lg) / sd_lg).astype(jnp.float32)
            is_low_g = (weight_lg * ndtr(scores_lg)).sum(axis=0) < level
            return jnp.where(is_low_g, middle_g, ends[0]), jnp.where(is_low_g, ends[1], middle_g)

        return back(jnp.mean(jnp.stack(jax.lax.fori_loop(0, BISECTIONS, halve, ends)), axis=0))

    return jax.lax.map(quantile, LEVELS)


def scale_mixture(family: Family, hyper_3: Array, cavity: Cavity) -> Mixture:
    variance_l, log_weight_l = family.variances(hyper_3)
    found = _times(cavity, family.centre(hyper_3)[None], variance_l, False)
    return found._replace(log_weight_lg=found.log_weight_lg + log_weight_l[:, None])


def scale_evidence(family: Family, hyper_3: Array, cavity: Cavity) -> Array:
    return logsumexp(scale_mixture(family, hyper_3, cavity).log_weight_lg, axis=0)


def _times(cavity: Cavity, mean_l: Array, variance_l: Array, is_positive: bool) -> Mixture:
    """Each component times the cavity. None of a positive quantity may be pulled far toward 0."""
    mean_l1, variance_l1 = mean_l[:, None], variance_l[:, None]
    gain_lg = jnp.maximum(1 + cavity.bend * variance_l1, LEAST_GAIN)
    pull_lg = (cavity.slope - cavity.bend * mean_l1) / gain_lg
    if is_positive:
        pull_lg = jnp.maximum(pull_lg, -mean_l1 / variance_l1 / 2)
    x_lg = mean_l1 + variance_l1 * pull_lg
    value_lg = x_lg * (cavity.slope - cavity.bend * x_lg / 2) - variance_l1 * pull_lg**2 / 2
    return Mixture(value_lg - jnp.log(gain_lg) / 2, x_lg, variance_l1 / gain_lg)


def _bank_weights(family: Family, hyper_3: Array, added_variance: Array | float = 0.0) -> Array:
    variance_l, log_weight_l = family.variances(hyper_3)
    variance_l = jnp.hypot(variance_l + added_variance, (STEP / 2) ** 2)  # no finer than the bank
    log_density_lp = -0.5 * (BANK - hyper_3[0]) ** 2 / variance_l[:, None]
    return jnp.exp(log_weight_l) @ jax.nn.softmax(log_density_lp, axis=1) + 1e-100


def _bank_evidence(family: Family, hyper_3: Array, evidence_pg: Array) -> Array:
    return jnp.log(_bank_weights(family, hyper_3) @ evidence_pg)


def _moments(mass_lg: Array, mixture: Mixture) -> tuple[Array, Array]:
    share_lg = mass_lg / mass_lg.sum(axis=0)
    mean_g = (share_lg * mixture.mean_lg).sum(axis=0)
    return mean_g, (share_lg * (mixture.variance_lg + (mixture.mean_lg - mean_g) ** 2)).sum(axis=0)


@functools.partial(jax.jit, static_argnums=0)
def _update_bank(
    family: Family, hyper_3: Array, cavity: Cavity, informs_g: Array, rate: float
) -> tuple[Learned, Array, Array, Array]:
    mixture = _times(cavity, BANK_MEAN, BANK_VARIANCE, True)
    top_g = mixture.log_weight_lg.max(axis=0)
    evidence_pg = jnp.exp(mixture.log_weight_lg - top_g)
    learned = families.learn(
        family, _bank_evidence, hyper_3, evidence_pg, informs_g, rate, BANK_STEPS
    )
    mass_pg = _bank_weights(family, learned.hyper_3)[:, None] * evidence_pg
    log_z_g = jnp.append(
        top_g + jnp.log(mass_pg.sum(axis=0)), family.log_hyperprior(learned.hyper_3)
    )
    return learned, *_moments(mass_pg, mixture), log_z_g


@functools.partial(jax.jit, static_argnums=0)
def _update_scales(
    family: Family, hyper_3: Array, cavity: Cavity, informs_g: Array, rate: float
) -> tuple[Learned, Array, Array, Array]:
    learned = families.learn(family, scale_evidence, hyper_3, cavity, informs_g, rate, 1)
    mixture = scale_mixture(family, learned.hyper_3, cavity)
    log_z_g = logsumexp(mixture.log_weight_lg, axis=0)
    moments = _moments(jnp.exp(mixture.log_weight_lg - log_z_g), mixture)
    return learned, *moments, jnp.append(log_z_g, family.log_hyperprior(learned.hyper_3))
