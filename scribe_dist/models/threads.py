"""The cores of the worker that takes a global step."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numba

from scribe_dist.memory import trim

T = TypeVar("T")
TRIM_EVERY = 40


def each_of(count: int, function: Callable[[int], T]) -> Iterator[T]:
    """function(i) for each i in turn. numpy and XLA leave the interpreter free while they work."""
    if count == 1:
        yield function(0)
        return

    def in_scope(number: int) -> T:
        with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):  # both hold for one thread
            return function(number)

    with ThreadPoolExecutor(numba.config.NUMBA_DEFAULT_NUM_THREADS) as pool:
        for done, found in enumerate(pool.map(in_scope, range(count)), 1):
            if done % TRIM_EVERY == 0:
                trim()
            yield found
