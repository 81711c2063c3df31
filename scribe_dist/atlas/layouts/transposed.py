"""Matrices that cannot be read by cell. One pass deals their entries to blocks, on scratch disk."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numba
import numpy as np

from scribe_dist.atlas.checks import Rows, native
from scribe_dist.atlas.layouts.contract import Entries, Matrix, Reader, Scratch, Spans
from scribe_dist.errors import InputError
from scribe_dist.scratch import DiskRoom

SLAB_ENTRIES = 2**23
SCRATCH_BYTES_PER_NONZERO = 6


class Slabs(Protocol):
    def slabs(self, first: int) -> Iterator[Entries]:
        """The whole matrix in fixed pieces, from number `first` on. Cells are in range."""


class Saved(NamedTuple):
    """A slab in the scratch file, sorted by block."""

    arrays: list[tuple[np.dtype, int]]
    """The type and address of its cells, genes and values."""
    starts: np.ndarray


class Transposed(Matrix):
    is_transposed = True

    def __init__(self, shape: tuple[int, int], source: Slabs, nonzeros: int) -> None:
        self.shape, self._source, self._nonzeros = shape, source, nonzeros

    def readers(self, parts: Sequence[Spans], scratch: Scratch) -> list[Reader]:
        path, saved = scratch.folder / uuid.uuid4().hex, []
        rest: Slabs | None = self._source
        with suppress(OSError):  # a full disk: the rest is read from the source by every part
            for slab in self._save(path, np.concatenate(parts), scratch):
                saved.append(slab)
            rest = None
        readers: list[Reader] = []
        for end, spans in zip(np.cumsum([len(spans) for spans in parts]), parts, strict=True):
            ours = [Saved(arrays, starts[end - len(spans) : end + 1]) for arrays, starts in saved]
            readers.append(TransposedReader(path, ours, rest, self.shape, spans))
        return readers

    def _save(self, path: Path, spans: Spans, scratch: Scratch) -> Iterator[Saved]:
        dealer, cells_left = _Dealer(spans, self.shape), self.shape[0]
        room = DiskRoom(scratch.folder)
        with path.open("xb") as file:
            for entries in _one_ahead(self._source.slabs(0)):
                dealt, starts = dealer.deal(entries)
                room.require(sum(array.nbytes for array in dealt))
                arrays = []
                for array in dealt:
                    arrays.append((array.dtype, file.tell()))
                    file.write(array.data)
                    file.write(bytes(8 - file.tell() % 8))
                file.flush()
                yield Saved(arrays, starts)
                done = self.shape[0] * len(entries.cells) // max(self._nonzeros, 1)
                if 0 < done < cells_left:
                    cells_left -= done
                    scratch.advance(done)
        scratch.advance(cells_left)


@dataclass(frozen=True)
class TransposedReader:
    path: Path
    saved: list[Saved]
    rest: Slabs | None
    shape: tuple[int, int]
    spans: Spans
    in_memory = False

    def rows(self) -> Iterator[Rows]:
        slabs = list(self._mapped())
        if self.rest is not None:
            dealer = _Dealer(self.spans, self.shape)
            slabs += map(dealer.deal, self.rest.slabs(len(self.saved)))
        for block, (first, last) in enumerate(self.spans.tolist()):
            pieces = [[array[at[block] : at[block + 1]] for array in slab] for slab, at in slabs]
            cells, genes, values = map(np.concatenate, zip(*pieces, strict=True))
            indptr = np.r_[0, np.cumsum(np.bincount(cells, minlength=last - first))]
            yield Rows(first, indptr, *_by_cell(cells, genes, native(values), indptr))

    def _mapped(self) -> Iterator[tuple[Entries, np.ndarray]]:
        if not self.saved:
            return
        if not self.path.exists():
            raise InputError(
                f"The matrix is not stored by cell, so it was transposed to {self.path.parent}, "
                "which is not visible here. Set TMPDIR to a folder that the workers share."
            )
        file = np.memmap(self.path, mode="r")
        for arrays, starts in self.saved:
            yield Entries(*(np.ndarray(starts[-1], kind, file, at) for kind, at in arrays)), starts


def _one_ahead(slabs: Iterator[Entries]) -> Iterator[Entries]:
    """Decode the next slab while this one is dealt and written."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, slabs, None)
        while (slab := coming.result()) is not None:
            coming = pool.submit(next, slabs, None)
            yield slab


class _Dealer:
    """Sorts entries by block, in the narrowest types; cells count from their block's first."""

    def __init__(self, spans: Spans, shape: tuple[int, int]) -> None:
        self._first_b, self._block_n = spans[:, 0].copy(), np.full(shape[0], -1, np.int32)
        for block, (first, last) in enumerate(spans):
            self._block_n[first:last] = block
        self._types = [
            np.uint16 if n <= 2**16 else np.int32 for n in (np.diff(spans).max(), shape[1])
        ]

    def deal(self, entries: Entries) -> tuple[Entries, np.ndarray]:
        cells, genes, values = map(native, entries)
        with np.errstate(invalid="ignore"):
            narrow = values.astype(np.uint16)
        values = narrow if np.array_equal(narrow, values) else values
        starts = np.cumsum(_count_by_block(cells, self._block_n, len(self._first_b)))
        dealt = Entries(*(np.empty(starts[-1], kind) for kind in (*self._types, values.dtype)))
        _deal(cells, genes, values, self._block_n, self._first_b, starts.copy(), *dealt)
        return dealt, starts


@numba.njit(nogil=True, cache=True)
def _count_by_block(cells: np.ndarray, block_n: np.ndarray, n_blocks: int) -> np.ndarray:
    """After a leading 0."""
    counts = np.zeros(n_blocks + 1, np.int64)
    for cell in cells:
        counts[block_n[cell] + 1] += 1
    counts[0] = 0
    return counts


@numba.njit(nogil=True, cache=True)
def _deal(
    cells: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    block_n: np.ndarray,
    first_b: np.ndarray,
    next_b: np.ndarray,
    out_cells: np.ndarray,
    out_genes: np.ndarray,
    out_values: np.ndarray,
) -> None:
    for entry, cell in enumerate(cells):
        block = block_n[cell]
        if block >= 0:
            at = np.uint64(next_b[block])
            next_b[block] += 1
            out_cells[at] = np.int64(cell) - first_b[block]
            out_genes[at], out_values[at] = genes[entry], values[entry]


@numba.njit(nogil=True, cache=True)
def _by_cell(
    cells: np.ndarray, genes: np.ndarray, values: np.ndarray, indptr: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    out_genes, out_values, next_n = np.empty_like(genes), np.empty_like(values), indptr.copy()
    for entry, cell in enumerate(cells):
        at = np.uint64(next_n[cell])
        next_n[cell] += 1
        out_genes[at], out_values[at] = genes[entry], values[entry]
    return out_genes, out_values
