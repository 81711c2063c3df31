"""The priors of φ, the gate and ω, by expectation propagation.

Each is a mixture of normals in a coordinate that the likelihood is quadratic in, so its product
with a cavity is known. The genes are solved under the one normal that gives the same moments.

For log φ of a negative binomial the mixture is the family's own. Beside a gate or ω, φ shares a
ridge with them that is straight only in log(1 + capture / φ). All three are then the softplus of a
variable z that follows the family, and their mixture is a bank of narrow normals, even in z.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf, logsumexp
from scipy.special import expit

from scribe_dist.models import families
from scribe_dist.models.contract import Leaf
from scribe_dist.models.families import GAUSSIAN, SHARED, Family, Learned
from scribe_dist.models.quantiles import LEVELS
from scribe_dist.models.sites import LEAST_GAIN, Cavity, Normal

STEP = 0.3
BANK = np.arange(-17, 11, STEP)
BANK_MEAN, BANK_VARIANCE = np.logaddexp(0, BANK), (0.6 * STEP * expit(BANK)) ** 2
REACH, BANK_REACH, MOST_GAIN = 3.0, 1.0, 20.0
"""How far from its point a site may peak, and how many nats higher. A real gain comes in steps."""
MOST_GROWTH, LEAST_SHARE = 1.65, 0.01
BANK_STEPS, BISECTIONS, LOG_RANGE = 4, 20, (-19.0, 3.0)


class Warp(NamedTuple):
    """z is origin + sign × the family's variable, and softplus z is offset + factor × ours."""

    origin: float = 0.0
    sign: float = 1.0
    offset: Leaf = 0.0
    factor: Leaf = 1.0

    @classmethod
    def of_odds(cls, log_capture: float, log_phi_g: np.ndarray) -> "Warp":
        """Its tangent at `log_phi`."""
        factor_g = -expit(log_capture - log_phi_g)
        offset_g = np.logaddexp(0, log_capture - log_phi_g) - factor_g * log_phi_g
        return cls(log_capture, -1.0, offset_g, factor_g)


class Mixture(NamedTuple):
    log_weight_lg: Array
    mean_lg: Array
    variance_lg: Array


class Layer(NamedTuple):
    """One coordinate of one group."""

    family: Family
    warp: Warp | None
    cavity: Cavity
    point_g: np.ndarray
    """Where the sites were taken."""
    tilt: Cavity | None
    """A further factor, in the variable of a bank's family."""

    @property
    def is_normal(self) -> bool:
        return self.warp is None and self.family.name in (GAUSSIAN, SHARED)

    def update(
        self,
        hyper_3: np.ndarray,
        before: Normal,
        informs_g: np.ndarray,
        rate: float,
        step_g: np.ndarray,
    ) -> tuple[Learned, Normal, float]:
        """Also what the family adds to the ELBO under the normal that stands for it."""
        if self.is_normal:
            scores = self.cavity.scores(self._normal(hyper_3), informs_g)
            learned, log_hyperprior = families.learn_normal(self.family, hyper_3, *scores, rate)
            return learned, self._normal(learned.hyper_3), log_hyperprior
        cavity, warp = self._tempered(), self.warp or Warp()
        if self.warp:
            factors = cavity, self._tilt_on_bank()
            found = _update_bank(self.family, hyper_3, warp[:2], factors, informs_g, rate)
        else:
            found = _update_scales(self.family, hyper_3, cavity, informs_g, rate)
        learned, log_hyperprior, (log_z_g, mean_g, variance_g) = jax.device_get(found)
        # A wider normal would let the other coordinates count on this one to go far below 0.
        least_g = 1 / (mean_g**2 + variance_g) / 2
        if self.warp is None:  # and the sites are proper only under about the variance before
            least_g = np.maximum(
                1 / (MOST_GROWTH * before.variance), LEAST_SHARE * (1 + cavity.bend)
            )
        precision_g = np.maximum(1 / variance_g - cavity.bend, least_g)
        lag_g = (mean_g * cavity.bend - cavity.slope) / precision_g
        own_g = mean_g * (cavity.slope - cavity.bend * mean_g / 2)
        own_g -= (precision_g * lag_g**2 + np.log1p(cavity.bend / precision_g)) / 2
        prior = Normal(
            (mean_g + lag_g - warp.offset) / warp.factor, 1 / (precision_g * warp.factor**2)
        )
        return (
            learned,
            before.toward(prior, step_g),
            float((log_z_g - own_g) @ informs_g + log_hyperprior),
        )

    def quantiles(self, learned: Learned) -> np.ndarray:
        """Of a bank's family's variable, under the prior widened by its location's uncertainty."""
        assert self.warp
        factors = self._tempered(), self._tilt_on_bank()
        t_3g = np.asarray(_bank_quantiles(self.family, learned, self.warp[:2], factors))
        return np.sort((np.log(np.expm1(t_3g)) - self.warp.origin) * self.warp.sign, axis=0)

    def untilted_moments(self, hyper_3: np.ndarray) -> np.ndarray:
        """The mean and variance of a bank's family's variable."""
        assert self.warp
        return np.asarray(_bank_moments(self.family, hyper_3, self.warp[:2], self._tempered()))

    def _tilt_on_bank(self) -> Cavity | None:
        assert self.warp
        return self.tilt and self.tilt.mapped(self.warp.origin, self.warp.sign)

    def _normal(self, hyper_3: np.ndarray) -> Normal:
        is_point = self.family.name == SHARED
        return Normal(hyper_3[0], families.POINT_VARIANCE if is_point else np.exp(2 * hyper_3[1]))

    def _tempered(self) -> Cavity:
        if self.warp is None:
            return self.cavity.peaking_within(REACH, self.point_g)
        cavity = self.cavity.mapped(self.warp.offset, self.warp.factor)
        point_g = self.warp.offset + self.warp.factor * self.point_g
        gradient_g = cavity.slope - cavity.bend * point_g
        rise_g = gradient_g.clip(0)
        bend_g = np.maximum(
            cavity.bend, rise_g * np.maximum(1 / BANK_REACH, rise_g / (2 * MOST_GAIN))
        )
        return Cavity(gradient_g + bend_g * point_g, bend_g)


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


def _bank_times(cavity: Cavity, tilt: Cavity | None) -> Mixture:
    found, z_p1 = _times(cavity, BANK_MEAN, BANK_VARIANCE, True), BANK[:, None]
    tilt_pg = 0 if tilt is None else z_p1 * (tilt.slope - tilt.bend * z_p1 / 2)
    return found._replace(log_weight_lg=found.log_weight_lg + tilt_pg)


@jax.jit
def _bank_moments(family: Family, hyper_3: Array, line: tuple, cavity: Cavity) -> Array:
    log_prior_p1 = jnp.log(_bank_weights(family, hyper_3, line))[:, None]
    weight_pg = jax.nn.softmax(_bank_times(cavity, None).log_weight_lg + log_prior_p1, axis=0)
    value_p = (BANK - line[0]) * line[1]
    mean_g = value_p @ weight_pg
    return jnp.stack([mean_g, value_p**2 @ weight_pg - mean_g**2])


def _bank_weights(family: Family, hyper_3: Array, line: tuple, added_variance: Leaf = 0.0) -> Array:
    variance_l, log_weight_l = family.variances(hyper_3)
    variance_l = jnp.hypot(variance_l + added_variance, (STEP / 2) ** 2)  # no finer than the bank
    log_density_lp = -0.5 * (BANK - line[0] - line[1] * hyper_3[0]) ** 2 / variance_l[:, None]
    return jnp.exp(log_weight_l) @ jax.nn.softmax(log_density_lp, axis=1) + 1e-100


def _bank_evidence(family: Family, hyper_3: Array, known: tuple) -> Array:
    line, evidence_pg = known
    return jnp.log(_bank_weights(family, hyper_3, line) @ evidence_pg)


def _moments(log_unit_g: Array, mass_lg: Array, mixture: Mixture) -> tuple[Array, Array, Array]:
    """The log of the total mass, the mean and the variance."""
    total_g = mass_lg.sum(axis=0)
    mean_g = (mass_lg * mixture.mean_lg).sum(axis=0) / total_g
    scatter_lg = mixture.variance_lg + (mixture.mean_lg - mean_g) ** 2
    return log_unit_g + jnp.log(total_g), mean_g, (mass_lg * scatter_lg).sum(axis=0) / total_g


@jax.jit
def _update_bank(
    family: Family, hyper_3: Array, line: tuple, factors: tuple, informs_g: Array, rate: float
) -> tuple[Learned, Array, tuple]:
    mixture = _bank_times(*factors)
    top_g = mixture.log_weight_lg.max(axis=0)
    known = line, jnp.exp(mixture.log_weight_lg - top_g)
    learned = families.learn(family, _bank_evidence, hyper_3, known, informs_g, rate, BANK_STEPS)
    mass_pg = _bank_weights(family, learned.hyper_3, line)[:, None] * known[1]
    return learned, family.log_hyperprior(learned.hyper_3), _moments(top_g, mass_pg, mixture)


@jax.jit
def _update_scales(
    family: Family, hyper_3: Array, cavity: Cavity, informs_g: Array, rate: float
) -> tuple[Learned, Array, tuple]:
    learned = families.learn(family, scale_evidence, hyper_3, cavity, informs_g, rate, 1)
    mixture = scale_mixture(family, learned.hyper_3, cavity)
    top_g = mixture.log_weight_lg.max(axis=0)
    moments = _moments(top_g, jnp.exp(mixture.log_weight_lg - top_g), mixture)
    return learned, family.log_hyperprior(learned.hyper_3), moments


@jax.jit
def _bank_quantiles(family: Family, learned: Learned, line: tuple, factors: tuple) -> Array:
    """By bisection on the log scale, since they span many decades."""
    log_weight_pg, mean_pg, variance_pg = _bank_times(*factors)
    weight_p = _bank_weights(family, learned.hyper_3, line, learned.location_variance)
    weight_pg = jax.nn.softmax(log_weight_pg + jnp.log(weight_p)[:, None], axis=0)
    weight_pg, mean_pg, sharpness_pg = (
        each.astype(jnp.float32) for each in (weight_pg, mean_pg, jax.lax.rsqrt(2 * variance_pg))
    )

    def quantile(level: Array) -> Array:
        def halve(step: int, log_t_g: Array) -> Array:
            scores_pg = (jnp.exp(log_t_g).astype(jnp.float32) - mean_pg) * sharpness_pg
            is_low_g = (weight_pg * erf(scores_pg)).sum(axis=0) < 2 * level - 1
            return log_t_g + jnp.where(is_low_g, 1, -1) * np.ptp(LOG_RANGE) / 2 ** (step + 2)

        middle_g = jnp.full(mean_pg.shape[1], np.mean(LOG_RANGE))
        return jnp.exp(jax.lax.fori_loop(0, BISECTIONS, halve, middle_g))

    return jax.lax.map(quantile, LEVELS)
