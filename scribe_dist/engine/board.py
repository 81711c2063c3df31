"""The scheduler's part: it holds each job's versioned parameters and adds up its summaries.

This is all that the scheduler imports of the package. It needs numpy alone, and never opens what
it stores for the workers.
"""

import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from distributed import Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin

from scribe_dist.errors import InputError

Sealed = list[Any]
"""A pickle and its arrays' buffers, which inside one process are never copied."""
Packed = tuple[str, tuple[int, ...], Any]
Wire = dict[str, tuple[tuple[int, ...], Packed | None, int, Packed]]
"""Of each array its shape, the rows that are sent if not all, their first column, and values."""


def sealed(value: Any) -> Sealed:
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return [head, *(each.raw().toreadonly() for each in buffers)]


def unsealed(value: Sealed) -> Any:
    return pickle.loads(value[0], buffers=value[1:])


def packed(array: np.ndarray) -> Packed:
    """Inside one process this copies nothing."""
    return array.dtype.str, array.shape, np.ravel(array).view(np.uint8).data


def unpacked(array: Packed) -> np.ndarray:
    dtype, shape, data = array
    return np.frombuffer(data, dtype).reshape(shape)


@dataclass
class Version:
    """One version of the global parameters, and the sum of the summaries taken under it."""

    state: Sealed
    shared: Sealed | None
    total: dict[str, np.ndarray] = field(default_factory=dict)
    counted: set[int] = field(default_factory=set)


class Board(SchedulerPlugin):
    name = "scribe-dist"
    idempotent = True

    def __init__(self) -> None:
        self.owners: dict[str, str] = {}
        self.versions: dict[str, dict[int, Version]] = {}

    async def start(self, scheduler: Scheduler) -> None:
        for action in (self.open, self.publish, self.shared, self.add, self.collect, self.drop):
            scheduler.handlers[f"scribe_dist_{action.__name__}"] = action

    def open(self, job: str, owner: str) -> None:
        self.owners[job], self.versions[job] = owner, {}

    def publish(self, job: str, version: int, state: Sealed, shared: Sealed) -> None:
        """The first to publish a version wins."""
        versions = self.versions.get(job, {})
        versions.setdefault(version, Version(state, shared))
        versions.pop(version - 2, None)

    def shared(self, job: str, version: int) -> Sealed | None:
        current = self.versions.get(job, {}).get(version)
        return current.shared if current else None

    def add(self, job: str, version: int, part: int, summary: Wire) -> None:
        """A part counts once, however often its task is run."""
        current = self.versions.get(job, {}).get(version)
        if current and part not in current.counted:
            current.counted.add(part)
            # It was kept for a global step that is retried, and that step is now over.
            self.versions[job].pop(version - 1, None)
            for name, (shape, rows, first, values) in summary.items():
                if name not in current.total:
                    current.total[name] = np.zeros(shape)
                array = unpacked(values)
                where = (
                    ... if rows is None else (unpacked(rows), slice(first, first + array.shape[1]))
                )
                current.total[name][where] += array

    def collect(self, job: str, version: int) -> tuple[Sealed, dict[str, Packed]] | None:
        """Its local steps are over by now."""
        if current := self.versions.get(job, {}).get(version):
            current.shared = None
            return current.state, {name: packed(each) for name, each in current.total.items()}
        return None

    def drop(self, job: str) -> None:
        self.owners.pop(job, None)
        self.versions.pop(job, None)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for job in [job for job, owner in self.owners.items() if owner == client]:
            self.drop(job)


def run_sealed(call: bytes, *inputs: Any) -> Any:
    """Every task is this function. The scheduler unpickles tasks, and would import their code."""
    function, args = pickle.loads(call)
    try:
        return function(*args, *inputs)
    except InputError as error:
        return error  # raised here, the worker would log it as a crash
