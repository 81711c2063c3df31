"""Copy a result's variables into an AnnData, matched by name."""

from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from scribe_dist.errors import InputError

if TYPE_CHECKING:
    from anndata import AnnData


def annotate(adata: "AnnData", genes: xr.Dataset, cells: xr.Dataset, prefix: str) -> None:
    cells = _own_file(cells, adata.obs_names)
    var = _aligned(genes.to_dataframe(), adata.var_names, "gene")
    obs = _aligned(cells.to_dataframe(), adata.obs_names, "cell")
    if var is None and obs is None:
        raise InputError(
            "The AnnData shares no gene or cell name with the result: its genes begin with "
            f"{list(adata.var_names[:2])}, and the result's with {list(genes.gene.values[:2])}."
        )
    for axis, data, frame in [("var", genes, var), ("obs", cells, obs)]:
        for name, column in {} if frame is None else frame.items():
            if data[name].dtype == bool and column.dtype == object:  # flags with gaps
                column = column.astype("boolean")
            elif data[name].dtype == object:
                column = column.astype(object).astype("category")
            getattr(adata, axis)[f"{prefix}{name}"] = column.values


def _own_file(cells: xr.Dataset, names: pd.Index) -> xr.Dataset:
    """Barcodes repeat between files. If just one file has all of these, they are its cells."""
    if "file" not in cells:
        return cells
    is_named_n = pd.Series(cells.indexes["cell"].isin(names))
    n_named_f = is_named_n.groupby(cells["file"].values).sum()
    owners = n_named_f.index[n_named_f == len(names)]
    return cells.isel(cell=cells["file"].values == owners[0]) if len(owners) == 1 else cells


def _aligned(frame: pd.DataFrame, names: pd.Index, what: str) -> pd.DataFrame | None:
    if len(frame) == len(names) and (frame.index.to_numpy() == names.to_numpy()).all():
        return frame
    frame = frame[frame.index.isin(names)]
    if frame.index.has_duplicates:
        raise InputError(
            f"The {what} name {frame.index[frame.index.duplicated()][0]!r} is repeated, so it can "
            f"be matched only to an AnnData with the same {what}s in the same order. Annotate "
            "that one, or make the names unique before the fit."
        )
    return frame.reindex(names) if len(frame) else None
