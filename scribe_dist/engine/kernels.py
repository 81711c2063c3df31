"""The two sparse products over a block: compiled by numba for CPUs, and by XLA for accelerators."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import Array
from llvmlite import ir
from numba.extending import intrinsic

from scribe_dist.atlas.block import Block, decode

CACHE_LINE = 64


class NumbaKernels:
    def __init__(self, block: Block, n_genes: int) -> None:
        self._entries = block.words, block.wide, block.n_words_n
        self._n_cells, self._n_genes = block.n_cells, n_genes

    def gather(self, table_gk: np.ndarray) -> np.ndarray:
        out_nk = aligned_zeros(self._n_cells, table_gk.shape[1])
        _gather(*self._entries, table_gk, out_nk, (0,) * table_gk.shape[1])
        return out_nk

    def scatter(self, weights_nk: np.ndarray) -> np.ndarray:
        out_gk = aligned_zeros(self._n_genes, weights_nk.shape[1])
        _scatter(*self._entries, weights_nk, out_gk, (0,) * weights_nk.shape[1])
        return out_gk


def aligned_zeros(n_rows: int, width: int) -> np.ndarray:
    """A float32 table that starts on a cache line, so that no vector load straddles two."""
    buffer = np.zeros(n_rows * width + CACHE_LINE // 4, np.float32)
    start = -buffer.ctypes.data % CACHE_LINE // 4
    return buffer[start : start + n_rows * width].reshape(n_rows, width)


@intrinsic
def _add_scaled_row(_: Any, out: Any, i: Any, factor: Any, table: Any, j: Any, lanes: Any) -> Any:
    """out[i] += factor * table[j] as one vector of len(lanes) floats.

    LLVM does not vectorize so short a loop by itself, and the plain loop is five times as slow.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        vector = ir.VectorType(ir.FloatType(), len(lanes))

        def row(argument: int) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            offset = builder.mul(args[argument + 1], ir.IntType(64)(len(lanes)))
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        first = builder.insert_element(ir.Constant(vector, None), args[2], ir.IntType(32)(0))
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), None)
        factors = builder.shuffle_vector(first, first, everywhere)
        scaled = builder.fmul(factors, builder.load(row(3), align=4), flags=["contract"])
        total = builder.fadd(builder.load(row(0), align=4), scaled, flags=["contract"])
        builder.store(total, row(0), align=4)

    return numba.void(out, numba.int64, numba.float32, table, numba.int64, lanes), generate


@numba.njit(nogil=True, cache=True)
def _gather(
    words: np.ndarray,
    wide: np.ndarray,
    n_words_n: np.ndarray,
    table_gk: np.ndarray,
    out_nk: np.ndarray,
    lanes: tuple[int, ...],
) -> None:
    start = cursor = 0
    for n, n_words in enumerate(n_words_n):
        gene = 0
        for word in words[start : start + n_words]:
            gene, count, cursor = decode(word, wide, gene, cursor)
            _add_scaled_row(out_nk, n, count, table_gk, gene, lanes)
        start += n_words


@numba.njit(nogil=True, cache=True)
def _scatter(
    words: np.ndarray,
    wide: np.ndarray,
    n_words_n: np.ndarray,
    weights_nk: np.ndarray,
    out_gk: np.ndarray,
    lanes: tuple[int, ...],
) -> None:
    start = cursor = 0
    for n, n_words in enumerate(n_words_n):
        gene = 0
        for word in words[start : start + n_words]:
            gene, count, cursor = decode(word, wide, gene, cursor)
            _add_scaled_row(out_gk, gene, count, weights_nk, n, lanes)
        start += n_words


class XlaKernels:
    """The block's nonzeros are dealt evenly to the devices, and `psum` adds their products."""

    def __init__(self, block: Block, n_genes: int) -> None:
        entries = block.to_csr(n_genes).tocoo()
        n_devices = jax.local_device_count()
        length = n_devices * _bucket(-(-entries.nnz // n_devices))

        def deal(values: np.ndarray, dtype: type) -> np.ndarray:
            return np.pad(values.astype(dtype), (0, length - len(values))).reshape(n_devices, -1)

        self._cells, self._genes = deal(entries.row, np.int32), deal(entries.col, np.int32)
        self._counts = deal(entries.data, np.float32)
        self._n_cells, self._n_genes = block.n_cells, n_genes

    def gather(self, table_gk: np.ndarray) -> np.ndarray:
        sums = _product(self._counts, self._genes, self._cells, table_gk, _bucket(self._n_cells))
        return np.asarray(sums)[: self._n_cells]

    def scatter(self, weights_nk: np.ndarray) -> np.ndarray:
        weights_nk = np.pad(weights_nk, [(0, _bucket(self._n_cells) - self._n_cells), (0, 0)])
        return np.asarray(
            _product(self._counts, self._cells, self._genes, weights_nk, self._n_genes)
        )


def _bucket(length: int) -> int:
    return 1 << max(length - 1, 1).bit_length()


def _device_product(
    counts: Array, sources: Array, targets: Array, table: Array, n_targets: int
) -> Array:
    sums = jnp.zeros((n_targets, table.shape[1]), table.dtype)
    return jax.lax.psum(sums.at[targets].add(counts[:, None] * table[sources]), "devices")


_product = jax.pmap(
    _device_product,
    "devices",
    in_axes=(0, 0, 0, None, None),
    out_axes=None,
    static_broadcasted_argnums=4,
)
