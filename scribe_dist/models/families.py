"""The priors over genes. Each family is a mixture of normals about one location, whose local scale
is integrated out by quadrature: a posterior that factorized over it would collapse on the spike.

A family has three hyperparameters: its location, the log of its global scale, and log c² of the
horseshoe's slab. Those that it does not use stay at 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.models.contract import Leaf

GAUSSIAN, HORSESHOE, NEG, SHARED = "gaussian", "horseshoe", "neg", "shared"
POINT_VARIANCE = 1e-14
SOFTPLUS_SD, SLAB_SHAPE, SLAB_RATE = 0.5, 2.0, 8.0
LARGEST_STEP, STEP_TOLERANCE = 0.25, 1e-6


def _nodes(first: float, last: float, cdf: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Even in the log of a local scale, and their log weights. The ends take the tails."""
    x, step = np.linspace(first, last, 18, retstep=True)
    mass = step * (cdf(x + 1e-4) - cdf(x - 1e-4)) / 2e-4
    mass[[0, -1]] = cdf(x[0] + step / 2), 1 - cdf(x[-1] - step / 2)
    return np.array([x, np.log(mass / mass.sum())])


HALF_CAUCHY = _nodes(-3.0, 9.75, lambda x: 2 / np.pi * np.arctan(np.exp(x)))
EXPONENTIAL_GAMMA = _nodes(-4.0, 3.65, lambda x: 1 / (1 + np.exp(-2 * x)))
"""With s² ~ Exponential(ζ) and ζ ~ Gamma(1, 1), log s² is logistic."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Family:
    name: str = field(metadata={"static": True})
    location: float | None
    """The mean of the location's prior, whose sd is 1; None if the location is 0."""
    before_softplus: float
    """The mean of a Gaussian's scale, before the softplus."""

    def start(self, location: float, scale: float) -> np.ndarray:
        has_scale, has_slab = self.name in (GAUSSIAN, HORSESHOE), self.name == HORSESHOE
        return np.array([location, has_scale * np.log(scale), has_slab * np.log(4)])

    def variances(self, hyper_3: Array) -> tuple[Array, Array]:
        """Of the mixture's components, and their log weights."""
        if self.name == HORSESHOE:
            log_local_l, log_weight_l = jnp.asarray(HALF_CAUCHY)
            precision_l = jnp.exp(-hyper_3[2]) + jnp.exp(-2 * (hyper_3[1] + log_local_l))
            return 1 / precision_l, log_weight_l
        if self.name == NEG:
            return jnp.exp(2 * EXPONENTIAL_GAMMA[0]), jnp.asarray(EXPONENTIAL_GAMMA[1])
        return jnp.exp(2 * hyper_3[1:2]), jnp.zeros(1)

    def log_hyperprior(self, hyper_3: Array) -> Array:
        """Up to a constant, as a density of the three as they are held."""
        location, log_scale, log_slab = hyper_3
        of_location = -0.5 * (location - (0 if self.location is None else self.location)) ** 2
        if self.name == HORSESHOE:
            of_scale = log_scale - jax.nn.softplus(2 * log_scale)
            return of_location + of_scale - SLAB_SHAPE * log_slab - SLAB_RATE * jnp.exp(-log_slab)
        of_scale = -0.5 * log_scale**2
        if self.name == GAUSSIAN:
            log_slope = jnp.log(-jnp.expm1(-jnp.exp(log_scale)))
            score = (jnp.exp(log_scale) + log_slope - self.before_softplus) / SOFTPLUS_SD
            of_scale = log_scale - log_slope - 0.5 * score**2
        return of_location + of_scale - 0.5 * log_slab**2

    def centre(self, hyper_3: Array) -> Array:
        return hyper_3[0] * (self.location is not None)


class Learned(NamedTuple):
    hyper_3: Leaf
    location_variance: Leaf


LogEvidence = Callable[[Family, Array, Any], Array]
"""Each gene's log marginal likelihood under these hyperparameters, from what it knows of it."""


def learn(
    family: Family,
    log_evidence: LogEvidence,
    hyper_3: Array,
    known: Any,
    informs_g: Array,
    rate: float,
    most_steps: int,
) -> Learned:
    """Newton steps on the hyperparameters' marginal posterior, each shortened by `rate`."""

    def log_posterior(hyper_3: Array) -> Array:
        return log_evidence(family, hyper_3, known) @ informs_g + family.log_hyperprior(hyper_3)

    def newton(state: tuple) -> tuple:
        count, _, (hyper_3, _) = state
        gradient_3, bend = jax.linearize(jax.grad(log_posterior), hyper_3)
        # Away from the optimum the curvature can be negative: take its size.
        values, vectors = jnp.linalg.eigh(jax.vmap(bend)(jnp.eye(3)))
        covariance_33 = (vectors / jnp.maximum(jnp.abs(values), 1)) @ vectors.T
        step_3 = covariance_33 @ gradient_3
        size = jnp.abs(step_3).max()
        moved_3 = hyper_3 + rate * step_3 / jnp.maximum(size / LARGEST_STEP, 1)
        return count + 1, size, Learned(moved_3, covariance_33[0, 0])

    return jax.lax.while_loop(
        lambda state: (state[0] < most_steps) & (state[1] > STEP_TOLERANCE),
        newton,
        (0, jnp.array(jnp.inf), Learned(hyper_3, jnp.array(1.0))),
    )[2]


def learn_normal(
    family: Family,
    hyper_3: np.ndarray,
    gradient_2: np.ndarray,
    information_22: np.ndarray,
    rate: float,
) -> tuple[Learned, float]:
    """One Newton step for a family of one normal, and the log hyperprior there."""
    learned, log_hyperprior = _learn_normal(family, hyper_3, gradient_2, information_22, rate)
    return Learned(*map(np.asarray, learned)), float(log_hyperprior)


@jax.jit
def _learn_normal(family: Family, hyper_3: Array, *known: Any) -> tuple[Learned, Array]:
    gradient_2, information_22, rate = known

    def parabolas(_: Family, moved_3: Array, __: None) -> Array:
        step_2 = (moved_3 - hyper_3)[:2]
        return step_2 * (gradient_2 - information_22 @ step_2 / 2)

    learned = learn(family, parabolas, hyper_3, None, jnp.ones(2), rate, 1)
    return learned, family.log_hyperprior(learned.hyper_3)


def effective_variance(log_joint_lg: Array, variance_l: Array, precision_g: Array) -> Array:
    """Of the one normal that shrinks an estimate of this precision as the mixture does."""
    share_lg = jax.nn.softmax(log_joint_lg, axis=0) / (1 + precision_g * variance_l[:, None])
    return variance_l @ share_lg / share_lg.sum(axis=0)
