"""What the survey takes from each block: statistics that merge, however the cells were split."""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from scribe_dist.anchors.coverage import Coverage
from scribe_dist.atlas.block import COUNT_LIMIT, Block, decode
from scribe_dist.atlas.checks import MAX_COUNT


class Statistics(NamedTuple):
    histogram_gk: sparse.csr_array
    """The number of cells in which gene g has the count k, for k above 0."""
    library_size_n: np.ndarray
    partial: Coverage | None = None
    """Given where some cells did not measure some genes."""
    strata: tuple["Statistics", ...] = ()
    """The same of each set of cells that has genes of its own, if there are several."""

    @property
    def n_cells(self) -> int:
        return len(self.library_size_n)

    @property
    def coverage(self) -> Coverage:
        return self.partial or Coverage.full(self.n_cells, self.histogram_gk.shape[0])

    @property
    def whole_size_n(self) -> np.ndarray:
        """The library sizes that the cells would have with every gene measured."""
        coverage = self.coverage
        return self.library_size_n / coverage.share_p[coverage.panel_n]

    @property
    def n_measuring_g(self) -> np.ndarray:
        """At least 1, so that it can divide."""
        return np.maximum(self.coverage.sum_where_measured(), 1)

    @property
    def total_counts_g(self) -> np.ndarray:
        return self._sum_over_cells(self.histogram_gk.indices.astype(np.int64))

    @property
    def n_cells_g(self) -> np.ndarray:
        return self._sum_over_cells(np.int64(1))

    @property
    def variance_g(self) -> np.ndarray:
        n_measuring_g = self.n_measuring_g
        mean_g = self.total_counts_g / n_measuring_g
        mean_of_entry = np.repeat(mean_g, np.diff(self.histogram_gk.indptr))
        of_nonzeros_g = self._sum_over_cells((self.histogram_gk.indices - mean_of_entry) ** 2)
        of_zeros_g = (n_measuring_g - self.n_cells_g) * mean_g**2
        return (of_nonzeros_g + of_zeros_g) / np.maximum(n_measuring_g - 1, 1)

    def _sum_over_cells(self, value_of_entry: np.ndarray | np.int64) -> np.ndarray:
        histogram = self.histogram_gk
        weighted = (histogram.data * value_of_entry, histogram.indices, histogram.indptr)
        return sparse.csr_array(weighted, shape=histogram.shape).sum(axis=1)


def summarize(blocks: Sequence[Block], n_genes: int) -> Statistics:
    small_kg = np.zeros((COUNT_LIMIT, n_genes), np.int32)
    for block in blocks:
        _tally(block.words, block.wide, block.n_words_n, small_kg)
    entries = np.flatnonzero(small_kg != 0)
    small_counts, small_genes = np.divmod(entries, n_genes)
    wide = np.concatenate([block.wide for block in blocks])
    large = wide[wide[:, 1] >= COUNT_LIMIT]
    cells = np.concatenate([small_kg.ravel()[entries], np.ones(len(large), np.int64)])
    genes = np.concatenate([small_genes, large[:, 0]], dtype=np.int32)
    counts = np.concatenate([small_counts, large[:, 1]], dtype=np.int32)
    return Statistics(
        sparse.csr_array((cells, (genes, counts)), shape=(n_genes, MAX_COUNT + 1)),
        np.concatenate([block.library_size_n for block in blocks]),
    )


def by_count(blocks: Sequence[Block], n_genes: int) -> tuple[list[Block], sparse.coo_array]:
    """Blocks whose genes are the entries of their histogram, and that histogram."""
    histogram = summarize(blocks, n_genes).histogram_gk.tocoo()
    code_kg, is_small = np.empty((COUNT_LIMIT, n_genes), np.int32), histogram.col < COUNT_LIMIT
    code_kg[histogram.col[is_small], histogram.row[is_small]] = np.flatnonzero(is_small)
    keys, recoded = np.ravel_multi_index(histogram.coords, histogram.shape), []
    for block in blocks:
        large = block.wide[block.wide[:, 1] >= COUNT_LIMIT]
        large_code = np.searchsorted(keys, np.ravel_multi_index(large.T, histogram.shape))
        recoded.append(block.recoded(code_kg, large_code))
    return recoded, histogram


class Accumulator:
    """Merges the statistics of numbered parts as they arrive, in any order."""

    def __init__(self, n_genes: int) -> None:
        self._histogram_gk = sparse.csr_array((n_genes, MAX_COUNT + 1), dtype=np.int64)
        self._sizes: dict[int, np.ndarray] = {}

    def add(self, part: int, statistics: Statistics) -> None:
        self._histogram_gk += statistics.histogram_gk
        self._sizes[part] = statistics.library_size_n

    def total(self) -> Statistics:
        in_order = [self._sizes[part] for part in sorted(self._sizes)]
        return Statistics(self._histogram_gk, np.concatenate(in_order))


@numba.njit(nogil=True, cache=True)
def _tally(
    words: np.ndarray, wide: np.ndarray, n_words_n: np.ndarray, small_kg: np.ndarray
) -> None:
    start = cursor = 0
    for n_words in n_words_n:
        gene = 0
        for word in words[start : start + n_words]:
            gene, count, cursor = decode(word, wide, gene, cursor)
            if count < COUNT_LIMIT:
                small_kg[np.uint64(count), np.uint64(gene)] += 1
        start += n_words
