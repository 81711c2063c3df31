"""Copy a result's variables into an AnnData, matched by name."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.errors import InputError

if TYPE_CHECKING:
    from anndata import AnnData

TABLES = "rate", "intensity", "proportion"
"""Their intervals would treble the memory, and stay in the result."""


def annotate(adata: "AnnData", genes: xr.Dataset, cells: xr.Dataset, prefix: str) -> None:
    cells = _own_file(cells, adata.obs_names)
    var, obs = _places(genes, "gene", adata.var_names), _places(cells, "cell", adata.obs_names)
    for alias in ("gene_id", "symbol"):
        if var is None and alias in genes:
            is_unique_g = ~pd.Index(genes[alias].values).duplicated(keep=False)
            by_alias = genes.assign_coords(gene=genes[alias].values).isel(gene=is_unique_g)
            if (var := _places(by_alias, "gene", adata.var_names)) is not None:
                genes = by_alias
    if var is None and obs is None:
        raise InputError(
            "The AnnData shares no gene or cell name with the result: its genes begin with "
            f"{list(adata.var_names[:2])}, and the result's with {list(genes.gene.values[:2])}."
        )
    for axis, dim, data, places in [("var", "gene", genes, var), ("obs", "cell", cells, obs)]:
        if places is None:
            continue
        for name, variable in data.items():
            if variable.ndim == 1:
                getattr(adata, axis)[f"{prefix}{name}"] = _column(variable.values, places)
            elif {"group", "dataset"} & set(variable.dims) and not str(name).startswith(
                "multiplier"
            ):
                frame = _by_label(variable).reindex(places)
                adata.varm[f"{prefix}{name}"] = frame.set_axis(adata.var_names)
            elif name in TABLES:
                values = variable.transpose(dim, ...).values
                taken = pd.api.extensions.take(values, places, allow_fill=True)
                getattr(adata, f"{axis}m")[f"{prefix}{name}"] = taken
    if obs is not None and "proportion" in cells:
        is_fitted_n = (obs >= 0) & (cells["excluded"].values[obs] == "")
        if not is_fitted_n.all():
            warnings.warn(
                f"{(~is_fitted_n).sum():,} cells have no programs, and their rows in obsm are NaN. "
                f'Before a neighbour search, keep adata[adata.obs["{prefix}excluded"] == ""].',
                stacklevel=3,
            )


def _by_label(variable: xr.DataArray) -> pd.DataFrame:
    """A column for each group, dataset or pair that occurs, under a name that anndata can write."""
    labels = [variable[dim].values for dim in variable.dims[:-1]]
    columns = {}
    for place in np.ndindex(variable.shape[:-2]):
        for last, values in enumerate(variable.variable[place].values):
            if not np.isnan(values).all():
                name = "|".join(each[i] for each, i in zip(labels, (*place, last), strict=True))
                name = name.replace("/", "_")
                while name in columns or name in ("_index", ".", ".."):
                    name += "_"
                columns[name] = values.copy()
    return pd.DataFrame(columns, columns=pd.Index(list(columns), object))


def _column(values: np.ndarray, places: np.ndarray) -> Any:
    column = pd.api.extensions.take(values, places, allow_fill=True)
    if values.dtype == bool and column.dtype == object:  # flags with gaps
        return pd.array(column, "boolean")
    return pd.Categorical(pd.Index(column, object)) if values.dtype == object else column


def _own_file(cells: xr.Dataset, names: pd.Index) -> xr.Dataset:
    """Barcodes repeat between files. If just one file has all of these, they are its cells."""
    if "file" not in cells:
        return cells
    is_named_n = pd.Series(cells.indexes["cell"].isin(names))
    n_named_f = is_named_n.groupby(cells["file"].values).sum()
    owners = n_named_f.index[n_named_f == len(names)]
    return cells.isel(cell=cells["file"].values == owners[0]) if len(owners) == 1 else cells


def _places(data: xr.Dataset, what: str, names: pd.Index) -> np.ndarray | None:
    """Where each name is in the result, or -1."""
    own = data.indexes[what]
    if len(own) == len(names) and (own.to_numpy() == names.to_numpy()).all():
        return np.arange(len(names))
    shared = np.flatnonzero(own.isin(names))
    if own[shared].has_duplicates:
        raise InputError(
            f"The {what} name {own[shared][own[shared].duplicated()][0]!r} is repeated, so it can "
            f"be matched only to an AnnData with the same {what}s in the same order. Annotate "
            "that one, or make the names unique before the fit."
        )
    return np.append(shared, -1)[own[shared].get_indexer(names)] if len(shared) else None
