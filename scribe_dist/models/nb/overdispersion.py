"""Each gene's posterior over log φ, and the prior that they share, taken whole by quadrature.

Counts bound φ from below far more sharply than from above. A Gaussian cuts that long tail off,
which narrows the intervals and the learned prior alike. So the Gaussian keeps only the part that
it gets right, log μ given log φ, and places the points on which log φ is integrated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from scipy.special import sici

from scribe_dist.models import quantiles
from scribe_dist.models.nb import hierarchy, likelihood
from scribe_dist.models.nb.hierarchy import Hyper, Priors
from scribe_dist.models.nb.likelihood import Gaussian, Summary

STRETCH = 6.0
POINTS, STEP = np.linspace(-8, 5.6, 18, retstep=True)
"""Even in t, which lies STRETCH * expm1(t / STRETCH) of the Gaussian's sd from its mean."""
CDF_GRID = np.linspace(POINTS[0], POINTS[-1], 137)
# Integrates the sinc interpolant of the density, up to each place on the grid.
MASS_TO_CDF = 0.5 + sici(np.pi * (CDF_GRID[:, None] - POINTS) / STEP)[0] / np.pi
MAX_STEPS, LARGEST_STEP, TOLERANCE = 30, 0.25, 1e-6


class Overdispersion(NamedTuple):
    log_phi_3g: Array
    """Quantiles, given the cells and the prior."""
    prior_2: Array
    """The mean of log φ over genes, and the log of its sd."""


@jax.jit
def integrate(
    q: Gaussian, hyper: Hyper, priors: Priors, summary: Summary, shift: Array
) -> Overdispersion:
    """`q` and `hyper` lie `shift` from the scale of `summary`."""
    (log_mu_g, log_phi_g), ((mu_variance_g, cross_g), (_, phi_variance_g)) = q
    slope_g = cross_g / phi_variance_g
    given_phi_22g = jnp.zeros_like(q.covariance_22g).at[0, 0].set(mu_variance_g - slope_g * cross_g)
    prior_mean_2g, prior_variance_2g = hierarchy.moments(hyper, priors)
    curves = likelihood.exposure_curves(summary.cells_kj, summary.log_capture_j)

    def place(t: Array) -> Array:
        return log_phi_g + jnp.sqrt(phi_variance_g) * STRETCH * jnp.expm1(t / STRETCH)

    def log_evidence(t: Array) -> Array:
        """Up to each gene's constant, as a density in t."""
        x_g = log_mu_g + slope_g * (place(t) - log_phi_g)
        given = Gaussian(jnp.stack([x_g - shift, place(t) + shift]), given_phi_22g)
        log_prior_g = -0.5 * (x_g - prior_mean_2g[0]) ** 2 / prior_variance_2g[0]
        expected_g = likelihood.expected_log_likelihood(given, summary, curves, likelihood.COARSE)
        return expected_g + log_prior_g + t / STRETCH

    evidence_kg, log_phi_kg = jax.lax.map(log_evidence, POINTS), jax.vmap(place)(jnp.array(POINTS))
    evidence_kg -= evidence_kg.max(axis=0)

    def log_joint(prior_2: Array) -> Array:
        return evidence_kg - 0.5 * ((log_phi_kg - prior_2[0]) * jnp.exp(-prior_2[1])) ** 2

    def log_posterior(prior_2: Array) -> Array:
        marginal_g = logsumexp(log_joint(prior_2), axis=0) - prior_2[1]
        changed = Hyper(
            hyper.location_3.at[1].set(prior_2[0]), hyper.log_spread_2.at[1].set(prior_2[1])
        )
        return marginal_g @ priors.observed_g + hierarchy.log_hyperprior(changed, priors)

    def newton(state: tuple[int, Array, Array]) -> tuple[int, Array, Array]:
        count, prior_2, _ = state
        gradient_2, bend = jax.linearize(jax.grad(log_posterior), prior_2)
        values, vectors = jnp.linalg.eigh(jax.vmap(bend)(jnp.eye(2)))
        step_2 = vectors @ (gradient_2 @ vectors / jnp.maximum(jnp.abs(values), 1))
        size = jnp.abs(step_2).max()
        return count + 1, prior_2 + step_2 / jnp.maximum(size / LARGEST_STEP, 1), size

    _, prior_2, _ = jax.lax.while_loop(
        lambda state: (state[0] < MAX_STEPS) & (state[2] > TOLERANCE),
        newton,
        (0, jnp.array([hyper.location_3[1], hyper.log_spread_2[1]]), jnp.array(jnp.inf)),
    )
    mass_kg = jax.nn.softmax(log_joint(prior_2), axis=0)
    return Overdispersion(place(quantiles.from_cdf(MASS_TO_CDF @ mass_kg, CDF_GRID)), prior_2)
