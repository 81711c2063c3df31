"""Zarr and HDF5 hierarchies behind one face, and AnnData's elements in them, of any age.

anndata's own readers take a whole table at once, fail on categoricals from R, and on Python 3.11
do not know the newest layout.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import h5py
import numpy as np
import pandas as pd
import zarr
from zarr.core.sync import sync

from scribe_dist.atlas.checks import REWRITE
from scribe_dist.atlas.layouts.compressed import StoredCsc, StoredCsr
from scribe_dist.atlas.layouts.contract import Matrix
from scribe_dist.atlas.layouts.dense import stored_dense
from scribe_dist.atlas.storage.arrays import Array
from scribe_dist.atlas.storage.hdf5_arrays import hdf5_array
from scribe_dist.atlas.storage.places import Place
from scribe_dist.atlas.storage.zarr_arrays import ZarrArray
from scribe_dist.atlas.storage.zips import Archive, place_of
from scribe_dist.errors import InputError

SPARSE: dict[str, Any] = {"csr": StoredCsr, "csc": StoredCsc}


class Tree(NamedTuple):
    root: Any
    home: Any
    """The `Place` or `Archive` from which its arrays can be opened again."""

    @property
    def place(self) -> Place:
        return place_of(self.home)

    def array(self, node: Any) -> Array:
        return (hdf5_array if isinstance(node, h5py.Dataset) else ZarrArray.of)(node, self.home)

    def vectors(self, group: Any, place: str) -> list[Array]:
        """Those of a sparse matrix."""
        nodes = {name: group.get(name) for name in ("data", "indices", "indptr")}
        for name, node in nodes.items():
            if not is_array(node) or node.ndim != 1:
                raise InputError(f"{place} has no {group.name[1:]}/{name}. {REWRITE}")
        return [self.array(node) for node in nodes.values()]

    def matrix(self, node: Any, place: str) -> Matrix:
        if is_array(node):
            return stored_dense(self.array(node), place)
        n_cells, n_genes = map(
            int, node.attrs["h5sparse_shape" if "h5sparse_shape" in node.attrs else "shape"]
        )
        return SPARSE[_sparse_format(node)](self.vectors(node, place), (n_cells, n_genes), place)

    def members(self, group: Any, usual: Collection[str] = ()) -> dict[str, Any]:
        """A group's members by name; on a web server, which lists nothing, those of usual names."""
        if group is None or is_array(group):
            return {}
        if (keys := _numbered(group, "dict:keys", "keys", "item")) is None:
            keys = {name: name for name in sorted(self._names(group, usual))}
        return {name: node for name, key in keys.items() if (node := group.get(key)) is not None}

    def member(self, group: Any, name: str) -> Any:
        if group is None or is_array(group):
            return None
        keys = _numbered(group, "dict:keys", "keys", "item") or {}
        return group.get(keys.get(name, name))

    def _names(self, group: Any, usual: Collection[str]) -> Collection[str]:
        if isinstance(group, h5py.Group) or group.metadata.consolidated_metadata:
            return list(group)
        if not (isinstance(self.home, Archive) or self.place.can_list):
            return usual

        async def listed() -> list[str]:
            return [name async for name in group.store.list_dir(group.path)]

        return [name for name in sync(listed()) if name != "zarr.json" and name[:1] not in "."]


def is_array(node: Any) -> bool:
    return isinstance(node, h5py.Dataset | zarr.Array)


def is_matrix(node: Any) -> bool:
    return node is not None and (
        node.ndim == 2 if is_array(node) else _sparse_format(node) in SPARSE
    )


def read_frame(node: Any, wanted: Collection[str] | None, uns: Any = None) -> pd.DataFrame:
    """A table's index, as text, and its wanted columns or all."""
    if is_array(node):  # before anndata 0.7: one structured array, with categories in uns
        records = node[...]
        first, *names = (name for name in records.dtype.names if records[name].ndim == 1)
        index, columns = _text(records[first]), {}
        for name in (name for name in names if wanted is None or name in wanted):
            levels = None if uns is None else uns.get(f"{name}_categories")
            codes = records[name]
            columns[name] = _text(codes) if levels is None else _categorical(codes, levels)
    else:
        index_key, keys = _layout(node)
        index = _column(node, index_key) if index_key else np.arange(node.attrs["df:shape"][0])
        columns = {
            name: values
            for name, key in keys.items()
            if (wanted is None or name in wanted) and (values := _column(node, key)) is not None
        }
    return pd.DataFrame(columns, index=as_names(index))


def column_names(node: Any) -> list[str]:
    return list(node.dtype.names[1:]) if is_array(node) else list(_layout(node)[1])


def read_values(node: Any) -> np.ndarray:
    is_text = isinstance(node, h5py.Dataset) and node.dtype == object and node.ndim
    return _text(np.asarray((node.astype("T") if is_text else node)[...]))


def as_names(values: Any) -> pd.Index:
    names = np.asarray(values, object)
    if pd.api.types.infer_dtype(names, skipna=False) != "string" or isinstance(names[0], np.str_):
        names = np.array(list(map(str, names)), object)
    return pd.Index(names, object)


def _sparse_format(group: Any) -> str:
    return _word(group.attrs.get("encoding-type", group.attrs.get("h5sparse_format", "")))[:3]


def _layout(table: Any) -> tuple[str | None, dict[str, str]]:
    """The keys of a table's index and of its columns."""
    if (keys := _numbered(table, "df:columns", "columns", "column")) is None:
        names = [_word(name) for name in np.ravel(table.attrs.get("column-order", []))]
        return _word(table.attrs["_index"]), dict(zip(names, names, strict=True))
    index = table.attrs.get("df:index")
    index_key = None if index is None else f"column_{index}"
    return index_key, {name: key for name, key in keys.items() if key != index_key}


def _numbered(group: Any, attribute: str, array: str, prefix: str) -> dict[str, str] | None:
    """From anndata 0.14 on, members may be stored by number, with their names apart."""
    encoding = tuple(_word(group.attrs.get(f"encoding-{part}", "")) for part in ("type", "version"))
    if encoding not in [("dataframe", "0.3.0"), ("dict", "0.2.0")]:
        return None
    names = group.attrs[attribute] if attribute in group.attrs else read_values(group[array])
    return {str(name): f"{prefix}_{number}" for number, name in enumerate(names)}


def _column(table: Any, key: str) -> Any:
    """None for a kind of column that says nothing of counts."""
    node = table[key]
    if is_array(node):
        if "categories" in node.attrs:  # anndata 0.7
            return _categorical(node[...], table[f"__categories/{key}"])
        return read_values(node) if node.ndim == 1 else None
    with suppress(KeyError):
        if _word(node.attrs["encoding-type"]) == "categorical":
            return _categorical(node["codes"][...], node["categories"])
        return _nullable(node)
    return None


def _nullable(node: Any) -> np.ndarray:
    if is_array(node):
        return np.ravel(read_values(node))
    values, missing = read_values(node["values"]), node["mask"][...].astype(bool)
    if not missing.any():
        return values
    return np.where(
        missing, np.nan, values if values.dtype.kind in "iuf" else values.astype(object)
    )


def _categorical(codes: np.ndarray, levels: Any) -> pd.Categorical:
    return pd.Categorical.from_codes(np.maximum(codes.astype(np.int32), -1), _nullable(levels))


def _text(values: np.ndarray) -> np.ndarray:
    """Python strings for any kind of text, and native numbers."""
    if values.dtype.kind in "biuf":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    values = (values.astype("T") if values.dtype.kind == "S" else values).astype(object, copy=False)
    if values.size and isinstance(values.flat[0], bytes):
        return np.vectorize(_word, [object])(values)
    return values


def _word(value: Any) -> str:
    value = (
        np.ravel(value)[0] if isinstance(value, np.ndarray | list) else value
    )  # R has no scalars
    return value.decode() if isinstance(value, bytes) else str(value)
