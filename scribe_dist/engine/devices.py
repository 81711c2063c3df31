"""Some blocks' cells on this worker's devices: what a model's local step is given."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import dask
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.atlas.block import Block
from scribe_dist.engine.kernels import NumbaKernels, XlaKernels
from scribe_dist.errors import check_choice

TILE = 2048
"""Cells per device in one call. It is fixed, so that a step compiles once."""
KERNELS: dict[str, type[NumbaKernels | XlaKernels]] = {"numba": NumbaKernels, "xla": XlaKernels}
_COLLECTIVE_LOCK = threading.Lock()


class DeviceCells:
    def __init__(self, blocks: Sequence[Block], n_genes: int, panel_n: np.ndarray) -> None:
        default = "numba" if jax.default_backend() == "cpu" else "xla"
        backend = dask.config.get("scribe-dist.kernels", default)
        check_choice("scribe-dist.kernels", backend, KERNELS)
        self._kernels = [KERNELS[backend](block, n_genes) for block in blocks]
        self._kernel_turn = _turn() if backend == "xla" else nullcontext()
        self._ends = np.cumsum([block.n_cells for block in blocks])
        self._n_genes, self.panel_n = n_genes, panel_n
        self.library_size_n = np.concatenate([block.library_size_n for block in blocks])

    def gather(self, table_gk: np.ndarray, first_n: np.ndarray, width: int) -> np.ndarray:
        table_gk = np.ascontiguousarray(table_gk, np.float32)
        with self._kernel_turn:
            by_block = zip(self._kernels, self._split(first_n, np.int32), strict=True)
            return np.concatenate([each.gather(table_gk, first, width) for each, first in by_block])

    def scatter(self, weights_nw: np.ndarray, first_n: np.ndarray, n_columns: int) -> np.ndarray:
        pieces = self._split(weights_nw, np.float32), self._split(first_n, np.int32)
        total_gk = np.zeros((self._n_genes, n_columns))
        with self._kernel_turn:
            for kernels, weights, first in zip(self._kernels, *pieces, strict=True):
                total_gk += kernels.scatter(weights, first, n_columns)
        return total_gk

    def _split(self, per_cell: np.ndarray, dtype: type) -> list[np.ndarray]:
        return np.split(np.ascontiguousarray(per_cell, dtype), self._ends[:-1])

    def map(
        self, step: Callable[..., tuple[Any, Any]], shared: Any, *per_cell: np.ndarray
    ) -> tuple[Any, Any]:
        n_cells, n_devices = len(self.library_size_n), jax.local_device_count()
        # The padding repeats the last cell, so that the step meets only valid inputs.
        slots = np.arange(n_cells + -n_cells % (n_devices * TILE)).reshape(-1, n_devices, TILE)
        results = []
        for slot in slots:
            inputs = [values[np.minimum(slot, n_cells - 1)] for values in per_cell]
            with _turn():
                results.append(jax.device_get(_over_devices(step)(shared, slot < n_cells, inputs)))
        tiles, sums = zip(*results, strict=True)

        def join(*tiles: np.ndarray) -> np.ndarray:
            return np.concatenate(tiles).reshape(-1, *tiles[0].shape[2:])[:n_cells]

        return jax.tree.map(join, *tiles), jax.tree.map(lambda *each: np.sum(each, axis=0), *sums)


def _turn() -> AbstractContextManager:
    """Collectives from two threads deadlock if the devices start them in different orders."""
    return _COLLECTIVE_LOCK if jax.local_device_count() > 1 else nullcontext()


@functools.cache
def _over_devices(step: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
    def on_device(shared: Any, is_cell_n: Array, inputs: list[Array]) -> tuple[Any, Any]:
        outputs, terms = step(shared, *inputs)
        sums = jax.tree.map(lambda term: jnp.where(is_cell_n, term.T, 0).sum(axis=-1).T, terms)
        return outputs, jax.lax.psum(sums, "devices")

    return jax.pmap(on_device, "devices", in_axes=(None, 0, 0), out_axes=(0, None))
