"""Stream simulated counts of any size to an AnnData Zarr store, with their true parameters."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import zarr
from dask.system import CPU_COUNT
from scipy import sparse

from scribe_dist.destination import KIND, check_destination, staged
from scribe_dist.errors import check_flag, check_integer
from scribe_dist.progress import Progress

ENTRIES_PER_DRAW = 2**25
CHUNK = 2**19


def checked(path: str | os.PathLike[str], seed: int, overwrite: bool, **sizes: int) -> Path:
    for name, size in sizes.items():
        check_integer(name, size, 1)
    check_integer("seed", seed, 0)
    check_flag("overwrite", overwrite)
    return check_destination(path, overwrite)


def write(
    target: Path,
    truth: anndata.AnnData,
    draw: Callable[[np.random.Generator, slice], sparse.csr_array],
    seed: int,
    overwrite: bool,
    progress: bool,
) -> Path:
    n_cells, n_genes = truth.shape
    step = max(1, ENTRIES_PER_DRAW // n_genes)

    def drawn(start: int) -> sparse.csr_array:
        return draw(np.random.default_rng([seed, 1, start]), slice(start, start + step))

    with (
        staged(target, overwrite) as draft,
        ThreadPoolExecutor(CPU_COUNT) as pool,
        Progress(progress) as meter,
    ):
        root = zarr.open_group(draft, mode="w", zarr_format=3)
        with anndata.settings.override(auto_shard_zarr_v3=False):
            anndata.io.write_elem(root, "/", truth)
        root.attrs[KIND] = "simulation"
        matrix = _empty_matrix(root, n_cells, n_genes)
        meter.begin("simulate", n_cells)
        starts = range(0, n_cells, step)
        for first in range(0, len(starts), 4 * CPU_COUNT):
            counts = sparse.vstack(list(pool.map(drawn, starts[first : first + 4 * CPU_COUNT])))
            _append(matrix, counts)
            meter.advance(counts.shape[0])
        _narrow_offsets(root.require_group("X"))
    return target


def names(prefix: str, n: int) -> pd.Index:
    return pd.Index([f"{prefix}{i}" for i in range(n)], dtype=object)


def _empty_matrix(root: zarr.Group, n_cells: int, n_genes: int) -> dict[str, zarr.Array]:
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
    group = root.create_group("X", overwrite=True)
    group.attrs.update({**attributes, "shape": [int(n_cells), int(n_genes)]})
    layout = {"data": (0, "float32"), "indices": (0, "int32"), "indptr": (1, "int64")}
    return {
        name: group.create_array(name, shape=(length,), dtype=dtype, chunks=(CHUNK,))
        for name, (length, dtype) in layout.items()
    }


def _narrow_offsets(matrix: zarr.Group) -> None:
    """scipy fails on int64 offsets beside int32 indices, and older anndata passes them on."""
    indptr = np.asarray(matrix["indptr"])
    if indptr[-1] < 2**31:
        matrix.create_array("indptr", data=indptr.astype(np.int32), chunks=(CHUNK,), overwrite=True)


def _append(matrix: dict[str, zarr.Array], counts: sparse.csr_array) -> None:
    matrix["indptr"].append(counts.indptr[1:].astype(np.int64) + matrix["data"].shape[0])
    for name in ("data", "indices"):
        matrix[name].append(getattr(counts, name).astype(matrix[name].dtype, copy=False))
