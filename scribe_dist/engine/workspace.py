"""What a worker keeps for a job. All of it can be lost, and made again."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker, get_worker
from distributed.utils import sync

from scribe_dist.atlas.block import Block
from scribe_dist.engine.board import unsealed
from scribe_dist.engine.cache import ArrayCache

SECONDS_FOR_A_PEER = 20


class Abandoned(Exception):
    """The task's job has ended, or has moved on to later parameters."""


class Kept(NamedTuple):
    """Where some cells' own values are, as they were fitted under one version."""

    key: str
    version: int | None
    worker: str | None

    @property
    def name(self) -> str:
        return f"{self.key}-{self.version}"


class Workspace:
    def __init__(self, job: str, worker: Worker) -> None:
        self._job, self._worker, self.address = job, worker, worker.address
        self._blocks, self._own = (ArrayCache(worker.local_directory) for _ in range(2))
        self._shared: tuple[int, Any] = (-1, None)
        self._fields: dict[str, list[str]] = {}
        self._silent_peers: set[str | None] = {None, worker.address}
        self._lock = threading.Lock()
        worker.handlers["scribe_dist_recall"] = _serve_own

    def blocks(self, key: str, make: Callable[[], Iterable[Block]], spills: bool) -> list[Block]:
        if (arrays := self._blocks.get(key)) is None:
            arrays = [array for block in make() for array in block]
            self._blocks.put(key, arrays, spills)
        n_fields = len(Block._fields)
        return [Block(*arrays[at : at + n_fields]) for at in range(0, len(arrays), n_fields)]

    def keep(self, kept: Kept, own: dict[str, np.ndarray]) -> None:
        """The version before stays, for a step that is retried."""
        assert kept.version is not None
        for stale in (kept, kept._replace(version=kept.version - 2)):
            self._own.drop(stale.name)
            self._fields.pop(stale.name, None)
        self._fields[kept.name] = list(own)
        self._own.put(kept.name, list(own.values()))

    def recall(self, kept: Kept) -> dict[str, np.ndarray] | None:
        """They follow a task that has moved, so that only a lost worker can change a result."""
        if kept.version is None:
            return None
        if (own := self.own(kept.name)) is None and kept.worker not in self._silent_peers:
            handler = self._worker.rpc(kept.worker).scribe_dist_recall
            asked: dict[str, Any] = {
                "job": self._job,
                "name": kept.name,
                "callback_timeout": SECONDS_FOR_A_PEER,
            }
            with suppress(OSError):
                return pickle.loads(sync(self._worker.loop, handler, **asked))
            self._silent_peers.add(kept.worker)
        return own

    def own(self, name: str) -> dict[str, np.ndarray] | None:
        fields, arrays = self._fields.get(name), self._own.get(name)
        return dict(zip(fields, arrays, strict=True)) if fields and arrays else None

    def close(self) -> None:
        self._blocks.close()
        self._own.close()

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
                self._shared = version, unsealed(self.ask("shared", version))
            return self._shared[1]

    def forget_shared(self) -> None:
        with self._lock:
            self._shared = -1, None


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


def _serve_own(job: str, name: str) -> bytes:
    found = (space.own(name) for key, space in list(_OPEN.items()) if key[0] == job)
    return pickle.dumps(next(filter(None, found), None))


def close_workspaces(job: str) -> None:
    with _LOCK:
        _CLOSED.append(job)
        closing = [_OPEN.pop(key) for key in list(_OPEN) if key[0] == job]
    for space in closing:
        space.close()
