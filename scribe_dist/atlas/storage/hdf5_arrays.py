"""Arrays in an HDF5 file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

import h5py
import hdf5plugin  # noqa: F401  (registers zstd and Blosc, which anndata offers)
import numpy as np
from h5py.h5z import FILTER_DEFLATE, FILTER_SHUFFLE
from isal import isal_zlib

from scribe_dist.atlas.storage.places import LocalPlace, Place, reading

PLAIN_CHUNK = 2**18
OUR_FILTERS = [(), (FILTER_DEFLATE,), (FILTER_SHUFFLE,), (FILTER_SHUFFLE, FILTER_DEFLATE)]


@contextmanager
def open_hdf5(place: Place) -> Iterator[h5py.File]:
    with ExitStack() as stack:
        file = place.name if isinstance(place, LocalPlace) else stack.enter_context(place.open())
        yield stack.enter_context(h5py.File(file, "r"))


def hdf5_array(dataset: h5py.Dataset, place: Place) -> "Hdf5Array":
    chunks = dataset.chunks or ((PLAIN_CHUNK,) if dataset.ndim == 1 else (1, dataset.shape[1]))
    facts = place, dataset.name, dataset.shape, dataset.dtype, chunks, dataset.fillvalue
    settings = dataset.id.get_create_plist()
    filters = tuple(settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
    # Earlier libraries leave a user block, such as MuData's, out of a chunk's address.
    knows_addresses = h5py.version.hdf5_version_tuple >= (1, 14, 5)
    if dataset.ndim != 1 or filters not in OUR_FILTERS or not knows_addresses:
        return Hdf5Array(*facts)
    firsts = np.arange(0, len(dataset), chunks[0])
    index_k3 = np.zeros((len(firsts), 3), np.int64)
    if dataset.chunks:

        def note(chunk: h5py.h5d.StoreInfo) -> None:
            row = chunk.chunk_offset[0] // chunks[0]
            index_k3[row : row + 1] = chunk.byte_offset, chunk.size, chunk.filter_mask

        dataset.id.chunk_iter(note)
    elif (address := dataset.id.get_offset()) is not None:
        index_k3[:, 0] = address + firsts * dataset.dtype.itemsize
        index_k3[:, 1] = np.diff(firsts, append=len(dataset)) * dataset.dtype.itemsize
    if not index_k3[:, 1].all() or index_k3[:, 2].any():  # some chunk is absent or unfiltered
        return Hdf5Array(*facts)
    return IndexedVector(*facts, filters, 0, index_k3[:, :2])


@dataclass(frozen=True)
class Hdf5Array:
    place: Place
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]
    fill: float

    @property
    def name(self) -> str:
        return f"{self.place.name}{self.key}"

    def within(self, start: int, stop: int) -> Self:
        return self

    def decode(self, *selection: slice, out: np.ndarray | None = None) -> np.ndarray:
        with reading(self.place, f"decode {self.name}"), open_hdf5(self.place) as file:
            if out is None:
                return file[self.key][selection]
            file[self.key].read_direct(out, selection)
            return out

    def absent_chunk(self, entry: int) -> str | None:
        with reading(self.place), open_hdf5(self.place) as file:
            dataset = file[self.key]
            if dataset.chunks:
                size = dataset.id.get_chunk_info_by_coord((entry,)).size
            else:
                size = dataset.id.get_storage_size()
        return None if size else str(entry // self.chunks[0])


@dataclass(frozen=True)
class IndexedVector(Hdf5Array):
    """Read by its chunks' addresses. h5py would let one thread at a time fetch and inflate."""

    filters: tuple[int, ...]
    first_chunk: int
    index_k2: np.ndarray
    """Each chunk's address and size in bytes, from `first_chunk` on."""

    def within(self, start: int, stop: int) -> Self:
        return replace(self, first_chunk=start // self.chunks[0], index_k2=self._index(start, stop))

    def decode(self, *selection: slice, out: np.ndarray | None = None) -> np.ndarray:
        (entries,), size, width = selection, self.chunks[0], self.dtype.itemsize
        out = np.empty(entries.stop - entries.start, self.dtype) if out is None else out
        bytes_eb = out.view(np.uint8).reshape(-1, width)
        with reading(self.place, f"decode {self.name}[{entries.start}:{entries.stop}]"):
            stored = self.place.read_ranges(*self._index(entries.start, entries.stop).T.tolist())
            for first, chunk in zip(range(0, len(out), size), stored, strict=True):
                if FILTER_DEFLATE in self.filters:
                    chunk = isal_zlib.decompress(chunk, bufsize=size * width)
                flat, target_eb = np.frombuffer(chunk, np.uint8), bytes_eb[first : first + size]
                if FILTER_SHUFFLE in self.filters:
                    for byte, plane in enumerate(flat.reshape(width, size)):
                        target_eb[:, byte] = plane[: len(target_eb)]
                else:
                    target_eb.ravel()[:] = flat[: target_eb.size]
        return out

    def _index(self, start: int, stop: int) -> np.ndarray:
        size = self.chunks[0]
        return self.index_k2[start // size - self.first_chunk : -(-stop // size) - self.first_chunk]
