"""Ways to get through the counts. `python -m benchmarks.readers NAME PATH` prints one's seconds.

Each returns its work as a function, so that imports are not timed.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr
from dask.system import CPU_COUNT

SLICE = 2**22


def use_zarrs():
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def plain(path):
    """Decode the stored values with the format's usual library, on every core, and drop them."""
    import h5py
    from scipy.io import mmread

    def arrays_of(file):
        if file.suffix in (".h5ad", ".h5"):
            node = h5py.File(file)["X" if file.suffix == ".h5ad" else "matrix"]
        else:
            node = zarr.open(
                zarr.storage.ZipStore(file) if file.suffix == ".zip" else file, path="X", mode="r"
            )
        return [node] if hasattr(node, "shape") else [node["data"], node["indices"]]

    def decode(piece):
        array, start, step = piece
        array[start : start + step]

    def work():
        if path.suffix == ".mtx":
            mmread(path / "matrix.mtx.gz", spmatrix=False)
            return
        pieces = []
        for file in sorted(path.parent.glob(path.name)):
            for array in arrays_of(file):
                step = SLICE if array.ndim == 1 else array.chunks[0]
                pieces += [(array, start, step) for start in range(0, array.shape[0], step)]
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(decode, pieces))

    if path.suffix != ".zip":
        use_zarrs()
    return work


def survey(path):
    from scribe_dist import survey

    return lambda: survey(path, progress=False)


def scanpy(path):
    """Its QC metrics on a Dask array, without the costly shares of the top genes."""
    import anndata
    import scanpy

    def work():
        root = zarr.open_group(path, mode="r")
        counts = anndata.experimental.read_elem_lazy(root["X"], chunks=(10_000, -1))
        obs, var = (anndata.io.read_elem(root[name]) for name in ("obs", "var"))
        adata = anndata.AnnData(counts, obs, var)
        scanpy.pp.calculate_qc_metrics(adata, percent_top=None, log1p=False)

    use_zarrs()
    return work


def annbatch(path):
    """Its loader, in order, with scipy's sums for each cell and gene."""
    import anndata
    from annbatch import Loader

    def work():
        counts = anndata.io.sparse_dataset(zarr.open_group(path, mode="r")["X"])
        loader = Loader(
            batch_size=4096,
            chunk_size=4096,
            preload_nchunks=2,
            shuffle=False,
            preload_to_gpu=False,
            to=None,
        ).add_dataset(counts)
        sizes, total_g, n_cells_g = [], 0, 0
        for batch in loader:
            rows = batch["X"]
            sizes.append((rows.sum(axis=1), np.diff(rows.indptr)))
            total_g += rows.sum(axis=0)
            n_cells_g += np.bincount(rows.indices, minlength=rows.shape[1])

    use_zarrs()
    return work


if __name__ == "__main__":
    readers = {each.__name__: each for each in (plain, survey, scanpy, annbatch)}
    work = readers[sys.argv[1]](Path(sys.argv[2]))
    began = time.perf_counter()
    work()
    print(time.perf_counter() - began)
