"""Packed blocks, their statistics and their sparse products, against dense numpy."""

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import gammaln

from scribe_dist.anchors.statistics import Accumulator, summarize
from scribe_dist.atlas.block import Block
from scribe_dist.atlas.checks import MAX_COUNT, Rows
from scribe_dist.atlas.intake import to_block
from scribe_dist.engine.cache import ArrayCache
from scribe_dist.engine.devices import DeviceCells
from scribe_dist.engine.kernels.cpu import NumbaKernels
from scribe_dist.engine.kernels.xla import XlaKernels

N_GENES = 3000
# Around each limit of the packed word, and anywhere else.
GENES = st.sampled_from([0, 1, 1023, 1024, 1025, N_GENES - 1]) | st.integers(0, N_GENES - 1)
COUNTS = st.sampled_from([0, 1, 63, 64, 65, MAX_COUNT // 32]) | st.integers(0, 200)
UNTIDY_ROWS = st.lists(st.lists(st.tuples(GENES, COUNTS), max_size=12), min_size=1, max_size=8)


def block_and_dense(rows):
    genes, counts = np.array([entry for row in rows for entry in row], int).reshape(-1, 2).T
    indptr = np.cumsum([0, *map(len, rows)])
    dense = sparse.csr_array((counts, genes, indptr), shape=(len(rows), N_GENES)).toarray()
    return to_block(Rows(0, indptr, genes, counts), np.arange(N_GENES)), dense


@given(UNTIDY_ROWS)
def test_a_block_holds_what_scipy_reads(rows):
    block, dense = block_and_dense(rows)
    np.testing.assert_array_equal(block.to_csr(N_GENES).toarray(), dense)
    np.testing.assert_array_equal(block.library_size_n, dense.sum(axis=1))
    np.testing.assert_array_equal(block.n_words_n, (dense > 0).sum(axis=1))


@given(UNTIDY_ROWS, st.integers(0, 100))
def test_columns_move_to_the_atlas_genes_or_are_dropped(rows, seed):
    block, dense = block_and_dense(rows)
    counts, rng = block.to_csr(N_GENES), np.random.default_rng(seed)
    gene_of_column = np.where(rng.random(N_GENES) < 0.3, -1, rng.permutation(N_GENES))
    moved = to_block(Rows(0, counts.indptr, counts.indices, counts.data), gene_of_column)
    expected = np.zeros_like(dense)
    expected[:, gene_of_column[gene_of_column >= 0]] = dense[:, gene_of_column >= 0]
    np.testing.assert_array_equal(moved.to_csr(N_GENES).toarray(), expected)
    np.testing.assert_array_equal(moved.has_count_g(N_GENES), expected.any(axis=0))


@given(UNTIDY_ROWS, st.integers(0, 100))
def test_adding_a_gene_and_choosing_cells(rows, seed):
    block, dense = block_and_dense(rows)
    rng = np.random.default_rng(seed)
    kept_n, count_n = rng.random(len(rows)) < 0.6, rng.choice([0, 2, 5000], len(rows))
    changed = block.with_gene(N_GENES, count_n).select(kept_n)
    expected = np.column_stack([dense, count_n])[kept_n]
    np.testing.assert_array_equal(changed.to_csr(N_GENES + 1).toarray(), expected)
    np.testing.assert_array_equal(changed.library_size_n, expected.sum(axis=1))


@given(st.lists(UNTIDY_ROWS, min_size=2, max_size=4), st.randoms())
def test_statistics_merge_in_any_order(parts, random):
    blocks, pieces = zip(*map(block_and_dense, parts), strict=True)
    accumulator, dense = Accumulator(N_GENES), np.concatenate(pieces)
    for index in random.sample(range(len(blocks)), len(blocks)):
        accumulator.add(index, summarize([blocks[index]], N_GENES))
    total = accumulator.total()
    np.testing.assert_array_equal(total.library_size_n, dense.sum(axis=1))
    np.testing.assert_array_equal(total.total_counts_g, dense.sum(axis=0))
    np.testing.assert_array_equal(total.n_cells_g, (dense > 0).sum(axis=0))
    np.testing.assert_allclose(total.variance_g, dense.var(axis=0, ddof=1), rtol=1e-12)


@pytest.mark.parametrize("backend", [NumbaKernels, XlaKernels])
@given(UNTIDY_ROWS, st.integers(0, 100))
def test_banded_products_equal_dense_ones(backend, rows, seed):
    block, dense = block_and_dense(rows)
    rng, kernels = np.random.default_rng(seed), backend(block, N_GENES)
    first_n = rng.integers(0, 9, len(rows), np.int32)
    table_gk = rng.random((N_GENES, 24), np.float32)
    band = np.take_along_axis(dense @ table_gk, first_n[:, None] + np.arange(16), axis=1)
    np.testing.assert_allclose(kernels.gather(table_gk, first_n, 16), band, rtol=1e-5)

    weights_nw, banded_nk = rng.random((len(rows), 8), np.float32), np.zeros((len(rows), 24))
    np.put_along_axis(banded_nk, first_n[:, None] + np.arange(8), weights_nw, axis=1)
    product = kernels.scatter(weights_nw, first_n, 24)
    np.testing.assert_allclose(product, dense.T @ banded_nk, rtol=1e-5)


@pytest.mark.parametrize("backend", ["numba", "xla"])
@given(UNTIDY_ROWS, st.integers(0, 100))
def test_quotient_products_equal_dense_ones(backend, rows, seed):
    rng = np.random.default_rng(seed)
    block, dense = block_and_dense([*rows, [(g, 1 + g % 70) for g in range(0, 5 * seed, 2)]])
    with dask.config.set({"scribe-dist.kernels": backend}):
        cells = DeviceCells([block, block], N_GENES, {})
    dense = np.tile(dense, (2, 1))
    weights_nk, table_gk = (rng.lognormal(0, 2, (size, 11)) for size in dense.shape)
    rates_ng, products = weights_nk @ table_gk.T, cells.quotients(table_gk)
    found = products(weights_nk, logs=True, genes=True)
    np.testing.assert_allclose(found.by_cell_nk, dense / rates_ng @ table_gk, rtol=1e-5)
    np.testing.assert_allclose(found.by_gene_gk, (dense / rates_ng).T @ weights_nk, rtol=1e-5)
    error_n = np.abs(found.log_n - (dense * np.log(rates_ng)).sum(axis=1))
    assert (error_n <= 5e-6 * dense.sum(axis=1)).all()
    np.testing.assert_array_equal(products(weights_nk).by_cell_nk, found.by_cell_nk)
    np.testing.assert_array_equal(products(weights_nk, logs=True).log_n, found.log_n)
    np.testing.assert_allclose(cells.log_factorials_n(), gammaln(dense + 1).sum(axis=1))


@pytest.mark.parametrize("memory_bytes", [0, 10**6])
def test_the_cache_returns_blocks_whole_and_leaves_nothing(tmp_path, memory_bytes):
    block, dense = block_and_dense([[(3, 2), (2000, 700)], [], [(7, 1)]])
    cache = ArrayCache(str(tmp_path), memory_bytes)
    assert cache.get("part") is None
    cache.put("part", block)
    cache.put("gone", block)
    cache.drop("gone")
    assert cache.get("gone") is None
    np.testing.assert_array_equal(Block(*cache.get("part")).to_csr(N_GENES).toarray(), dense)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == (memory_bytes == 0)
    cache.close()
    assert not list(tmp_path.iterdir())
