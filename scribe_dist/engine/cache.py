"""A worker's packed blocks: a bounded few in memory, and the rest on its scratch disk."""

import shutil
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scribe_dist.atlas.block import Block
from scribe_dist.scratch import DiskRoom

MEMORY_BYTES = 2**27


class Spilled(NamedTuple):
    path: Path
    layout: list[tuple[np.dtype, tuple[int, ...], int]]

    def load(self) -> Block:
        """Mapped, not copied: the pages belong to the system's cache, and leave with the block."""
        file = np.memmap(self.path, mode="c")
        return Block(*(np.ndarray(shape, dtype, file, at) for dtype, shape, at in self.layout))


class BlockCache:
    """Every pass visits every block, so nothing is evicted: what does not fit is read again."""

    def __init__(self, scratch: str, memory_bytes: int = MEMORY_BYTES) -> None:
        self._folder = Path(scratch, f"scribe-dist-{uuid.uuid4().hex}")
        self._room = DiskRoom(scratch)
        with suppress(OSError):  # on a full disk, every spill then fails too
            self._folder.mkdir(0o700)
        self._memory_left = memory_bytes
        self._entries: dict[str, list[Block | Spilled]] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> list[Block] | None:
        with suppress(KeyError, OSError):
            entries = self._entries[key]
            return [entry.load() if isinstance(entry, Spilled) else entry for entry in entries]
        return None

    def put(self, key: str, blocks: list[Block], spills: bool = True) -> None:
        if self._claim_memory(sum(block.nbytes for block in blocks)):
            self._entries[key] = list(blocks)
        elif spills:
            with suppress(OSError):
                self._entries[key] = [self._spill(b, f"{key}-{i}") for i, b in enumerate(blocks)]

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

    def _spill(self, block: Block, name: str) -> Spilled:
        self._room.require(block.nbytes)
        path, layout = self._folder / name, []
        with path.open("xb") as file:
            for array in block:
                layout.append((array.dtype, array.shape, file.tell()))
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-file.tell() % 8))
        return Spilled(path, layout)
