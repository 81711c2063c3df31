"""The JAX and BLAS settings that a task needs, held only while it runs."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import platformdirs
import scipy.linalg  # noqa: F401  (it has a BLAS of its own, which must be loaded to be found)
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_tasks_running = 0
_restore = ExitStack()
_libraries = functools.cache(ThreadpoolController)


@contextmanager
def jax_scope() -> Iterator[None]:
    """Float64 in this thread, and compiled code cached on disk unless the user has a cache.

    BLAS keeps to the task's thread: its idle threads spin, on the cores of the other tasks.
    """
    global _tasks_running
    # Neither has a setting per thread, so the first task in sets them and the last one out unsets.
    with _LOCK:
        if not _tasks_running:
            _restore.enter_context(_libraries().limit(limits=1, user_api="blas"))
            if not jax.config.values["jax_compilation_cache_dir"]:
                settings = {
                    "jax_compilation_cache_dir": platformdirs.user_cache_dir("scribe-dist"),
                    "jax_persistent_cache_min_compile_time_secs": 0.0,
                    "jax_persistent_cache_min_entry_size_bytes": -1,
                }
                _restore.callback(_swap, _swap(settings))
        _tasks_running += 1
    try:
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
            yield
    finally:
        with _LOCK:
            _tasks_running -= 1
            if not _tasks_running:
                _restore.close()


def _swap(settings: dict[str, Any]) -> dict[str, Any]:
    previous = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
    return previous
