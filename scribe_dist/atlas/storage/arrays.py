"""An array in a file, and how to stream it while noticing chunks that are lost."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from scribe_dist.atlas.checks import REWRITE
from scribe_dist.errors import InputError


class Array(Protocol):
    """A picklable handle, which opens its file wherever it is read."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def chunks(self) -> tuple[int, ...]: ...

    @property
    def fill(self) -> float:
        """What an absent chunk reads as."""

    def within(self, start: int, stop: int) -> "Array":
        """A handle that is light to send, and needs to serve only the chunks of these entries."""

    def decode(self, *selection: slice, out: np.ndarray | None = None) -> np.ndarray:
        """In a vector, the selection starts at the start of a chunk."""

    def absent_chunk(self, entry: int) -> str | None:
        """The name of the chunk that holds a vector's entry, if it is not stored."""


def refuse_lost_chunks(
    array: Array, values: np.ndarray, start: int, is_plausible: Callable[[int, int], bool]
) -> None:
    """An absent chunk reads as the fill value, and writers omit chunks that hold only that.

    `values` are whole chunks from `start` on. A blank one must be stored, or be plausible as it is.
    """
    size = array.chunks[0]
    for first in size * np.flatnonzero(values[::size] == array.fill):
        chunk, offset = values[first : first + size], start + int(first)
        is_suspect = (chunk == array.fill).all() and not is_plausible(offset, offset + len(chunk))
        if is_suspect and (key := array.absent_chunk(offset)):
            raise InputError(
                f"Chunk {key} of {array.name} is missing (entries {offset} to "
                f"{offset + len(chunk)}), as in a half-copied store. {REWRITE} If that "
                "chunk held only stored zeros, call eliminate_zeros() before writing."
            )


class ChunkStream:
    """Reads ascending ranges of a vector, decoding each chunk once."""

    def __init__(self, array: Array, is_plausible: Callable[[int, int], bool]) -> None:
        self._array, self._is_plausible = array, is_plausible
        self._buffer = np.empty(0, array.dtype)
        self._first = self._last = 0  # the buffer holds these entries of the array

    def read(self, start: int, stop: int) -> np.ndarray:
        """In a buffer that the next read overwrites."""
        size = self._array.chunks[0]
        if start == stop:
            return self._buffer[:0]
        if start >= self._last:
            self._first = self._last = start - start % size
        if stop > self._last:
            first = min(start, self._last)
            last = min(-(-stop // size) * size, self._array.shape[0])
            left_over = self._buffer[first - self._first : self._last - self._first]
            if last - first > len(self._buffer):  # reused, as fresh pages cost a fifth of a decode
                self._buffer = np.empty(last - first + size, self._array.dtype)
            self._buffer[: len(left_over)] = left_over
            fresh = self._buffer[len(left_over) : last - first]
            self._array.decode(slice(self._last, last), out=fresh)
            refuse_lost_chunks(self._array, fresh, self._last, self._is_plausible)
            self._first, self._last = first, last
        return self._buffer[start - self._first : stop - self._first]
