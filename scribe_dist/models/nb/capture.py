"""Each cell's posterior over x = log ν given the genes, taken whole by quadrature.

The terms of its log density that hold genes come as values on a window of lattice nodes. Around
the mode they are one polynomial, so the posterior's moments give the cell's weights on the nodes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
from numpy.polynomial import legendre

from scribe_dist.models import quantiles
from scribe_dist.models.contract import Leaf
from scribe_dist.models.lattice import REACH, SPACING, STENCIL, TO_POWERS

WINDOW, WINDOW_BELOW = 16, 10
"""A cell that one bursty gene fills lies far below its prior's centre; none lies far above."""
MARGINS = 4.0, 2.0
"""How far the lattice reaches below the lowest centre and above the highest: a window at least."""
POINTS, WEIGHTS = legendre.leggauss(16)
DROP = 10.0
"""The quadrature ends where the log density is this far below its peak."""
NEWTON_STEPS = 3
CDF_GRID = np.linspace(-1, 1, 49)
# Integrates the polynomial through the density at the points, up to each place on the grid.
MASS_TO_CDF = legendre.legval(
    CDF_GRID, legendre.legint(np.linalg.inv(legendre.legvander(POINTS, 15)) / WEIGHTS, lbnd=-1)
)


class Shared(NamedTuple):
    sigma: float
    log_capture_j: Leaf


def fit_capture(
    shared: Shared,
    library_size_n: Array,
    centre_n: Array,
    is_free_n: Array,
    window_n: Array,
    gathered_nw: Array,
) -> tuple[dict, dict]:
    """`centre` is the prior's; `gathered` has the genes' terms at the nodes from `window` on."""

    def own_terms(x: Array) -> Array:
        return library_size_n * x - 0.5 * ((x - centre_n) / shared.sigma) ** 2

    nodes_wn = window_n + jnp.arange(WINDOW)[:, None]
    x_wn = shared.log_capture_j[0] + SPACING * nodes_wn
    gene_terms_wn = gathered_nw.T - library_size_n * x_wn
    # The log density is concave, so the nodes at which it still rises lie below the mode.
    rises_wn = (jnp.diff(own_terms(x_wn) + gene_terms_wn, axis=0) > 0) & (x_wn[1:] <= 0)
    best_n = rises_wn.sum(axis=0)
    start_n = (best_n - STENCIL // 2).clip(0, WINDOW - STENCIL)
    stencil_sn = jnp.take_along_axis(gene_terms_wn, start_n + jnp.arange(STENCIL)[:, None], axis=0)
    powers_sn, middle_n = TO_POWERS @ stencil_sn, x_wn[0] + SPACING * start_n + REACH

    def offset(x: Array) -> Array:
        """Below the stencil ν is too small to matter, and the gene terms stay level."""
        return jnp.maximum(x - middle_n, -REACH)

    def log_density(x: Array) -> Array:
        return own_terms(x) + jnp.polyval(powers_sn[::-1], offset(x), unroll=STENCIL)

    bounds = middle_n - REACH, jnp.minimum(middle_n + REACH, 0)
    low_n, high_n = _support(log_density, x_wn[0] + SPACING * best_n, bounds, shared.sigma)
    half_width_n = (high_n - low_n) / 2
    x_qn = low_n + half_width_n * (1 + POINTS[:, None])
    peak_n = log_density(x_qn).max(axis=0)
    log_density_qn = log_density(x_qn) - peak_n
    mass_qn = WEIGHTS[:, None] * jnp.exp(log_density_qn)
    total_n = mass_qn.sum(axis=0)
    mass_qn /= total_n

    moments_sn = jnp.stack([(mass_qn * offset(x_qn) ** k).sum(axis=0) for k in range(STENCIL)])
    log_normalizer_n = jnp.log(np.sqrt(2 * np.pi) * shared.sigma) + log_ndtr(
        -centre_n / shared.sigma
    )
    elbo_n = (mass_qn * (own_terms(x_qn) - log_density_qn)).sum(axis=0)
    place_3n = quantiles.from_cdf(jnp.matmul(MASS_TO_CDF.T, mass_qn), CDF_GRID)
    per_cell = {
        "first": window_n + start_n.astype(jnp.int32),
        "weights": moments_sn.T @ TO_POWERS,
        "log_capture": (low_n + half_width_n * (1 + place_3n)).T.astype(jnp.float32),
        "offset": (mass_qn * x_qn).sum(axis=0) - centre_n,
    }
    elbo_n += jnp.log(total_n * half_width_n) - log_normalizer_n
    return per_cell, {"elbo": jnp.where(is_free_n, elbo_n, 0)}


def _support(
    log_density: Callable[[Array], Array], x_n: Array, bounds: tuple[Array, Array], sigma: float
) -> tuple[Array, Array]:
    """The interval that holds each cell's mass, from a point near its mode."""

    def value_and_slope(x: Array) -> tuple[Array, Array]:
        return jax.jvp(log_density, (x,), (jnp.ones_like(x),))

    def newton(_: int, state: tuple) -> tuple:
        x, _, slope, precision = state
        x = (x + (slope / precision).clip(-SPACING, SPACING)).clip(bounds[0] + 1e-9, bounds[1])
        (value, slope), (_, bend) = jax.jvp(value_and_slope, (x,), (jnp.ones_like(x),))
        return x, value, slope, jnp.maximum(-bend, 1 / sigma**2)

    start = x_n, 0 * x_n, 0 * x_n, jnp.ones_like(x_n)
    mode_n, peak_n, slope_n, precision_n = jax.lax.fori_loop(0, NEWTON_STEPS + 1, newton, start)

    # Where a parabola falls by DROP, then one Newton step to allow for skew.
    sides = np.array([[-1.0], [1.0]])
    reach_2n = (slope_n + sides * jnp.sqrt(slope_n**2 + 2 * DROP * precision_n)) / precision_n
    ends_2n = jnp.minimum(mode_n + reach_2n, bounds[1])
    value_2n, slope_2n = value_and_slope(ends_2n)
    stretch_2n = (value_2n - peak_n + DROP) / jnp.maximum(-sides * slope_2n, 1e-9)
    ends_2n += sides * stretch_2n.clip(-jnp.abs(ends_2n - mode_n) / 2, 2 * jnp.abs(reach_2n))
    return ends_2n[0], jnp.minimum(ends_2n[1], bounds[1])
