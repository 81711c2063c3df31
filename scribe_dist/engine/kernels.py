"""The two sparse products over a block: compiled by numba for CPUs, and by XLA for accelerators."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from jax import Array
from llvmlite import ir
from numba.core.cgutils import alloca_once
from numba.extending import intrinsic

from scribe_dist.atlas.block import Block, decode

LANES = 8


class NumbaKernels:
    def __init__(self, block: Block, n_genes: int) -> None:
        self._entries = block.words, block.wide, block.n_words_n
        self._n_cells, self._n_genes = block.n_cells, n_genes

    def gather(self, table_gk: np.ndarray, first_n: np.ndarray, width: int) -> np.ndarray:
        out_nw = np.zeros((self._n_cells, width), np.float32)
        _gather(*self._entries, table_gk, first_n, out_nw, _vectors(width))
        return out_nw

    def scatter(self, weights_nw: np.ndarray, first_n: np.ndarray, n_columns: int) -> np.ndarray:
        out_gk = np.zeros((self._n_genes, n_columns), np.float32)
        _scatter(*self._entries, weights_nw, first_n, out_gk, _vectors(weights_nw.shape[1]))
        return out_gk


def _vectors(width: int) -> tuple[int, ...]:
    """A tuple's length is part of its numba type, so the kernel is compiled for this width."""
    assert width % LANES == 0
    return tuple(range(width // LANES))


@intrinsic
def _in_registers(_: Any, vectors: Any) -> Any:
    """Room for that many vectors on the stack, which LLVM then keeps out of memory."""

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        return alloca_once(builder, ir.FloatType(), size=LANES * len(vectors))

    return numba.types.CPointer(numba.float32)(vectors), generate


@intrinsic
def _add_scaled(_: Any, out: Any, at: Any, factor: Any, source: Any, start: Any) -> Any:
    """Add factor * source.flat[start:] to out.flat[at:], as one vector of `LANES` floats.

    LLVM does not vectorize so short a loop by itself, and the plain loop is five times as slow.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        vector = ir.VectorType(ir.FloatType(), LANES)

        def pointer(argument: int) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            element = builder.gep(array.data, [args[argument + 1]])
            return builder.bitcast(element, vector.as_pointer())

        first = builder.insert_element(ir.Constant(vector, None), args[2], ir.IntType(32)(0))
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        factors = builder.shuffle_vector(first, first, everywhere)
        scaled = builder.fmul(factors, builder.load(pointer(3), align=4))
        builder.store(builder.fadd(builder.load(pointer(0), align=4), scaled), pointer(0), align=4)

    return numba.void(out, numba.int64, numba.float32, source, numba.int64), generate


@numba.njit(nogil=True, cache=True)
def _gather(
    words: np.ndarray,
    wide: np.ndarray,
    n_words_n: np.ndarray,
    table_gk: np.ndarray,
    first_n: np.ndarray,
    out_nw: np.ndarray,
    vectors: tuple[int, ...],
) -> None:
    start = cursor = 0
    sums_w = numba.carray(_in_registers(vectors), LANES * len(vectors))
    for n, n_words in enumerate(n_words_n):
        gene, first = 0, first_n[n]
        for w in range(LANES * len(vectors)):
            sums_w[w] = 0
        for word in words[start : start + n_words]:
            gene, count, cursor = decode(word, wide, gene, cursor)
            entry = gene * table_gk.shape[1] + first
            for v in range(len(vectors)):
                _add_scaled(sums_w, v * LANES, count, table_gk, entry + v * LANES)
        for w in range(LANES * len(vectors)):
            out_nw[n, w] = sums_w[w]
        start += n_words


@numba.njit(nogil=True, cache=True)
def _scatter(
    words: np.ndarray,
    wide: np.ndarray,
    n_words_n: np.ndarray,
    weights_nw: np.ndarray,
    first_n: np.ndarray,
    out_gk: np.ndarray,
    vectors: tuple[int, ...],
) -> None:
    start = cursor = 0
    weights_w = numba.carray(_in_registers(vectors), LANES * len(vectors))
    for n, n_words in enumerate(n_words_n):
        gene, first = 0, first_n[n]
        for w in range(LANES * len(vectors)):
            weights_w[w] = weights_nw[n, w]
        for word in words[start : start + n_words]:
            gene, count, cursor = decode(word, wide, gene, cursor)
            entry = gene * out_gk.shape[1] + first
            for v in range(len(vectors)):
                _add_scaled(out_gk, entry + v * LANES, count, weights_w, v * LANES)
        start += n_words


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
