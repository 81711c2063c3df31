"""The client's handle on one job: it runs tasks near their cached blocks, and cleans up."""

import asyncio
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from distributed import Client, Future, as_completed, get_worker

from scribe_dist.atlas.checks import EntryError
from scribe_dist.atlas.parts import Part
from scribe_dist.atlas.recipes import Recipe
from scribe_dist.engine.board import Board, run_sealed
from scribe_dist.engine.workspace import Abandoned, Workspace, close_workspaces, workspace
from scribe_dist.errors import InputError

SECONDS_FOR_A_WORKER = 600


@dataclass
class Shard:
    """A part of an atlas, as the cluster knows it."""

    key: str
    rows: slice
    recipe: Recipe | Future
    worker: str | None = None
    """Where it last ran, and so where its blocks are cached."""


class Job:
    def __init__(self, client: Client, spills: bool = True) -> None:
        """`spills` says whether blocks are worth keeping on disk."""
        self._client, self._spills = client, spills
        self._name = uuid.uuid4().hex
        self._scattered: list[Future] = []
        self._clearing = threading.Thread(target=self._clear)

    def __enter__(self) -> Self:
        self._client.register_plugin(Board())
        self.tell("open", owner=self._client.id)
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()
        self._clearing.join()

    def finish(self) -> None:
        """Start to clear up, while the caller goes on: deleting gigabytes takes seconds."""
        if self._clearing.ident is None:
            self._clearing.start()

    def _clear(self) -> None:
        for future in self._scattered:
            future.release()
        with suppress(OSError):  # a lost scheduler must not hide the error that it caused
            if self._client.status == "running":
                self.tell("drop")
                self._client.run(_close, self._name, on_error="ignore")

    def distribute(self, parts: Sequence[Part]) -> list[Shard]:
        shards = [Shard(uuid.uuid4().hex, *part) for part in parts]
        if held := [
            shard for shard, part in zip(shards, parts, strict=True) if part.recipe.in_memory
        ]:
            futures = self._scatter([shard.recipe for shard in held])
            holders = self._client.who_has(futures)
            for shard, future in zip(held, futures, strict=True):
                shard.recipe, shard.worker = future, next(iter(holders[future.key]), None)
            self._scattered += futures
        return shards

    def run(self, function: Callable[..., Any], *args: Any, large: Any = None) -> Any:
        """function(workspace, *args) on any worker; a `large` last argument is sent apart."""
        inputs = [] if large is None else self._scatter([large])
        return _unwrap(self._submit(function.__name__, (_call, function, *args), inputs))[1]

    def each(
        self,
        shards: Sequence[Shard],
        function: Callable[..., Any],
        args: Sequence[tuple],
        paced: bool = False,
    ) -> Iterator[tuple[int, Any]]:
        """function(workspace, blocks, *args[i]) for each shard i, in the order they finish.

        If `paced`, the workers keep only a little ahead of the caller, so that no results pile up.
        """
        pending: dict[Future, int] = {}
        waiting, finished = enumerate(shards), as_completed(loop=self._client.loop)

        def submit(count: int) -> None:
            for index, shard in islice(waiting, count):
                call = (_call, _on_blocks, function, args[index], shard.key, self._spills)
                future = self._submit(function.__name__, call, [shard.recipe], shard.worker)
                pending[future] = index
                finished.add(future)

        try:
            submit(2 * sum(self._client.nthreads().values()) + 1 if paced else len(shards))
            for future in finished:
                index = pending.pop(future)
                shards[index].worker, result = _unwrap(future)
                submit(1)
                yield index, result
        finally:
            for future in pending:
                future.release()

    def _scatter(self, values: list[Any]) -> list[Future]:
        return self._client.scatter(values, hash=False, timeout=SECONDS_FOR_A_WORKER)

    def _submit(self, name: str, call: tuple, inputs: list, worker: str | None = None) -> Future:
        """All is sealed but the inputs that are futures, which Dask must see to deliver."""
        futures = [value for value in inputs if isinstance(value, Future)]
        function, *args = *call, *(value for value in inputs if not isinstance(value, Future))
        return self._client.submit(
            run_sealed,
            pickle.dumps((function, (self._name, *args))),
            *futures,
            key=f"{name.strip('_')}-{uuid.uuid4().hex}",
            workers=worker,
            allow_other_workers=bool(worker),
        )

    def tell(self, action: str, **arguments: Any) -> None:
        """Call the scheduler's board."""
        handler = getattr(self._client.scheduler, f"scribe_dist_{action}")
        self._client.sync(handler, job=self._name, **arguments)


def _unwrap(future: Future) -> Any:
    try:
        result = future.result()
    finally:
        future.release()
    if isinstance(result, InputError):
        raise result
    return result


def _call(job: str, function: Callable[..., Any], *args: Any) -> tuple[str, Any] | None:
    with suppress(Abandoned):
        return get_worker().address, function(workspace(job), *args)
    return None


def _on_blocks(
    space: Workspace,
    function: Callable[..., Any],
    args: tuple,
    key: str,
    spills: bool,
    recipe: Recipe,
) -> Any:
    try:
        blocks = space.blocks(key, recipe.blocks, spills)
    except InputError as error:
        address = get_worker().address
        if isinstance(error, EntryError) or address.startswith("inproc"):
            raise
        raise InputError(f"On the worker {address}: {error}") from None
    return function(space, blocks, *args)


async def _close(job: str) -> None:
    await asyncio.to_thread(close_workspaces, job)  # deleting gigabytes would stall the heartbeat
