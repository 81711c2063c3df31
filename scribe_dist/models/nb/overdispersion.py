"""Each gene's posterior over log φ, and the normal prior that they share, by quadrature.

Counts bound φ from below far more sharply than from above. A Gaussian cuts that long tail off,
which narrows the intervals and the learned prior alike. So the Gaussian keeps only the part that
it gets right, log μ given log φ, and places the points on which log φ is integrated.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from scipy.special import sici

from scribe_dist.models import families, quantiles
from scribe_dist.models.families import Family
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.sites import Normal, Site

STRETCH = 6.0
POINTS, STEP = np.linspace(-8, 5.6, 18, retstep=True)
"""Even in t, which lies STRETCH * expm1(t / STRETCH) of the Gaussian's sd from its mean."""
CDF_GRID = np.linspace(POINTS[0], POINTS[-1], 137)
# Integrates the sinc interpolant of the density, up to each place on the grid.
MASS_TO_CDF = 0.5 + sici(np.pi * (CDF_GRID[:, None] - POINTS) / STEP)[0] / np.pi
MOST_STEPS = 30


def integrate(
    family: Family,
    hyper_3: np.ndarray,
    gaussian: Normal,
    strata: Iterable[tuple[Evidence, Gaussian, Site]],
    informs_g: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles and the hyperparameters. Each stratum's three are on its summary's scale."""
    score_k1 = STRETCH * np.expm1(POINTS / STRETCH)[:, None]
    offset_kg = score_k1 * np.sqrt(gaussian.variance)
    # The Gaussian without its prior, as a density in t; and then what each site got wrong.
    prior_score_kg = (gaussian.mean + offset_kg - hyper_3[0]) * np.exp(-hyper_3[1])
    evidence_kg = (prior_score_kg**2 - score_k1**2) / 2 + POINTS[:, None] / STRETCH
    for evidence, q, site in strata:
        (mu_variance_g, cross_g), (_, phi_variance_g) = q.covariance_22g
        line_dg, given_phi_22g = np.zeros_like(q.mean_dg), np.zeros_like(q.covariance_22g)
        line_dg[0], line_dg[1] = cross_g / phi_variance_g, 1
        given_phi_22g[0, 0] = np.maximum(mu_variance_g - line_dg[0] * cross_g, 0)
        slope_g = (site.gradient(q.mean_dg) * line_dg).sum(axis=0)
        bend_g = np.einsum("ig,ijg,jg->g", line_dg, site.bend_ddg, line_dg)
        for evidence_g, offset_g in zip(evidence_kg, offset_kg, strict=True):
            given = Gaussian(q.mean_dg + offset_g * line_dg, given_phi_22g)
            evidence_g += evidence.log_likelihood(given, is_coarse=True)
            evidence_g -= offset_g * (slope_g - bend_g * offset_g / 2)
    known = evidence_kg - evidence_kg.max(axis=0), gaussian.mean + offset_kg
    t_3g, hyper_3 = jax.device_get(_learn(family, hyper_3, known, informs_g))
    return gaussian.mean + np.sqrt(gaussian.variance) * STRETCH * np.expm1(t_3g / STRETCH), hyper_3


def _log_joint(hyper_3: Array, known: tuple[Array, Array]) -> Array:
    evidence_kg, log_phi_kg = known
    return evidence_kg - 0.5 * ((log_phi_kg - hyper_3[0]) * jnp.exp(-hyper_3[1])) ** 2


def _log_evidence(_: Family, hyper_3: Array, known: tuple[Array, Array]) -> Array:
    return logsumexp(_log_joint(hyper_3, known), axis=0) - hyper_3[1]


@functools.partial(jax.jit, static_argnums=0)
def _learn(
    family: Family, hyper_3: Array, known: tuple[Array, Array], informs_g: Array
) -> tuple[Array, Array]:
    hyper_3, _ = families.learn(family, _log_evidence, hyper_3, known, informs_g, 1.0, MOST_STEPS)
    mass_kg = jax.nn.softmax(_log_joint(hyper_3, known), axis=0)
    return quantiles.from_cdf(MASS_TO_CDF @ mass_kg, CDF_GRID), hyper_3
