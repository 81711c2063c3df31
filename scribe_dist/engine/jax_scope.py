"""The JAX settings that a task needs, held only while it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

_LOCK = threading.Lock()
_tasks_running = 0
_users_settings: dict[str, Any] = {}


@contextmanager
def jax_scope() -> Iterator[None]:
    """Float64 in this thread, and compiled code cached on disk unless the user has a cache."""
    global _tasks_running, _users_settings
    # JAX has no per-thread cache setting, so the first task in sets it and the last one out unsets.
    with _LOCK:
        if not _tasks_running and not jax.config.values["jax_compilation_cache_dir"]:
            _users_settings = _swap(
                {
                    "jax_compilation_cache_dir": platformdirs.user_cache_dir("scribe-dist"),
                    "jax_persistent_cache_min_compile_time_secs": 0.0,
                    "jax_persistent_cache_min_entry_size_bytes": -1,
                }
            )
        _tasks_running += 1
    try:
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
            yield
    finally:
        with _LOCK:
            _tasks_running -= 1
            if not _tasks_running and _users_settings:
                _swap(_users_settings)
                _users_settings = {}


def _swap(settings: dict[str, Any]) -> dict[str, Any]:
    previous = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
    return previous
