import gzip
import os
import sys
import zipfile
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import io, sparse

import scribe_dist

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"
HUMAN = {"organism": "human"}


def read_real(name):
    path = SHARED / "real" / f"{name}.h5ad"
    if not path.exists():
        pytest.skip(f"the real data set {name} is not in ../shared/data")
    return anndata.read_h5ad(path)


def with_our_programs(**variables):
    """An environment in which `dask` and `scribe-dist` are this Python's."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, **variables}


def named(matrix, genes=None, **fields):
    """An AnnData whose cells are c0, c1, ... and whose genes are g0, g1, ... unless given."""
    n_cells, n_genes = matrix.shape
    obs = pd.DataFrame(fields.pop("obs", {}), pd.Index([f"c{n}" for n in range(n_cells)], object))
    names = [f"g{g}" for g in range(n_genes)] if genes is None else genes
    var = pd.DataFrame(fields.pop("var", {}), pd.Index(names, object))
    return anndata.AnnData(matrix, obs, var, **fields)


def write_store(path, adata, zarr_format=3, **chunking):
    """`chunking` applies to the arrays of X."""
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    with anndata.settings.override(auto_shard_zarr_v3=False):
        anndata.io.write_elem(root, "/", adata)
        if chunking:
            anndata.io.write_elem(root, "X", adata.X, dataset_kwargs=chunking)
    return path


def write_h5ad(path, adata, **options):
    adata.write_h5ad(path, **options)
    return path


def write_zip(path, adata, method=zipfile.ZIP_STORED, inside="", **chunking):
    folder = write_store(path.with_suffix(".unzipped"), adata, **chunking)
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in folder.rglob("*"):
            archive.write(file, Path(inside, file.relative_to(folder)))
    return path


def write_cellranger_h5(path, adata, chunk=50):
    counts = sparse.csr_array(adata.X)
    with h5py.File(path, "w") as file:
        for name in ("data", "indices", "indptr"):
            values = getattr(counts, name).astype(np.int64)
            file.create_dataset(
                f"matrix/{name}",
                data=values,
                compression=4,
                shuffle=True,
                chunks=(min(chunk, len(values)),),
            )
        file["matrix/shape"] = adata.shape[::-1]
        file["matrix/barcodes"] = np.array(adata.obs_names, "S")
        file["matrix/features/id"] = file["matrix/features/name"] = np.array(adata.var_names, "S")
        file["matrix/features/feature_type"] = np.full(adata.n_vars, b"Gene Expression")
    return path


def write_mtx(folder, adata, prefix=""):
    folder.mkdir(exist_ok=True)
    with gzip.open(folder / f"{prefix}matrix.mtx.gz", "wb", compresslevel=4) as file:
        io.mmwrite(file, sparse.coo_array(adata.X.T).astype(int), symmetry="general")
    (folder / f"{prefix}barcodes.tsv").write_text("".join(f"{n}\n" for n in adata.obs_names))
    features = "".join(f"{name}\t{name}\tGene Expression\n" for name in adata.var_names)
    (folder / f"{prefix}features.tsv").write_text(features, "utf-8")
    return folder


def fit(source, **options):
    return scribe_dist.fit_zarr(source, **{"progress": False, **options})


def survey(source, **options):
    return scribe_dist.survey(source, **{"progress": False, **options})


def log_sd(data, name):
    return np.log(data[f"{name}_upper"] / data[f"{name}_lower"]) / (2 * 1.96)


def distance_in_sd(first, second, name):
    """Between two fits' medians, matched by gene or cell name."""
    return np.abs(np.log(first[name] / second[name])) / log_sd(first, name)


def assert_same_fit(first, second, rtol):
    for group, name in [("genes", "mu"), ("genes", "phi"), ("cells", "capture")]:
        for variable in (name, f"{name}_lower", f"{name}_upper"):
            values = [getattr(each, group)[variable].values for each in (first, second)]
            np.testing.assert_allclose(*values, rtol=rtol, err_msg=variable)
