"""Check every stored value of some CSR rows, tidy them, and pack them as a block."""

from typing import NamedTuple

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from scribe_dist.atlas.block import Block, pack
from scribe_dist.errors import InputError

MAX_COUNT = 2**30
REWRITE = "The matrix is damaged: copy it again, or write it anew from its source."
RAW_COUNTS = "Only raw counts can be used, not normalized, scaled or imputed values."


class Rows(NamedTuple):
    """Unchecked rows; `indptr` starts at 0 and `first` is the first one's place in the atlas."""

    first: int
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


class EntryError(InputError):
    """A bad entry, by position: `args` are the cell, the gene or None, the fault and the mend."""


def check_indptr(indptr: np.ndarray, n_cells: int, n_data: int, n_indices: int, place: str) -> None:
    if indptr.dtype.kind not in "iu" or indptr.shape != (n_cells + 1,):
        fault = f"it has {indptr.size} {indptr.dtype} values for {n_cells} cells"
    elif (falls := np.flatnonzero(indptr[1:] < indptr[:-1])).size:
        row = falls[0]
        fault = f"it falls from {indptr[row]} to {indptr[row + 1]} at row {row}"
        if indptr[row + 1] < 0 and indptr.dtype == np.int32:
            fault += ", as offsets past 2^31 do in int32 (use int64)"
    elif indptr[0] != 0 or indptr[-1] != n_data or n_indices != n_data:
        fault = (
            f"it runs from {indptr[0]} to {indptr[-1]}, "
            f"but data has {n_data} values and indices has {n_indices}"
        )
    else:
        return
    raise InputError(f"The indptr of {place} is broken: {fault}. {REWRITE}")


def to_block(rows: Rows, n_genes: int) -> Block:
    """Repeated entries are added up and stored zeros are dropped, as scipy reads them."""
    indptr, indices, data = rows.indptr.astype(np.int64), _native(rows.indices), _native(rows.data)
    valid, tidy = _inspect(indptr, indices, data, n_genes)
    if not valid:
        _raise_first_fault(Rows(rows.first, indptr, indices, data), n_genes)
    if not tidy:
        indptr, indices, data = _tidy(indptr, indices, data, n_genes)
        if data.max(initial=0) > MAX_COUNT:
            _raise_first_fault(Rows(rows.first, indptr, indices, data), n_genes)
    return pack(indptr, indices, data)


def _native(array: np.ndarray) -> np.ndarray:
    """The same values in a type that numba compiles."""
    dtype = {"b1": "u1", "f2": "f4", "f16": "f8"}.get(array.dtype.str[1:], array.dtype.str[1:])
    return np.ascontiguousarray(array, dtype)


def _raise_first_fault(rows: Rows, n_genes: int) -> None:
    data = rows.data
    stray = (rows.indices < 0) | (rows.indices >= n_genes)
    faults = [
        (stray, "", REWRITE),
        (~np.isfinite(data), "is not a finite number", RAW_COUNTS),
        (data < 0, "is negative", RAW_COUNTS),
        (data != np.floor(data), "is not a whole number", RAW_COUNTS),
        (data > np.int64(MAX_COUNT), f"is above the limit of {MAX_COUNT:,}", RAW_COUNTS),
    ]
    is_bad, fault, mend = next(row for row in faults if row[0].any())
    entry = int(is_bad.argmax())
    cell = rows.first + int(np.searchsorted(rows.indptr, entry, side="right")) - 1
    gene = int(rows.indices[entry])
    if is_bad is stray:
        raise EntryError(cell, None, f"gene index {gene} is out of range for {n_genes} genes", mend)
    raise EntryError(cell, gene, f"the value {data[entry]!s} {fault}", mend)


@numba.njit(nogil=True, cache=True)
def _inspect(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_genes: int
) -> tuple[bool, bool]:
    """Whether all entries are valid, and whether they are also sorted, single and nonzero."""
    valid, nonzero, descents = True, True, 0
    for entry in range(len(data)):  # free of branches, so that it vectorizes
        value, gene = data[entry], indices[entry]
        valid &= (value >= 0) & (value <= MAX_COUNT) & (value == np.floor(value))
        valid &= (gene >= 0) & (gene < n_genes)
        nonzero &= value != 0
    following = indices[1:]
    for entry in range(len(following)):
        descents += following[entry] <= indices[entry]
    for n in range(len(indptr) - 1):
        start = indptr[n]
        if 0 < start < indptr[n + 1]:
            descents -= indices[start] <= indices[start - 1]
    return valid, nonzero and descents == 0


@numba.njit(nogil=True, cache=True)
def _tidy(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_genes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add each row into a dense one, and read it back in order through a bitmap: no sorting."""
    dense_g, seen = np.zeros(n_genes, np.int64), np.zeros(n_genes // 64 + 1, np.int64)
    new_indptr = np.zeros(len(indptr), np.int64)
    genes, counts = np.empty(len(data), np.int32), np.empty(len(data), np.int64)
    stored = 0
    for n in range(len(indptr) - 1):
        for entry in range(indptr[n], indptr[n + 1]):
            gene = np.int64(indices[entry])
            dense_g[gene] += np.int64(data[entry])
            seen[gene >> 6] |= np.int64(data[entry] != 0) << (gene & 63)
        for group in range(len(seen) if indptr[n + 1] > indptr[n] else 0):
            while seen[group]:
                gene = 64 * np.int64(group) + trailing_zeros(seen[group])
                seen[group] &= seen[group] - 1
                genes[stored], counts[stored] = gene, dense_g[gene]
                dense_g[gene] = 0
                stored += 1
        new_indptr[n + 1] = stored
    return new_indptr, genes[:stored], counts[:stored]
