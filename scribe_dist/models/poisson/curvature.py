"""How well a row's counts tell its programs apart, which a factorized posterior does not know.

Programs share most of their genes, so counts can move between them almost freely. The information
is a sum over the other factor's rows, and is estimated from a weighted sample of them: a sketch.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaincinv

from scribe_dist.models.poisson.factors import product
from scribe_dist.models.poisson.groups import by_group
from scribe_dist.models.quantiles import LEVELS

ROWS_PER_PROGRAM, LEAST_ROWS = 8, 512
GOLDEN = (5**0.5 - 1) / 2
BATCH = 64
LOG_SHAPES = np.linspace(np.log(0.01), np.log(1e9), 1024)
_SHAPES = np.exp(LOG_SHAPES)[:, None]
LOG_REACHES = np.log(np.abs(np.log(gammaincinv(_SHAPES, LEVELS[::2]) / _SHAPES))).astype(np.float32)
"""By shape, the logs of how far a Gamma's interval reaches down and up from its mean, in logs."""


def sketch_size(n_programs: int) -> int:
    return max(LEAST_ROWS, ROWS_PER_PROGRAM * n_programs)


def cell_sketch(share_nk: np.ndarray, index_n: np.ndarray) -> np.ndarray:
    """From cells' shares of each program's usage. It adds over cells, though a few share a row."""
    size = sketch_size(share_nk.shape[1])
    chance_n = np.minimum(size * share_nk.mean(axis=1), 1)
    drawn = np.flatnonzero(_uniform(index_n) < chance_n)
    row_m = (index_n[drawn] * np.sqrt(2) % 1 * 2 * size).astype(int)
    return by_group(share_nk[drawn] / chance_n[drawn, None], row_m, 2 * size)


def gene_sketch(rate_gk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The chosen genes, and their weighted rows; padded with zeros to the sketch's size."""
    size, rows_gk = sketch_size(rate_gk.shape[1]), rate_gk / np.maximum(rate_gk.sum(axis=0), 1e-30)
    mean_g = rows_gk.mean(axis=1)
    importance_g = 0.05 * mean_g + rows_gk.var(axis=1) / np.maximum(mean_g, 1e-30)
    # Priority sampling: exactly this many, each weighted by the first priority that is left out.
    priority_g = importance_g / _uniform(np.arange(len(rows_gk)))
    order = np.argsort(-priority_g, kind="stable")
    genes = order[:size][importance_g[order[:size]] > 0]
    threshold = priority_g[order[size]] if len(order) > size else 0
    rows_mk = rows_gk[genes] * np.maximum(threshold / importance_g[genes], 1)[:, None]
    missing = (0, size - len(genes))
    return np.pad(genes, missing), np.pad(rows_mk, [missing, (0, 0)]).astype(np.float32)


def _uniform(index_n: np.ndarray) -> np.ndarray:
    return (index_n + 0.5) * GOLDEN % 1


def log_covariance(
    counts_nk: Array, sketch_mk: Array, shape: Array, weight_nm: Array | None = None
) -> Array:
    """Of the logs of each row's factor, as (k, k, n). `weight` is a row's own say on the sketch.

    With programs that share nothing it is 1 / (shape + counts), as in the factorized posterior.
    """
    n_programs = counts_nk.shape[1]
    upper, pair_kk = np.triu_indices(n_programs), np.empty((n_programs, n_programs), np.int32)
    pair_kk[upper] = pair_kk.T[upper] = np.arange(len(upper[0]))
    outer_pm = sketch_mk.T[upper[0]] * sketch_mk.T[upper[1]]
    eye = jnp.eye(n_programs, dtype=counts_nk.dtype)[:, :, None]

    def of_batch(rows: tuple[Array, Array]) -> Array:
        counts_kn, weight_mn = rows[0].T, rows[1].T
        scale_kn = counts_kn / jnp.maximum(product(sketch_mk.T, weight_mn), 1e-20)
        rate_mn = jnp.maximum(product(sketch_mk, scale_kn), 1e-20)
        information_kkn = product(outer_pm, weight_mn / rate_mn)[pair_kk]
        information_kkn *= scale_kn[:, None] * scale_kn
        # Past 1e5 the prior's part would be lost in float32, where two programs are the same.
        return _inverse(information_kkn + eye * (shape + 1e-5 * counts_kn))

    if weight_nm is None:
        weight_nm = jnp.ones((len(counts_nk), len(sketch_mk)), counts_nk.dtype)
    batches = [each.reshape(-1, BATCH, each.shape[1]) for each in (counts_nk, weight_nm)]
    covariance_bkkn = jax.lax.map(of_batch, tuple(batches))
    return jnp.moveaxis(covariance_bkkn, 0, 2).reshape(n_programs, n_programs, -1)


def _inverse(matrix_kkn: Array) -> Array:
    """Of positive definite matrices, by the sweep operator: all of them in each step."""
    index_k = jnp.arange(len(matrix_kkn))

    def sweep(k: Array, matrix_kkn: Array) -> Array:
        is_pivot_k = (index_k == k)[:, None]
        row_kn = jnp.where(is_pivot_k, -1, matrix_kkn[k])
        rest_kkn = jnp.where(is_pivot_k | is_pivot_k[:, None], 0, matrix_kkn)
        return rest_kkn - row_kn[:, None] * (row_kn / matrix_kkn[k, k])

    return -jax.lax.fori_loop(0, len(matrix_kkn), sweep, matrix_kkn)


def reaches(shape: Array) -> tuple[Array, Array]:
    """How far down and up a Gamma's central 95% interval reaches from its mean, in logs."""
    place = (jnp.log(shape) - float(LOG_SHAPES[0])) / float(LOG_SHAPES[1] - LOG_SHAPES[0])
    place = place.clip(0, len(LOG_SHAPES) - 1.01)
    below = place.astype(jnp.int32)
    down, up = (
        jnp.exp(table[below] + (place - jnp.floor(place)) * (table[below + 1] - table[below]))
        for table in jnp.asarray(LOG_REACHES.T)
    )
    return down, up


def with_interval(name: str, mean_nk: Array, covariance_kkn: Array) -> dict[str, Array]:
    """The interval is that of a Gamma with this mean, whose shape is 1 / the log's variance."""
    down_nk, up_nk = reaches(1 / jnp.diagonal(covariance_kkn))
    ends = {f"{name}_lower": mean_nk * jnp.exp(-down_nk), f"{name}_upper": mean_nk * jnp.exp(up_nk)}
    return {name: mean_nk, **ends}


def shares_with_interval(name: str, mean_nk: Array, covariance_kkn: Array) -> dict[str, Array]:
    """Each share as that of one Gamma beside another, with the variance that its logit has."""
    share_nk = mean_nk / mean_nk.sum(axis=1, keepdims=True)
    if mean_nk.shape[1] == 1:
        return dict.fromkeys([name, f"{name}_lower", f"{name}_upper"], share_nk)
    rest_nk = jnp.maximum(1 - share_nk, 1e-7)
    with_total_kn = (covariance_kkn * share_nk.T).sum(axis=1)
    of_total_n = (with_total_kn * share_nk.T).sum(axis=0)
    variance_nk = jnp.diagonal(covariance_kkn) + (of_total_n - 2 * with_total_kn).T
    size_nk = rest_nk / (share_nk * jnp.maximum(variance_nk, 1e-20))
    (down, up), (rest_down, rest_up) = reaches(size_nk * share_nk), reaches(size_nk * rest_nk)
    lower_nk = share_nk / (share_nk + rest_nk * jnp.exp(jnp.hypot(down, rest_up)))
    upper_nk = share_nk / (share_nk + rest_nk * jnp.exp(-jnp.hypot(up, rest_down)))
    return {
        name: share_nk,
        f"{name}_lower": jnp.minimum(lower_nk, share_nk),
        f"{name}_upper": jnp.maximum(upper_nk, share_nk),
    }
