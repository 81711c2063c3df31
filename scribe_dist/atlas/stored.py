"""CSR and dense matrices in a Zarr store."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from scribe_dist.atlas.block import Block
from scribe_dist.atlas.checks import REWRITE, Rows, check_indptr, to_block
from scribe_dist.atlas.chunks import ChunkStream, decode, open_array, refuse_lost_chunks
from scribe_dist.atlas.held import check_values, dense_offsets, sparsify
from scribe_dist.errors import InputError

STRIP_ENTRIES = 2**24


class StoredCsr:
    band = 1

    def __init__(self, store: str, key: str, shape: tuple[int, int]) -> None:
        self.store, self.key, self.shape = store, key, shape
        place = f"{key} in {store}"
        data, indices, stored_indptr = (
            open_array(store, f"{key}/{name}") for name in ("data", "indices", "indptr")
        )
        check_values(data.dtype, place)
        if np.dtype(indices.dtype).kind not in "iu":
            raise InputError(f"The indices of {place} are not integers. {REWRITE}")
        indptr = decode(stored_indptr, slice(0, stored_indptr.shape[0]))

        def precedes_one_row(start: int, stop: int) -> bool:
            """Zeros are right for leading empty cells, if what follows fits in one cell."""
            return not indptr[:start].any() and bool(indptr[stop : stop + 1].sum() <= shape[1])

        refuse_lost_chunks(stored_indptr, indptr, 0, precedes_one_row)
        check_indptr(indptr, shape[0], data.shape[0], indices.shape[0], place)
        self.offsets = indptr.astype(np.int64)

    def reader(self, bounds: np.ndarray) -> "CsrReader":
        indptr = self.offsets[bounds[0] : bounds[-1] + 1]
        return CsrReader(self.store, self.key, self.shape[1], bounds, indptr)


@dataclass(frozen=True)
class CsrReader:
    store: str
    key: str
    n_genes: int
    bounds: np.ndarray
    indptr: np.ndarray
    in_memory = False

    def blocks(self) -> Iterator[Block]:
        start = int(self.indptr[0])
        data = ChunkStream(self.store, f"{self.key}/data", start, lambda *_: False)
        indices = ChunkStream(self.store, f"{self.key}/indices", start, self._all_begin_a_row)
        for first, last in pairwise(self.bounds):
            indptr = self.indptr[first - self.bounds[0] : last - self.bounds[0] + 1]
            stop = int(indptr[-1])
            rows = Rows(int(first), indptr - indptr[0], indices.read_to(stop), data.read_to(stop))
            yield to_block(rows, self.n_genes)

    def _all_begin_a_row(self, start: int, stop: int) -> bool:
        """Gene 0 can fill a whole chunk only as the first entry of each cell in it."""
        entries = np.arange(max(start, self.indptr[0]), min(stop, self.indptr[-1]))
        return bool(np.isin(entries, self.indptr).all())


class StoredDense:
    def __init__(self, store: str, key: str) -> None:
        self.store, self.key = store, key
        array = open_array(store, key)
        check_values(array.dtype, f"{key} in {store}")
        self.shape = (array.shape[0], array.shape[1])
        self.band = array.chunks[0]
        self.offsets = dense_offsets(self.shape)

    def reader(self, bounds: np.ndarray) -> "DenseReader":
        return DenseReader(self.store, self.key, bounds)


@dataclass(frozen=True)
class DenseReader:
    store: str
    key: str
    bounds: np.ndarray
    in_memory = False

    def blocks(self) -> Iterator[Block]:
        array = open_array(self.store, self.key)
        n_genes, chunk_width = array.shape[1], array.chunks[1]
        for first, last in pairwise(map(int, self.bounds)):
            # Strips of whole chunks, so that tall chunks never make a large dense array.
            width = chunk_width * max(1, STRIP_ENTRIES // ((last - first) * chunk_width))
            strips = [
                sparsify(decode(array, slice(first, last), slice(gene, gene + width)))
                for gene in range(0, n_genes, width)
            ]
            counts = sparse.hstack(strips, format="csr")
            yield to_block(Rows(first, counts.indptr, counts.indices, counts.data), n_genes)
