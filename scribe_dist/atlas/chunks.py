"""Decode Zarr arrays with zarrs, and notice chunks that are damaged or lost."""

import threading
from collections.abc import Callable

import numpy as np
import zarr
from zarr.buffer.cpu import NDBuffer
from zarr.core.sync import sync

from scribe_dist.atlas.checks import REWRITE
from scribe_dist.errors import InputError

_CONFIG_LOCK = threading.Lock()


def open_array(store: str, key: str) -> zarr.Array:
    # An array keeps the pipeline that it was opened with, so zarr's setting is put straight back.
    with _CONFIG_LOCK, zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        try:
            return zarr.open_array(store, path=key, mode="r")
        except FileNotFoundError:
            raise InputError(
                f"Cannot open {key} in {store}. The store must be whole, and every worker must "
                "see it at that path."
            ) from None


def decode(array: zarr.Array, *selection: slice, out: np.ndarray | None = None) -> np.ndarray:
    buffer = None if out is None else NDBuffer.from_numpy_array(out)
    try:
        return np.asarray(array.get_basic_selection(selection, out=buffer))
    except (RuntimeError, ValueError, OSError) as error:
        where = ", ".join(f"{axis.start}:{axis.stop}" for axis in selection)
        raise InputError(f"Cannot decode {_place(array)}[{where}]: {error}. {REWRITE}") from None


def refuse_lost_chunks(
    array: zarr.Array, values: np.ndarray, start: int, is_plausible: Callable[[int, int], bool]
) -> None:
    """Zarr reads an absent chunk as its fill value, and writers omit chunks that hold only that.

    `values` are whole chunks from `start` on. A blank one must be stored, or be plausible as it is.
    """
    size, fill = array.chunks[0], array.fill_value or 0
    for first in size * np.flatnonzero(values[::size] == fill):
        chunk, offset = values[first : first + size], start + int(first)
        if (chunk == fill).all() and not is_plausible(offset, offset + len(chunk)):
            key = array.metadata.encode_chunk_key((offset // (array.shards or array.chunks)[0],))
            if not sync((array.store_path / key).exists()):
                raise InputError(
                    f"Chunk {key} of {_place(array)} is missing (entries {offset} to "
                    f"{offset + len(chunk)}), as in a half-copied store. {REWRITE}"
                )


class ChunkStream:
    """Reads consecutive ranges of a sparse matrix's array, decoding each chunk once."""

    def __init__(
        self, store: str, key: str, start: int, is_plausible: Callable[[int, int], bool]
    ) -> None:
        self._array = open_array(store, key)
        self._is_plausible = is_plausible
        self._position = start
        self._buffer = np.empty(0, self._array.dtype)
        # The buffer holds these entries of the array.
        self._first = self._last = start - start % self._array.chunks[0]

    def read_to(self, stop: int) -> np.ndarray:
        """The entries since the last read, in a buffer that the next one overwrites."""
        if stop > self._last:
            size, first = self._array.chunks[0], min(self._position, self._last)
            last = min(-(-stop // size) * size, self._array.shape[0])
            left_over = self._buffer[first - self._first : self._last - self._first]
            if last - first > len(self._buffer):  # reused, as fresh pages cost a fifth of a decode
                self._buffer = np.empty(last - first + size, self._array.dtype)
            self._buffer[: len(left_over)] = left_over
            fresh = self._buffer[len(left_over) : last - first]
            decode(self._array, slice(self._last, last), out=fresh)
            refuse_lost_chunks(self._array, fresh, self._last, self._is_plausible)
            self._first, self._last = first, last
        start, self._position = self._position, stop
        return self._buffer[start - self._first : stop - self._first]


def _place(array: zarr.Array) -> str:
    return str(array.store_path).removeprefix("file://")
