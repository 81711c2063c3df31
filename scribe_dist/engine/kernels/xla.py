"""The sparse products over a block, compiled by XLA for accelerators."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.atlas.block import Block


class XlaKernels:
    """The block's nonzeros are dealt evenly to the devices, and `psum` adds their products."""

    def __init__(self, block: Block, n_genes: int) -> None:
        entries = block.to_csr(n_genes).tocoo()
        n_devices = jax.local_device_count()
        length = n_devices * _bucket(-(-entries.nnz // n_devices))

        def deal(values: np.ndarray, dtype: type) -> np.ndarray:
            return np.pad(values.astype(dtype), (0, length - len(values))).reshape(n_devices, -1)

        self._entries = (
            deal(entries.row, np.int32),
            deal(entries.col, np.int32),
            deal(entries.data, np.float32),
        )
        self._n_cells, self._n_genes = block.n_cells, n_genes

    def gather(self, table_gk: np.ndarray, first_n: np.ndarray, width: int) -> np.ndarray:
        sums_nw = _xla_gather(self._entries, table_gk, self._padded(first_n), width)
        return np.asarray(sums_nw)[: self._n_cells]

    def scatter(self, weights_nw: np.ndarray, first_n: np.ndarray, n_columns: int) -> np.ndarray:
        padded = self._padded(weights_nw), self._padded(first_n)
        return np.asarray(_xla_scatter(self._entries, *padded, (self._n_genes, n_columns)))

    def quotients(
        self, table_gk: np.ndarray, weights_nk: np.ndarray, logs: bool, out_gk: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        sums = _xla_quotients(self._entries, self._padded(weights_nk), table_gk, len(out_gk))
        sums_nk, log_n, sums_gk = jax.device_get(sums)
        out_gk += sums_gk
        return sums_nk[: self._n_cells], log_n[: logs * self._n_cells].astype(float)

    def _padded(self, per_cell: np.ndarray) -> np.ndarray:
        padding = [(0, _bucket(self._n_cells) - self._n_cells)] + [(0, 0)] * (per_cell.ndim - 1)
        return np.pad(per_cell, padding)


def _bucket(length: int) -> int:
    """The next power of two, so that few shapes are compiled."""
    return 1 << max(length - 1, 1).bit_length()


_over_entries = functools.partial(
    jax.pmap,
    axis_name="devices",
    in_axes=(0, None, None, None),
    out_axes=None,
    static_broadcasted_argnums=3,
)


@_over_entries
def _xla_gather(entries: Sequence[Array], table_gk: Array, first_n: Array, width: int) -> Array:
    cells, genes, counts = entries
    terms = counts[:, None] * table_gk[genes[:, None], first_n[cells, None] + jnp.arange(width)]
    sums_nw = jnp.zeros((len(first_n), width), jnp.float32).at[cells].add(terms)
    return jax.lax.psum(sums_nw, "devices")


@_over_entries
def _xla_scatter(
    entries: Sequence[Array], weights_nw: Array, first_n: Array, shape: tuple[int, int]
) -> Array:
    cells, genes, counts = entries
    columns = first_n[cells, None] + jnp.arange(weights_nw.shape[1])
    terms = counts[:, None] * weights_nw[cells]
    sums_gk = jnp.zeros(shape, jnp.float32).at[genes[:, None], columns].add(terms)
    return jax.lax.psum(sums_gk, "devices")


@_over_entries
def _xla_quotients(
    entries: Sequence[Array], weights_nk: Array, table_gk: Array, n_genes: int
) -> tuple[Array, Array, Array]:
    cells, genes, counts = entries
    rates = jnp.where(counts > 0, (weights_nk[cells] * table_gk[genes]).sum(axis=1), 1)
    quotients, sums_gk = (counts / rates)[:, None], jnp.zeros_like(table_gk[:n_genes])
    sums = (
        jnp.zeros_like(weights_nk).at[cells].add(quotients * table_gk[genes]),
        jnp.zeros(len(weights_nk)).at[cells].add(counts * jnp.log(rates)),
        sums_gk.at[genes].add(quotients * weights_nk[cells]) if n_genes else sums_gk,
    )
    return jax.lax.psum(sums, "devices")
