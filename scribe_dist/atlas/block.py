"""A block: consecutive cells' checked counts, packed into about two bytes per nonzero."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from scipy import sparse
from scipy.special import gammaln

COUNT_BITS = 6
COUNT_LIMIT = 1 << COUNT_BITS
GAP_LIMIT = 1 << (16 - COUNT_BITS)
UNKNOWN = -1


class Block(NamedTuple):
    """Each cell's nonzeros in gene order, one 16-bit word each.

    A word holds the gap from the cell's previous gene and the count. An entry that does not fit
    is the word 0, and its gene and count are the next row of `wide`.
    """

    words: np.ndarray
    wide: np.ndarray
    n_words_n: np.ndarray
    n_wide_n: np.ndarray
    library_size_n: np.ndarray
    """It is `UNKNOWN` for an excluded cell whose values are not counts."""

    @property
    def n_cells(self) -> int:
        return len(self.n_words_n)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def select(self, kept_n: np.ndarray) -> "Block":
        if self.n_words_n[~kept_n].any():
            return self.take(np.flatnonzero(kept_n))
        return Block(self.words, self.wide, *(per_cell[kept_n] for per_cell in self[2:]))

    def take(self, cells: np.ndarray) -> "Block":
        """These cells, in this order."""
        words = _runs(self.words, self.n_words_n, cells)
        wide = _runs(self.wide.ravel(), 2 * self.n_wide_n, cells).reshape(-1, 2)
        return Block(words, wide, *(per_cell[cells] for per_cell in self[2:]))

    def recoded(self, code_kg: np.ndarray, large_code: np.ndarray) -> "Block":
        """Each entry as one count of the gene that its count and gene are coded as.

        `large_code` has those of the entries whose count is `COUNT_LIMIT` or more, in their order.
        """
        wide = np.ones((len(self.words), 2), np.int32)
        _recode(self.words, self.wide, self.n_words_n, code_kg, large_code, wide)
        return Block(np.zeros_like(self.words), wide, *[self.n_words_n] * 3)

    def with_gene(self, gene: int, count_n: np.ndarray) -> "Block":
        """Add a gene that comes after all the others."""
        present_n = count_n > 0
        entries = np.column_stack([np.full(present_n.sum(), gene), count_n[present_n]])
        return Block(
            np.insert(self.words, np.cumsum(self.n_words_n)[present_n], 0),
            np.insert(self.wide, np.cumsum(self.n_wide_n)[present_n], entries, axis=0),
            self.n_words_n + present_n,
            self.n_wide_n + present_n,
            self.library_size_n + count_n,
        )

    def has_count_g(self, n_genes: int) -> np.ndarray:
        return _genes_seen(self.words, self.wide, self.n_words_n, n_genes)

    def log_factorials_n(self) -> np.ndarray:
        of_wide = np.repeat(np.arange(self.n_cells), self.n_wide_n), gammaln(self.wide[:, 1] + 1.0)
        of_words_n = _sums(self.words, self.n_words_n, gammaln(np.arange(COUNT_LIMIT) + 1.0))
        return of_words_n + np.bincount(*of_wide, self.n_cells)

    def to_csr(self, n_genes: int) -> sparse.csr_array:
        indptr = np.concatenate([[0], np.cumsum(self.n_words_n)])
        counts, genes = _unpack(self.words, self.wide, self.n_words_n)
        return sparse.csr_array((counts, genes, indptr), shape=(self.n_cells, n_genes))


def concatenate(blocks: Sequence[Block]) -> Block:
    return Block(*(np.concatenate(arrays) for arrays in zip(*blocks, strict=True)))


def split(blocks: Sequence[Block], label_n: np.ndarray) -> Iterator[tuple[int, Any, list[Block]]]:
    """Each label that occurs, where its cells are among all, and their blocks."""
    if (label_n == label_n[0]).all():
        yield int(label_n[0]), slice(None), list(blocks)
        return
    whole, order = concatenate(blocks), np.argsort(label_n, kind="stable")
    for cells in np.split(order, np.flatnonzero(np.diff(label_n[order])) + 1):
        yield int(label_n[cells[0]]), cells, [whole.take(cells)]


def pack(indptr: np.ndarray, genes: np.ndarray, counts: np.ndarray) -> Block:
    """Pack CSR rows whose genes ascend strictly and whose counts are positive and whole."""
    # Allocated by numpy, which asks for huge pages: faults would cost as much as the packing.
    words = np.empty(len(counts), np.uint16)
    return Block(words, *_pack(indptr, genes, counts, words))


@numba.njit(inline="always")
def decode(word: int, wide: np.ndarray, gene: int, cursor: int) -> tuple[Any, Any, int]:
    """The gene and count of the entry after `gene`, and the next unread row of `wide`."""
    if word:
        return gene + np.int64(word >> COUNT_BITS), np.int64(word & COUNT_LIMIT - 1), cursor
    return np.int64(wide[cursor, 0]), np.int64(wide[cursor, 1]), cursor + 1


@numba.njit(inline="always")
def _word(gap: Any, count: Any) -> Any:
    return np.uint16((gap << COUNT_BITS | count) * ((gap < GAP_LIMIT) & (count < COUNT_LIMIT)))


@numba.njit(nogil=True, cache=True)
def _pack(
    indptr: np.ndarray, genes: np.ndarray, counts: np.ndarray, words: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    # The long loops have no branch and no carried gene, so that they vectorize.
    later_genes, later_counts, later_words = genes[1:], counts[1:], words[1:]
    for entry in range(len(later_words)):
        gap = np.int32(later_genes[entry]) - np.int32(genes[entry])
        later_words[entry] = _word(np.uint32(gap), np.int32(later_counts[entry]))
    n_cells = len(indptr) - 1
    n_words_n, n_wide_n = np.empty(n_cells, np.int32), np.empty(n_cells, np.int32)
    library_size_n, wide = np.empty(n_cells, np.int64), np.empty((len(counts), 2), np.int32)
    cursor = 0
    for n in range(n_cells):
        start = indptr[n]
        row = words[start : indptr[n + 1]]
        if len(row):
            row[0] = _word(np.uint32(genes[start]), np.int32(counts[start]))
        total = n_wide = 0
        for entry in range(len(row)):
            total += row[entry] & COUNT_LIMIT - 1
            n_wide += row[entry] == 0
        for entry in range(len(row) if n_wide else 0):
            if not row[entry]:
                wide[cursor, 0], wide[cursor, 1] = genes[start + entry], counts[start + entry]
                total += wide[cursor, 1]
                cursor += 1
        n_words_n[n], n_wide_n[n], library_size_n[n] = len(row), n_wide, total
    return wide[:cursor].copy(), n_words_n, n_wide_n, library_size_n


@numba.njit(nogil=True, cache=True)
def _runs(values: np.ndarray, length_n: np.ndarray, cells: np.ndarray) -> np.ndarray:
    out, end_n = np.empty(length_n[cells].sum(), values.dtype), np.cumsum(length_n)
    stored = np.uint64(0)
    for n in cells:
        length, start = np.uint64(length_n[n]), np.uint64(end_n[n] - length_n[n])
        for offset in range(length):
            out[stored + offset] = values[start + offset]
        stored += length
    return out


@numba.njit(nogil=True, cache=True)
def _recode(
    words: np.ndarray,
    wide: np.ndarray,
    n_words_n: np.ndarray,
    code_kg: np.ndarray,
    large_code: np.ndarray,
    out: np.ndarray,
) -> None:
    start = cursor = n_large = 0
    for n_words in n_words_n:
        gene = 0
        for entry in range(start, start + n_words):
            gene, count, cursor = decode(words[entry], wide, gene, cursor)
            if count < COUNT_LIMIT:
                out[np.uint64(entry), 0] = code_kg[np.uint64(count), np.uint64(gene)]
            else:
                out[entry, 0] = large_code[n_large]
                n_large += 1
        start += n_words


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _sums(words: np.ndarray, n_words_n: np.ndarray, value_of_count: np.ndarray) -> np.ndarray:
    sum_n, start = np.empty(len(n_words_n)), 0
    for n, n_words in enumerate(n_words_n):
        total, row = 0.0, words[start : start + n_words]
        for entry in range(len(row)):
            total += value_of_count[np.uint64(row[entry] & COUNT_LIMIT - 1)]
        sum_n[n] = total
        start += n_words
    return sum_n


@numba.njit(nogil=True, cache=True)
def _genes_seen(
    words: np.ndarray, wide: np.ndarray, n_words_n: np.ndarray, n_genes: int
) -> np.ndarray:
    seen_g = np.zeros(n_genes, np.bool_)
    start = cursor = 0
    for n_words in n_words_n:
        gene = 0
        for word in words[start : start + n_words]:
            gene, _, cursor = decode(word, wide, gene, cursor)
            seen_g[np.uint64(gene)] = True
        start += n_words
    return seen_g


@numba.njit(nogil=True, cache=True)
def _unpack(
    words: np.ndarray, wide: np.ndarray, n_words_n: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    counts, genes = np.empty(len(words), np.int32), np.empty(len(words), np.int32)
    start = cursor = 0
    for n_words in n_words_n:
        gene = 0
        for entry in range(start, start + n_words):
            gene, counts[entry], cursor = decode(words[entry], wide, gene, cursor)
            genes[entry] = gene
        start += n_words
    return counts, genes
