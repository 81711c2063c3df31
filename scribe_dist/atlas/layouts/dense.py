"""Dense matrices in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

from scribe_dist.atlas.checks import Rows, check_shape, check_values
from scribe_dist.atlas.layouts.contract import Corner, Entries, Matrix, Reader, Scratch, Spans
from scribe_dist.atlas.layouts.transposed import Transposed
from scribe_dist.atlas.storage.arrays import Array

ASSUMED_DENSITY = 1 / 8
STRIP_ENTRIES, CORNER_AREA = 2**24, 2**21
LARGEST_BAND = 2**27
"""Entries in one row of chunks. Above it the matrix is in effect stored by gene."""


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


def stored_dense(array: Array, place: str) -> Matrix:
    check_values(array.dtype, place)
    check_shape((array.shape[0], array.shape[1]), place)
    band = min(array.chunks[0], array.shape[0])
    return ByRows(array) if band * array.shape[1] <= LARGEST_BAND else ByTiles(array)


class ByRows(Matrix):
    def __init__(self, array: Array) -> None:
        self._array, self.shape = array, (array.shape[0], array.shape[1])
        self.band, self.offsets = array.chunks[0], dense_offsets(self.shape)

    def corner(self) -> Corner:
        return _corner(self._array)

    def readers(self, parts: Sequence[Spans], scratch: Scratch) -> list[Reader]:
        return [DenseReader(self._array.within(0, self.shape[0]), spans) for spans in parts]


@dataclass(frozen=True)
class DenseReader:
    array: Array
    spans: Spans
    in_memory = False

    def rows(self) -> Iterator[Rows]:
        for first, last in self.spans.tolist():
            width = _strip_width(self.array, last - first, STRIP_ENTRIES)
            strips = [
                sparsify(self.array.decode(slice(first, last), slice(gene, gene + width)))
                for gene in range(0, self.array.shape[1], width)
            ]
            counts = sparse.hstack(strips, format="csr")
            yield Rows(first, counts.indptr, counts.indices, counts.data)


class ByTiles(Transposed):
    def __init__(self, array: Array) -> None:
        self._array, shape = array, (array.shape[0], array.shape[1])
        self.offsets = dense_offsets(shape)
        super().__init__(shape, Tiles(array.within(0, shape[0])), int(self.offsets[-1]))

    def corner(self) -> Corner:
        return _corner(self._array)


@dataclass(frozen=True)
class Tiles:
    array: Array

    def slabs(self, first: int) -> Iterator[Entries]:
        (n_cells, n_genes), height = self.array.shape, self.array.chunks[0]
        width = _strip_width(self.array, height, STRIP_ENTRIES)
        for cell, gene in list(product(range(0, n_cells, height), range(0, n_genes, width)))[
            first:
        ]:
            tile = self.array.decode(slice(cell, cell + height), slice(gene, gene + width))
            entries = sparsify(tile).tocoo()
            yield Entries(entries.row + cell, entries.col + gene, entries.data)


def _strip_width(array: Array, height: int, area: int) -> int:
    """Whole chunks, and few enough that tall ones never make a large dense array."""
    return array.chunks[1] * max(1, area // (height * array.chunks[1]))


def _corner(array: Array) -> Corner:
    height = min(max(array.chunks[0], CORNER_AREA // array.shape[1]), array.shape[0])
    corner = array.decode(slice(0, height), slice(0, _strip_width(array, height, CORNER_AREA)))
    entries = sparsify(corner).tocoo()
    return Corner(entries.shape, Entries(entries.row, entries.col, entries.data))
