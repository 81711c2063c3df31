"""The simulated atlases, and the same counts in other layouts. Each is written once and kept."""

import zipfile

import anndata
import numpy as np
import pandas as pd
import zarr

import scribe_dist
from tests.helpers import write_cellranger_h5, write_h5ad, write_mtx, write_store

N_GENES, N_TYPES = 30_000, 10
CAPTURE_FOR_NONZEROS = {700: 0.0045, 2000: 0.0165}
CHUNK = 2**19


def simulated(folder, n_cells, nonzeros):
    path = folder / f"sim{n_cells}_{nonzeros}.zarr"
    if not path.exists():
        capture = CAPTURE_FOR_NONZEROS[nonzeros]
        scribe_dist.simulate(path, n_cells, N_GENES, capture=capture, n_types=N_TYPES)
    return path


def with_mixed_labels(store):
    """Columns in no order, so that every block holds every level: the costliest case."""
    obs = zarr.open_group(store, path="obs", mode="r+")
    if "mixed10" not in obs:
        rng, n_cells = np.random.default_rng(0), obs["true_capture"].shape[0]
        for n_levels in (10, 200):
            labels = pd.Categorical(rng.integers(n_levels, size=n_cells))
            with anndata.settings.override(auto_shard_zarr_v3=False):
                anndata.io.write_elem(obs, f"mixed{n_levels}", labels)
        obs.attrs["column-order"] = [*obs.attrs["column-order"], "mixed10", "mixed200"]
    return store


def tiny(folder):
    """Its fit is all start-up: imports, the cluster, and loading compiled code."""
    path = folder / "tiny.zarr"
    return path if path.exists() else scribe_dist.simulate(path, 100, 100, progress=False)


def _zipped(path, adata):
    store = write_store(path.with_suffix(".zarr"), adata, chunks=(CHUNK,))
    with zipfile.ZipFile(path, "w") as archive:
        for file in store.rglob("*"):
            archive.write(file, file.relative_to(store))


def _like(adata, matrix):
    return anndata.AnnData(matrix, adata.obs, adata.var)


def _samples(n_files):
    """Each is a hundredth of the cells, and keeps the genes that three of them show."""

    def write(path, adata):
        path.parent.mkdir()
        for number, rows in enumerate(np.array_split(np.arange(adata.n_obs), 100)[:n_files]):
            sample = adata[rows[0] : rows[-1] + 1].copy()
            sample = sample[:, np.bincount(sample.X.indices, minlength=N_GENES) >= 3].copy()
            write_h5ad(path.with_stem(str(number)), sample, compression="gzip")

    return write


LAYOUTS = {
    # The name, the file, the share of the cells, and how to write it.
    "Zarr v2, Blosc": ("v2.zarr", 1, lambda path, a: write_store(path, a, 2, chunks=(CHUNK,))),
    "Zarr v3, sharded": (
        "sharded.zarr",
        1,
        lambda path, a: write_store(path, a, chunks=(CHUNK // 8,), shards=(64 * CHUNK,)),
    ),
    "Zarr, zipped": ("a.zip", 1, _zipped),
    "Zarr, CSC": (
        "csc.zarr",
        1,
        lambda path, a: write_store(path, _like(a, a.X.tocsc()), chunks=(CHUNK,)),
    ),
    "Zarr, dense": (
        "dense.zarr",
        0.2,
        lambda path, a: write_store(path, _like(a, a.X.toarray()), chunks=(500, 3_000)),
    ),
    "h5ad": ("plain.h5ad", 1, write_h5ad),
    "h5ad, gzip": ("gzip.h5ad", 1, lambda path, a: write_h5ad(path, a, compression="gzip")),
    "Cell Ranger h5": ("a.h5", 1, lambda path, a: write_cellranger_h5(path, a, chunk=80_000)),
    "Cell Ranger mtx": ("a.mtx", 0.2, write_mtx),
    "10 filtered h5ad files": ("10/*.h5ad", 1, _samples(10)),
    "100 filtered h5ad files": ("100/*.h5ad", 1, _samples(100)),
}


def in_every_layout(store):
    folder, adata = store.with_suffix(".layouts"), None
    folder.mkdir(exist_ok=True)
    for name, (file, share, write) in LAYOUTS.items():
        if not any(folder.glob(file)):
            adata = anndata.read_zarr(store) if adata is None else adata
            write(folder / file, adata if share == 1 else adata[: int(share * adata.n_obs)].copy())
        yield name, folder / file
