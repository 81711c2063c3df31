"""Turn a file's raw rows into a block: checked, tidied, and with the atlas's genes."""

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from scribe_dist.atlas.block import UNKNOWN, Block, pack
from scribe_dist.atlas.checks import (
    MAX_COUNT,
    RAW_COUNTS,
    EntryError,
    Rows,
    check_entries,
    inspect,
    native,
)

DROPPED = -1


def to_block(rows: Rows, gene_of_column: np.ndarray, wanted_n: np.ndarray | None = None) -> Block:
    """Repeated entries are added up and stored zeros are dropped, as scipy reads them.

    The values of a `DROPPED` column, or of a cell that is not wanted, need not be counts.
    """
    indptr, indices, data = rows.indptr.astype(np.int64), native(rows.indices), native(rows.data)
    n_columns, unknown_n = len(gene_of_column), np.zeros(len(indptr) - 1, bool)
    valid, tidy = inspect(indptr, indices, data, n_columns)
    if not valid:
        if wanted_n is not None:
            unknown_n = ~wanted_n
        ignored = np.repeat(unknown_n, np.diff(indptr))
        ignored |= np.isin(indices, np.flatnonzero(gene_of_column == DROPPED))
        data, tidy = np.where(ignored, 0, data), False
        check_entries(Rows(rows.first, indptr, indices, data), n_columns)
    if not (tidy and np.array_equal(gene_of_column, np.arange(n_columns))):
        indptr, indices, data = _tidy(indptr, indices, data, gene_of_column)
        if (too_large := np.flatnonzero(data > MAX_COUNT)).size:
            cell = rows.first + int(np.searchsorted(indptr, too_large[0], side="right")) - 1
            fault = f"repeated entries add up to more than the limit of {MAX_COUNT:,}"
            raise EntryError(cell, None, fault, RAW_COUNTS)
    block = pack(indptr, indices, data)
    block.library_size_n[unknown_n] = UNKNOWN
    return block


@numba.njit(nogil=True, cache=True)
def _tidy(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, gene_of_column: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add each row into a dense one, and read it back in order through a bitmap: no sorting."""
    n_genes = gene_of_column.max() + 1
    dense_g, seen = np.zeros(n_genes, np.int64), np.zeros(n_genes // 64 + 1, np.int64)
    new_indptr = np.zeros(len(indptr), np.int64)
    genes, counts = np.empty(len(data), np.int32), np.empty(len(data), np.int32)
    stored = np.uint64(0)
    for n in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[n]), np.uint64(indptr[n + 1])):
            gene = np.int64(gene_of_column[np.uint64(indices[entry])])
            if gene != DROPPED and data[entry] != 0:
                dense_g[np.uint64(gene)] += np.int64(data[entry])
                seen[np.uint64(gene >> 6)] |= 1 << (gene & 63)
        for group in range(len(seen) if indptr[n + 1] > indptr[n] else 0):
            bits, seen[group] = seen[group], 0
            while bits:
                at = np.uint64(64 * group + trailing_zeros(bits))
                bits &= bits - 1
                genes[stored], counts[stored] = at, min(dense_g[at], MAX_COUNT + 1)
                dense_g[at] = 0
                stored += np.uint64(1)
        new_indptr[n + 1] = stored
    return new_indptr, genes[:stored], counts[:stored]
