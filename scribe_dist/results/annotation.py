"""Copy a result's variables into an AnnData, matched by name."""

from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from scribe_dist.errors import InputError

if TYPE_CHECKING:
    from anndata import AnnData


def annotate(adata: "AnnData", genes: xr.Dataset, cells: xr.Dataset, prefix: str) -> None:
    var = _aligned(genes.to_dataframe(), adata.var_names, "gene")
    obs = _aligned(cells.to_dataframe(), adata.obs_names, "cell")
    if var is None and obs is None:
        raise InputError(
            "The AnnData shares no gene or cell name with the result: its genes begin with "
            f"{list(adata.var_names[:2])}, and the result's with {list(genes.gene.values[:2])}."
        )
    for axis, frame in [("var", var), ("obs", obs)]:
        for name, column in {} if frame is None else frame.items():
            if name == "excluded":
                column = column.astype("category")
            elif column.dtype == object:  # flags with gaps, which anndata cannot write as objects
                column = column.astype("boolean")
            getattr(adata, axis)[f"{prefix}{name}"] = column.values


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
