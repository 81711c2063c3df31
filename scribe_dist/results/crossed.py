"""A variable over groups, datasets and genes, which holds only the pairs that occur."""

import numpy as np
import xarray as xr
import zarr
from xarray.backends import BackendArray
from xarray.core import indexing

DIMS = "group", "dataset", "gene"
DENSE_ENTRIES = 2**22


def crossed(rows_sg: np.ndarray, occurs_kd: np.ndarray, attrs: dict) -> xr.Variable:
    """The rows are in the order of the pairs. Unless that is cheap, the NaNs are made on use."""
    variable = xr.Variable(DIMS, indexing.LazilyIndexedArray(_Rows(rows_sg, occurs_kd)), attrs)
    return variable.load() if variable.size <= max(DENSE_ENTRIES, 2 * rows_sg.size) else variable


def write(group: zarr.Group, name: str, variable: xr.Variable, occurs_kd: np.ndarray) -> None:
    """A chunk for each pair that occurs. Zarr reads the others as NaN."""
    array = group.create_array(
        name,
        shape=variable.shape,
        chunks=(1, 1, variable.shape[2]),
        dtype=variable.dtype,
        fill_value=np.nan,
        dimension_names=DIMS,
        attributes=variable.attrs,
        config={"write_empty_chunks": True},
    )
    for k, occurs_d in enumerate(occurs_kd):
        array.oindex[k, occurs_d] = variable[k, occurs_d].values


def read(array: zarr.Array, occurs_kd: np.ndarray) -> xr.Variable:
    rows = [np.asarray(array.oindex[k, occurs_d]) for k, occurs_d in enumerate(occurs_kd)]
    return crossed(np.concatenate(rows), occurs_kd, dict(array.attrs))


class _Rows(BackendArray):
    def __init__(self, rows_sg: np.ndarray, occurs_kd: np.ndarray) -> None:
        self._rows_sg = rows_sg
        self._row_kd = np.where(occurs_kd, occurs_kd.cumsum().reshape(occurs_kd.shape) - 1, -1)
        self.shape, self.dtype = (*occurs_kd.shape, rows_sg.shape[1]), rows_sg.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._outer
        )

    def _outer(self, key: tuple) -> np.ndarray:
        rows, genes = self._row_kd[key[0]][..., key[1]], np.arange(self.shape[2])[key[2]]
        values = self._rows_sg[np.ix_(np.ravel(rows), np.ravel(genes))]
        values[np.ravel(rows) < 0] = np.nan
        return values.reshape(np.shape(rows) + np.shape(genes))
