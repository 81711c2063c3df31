"""The central 95% interval and the median, of posteriors that were taken by quadrature."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

LEVELS = np.array([0.025, 0.5, 0.975])
Z95 = float(ndtri(LEVELS[-1]))


def from_cdf(cdf_pn: Array, grid_p: np.ndarray) -> Array:
    """Interpolate each column's distribution function, which is given on an even grid."""
    above_3n = jnp.stack([(cdf_pn < level).sum(axis=0, dtype=jnp.int32) for level in LEVELS])
    above_3n = above_3n.clip(1, len(grid_p) - 1)
    before_3n, after_3n = (jnp.take_along_axis(cdf_pn, above_3n - i, axis=0) for i in (1, 0))
    steps_3n = above_3n - (after_3n - LEVELS[:, None]) / (after_3n - before_3n)
    return grid_p[0] + steps_3n * (grid_p[1] - grid_p[0])


def widened(quantiles_3n: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Add an independent normal error to each side of the median."""
    median_n = quantiles_3n[1]
    sides_3n = np.sqrt((quantiles_3n - median_n) ** 2 + Z95**2 * variance)
    return median_n + np.array([[-1], [0], [1]], np.int8) * sides_3n
