"""The local step: coordinate ascent on each cell's θ, whose state is its allocated counts."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.models.contract import Arrays, Cells, Leaf
from scribe_dist.models.poisson.factors import (
    Gamma,
    Prior,
    elbo_n,
    extrapolated,
    posterior,
    with_totals,
)

FIRST_STRIDE, LONGEST_STRIDE = 2.0, 30.0
"""In plain steps. Programs that share genes trade counts so slowly that a plain step is short."""
LAST_SWEEPS = 24
LEAST_FREE_SHAPE = 0.5
"""Of a prior under which a factor that is near 0 can still come back."""


class Programs(NamedTuple):
    """What cells need of the genes."""

    mean_gk: np.ndarray
    geometric_gk: np.ndarray
    reach_gl: np.ndarray
    """What multiplies each gene's rate in each stratum: 0 where it was not measured."""
    usage_k: np.ndarray
    """In proportion to the average cell's θ."""
    prior: Prior

    @property
    def rates(self) -> "Rates":
        return Rates(self.reach_gl.T @ self.mean_gk, self.prior)


class Rates(NamedTuple):
    """The little of them that a device needs."""

    exposure_lk: Leaf
    """The counts that one unit of θ yields in each stratum."""
    prior: Prior

    def posterior(self, counts_nk: Array, exposure_n: Array, stratum_n: Array) -> Gamma:
        return posterior(counts_nk, exposure_n[:, None] * self.exposure_lk[stratum_n], self.prior)


class Point(NamedTuple):
    counts_nk: Leaf
    weights_nk: Leaf
    """exp E[log θ] of the posterior that those counts give."""


class Allocator:
    def __init__(self, programs: Programs, cells: Cells) -> None:
        self._programs, self._rates, self._cells = programs, programs.rates, cells
        self._given = cells.given["exposure"], cells.given["stratum"]
        self._quotients = cells.quotients(programs.geometric_gk)

    def cold_start(self) -> Point:
        """One Newton step from the average cell, which all of a stratum take with one matrix."""
        programs, stratum_n = self._programs, self._given[1]
        size_n = self._cells.library_size_n[:, None]
        average_nk = self._allocated(np.tile(programs.usage_k, (len(size_n), 1)))
        parts_gk, counts_nk = programs.geometric_gk * programs.usage_k, np.empty_like(average_nk)
        rate_g = parts_gk.sum(axis=1)
        for stratum in np.unique(stratum_n):
            here, reach_g = stratum_n == stratum, programs.reach_gl[:, stratum]
            reach_g = reach_g / max(reach_g @ rate_g, 1e-30)
            values_k, vectors_kk = np.linalg.eigh((parts_gk.T * (reach_g / rate_g)) @ parts_gk)
            expected_nk = size_n[here] * (reach_g @ parts_gk)
            precision_nk = size_n[here] * values_k.clip(0) + programs.prior.shape
            step_nk = (average_nk[here] - expected_nk) @ vectors_kk / precision_nk @ vectors_kk.T
            counts_nk[here] = expected_nk * np.maximum(1 + step_nk, 0.02)
        return self.at(with_totals(counts_nk, average_nk))

    def at(
        self, counts_nk: np.ndarray, before_nk: np.ndarray | None = None, momentum: float = 0
    ) -> Point:
        before_nk = counts_nk if before_nk is None else before_nk
        return self._map(_leap, momentum, counts_nk, before_nk)[0]

    def climb(self, point: Point, n_steps: int, longest: float = LONGEST_STRIDE) -> Point:
        """With a `longest` stride of 1, no step lowers the ELBO."""
        last = None
        for _ in range(n_steps):
            now = point.counts_nk, self._allocated(point.weights_nk)
            point, last = self._map(_stride, longest, *now, *(last or now))[0], now
        return point

    def settled(self) -> np.ndarray:
        """The counts of cells that are met only once."""
        return self.climb(self.climb(self.cold_start(), LAST_SWEEPS), 2, longest=1).counts_nk

    def summary(self, point: Point) -> tuple[Arrays, np.ndarray, np.ndarray]:
        """A plain step's sums, with the ELBO before it; its counts; and its exposure × θ."""
        found = self._quotients(point.weights_nk, logs=True, genes=True)
        counts_nk = point.weights_nk * found.by_cell_nk
        usage_nk, sums = self._map(_account, 0, point.counts_nk, counts_nk)
        sums["elbo"] += found.log_n.sum()
        sums["counts_gk"] = found.by_gene_gk * self._programs.geometric_gk
        return sums, counts_nk, usage_nk

    def _allocated(self, weights_nk: np.ndarray) -> np.ndarray:
        return weights_nk * self._quotients(weights_nk).by_cell_nk

    def _map(self, step: Callable, setting: float, *per_cell: np.ndarray) -> tuple:
        return self._cells.map(step, (self._rates, np.float32(setting)), *per_cell, *self._given)


def _leap(shared: tuple, counts_nk: Array, before_nk: Array, *given: Array) -> tuple[Point, None]:
    rates, momentum = shared
    counts_nk = extrapolated(counts_nk, before_nk, momentum, rates.prior)
    return Point(counts_nk, rates.posterior(counts_nk, *given).geometric_nk), None


def _stride(
    shared: tuple,
    from_nk: Array,
    to_nk: Array,
    last_from_nk: Array,
    last_to_nk: Array,
    *given: Array,
) -> tuple[Point, None]:
    """Lengthen a plain step by Barzilai and Borwein's rule, in square roots of the counts."""
    (rates, longest), root_nk, last_root_nk = shared, jnp.sqrt(from_nk), jnp.sqrt(last_from_nk)
    step_nk = jnp.sqrt(to_nk) - root_nk
    moved_n = jnp.linalg.norm(root_nk - last_root_nk, axis=1)
    turned_n = jnp.linalg.norm(jnp.sqrt(last_to_nk) - last_root_nk - step_nk, axis=1)
    stride_n = jnp.where(turned_n > 0, moved_n / turned_n, FIRST_STRIDE).clip(1, longest)
    least_nk = jnp.minimum(0.3 * root_nk, root_nk + step_nk)
    counts_nk = with_totals(
        jnp.maximum(root_nk + stride_n[:, None] * step_nk, least_nk) ** 2, to_nk
    )
    return Point(counts_nk, rates.posterior(counts_nk, *given).geometric_nk), None


def _account(
    shared: tuple, start_nk: Array, counts_nk: Array, exposure_n: Array, stratum_n: Array
) -> tuple[Array, dict]:
    rates = shared[0]
    start, q = (rates.posterior(each, exposure_n, stratum_n) for each in (start_nk, counts_nk))
    expected_n = exposure_n * (start.mean_nk * rates.exposure_lk[stratum_n]).sum(axis=1)
    return exposure_n[:, None] * q.mean_nk, {
        "elbo": elbo_n(start, rates.prior) - expected_n,
        "prior_rates": q.prior_rate_n.astype(float) * rates.prior.rate,  # near 1, on any scale
        "prior_terms_k": (q.prior_rate_n[:, None] * q.mean_nk).astype(float),
    }
