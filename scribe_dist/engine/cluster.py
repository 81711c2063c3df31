"""The Dask client to work through: the user's, or a cluster inside this process."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from scribe_dist.errors import InputError


@contextmanager
def connect(client: Client | str | None) -> Iterator[Client]:
    """Closes afterwards only what it opened."""
    if client is None:
        with suppress(ValueError):
            client = Client.current()
    if isinstance(client, Client):
        if client.status != "running":
            raise InputError(f"The Dask client is {client.status}. Open a new one, or pass none.")
        yield client
    elif isinstance(client, str):
        try:
            opened = Client(client, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {client}: {error}") from None
        with opened:
            yield opened
    elif client is None:
        with _embedded() as opened:
            yield opened
    else:
        raise InputError(
            f"client must be a Dask Client or a scheduler's address, not a {type(client).__name__}."
        )


@contextmanager
def _embedded() -> Iterator[Client]:
    """One worker with a thread per core. Threads need no `__main__` guard, and share the GPUs."""
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="scribe-dist-"))
        cluster = LocalCluster(
            processes=False,
            n_workers=1,
            threads_per_worker=CPU_COUNT,
            memory_limit=0,  # the worker would count the user's own data, and pause
            local_directory=scratch,
            silence_logs=logging.ERROR,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address=None,
        )
        stack.enter_context(cluster)
        yield stack.enter_context(Client(cluster, set_as_default=False))
