"""The limits on a matrix, and the checks of its structure and of every stored value."""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import DTypeLike

from scribe_dist.errors import InputError

MAX_CELLS, MAX_GENES, MAX_ENTRIES_PER_CELL, MAX_COUNT = 10**9, 10**6, 2 * 10**6, 2**30
REWRITE = "The matrix is damaged: copy it again, or write it anew from its source."
RAW_COUNTS = "Only raw counts can be used, not normalized, scaled or imputed values."


class Rows(NamedTuple):
    """Unchecked rows; `indptr` starts at 0 and `first` is the first one's place in its matrix."""

    first: int
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


class EntryError(InputError):
    """A bad entry, by position. Readers know no names, and only a recipe knows the file."""

    def __init__(self, cell: int, column: int | None, fault: str, mend: str, file: int = 0) -> None:
        super().__init__(cell, column, fault, mend, file)
        self.cell, self.column, self.fault, self.mend, self.file = cell, column, fault, mend, file


class NoCellsError(InputError):
    """One such file among many is passed over."""


def check_shape(shape: tuple[int, int], place: str) -> None:
    n_cells, n_genes = shape
    if n_cells < 1 or n_genes < 1:
        raise (InputError if n_cells else NoCellsError)(
            f"{place} is empty: {n_cells} cells by {n_genes} genes."
        )
    if n_genes > MAX_GENES:
        raise InputError(
            f"{place} has {n_genes:,} genes, above the limit of {MAX_GENES:,}. "
            "Cells must be the rows: transpose it if they are not."
        )
    if n_cells > MAX_CELLS:
        raise InputError(f"{place} has {n_cells:,} cells, above the limit of {MAX_CELLS:,}.")


def check_values(dtype: DTypeLike, place: str) -> None:
    if np.dtype(dtype).kind not in "biuf":
        raise InputError(f"{place} holds {dtype} values, not counts. {RAW_COUNTS}")


def check_row_lengths(offsets: np.ndarray, place: str) -> None:
    length_n = np.diff(offsets)
    if length_n.max() > MAX_ENTRIES_PER_CELL:
        raise InputError(
            f"Row {length_n.argmax()} of {place} has {length_n.max():,} stored entries, above the "
            f"limit of {MAX_ENTRIES_PER_CELL:,} for a cell. {REWRITE}"
        )


def check_cell_indices(cells: np.ndarray, n_cells: int, place: str) -> None:
    if cells.size and not 0 <= cells.min() <= cells.max() < n_cells:
        raise InputError(f"A cell index of {place} is out of range. {REWRITE}")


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


def native(array: np.ndarray) -> np.ndarray:
    """The same values in a type that numba compiles."""
    dtype = {"b1": "u1", "f2": "f4", "f16": "f8"}.get(array.dtype.str[1:], array.dtype.str[1:])
    return np.ascontiguousarray(array, dtype)


def first_non_count(values: np.ndarray) -> tuple[int, str] | None:
    """A value that is no count, by its position, and what is wrong with it."""
    for is_bad, fault in [
        (~np.isfinite(values), "is not a finite number"),
        (values < 0, "is negative"),
        (values != np.floor(values), "is not a whole number"),
        (values > np.int64(MAX_COUNT), f"is above the limit of {MAX_COUNT:,}"),
    ]:
        if is_bad.any():
            return int(is_bad.argmax()), f"the value {values[is_bad.argmax()]!s} {fault}"
    return None


def check_entries(rows: Rows, n_genes: int) -> None:
    """The slow check, which finds the place. `inspect` says whether it is needed."""

    def cell_of(entry: int) -> int:
        return rows.first + int(np.searchsorted(rows.indptr, entry, side="right")) - 1

    if (strays := np.flatnonzero((rows.indices < 0) | (rows.indices >= n_genes))).size:
        fault = f"gene index {rows.indices[strays[0]]} is out of range for {n_genes} genes"
        raise EntryError(cell_of(strays[0]), None, fault, REWRITE)
    if found := first_non_count(rows.data):
        raise EntryError(cell_of(found[0]), int(rows.indices[found[0]]), found[1], RAW_COUNTS)


@numba.njit(nogil=True, cache=True)
def inspect(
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
