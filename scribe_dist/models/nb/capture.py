"""Each cell's posterior over log ν given the genes, taken whole by quadrature."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, logsumexp
from numpy.polynomial import legendre

from scribe_dist.models import lattice

POINTS, WEIGHTS = legendre.leggauss(16)
DROP = 10.0
"""The quadrature ends where the log density is this far below its peak."""
MAX_NEWTON_STEPS = 30
QUANTILES = np.array([0.025, 0.5, 0.975])
CDF_GRID = np.linspace(-1, 1, 49)
# Integrates the polynomial through the density at the points, up to each place on the grid.
MASS_TO_CDF = legendre.legval(
    CDF_GRID, legendre.legint(np.linalg.inv(legendre.legvander(POINTS, 15)) / WEIGHTS, lbnd=-1)
)


class CapturePrior(NamedTuple):
    log_total_mrna: float
    sigma: float
    log_capture_j: np.ndarray


def fixed_capture(prior: CapturePrior, library_size_n: Array) -> tuple[dict, dict]:
    """The local step where the library size alone sets the capture."""
    log_capture_n = jnp.minimum(jnp.log(library_size_n) - prior.log_total_mrna, 0)
    basis_nj = _expected_basis(prior, log_capture_n[None], jnp.ones((1, 1)))
    nothing_n = jnp.zeros_like(log_capture_n)
    per_cell = {"basis": basis_nj, "log_capture": jnp.tile(log_capture_n[:, None], 3)}
    sums = {"elbo": library_size_n * log_capture_n, "free": nothing_n, "offset": nothing_n}
    return per_cell, {"cells_j": basis_nj, **sums}


def fit_capture(
    shared: tuple[CapturePrior, Array], library_size_n: Array, gathered_nj: Array
) -> tuple[dict, dict]:
    """`gathered` and the shared exposure hold the gene terms of the log likelihood at each node."""
    prior, exposure_j = shared
    gene_terms_nj = gathered_nj + exposure_j
    centre_n = jnp.log(library_size_n) - prior.log_total_mrna

    def own_terms(x: Array) -> Array:
        return library_size_n * x - 0.5 * ((x - centre_n) / prior.sigma) ** 2

    def log_density(x: Array) -> Array:
        return own_terms(x) + _interpolate(gene_terms_nj, prior, x)

    low_n, high_n = _support(log_density, centre_n, prior)
    half_width_n = (high_n - low_n) / 2
    x_qn = low_n + half_width_n * (1 + POINTS[:, None])
    log_density_qn = log_density(x_qn)
    log_mass_qn = log_density_qn + np.log(WEIGHTS)[:, None]
    log_total_n = logsumexp(log_mass_qn, axis=0)
    mass_qn = jnp.exp(log_mass_qn - log_total_n)

    entropy_n = log_total_n + jnp.log(half_width_n) - (mass_qn * log_density_qn).sum(axis=0)
    log_normalizer_n = jnp.log(np.sqrt(2 * np.pi) * prior.sigma) + log_ndtr(-centre_n / prior.sigma)
    elbo_n = (mass_qn * own_terms(x_qn)).sum(axis=0) + entropy_n - log_normalizer_n
    quantiles_n3 = low_n[:, None] + half_width_n[:, None] * (1 + _quantiles(mass_qn))

    # A cell with more counts than molecules sits at ν = 1, and has no say in the common scale.
    free_n = centre_n <= 0
    pinned, pinned_sums = fixed_capture(prior, library_size_n)
    basis_nj = jnp.where(free_n[:, None], _expected_basis(prior, x_qn, mass_qn), pinned["basis"])
    per_cell = {"basis": basis_nj, "log_capture": jnp.where(free_n[:, None], quantiles_n3, 0)}
    return per_cell, {
        "cells_j": basis_nj,
        "elbo": jnp.where(free_n, elbo_n, pinned_sums["elbo"]),
        "free": free_n.astype(float),
        "offset": free_n * ((mass_qn * x_qn).sum(axis=0) - centre_n),
    }


def _interpolate(values_nj: Array, prior: CapturePrior, x: Array) -> Array:
    first, weights = lattice.stencil(x, prior.log_capture_j)
    start = first + values_nj.shape[1] * jnp.arange(len(values_nj), dtype=jnp.int32)
    values = values_nj.ravel()
    terms = [weight * values.at[start + i].get(mode="clip") for i, weight in enumerate(weights)]
    return sum(terms[1:], terms[0])


def _expected_basis(prior: CapturePrior, x_qn: Array, mass_qn: Array) -> Array:
    """Interpolation is linear in the values, so its transpose gives each node's weight."""
    shape = (x_qn.shape[1], len(prior.log_capture_j))
    return jax.grad(lambda values: (mass_qn * _interpolate(values, prior, x_qn)).sum())(
        jnp.zeros(shape)
    )


def _support(
    log_density: Callable[[Array], Array], centre_n: Array, prior: CapturePrior
) -> tuple[Array, Array]:
    """The interval that holds each cell's mass. The log density is concave."""
    least, most = prior.log_capture_j[0], jnp.minimum(prior.log_capture_j[-1], 0)

    def value_and_slope(x: Array) -> tuple[Array, Array]:
        return jax.jvp(log_density, (x,), (jnp.ones_like(x),))

    def newton(state: tuple) -> tuple:
        steps, x, *_ = state
        (peak, slope), (_, bend) = jax.jvp(value_and_slope, (x,), (jnp.ones_like(x),))
        precision = jnp.maximum(-bend, prior.sigma**-2)
        moved = (x + (slope / precision).clip(-1, 1)).clip(least, most)
        return steps + 1, moved, jnp.abs(moved - x) * jnp.sqrt(precision), peak, slope, precision

    def unsettled(state: tuple) -> Array:
        return (state[0] < MAX_NEWTON_STEPS) & (state[2].max() > 0.1)

    ones_n = jnp.ones_like(centre_n)
    start = (0, centre_n.clip(least, most), ones_n, ones_n, ones_n, ones_n)
    _, mode_n, _, peak_n, slope_n, precision_n = jax.lax.while_loop(unsettled, newton, start)

    # Where a parabola falls by DROP, then one Newton step to allow for skew.
    sides = np.array([[-1.0], [1.0]])
    reach_2n = (slope_n + sides * jnp.sqrt(slope_n**2 + 2 * DROP * precision_n)) / precision_n
    ends_2n = (mode_n + reach_2n).clip(least, most)
    value_2n, slope_2n = value_and_slope(ends_2n)
    stretch_2n = (value_2n - peak_n + DROP) / jnp.maximum(-sides * slope_2n, 1e-9)
    ends_2n += sides * stretch_2n.clip(-jnp.abs(ends_2n - mode_n) / 2, 2 * jnp.abs(reach_2n))
    low_n, high_n = ends_2n.clip(least, most)
    return low_n, high_n


def _quantiles(mass_qn: Array) -> Array:
    """The quantiles' places in [−1, 1], by linear interpolation of the distribution function."""
    cdf_np = mass_qn.T @ MASS_TO_CDF
    rise_np = jnp.maximum(jnp.diff(cdf_np), 1e-12)
    passed_n3p = ((QUANTILES[:, None] - cdf_np[:, None, :-1]) / rise_np[:, None]).clip(0, 1)
    return 2 * passed_n3p.mean(axis=-1) - 1
