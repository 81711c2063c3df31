"""Each gene's posterior over log φ, and the prior that they share if it is normal, by quadrature.

Counts bound φ from below far more sharply than from above. A Gaussian cuts that long tail off,
which narrows the intervals and the learned prior alike. So the Gaussian keeps only the part that
it gets right, log μ given log φ, and places the points on which log φ is integrated.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr
from scipy.special import sici

from scribe_dist.models import families, quantiles
from scribe_dist.models.families import GAUSSIAN, Family
from scribe_dist.models.nb import shapes
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.sites import LEAST_GAIN, Cavity, Normal, Site

STRETCH = 6.0
POINTS, STEP = np.linspace(-8, 5.6, 18, retstep=True)
"""Even in t, which lies STRETCH * expm1(t / STRETCH) of the Gaussian's sd from its mean."""
CDF_GRID = np.linspace(POINTS[0], POINTS[-1], 137)
# Integrates the sinc interpolant of the density, up to each place on the grid.
MASS_TO_CDF = 0.5 + sici(np.pi * (CDF_GRID[:, None] - POINTS) / STEP)[0] / np.pi
TO_GRID = np.array([np.interp(CDF_GRID, POINTS, unit_k) for unit_k in np.eye(len(POINTS))]).T
LOG_DISTANCES = np.linspace(-12, 5, 1024)
MOST_STEPS = 30
SLAB_VARIANCE = 4.0
"""Under a sparse prior, the points are placed as under a normal that is this wide."""


def integrate(
    family: Family,
    hyper_3: np.ndarray,
    cavity: Cavity,
    mean_g: np.ndarray,
    strata: Iterable[tuple[Evidence, Gaussian, Site]],
    informs_g: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles and the hyperparameters. Each stratum's three are on its summary's scale."""
    is_normal = family.name == GAUSSIAN
    wide = Normal(hyper_3[0], np.exp(2 * hyper_3[1]) if is_normal else SLAB_VARIANCE)
    placing = cavity if is_normal else cavity.peaking_within(shapes.REACH, mean_g)
    centre_g = wide.mean + wide.variance * placing.pull(wide)[0]
    sd_g = np.sqrt(wide.variance / np.maximum(1 + wide.variance * placing.bend, LEAST_GAIN))
    log_phi_kg = centre_g + sd_g * _score(POINTS[:, None])
    # The cavity, and then what each site got wrong.
    offset_kg = log_phi_kg - mean_g
    evidence_kg = offset_kg * (cavity.slope - cavity.bend * (mean_g + offset_kg / 2))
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
    evidence_kg -= evidence_kg.max(axis=0)
    if is_normal:
        known = evidence_kg + POINTS[:, None] / STRETCH, log_phi_kg
        t_3g, hyper_3 = jax.device_get(_learn(family, hyper_3, known, informs_g))
    else:
        t_3g = np.asarray(_under_mixture(family, hyper_3, evidence_kg, centre_g, sd_g))
    return centre_g + sd_g * _score(t_3g), hyper_3


def _score(t: np.ndarray) -> np.ndarray:
    return STRETCH * np.expm1(t / STRETCH)


@jax.jit
def _under_mixture(
    family: Family, hyper_3: Array, evidence_kg: Array, centre_g: Array, sd_g: Array
) -> Array:
    """The prior is integrated over each step of the grid, since it has a spike. Past the grid's
    top the counts are Poisson, and the evidence level."""
    variance_l, log_weight_l = family.variances(hyper_3)
    beyond_q = ndtr(-jnp.exp(LOG_DISTANCES)[:, None] / jnp.sqrt(variance_l)) @ jnp.exp(log_weight_l)
    distance_pg = centre_g + sd_g * _score(CDF_GRID)[:, None] - hyper_3[0]
    beyond_pg = jnp.interp(jnp.log(jnp.abs(distance_pg)), LOG_DISTANCES, beyond_q)
    above_pg = jnp.where(distance_pg > 0, beyond_pg, 1 - beyond_pg)
    density_pg = jnp.exp(TO_GRID @ evidence_kg)
    mass_pg = (density_pg[1:] + density_pg[:-1]) / 2 * (1e-15 - jnp.diff(above_pg, axis=0))
    total_g = mass_pg.sum(axis=0) + density_pg[-1] * above_pg[-1]
    cdf_pg = jnp.pad(jnp.tril(jnp.ones((len(mass_pg),) * 2)) @ mass_pg, [(1, 0), (0, 0)]) / total_g
    return quantiles.from_cdf(cdf_pg.at[-1].set(1), CDF_GRID)


def _log_joint(hyper_3: Array, known: tuple[Array, Array]) -> Array:
    evidence_kg, log_phi_kg = known
    return evidence_kg - 0.5 * ((log_phi_kg - hyper_3[0]) * jnp.exp(-hyper_3[1])) ** 2


def _log_evidence(_: Family, hyper_3: Array, known: tuple[Array, Array]) -> Array:
    return logsumexp(_log_joint(hyper_3, known), axis=0) - hyper_3[1]


@jax.jit
def _learn(
    family: Family, hyper_3: Array, known: tuple[Array, Array], informs_g: Array
) -> tuple[Array, Array]:
    hyper_3, _ = families.learn(family, _log_evidence, hyper_3, known, informs_g, 1.0, MOST_STEPS)
    mass_kg = jax.nn.softmax(_log_joint(hyper_3, known), axis=0)
    return quantiles.from_cdf(MASS_TO_CDF @ mass_kg, CDF_GRID), hyper_3
