"""Some blocks' cells on this worker's devices: what a model's local step is given."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import dask
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from scribe_dist.anchors.statistics import by_count
from scribe_dist.atlas.block import Block, split
from scribe_dist.engine.kernels.cpu import NumbaKernels
from scribe_dist.engine.kernels.vectors import aligned, aligned_zeros
from scribe_dist.engine.kernels.xla import XlaKernels
from scribe_dist.errors import check_choice
from scribe_dist.models.contract import Arrays, Quotients

TILE = 2048
"""Cells per device in one call. It is fixed, so that a step compiles once."""
KERNELS: dict[str, type[NumbaKernels | XlaKernels]] = {"numba": NumbaKernels, "xla": XlaKernels}
_COLLECTIVE_LOCK = threading.Lock()


class DeviceCells:
    def __init__(
        self,
        blocks: Sequence[Block],
        n_genes: int,
        given: Arrays,
        held_out: Callable[[], Sequence[Block]] | None = None,
    ) -> None:
        default = "numba" if jax.default_backend() == "cpu" else "xla"
        backend = dask.config.get("scribe-dist.kernels", default)
        check_choice("scribe-dist.kernels", backend, KERNELS)
        self._backend = KERNELS[backend]
        self._kernel_turn = _turn() if backend == "xla" else nullcontext()
        self._ends = np.cumsum([block.n_cells for block in blocks])
        self._blocks, self._held_out = blocks, held_out
        self.n_genes, self.given = n_genes, given
        self.library_size_n = np.concatenate([block.library_size_n for block in blocks])

    @functools.cached_property
    def _kernels(self) -> list[NumbaKernels | XlaKernels]:
        return [self._backend(block, self.n_genes) for block in self._blocks]

    def split(self, label_n: np.ndarray) -> Iterator[tuple[int, Any, "DeviceCells"]]:
        for label, where, blocks in split(self._blocks, label_n):
            given = {name: values[where] for name, values in self.given.items()}
            yield label, where, DeviceCells(blocks, self.n_genes, given)

    def by_count(self) -> tuple["DeviceCells", sparse.coo_array]:
        blocks, histogram = by_count(self._blocks, self.n_genes)
        return DeviceCells(blocks, histogram.nnz, self.given), histogram

    def held_out(self) -> "DeviceCells":
        assert self._held_out
        return DeviceCells(self._held_out(), self.n_genes, self.given)

    def log_factorials_n(self) -> np.ndarray:
        return np.concatenate([block.log_factorials_n() for block in self._blocks])

    def gather(self, table_gk: np.ndarray, first_n: np.ndarray, width: int) -> np.ndarray:
        table_gk = np.ascontiguousarray(table_gk, np.float32)
        with self._kernel_turn:
            by_block = zip(self._kernels, self._split(first_n, np.int32), strict=True)
            return np.concatenate([each.gather(table_gk, first, width) for each, first in by_block])

    def scatter(self, weights_nw: np.ndarray, first_n: np.ndarray, n_columns: int) -> np.ndarray:
        pieces = self._split(weights_nw, np.float32), self._split(first_n, np.int32)
        with self._kernel_turn:
            by_block = zip(self._kernels, *pieces, strict=True)
            found = (each.scatter(weights, first, n_columns) for each, weights, first in by_block)
            return functools.reduce(functools.partial(np.add, dtype=float), found)

    def sums(self, table_gk: np.ndarray) -> np.ndarray:
        table, first_n = aligned(table_gk), np.zeros(self._ends[-1])
        return self.gather(table, first_n, table.shape[1])[:, : table_gk.shape[1]]

    def totals(self, weights_nk: np.ndarray) -> np.ndarray:
        weights, first_n = aligned(weights_nk), np.zeros(self._ends[-1])
        return self.scatter(weights, first_n, weights.shape[1])[:, : weights_nk.shape[1]].astype(
            float
        )

    def quotients(self, table_gk: np.ndarray) -> Callable[..., Quotients]:
        table, width = aligned(table_gk), table_gk.shape[1]

        def products(weights_nk: np.ndarray, logs: bool = False, genes: bool = False) -> Quotients:
            by_gene_gk = aligned_zeros(genes * self.n_genes, width)
            by_block = zip(self._kernels, self._split(aligned(weights_nk), np.float32), strict=True)
            with self._kernel_turn:
                found = [
                    each.quotients(table, weights, logs, by_gene_gk) for each, weights in by_block
                ]
            by_cell_nk, log_n = map(np.concatenate, zip(*found, strict=True))
            return Quotients(by_cell_nk[:, :width], log_n, by_gene_gk[:, :width])

        return products

    def _split(self, per_cell: np.ndarray, dtype: type) -> list[np.ndarray]:
        return np.split(np.ascontiguousarray(per_cell, dtype), self._ends[:-1])

    def map(
        self, step: Callable[..., tuple[Any, Any]], shared: Any, *per_cell: np.ndarray
    ) -> tuple[Any, Any]:
        n_cells, n_devices = len(self.library_size_n), jax.local_device_count()
        results, per_call = [], n_devices * TILE
        for first in range(0, n_cells, per_call):
            inputs = [_dealt(values[first : first + per_call], n_devices) for values in per_cell]
            is_cell = np.arange(first, first + per_call).reshape(n_devices, TILE) < n_cells
            with _turn():
                results.append(jax.device_get(_over_devices(step)(shared, is_cell, inputs)))
        tiles, sums = zip(*results, strict=True)

        def join(*tiles: np.ndarray) -> np.ndarray:
            return np.concatenate(tiles).reshape(-1, *tiles[0].shape[2:])[:n_cells]

        return jax.tree.map(join, *tiles), jax.tree.map(lambda *each: np.sum(each, axis=0), *sums)


def _dealt(values: np.ndarray, n_devices: int) -> np.ndarray:
    """The padding repeats the last cell, so that a step meets only valid inputs."""
    if missing := n_devices * TILE - len(values):
        values = np.concatenate([values, np.repeat(values[-1:], missing, axis=0)])
    return values.reshape(n_devices, TILE, *values.shape[1:])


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
