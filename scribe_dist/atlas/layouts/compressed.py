"""CSR and CSC matrices in a file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from scribe_dist.atlas import checks
from scribe_dist.atlas.checks import REWRITE, Rows
from scribe_dist.atlas.layouts.contract import (
    Corner,
    Entries,
    Matrix,
    Reader,
    Scratch,
    Spans,
    corner_of_rows,
    leading,
)
from scribe_dist.atlas.layouts.transposed import SLAB_ENTRIES, Transposed
from scribe_dist.atlas.storage.arrays import Array, ChunkStream, refuse_lost_chunks
from scribe_dist.errors import InputError

GLIMPSES, GLIMPSE_ENTRIES = 16, 2**18


@dataclass(frozen=True)
class Lines:
    """Consecutive rows of a CSR matrix, or columns of a CSC one, from number `first` on."""

    data: Array
    indices: Array
    indptr: np.ndarray
    first: int = 0

    @classmethod
    def checked(cls, arrays: Sequence[Array], n_lines: int, length: int, place: str) -> Self:
        data, indices, stored = arrays
        checks.check_values(data.dtype, place)
        if indices.dtype.kind not in "iu":
            raise InputError(f"The indices of {place} are not integers. {REWRITE}")
        indptr = stored.decode(slice(0, stored.shape[0]))

        def precedes_one_line(start: int, stop: int) -> bool:
            """Zeros are right for leading empty lines, if what follows fits in one line."""
            return not indptr[:start].any() and bool(indptr[stop : stop + 1].sum() <= length)

        refuse_lost_chunks(stored, indptr, 0, precedes_one_line)
        checks.check_indptr(indptr, n_lines, data.shape[0], indices.shape[0], place)
        return cls(data, indices, indptr.astype(np.int64))

    def within(self, first: int, last: int) -> "Lines":
        indptr = self.indptr[first - self.first : last - self.first + 1]
        entries = int(indptr[0]), int(indptr[-1])
        return Lines(self.data.within(*entries), self.indices.within(*entries), indptr, first)

    def read(self, spans: Iterable[Sequence[int]]) -> Iterator[Rows]:
        data = ChunkStream(self.data, lambda *_: False)
        indices = ChunkStream(self.indices, self._all_begin_a_line)
        for first, last in spans:
            indptr = self.indptr[first - self.first : last - self.first + 1]
            entries = int(indptr[0]), int(indptr[-1])
            yield Rows(int(first), indptr - indptr[0], indices.read(*entries), data.read(*entries))

    def _all_begin_a_line(self, start: int, stop: int) -> bool:
        """Index 0 can fill a whole chunk only as the first entry of each line in it."""
        entries = np.arange(max(start, self.indptr[0]), min(stop, self.indptr[-1]))
        return bool(np.isin(entries, self.indptr).all())


class StoredCsr(Matrix):
    def __init__(self, arrays: Sequence[Array], shape: tuple[int, int], place: str) -> None:
        """The arrays are data, indices and indptr."""
        checks.check_shape(shape, place)
        self._lines = Lines.checked(arrays, *shape, place)
        self.shape, self.offsets = shape, self._lines.indptr
        self.grain = min(max(array.chunks[0] for array in arrays[:2]), int(self.offsets[-1]))
        checks.check_row_lengths(self.offsets, place)

    def corner(self) -> Corner:
        return corner_of_rows(next(self._lines.read([(0, leading(self.offsets))])), self.shape[1])

    def readers(self, parts: Sequence[Spans], scratch: Scratch) -> list[Reader]:
        return [CsrReader(self._lines.within(spans[0, 0], spans[-1, 1]), spans) for spans in parts]


@dataclass(frozen=True)
class CsrReader:
    lines: Lines
    spans: Spans
    in_memory = False

    def rows(self) -> Iterator[Rows]:
        return self.lines.read(self.spans)


@dataclass(frozen=True)
class Columns:
    lines: Lines
    n_cells: int
    place: str

    def slabs(self, first: int) -> Iterator[Entries]:
        return self.entries(_spans(self.lines.indptr, SLAB_ENTRIES)[first:])

    def entries(self, spans: Spans) -> Iterator[Entries]:
        for first, indptr, cells, values in self.lines.read(spans):
            checks.check_cell_indices(cells, self.n_cells, self.place)
            genes = np.arange(first, first + len(indptr) - 1, dtype=np.int32)
            yield Entries(cells.astype(np.int32), np.repeat(genes, np.diff(indptr)), values.copy())


class StoredCsc(Transposed):
    def __init__(self, arrays: Sequence[Array], shape: tuple[int, int], place: str) -> None:
        checks.check_shape(shape, place)
        self._lines = Lines.checked(arrays, *shape[::-1], place)
        self._columns = Columns(self._lines, shape[0], place)
        sendable = Columns(self._lines.within(0, shape[1]), shape[0], place)
        super().__init__(shape, sendable, int(self._lines.indptr[-1]))

    @cached_property
    def offsets(self) -> np.ndarray:  # type: ignore[override]
        """From a spread of the genes, which in a small matrix is all of them."""
        spans = _spans(self._lines.indptr, GLIMPSE_ENTRIES)
        glimpses = self._columns.entries(spans[:: -(-len(spans) // GLIMPSES)])
        seen_n = sum(
            np.bincount(each.cells.astype(np.intp), minlength=self.shape[0]) for each in glimpses
        )
        offsets = np.r_[0, np.cumsum(seen_n)]
        return (offsets * (self._lines.indptr[-1] / max(offsets[-1], 1))).astype(np.int64)

    def corner(self) -> Corner:
        n_genes = leading(self._lines.indptr)
        entries = next(self._columns.entries(np.array([[0, n_genes]])))
        return Corner((self.shape[0], n_genes), entries)


def _spans(indptr: np.ndarray, size: int) -> Spans:
    """All the lines, in runs of about `size` entries."""
    inner = np.searchsorted(indptr, np.arange(size, indptr[-1], size))
    bounds = np.unique([0, *inner, len(indptr) - 1])
    return np.column_stack([bounds[:-1], bounds[1:]])
