"""Sparse and dense matrices held in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from scribe_dist.atlas import checks
from scribe_dist.atlas.checks import Rows
from scribe_dist.atlas.layouts.contract import (
    Corner,
    Matrix,
    Reader,
    Scratch,
    Spans,
    corner_of_rows,
    leading,
)
from scribe_dist.atlas.layouts.dense import dense_offsets, sparsify


class HeldMatrix(Matrix):
    def __init__(self, matrix: np.ndarray | sparse.sparray | sparse.spmatrix, place: str) -> None:
        self.shape = n_cells, n_genes = matrix.shape[0], matrix.shape[1]
        checks.check_values(matrix.dtype, place)
        checks.check_shape(self.shape, place)
        if isinstance(matrix, np.ndarray):
            self._matrix, self.offsets = np.asarray(matrix), dense_offsets(self.shape)
            return
        if matrix.format == "csc":  # scipy's transposition trusts these, and crashes on bad ones
            checks.check_indptr(
                matrix.indptr, n_genes, matrix.data.size, matrix.indices.size, place
            )
            checks.check_cell_indices(matrix.indices, n_cells, place)
        self._matrix = rows = matrix.tocsr()
        checks.check_indptr(rows.indptr, n_cells, rows.data.size, rows.indices.size, place)
        self.offsets = rows.indptr.astype(np.int64)
        checks.check_row_lengths(self.offsets, place)

    def corner(self) -> Corner:
        reader = HeldReader([self._piece(0, leading(self.offsets))])
        return corner_of_rows(next(reader.rows()), self.shape[1])

    def readers(self, parts: Sequence[Spans], scratch: Scratch) -> list[Reader]:
        return [HeldReader([self._piece(*span) for span in spans.tolist()]) for spans in parts]

    def _piece(self, first: int, last: int) -> Rows | tuple[int, np.ndarray]:
        if isinstance(self._matrix, np.ndarray):
            return first, self._matrix[first:last]
        indptr = self.offsets[first : last + 1]
        entries = slice(indptr[0], indptr[-1])
        indices, data = self._matrix.indices[entries], self._matrix.data[entries]
        return Rows(first, indptr - indptr[0], indices, data)


@dataclass(frozen=True)
class HeldReader:
    pieces: list[Rows | tuple[int, np.ndarray]]
    in_memory = True

    def rows(self) -> Iterator[Rows]:
        for piece in self.pieces:
            if not isinstance(piece, Rows):
                counts = sparsify(piece[1])
                piece = Rows(piece[0], counts.indptr, counts.indices, counts.data)
            yield piece
