"""What a worker keeps for a job. All of it can be lost, and made again."""

import pickle
import threading
from collections import deque
from typing import Any

from distributed import Worker, get_worker
from distributed.utils import sync

from scribe_dist.atlas.block import Block
from scribe_dist.atlas.recipes import Recipe
from scribe_dist.engine.cache import BlockCache


class Abandoned(Exception):
    """The task's job has ended, or has moved on to later parameters."""


class Workspace:
    def __init__(self, job: str, worker: Worker) -> None:
        self._job, self._worker = job, worker
        self.cache = BlockCache(worker.local_directory)
        self._shared: tuple[int, Any] = (-1, None)
        self._lock = threading.Lock()

    def blocks(self, key: str, recipe: Recipe, spills: bool) -> list[Block]:
        blocks = self.cache.get(key)
        if blocks is None:
            blocks = list(recipe.blocks())
            self.cache.put(key, blocks, spills)
        return blocks

    def tell(self, action: str, **arguments: Any) -> Any:
        """Call the scheduler's board."""
        handler = getattr(self._worker.scheduler, f"scribe_dist_{action}")
        return sync(self._worker.loop, handler, job=self._job, **arguments)

    def ask(self, action: str, version: int) -> Any:
        if (answer := self.tell(action, version=version)) is None:
            raise Abandoned
        return answer

    def shared(self, version: int) -> Any:
        """The global parameters, fetched once for all of this worker's tasks."""
        with self._lock:
            if self._shared[0] != version:
                self._shared = version, pickle.loads(self.ask("shared", version))
            return self._shared[1]


_OPEN: dict[tuple[str, str], Workspace] = {}
_CLOSED: deque[str] = deque(maxlen=100)
_LOCK = threading.Lock()


def workspace(job: str) -> Workspace:
    worker = get_worker()
    with _LOCK:
        if job in _CLOSED:
            raise Abandoned
        if (job, worker.id) not in _OPEN:
            _OPEN[job, worker.id] = Workspace(job, worker)
        return _OPEN[job, worker.id]


def close_workspaces(job: str) -> None:
    with _LOCK:
        _CLOSED.append(job)
        closing = [_OPEN.pop(key) for key in list(_OPEN) if key[0] == job]
    for space in closing:
        space.cache.close()
