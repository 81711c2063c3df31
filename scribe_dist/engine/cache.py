"""A worker's arrays between tasks: a bounded few in memory, and the rest on its scratch disk."""

import shutil
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scribe_dist.scratch import DiskRoom

MEMORY_BYTES = 2**27


class Spilled(NamedTuple):
    path: Path
    layout: list[tuple[np.dtype, tuple[int, ...], int]]

    def load(self) -> list[np.ndarray]:
        """Mapped, not copied: the pages belong to the system's cache, and leave with the arrays."""
        file = np.memmap(self.path, mode="c")
        return [np.ndarray(shape, dtype, file, at) for dtype, shape, at in self.layout]


class ArrayCache:
    """Every pass visits every block, so nothing is evicted: what does not fit is made again."""

    def __init__(self, scratch: str, memory_bytes: int = MEMORY_BYTES) -> None:
        self._folder = Path(scratch, f"scribe-dist-{uuid.uuid4().hex}")
        self._room = DiskRoom(scratch)
        with suppress(OSError):  # on a full disk, every spill then fails too
            self._folder.mkdir(0o700)
        self._memory_left = memory_bytes
        self._entries: dict[str, list[np.ndarray] | Spilled] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> list[np.ndarray] | None:
        with suppress(KeyError, OSError):
            entry = self._entries[key]
            return entry.load() if isinstance(entry, Spilled) else entry
        return None

    def put(self, key: str, arrays: Sequence[np.ndarray], spills: bool = True) -> None:
        if self._claim_memory(_size(arrays)):
            self._entries[key] = list(arrays)
        elif spills:
            with suppress(OSError):
                self._entries[key] = self._spill(arrays)

    def drop(self, key: str) -> None:
        entry = self._entries.pop(key, [])
        if isinstance(entry, Spilled):
            with suppress(OSError):
                entry.path.unlink()
        else:
            self._claim_memory(-_size(entry))

    def close(self) -> None:
        self._entries.clear()
        # Renamed first, so that a task that is still running cannot add a file behind the sweep.
        with suppress(FileNotFoundError):
            shutil.rmtree(self._folder.rename(self._folder.with_suffix(".closed")))

    def _claim_memory(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._memory_left
            self._memory_left -= size * fits
        return fits

    def _spill(self, arrays: Sequence[np.ndarray]) -> Spilled:
        self._room.require(_size(arrays))
        path, layout = self._folder / uuid.uuid4().hex, []
        with path.open("xb") as file:
            for array in arrays:
                layout.append((array.dtype, array.shape, file.tell()))
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-file.tell() % 8))
        return Spilled(path, layout)


def _size(arrays: Sequence[np.ndarray]) -> int:
    return sum(array.nbytes for array in arrays)
