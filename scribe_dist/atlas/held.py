"""Sparse and dense matrices held in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from scribe_dist.atlas.block import Block
from scribe_dist.atlas.checks import RAW_COUNTS, REWRITE, Rows, check_indptr, to_block
from scribe_dist.errors import InputError

ASSUMED_DENSITY = 1 / 8


def check_values(dtype: DTypeLike, place: str) -> None:
    if np.dtype(dtype).kind not in "biuf":
        raise InputError(f"{place} holds {dtype} values, not counts. {RAW_COUNTS}")


def dense_offsets(shape: tuple[int, int]) -> np.ndarray:
    return (np.arange(shape[0] + 1) * (shape[1] * ASSUMED_DENSITY)).astype(np.int64)


def sparsify(dense_ng: np.ndarray) -> sparse.csr_array:
    """Several times as fast as scipy's own conversion, which goes through coordinates."""
    n_cells, n_genes = dense_ng.shape
    flat = dense_ng.ravel()
    entries = np.flatnonzero(flat != 0)
    indptr = np.searchsorted(entries, np.arange(n_cells + 1) * n_genes)
    values = flat[entries].astype(np.promote_types(flat.dtype, np.float32))
    genes = entries - np.repeat(np.arange(n_cells) * n_genes, np.diff(indptr))
    return sparse.csr_array((values, genes, indptr), shape=dense_ng.shape)


class HeldMatrix:
    band = 1

    def __init__(self, matrix: np.ndarray | sparse.sparray | sparse.spmatrix, place: str) -> None:
        check_values(matrix.dtype, place)
        self.shape = (matrix.shape[0], matrix.shape[1])
        if isinstance(matrix, np.ndarray):
            self._matrix, self.offsets = np.asarray(matrix), dense_offsets(self.shape)
            return
        if matrix.format == "csc":  # scipy's transposition trusts these, and crashes on bad ones
            check_indptr(matrix.indptr, self.shape[1], matrix.data.size, matrix.indices.size, place)
            if matrix.indices.size and not (
                0 <= matrix.indices.min() <= matrix.indices.max() < self.shape[0]
            ):
                raise InputError(f"A cell index of {place} is out of range. {REWRITE}")
        self._matrix = rows = matrix.tocsr()
        check_indptr(rows.indptr, self.shape[0], rows.data.size, rows.indices.size, place)
        self.offsets = rows.indptr.astype(np.int64)

    def reader(self, bounds: np.ndarray) -> "HeldReader":
        return HeldReader([self._piece(*rows) for rows in pairwise(bounds)], self.shape[1])

    def _piece(self, first: int, last: int) -> Rows | tuple[int, np.ndarray]:
        if isinstance(self._matrix, np.ndarray):
            return int(first), self._matrix[first:last]
        indptr = self.offsets[first : last + 1]
        entries = slice(indptr[0], indptr[-1])
        indices, data = self._matrix.indices[entries], self._matrix.data[entries]
        return Rows(int(first), indptr - indptr[0], indices, data)


@dataclass(frozen=True)
class HeldReader:
    pieces: list[Rows | tuple[int, np.ndarray]]
    n_genes: int
    in_memory = True

    def blocks(self) -> Iterator[Block]:
        for piece in self.pieces:
            if not isinstance(piece, Rows):
                counts = sparsify(piece[1])
                piece = Rows(piece[0], counts.indptr, counts.indices, counts.data)
            yield to_block(piece, self.n_genes)
