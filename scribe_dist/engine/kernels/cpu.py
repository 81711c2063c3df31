"""The sparse products over a block, compiled by numba for CPUs."""

import numba
import numpy as np

from scribe_dist.atlas.block import COUNT_LIMIT, Block, decode
from scribe_dist.engine.kernels.vectors import (
    LANES,
    add_scaled,
    dots,
    in_registers,
    log,
    prefetch,
    vectors_of,
)

RUN = 128
"""So many rows of a table stay in the fastest cache between their two uses."""


class NumbaKernels:
    def __init__(self, block: Block, n_genes: int) -> None:
        self._entries = block.words, block.wide, block.n_words_n
        self._n_cells, self._n_genes = block.n_cells, n_genes

    def gather(self, table_gk: np.ndarray, first_n: np.ndarray, width: int) -> np.ndarray:
        out_nw = np.zeros((self._n_cells, width), np.float32)
        _gather(*self._entries, table_gk, first_n, out_nw, vectors_of(width))
        return out_nw

    def scatter(self, weights_nw: np.ndarray, first_n: np.ndarray, n_columns: int) -> np.ndarray:
        out_gk = np.zeros((self._n_genes, n_columns), np.float32)
        _scatter(*self._entries, weights_nw, first_n, out_gk, vectors_of(weights_nw.shape[1]))
        return out_gk

    def quotients(
        self, table_gk: np.ndarray, weights_nk: np.ndarray, logs: bool, out_gk: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sums by gene are added to `out`, unless it has no rows."""
        rows_nk, log_n = weights_nk.copy(), np.zeros(logs * self._n_cells)
        _quotients(*self._entries, table_gk, rows_nk, log_n, out_gk, vectors_of(table_gk.shape[1]))
        return rows_nk, log_n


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
    sums_w = numba.carray(in_registers(vectors), LANES * len(vectors))
    for n, n_words in enumerate(n_words_n):
        gene, first = 0, first_n[n]
        for w in range(LANES * len(vectors)):
            sums_w[w] = 0
        for word in words[start : start + n_words]:
            gene, count, cursor = decode(word, wide, gene, cursor)
            entry = gene * table_gk.shape[1] + first
            add_scaled(sums_w, 0, count, table_gk, entry, vectors)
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
    weights_w = numba.carray(in_registers(vectors), LANES * len(vectors))
    for n, n_words in enumerate(n_words_n):
        gene, first = 0, first_n[n]
        for w in range(LANES * len(vectors)):
            weights_w[w] = weights_nw[n, w]
        for word in words[start : start + n_words]:
            gene, count, cursor = decode(word, wide, gene, cursor)
            entry = gene * out_gk.shape[1] + first
            add_scaled(out_gk, entry, count, weights_w, 0, vectors)
        start += n_words


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _quotients(
    words: np.ndarray,
    wide: np.ndarray,
    n_words_n: np.ndarray,
    table_gk: np.ndarray,
    rows_nk: np.ndarray,
    log_n: np.ndarray,
    out_gk: np.ndarray,
    vectors: tuple[int, ...],
) -> None:
    """`rows` come as the weights, and leave as the sums. Outputs of no length are skipped,
    and so are the sums where only the logs are asked for."""
    width, start, cursor = LANES * len(vectors), 0, 0
    weights_k = numba.carray(in_registers(vectors), width)
    # Two sums, so that an addition need not wait for the one before.
    even_k = numba.carray(in_registers(vectors), width)
    odd_k = numba.carray(in_registers(vectors), width)
    starts, values = np.zeros(RUN, np.int64), np.zeros(RUN, np.float32)
    rates = np.zeros(RUN, np.float32)
    for n, n_words in enumerate(n_words_n):
        gene = 0
        for k in range(width):
            weights_k[k], even_k[k], odd_k[k] = rows_nk[n, k], 0, 0
        for first in range(start, start + n_words, RUN):
            run = words[first : min(first + RUN, start + n_words)]
            length = LANES * ((len(run) + LANES - 1) // LANES)
            for e in range(len(run)):
                values[e] = np.int32(run[e] & COUNT_LIMIT - 1)
            for e in range(len(run)):
                gene, count, cursor = decode(run[e], wide, gene, cursor)
                starts[e] = gene * width
                prefetch(table_gk, gene * width, vectors)
                if not run[e]:
                    values[e] = count
            for e in range(len(run), length):
                starts[e], values[e] = gene * width, 0
            for e in range(0, length, LANES):
                dots(rates, e, weights_k, table_gk, starts, vectors)
            if len(log_n):
                total = np.float32(0)
                for e in range(length):
                    total += values[e] * log(rates[e])
                log_n[n] += total
                if not len(out_gk):
                    continue
            for e in range(length):
                values[e] /= rates[e]
            for e in range(length // 2):
                add_scaled(even_k, 0, values[2 * e], table_gk, starts[2 * e], vectors)
                add_scaled(odd_k, 0, values[2 * e + 1], table_gk, starts[2 * e + 1], vectors)
            for e in range(len(run) if len(out_gk) else 0):
                add_scaled(out_gk, starts[e], values[e], weights_k, 0, vectors)
        for k in range(width):
            rows_nk[n, k] = even_k[k] + odd_k[k]
        start += n_words
