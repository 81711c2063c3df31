"""The Dask client to work through: the user's, or a cluster inside this process."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dask.system import CPU_COUNT
from distributed import Client, Scheduler, SpecCluster, Worker

from scribe_dist.errors import InputError


@contextmanager
def connect(client: Client | str | Path | None) -> Iterator[Client]:
    """Closes afterwards only what it opened."""
    if client is None:
        with suppress(ValueError):
            client = Client.current()
    if isinstance(client, Client):
        if client.status != "running":
            raise InputError(f"The Dask client is {client.status}. Open a new one, or pass none.")
        yield client
    elif isinstance(client, str | Path):
        with _reach(str(client)) as opened:
            yield opened
    elif client is None:
        with _embedded() as opened:
            yield opened
    else:
        raise InputError(
            f"client must be a Dask Client or a scheduler's address, not a {type(client).__name__}."
        )


def _reach(address: str) -> Client:
    try:
        if address.endswith(".json"):
            address = json.loads(Path(address).read_bytes())["address"]
        return Client(address, set_as_default=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None


@contextmanager
def _embedded() -> Iterator[Client]:
    """One worker with a thread per core. Threads need no `__main__` guard, and share the GPUs."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="scribe-dist-"))
        # Tasks travel inside the process, but every Dask node also serves a health check by HTTP.
        node = {
            "protocol": "inproc://",
            "dashboard": False,
            "dashboard_address": "127.0.0.1:0",
            "local_directory": scratch,
        }
        # With a memory limit the worker would count the user's own data, and pause.
        worker = {**node, "nthreads": CPU_COUNT, "memory_limit": 0}
        cluster = SpecCluster(
            scheduler={"cls": Scheduler, "options": node},
            workers={0: {"cls": Worker, "options": worker}},
            silence_logs=logging.ERROR,
        )
        stack.enter_context(cluster)
        yield stack.enter_context(Client(cluster, set_as_default=False))
