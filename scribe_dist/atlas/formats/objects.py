"""An AnnData object: in memory, backed by a file, or a view of either."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from scipy import sparse
from zarr.storage import LocalStore

from scribe_dist.atlas.checks import check_shape
from scribe_dist.atlas.formats.contract import (
    CELLXGENE_COLUMN,
    ORGANISM_FIELDS,
    Candidate,
    Labels,
    Wanted,
)
from scribe_dist.atlas.formats.trees import Tree, as_names, is_array
from scribe_dist.atlas.layouts.contract import Matrix
from scribe_dist.atlas.layouts.held import HeldMatrix
from scribe_dist.atlas.layouts.picked import Picked
from scribe_dist.atlas.storage.places import LocalPlace
from scribe_dist.errors import InputError


def object_candidates(adata: Any) -> list[Candidate]:
    """A view is read through its parent, since its own matrices would be copies."""
    whole = adata._adata_ref if adata.is_view else adata
    check_shape(adata.shape, "The AnnData")
    rows, columns = np.arange(whole.n_obs), np.arange(whole.n_vars)
    if adata.is_view:
        rows, columns = rows[adata._oidx].ravel(), columns[adata._vidx].ravel()
    if len(np.unique(rows)) < len(rows) or len(np.unique(columns)) < len(columns):
        raise InputError("The view repeats a cell or a gene, which would be counted twice.")
    matrices = {
        "X": None if whole.isbacked and "X" not in whole.file else whole.X,
        "raw/X": None if whole.raw is None else whole.raw.X,
    }
    matrices |= {f"layers/{name}": whole.layers[name] for name in whole.layers if name is not None}

    def labels(slot: str, wanted: Wanted) -> Labels:
        ascending = np.argsort(rows)
        obs = adata.obs[[name for name in wanted.obs if name in adata.obs]].iloc[ascending]
        var = whole.raw.var if whole.raw is not None and slot == "raw/X" else adata.var
        declared = (adata.uns.get(field) for field in ORGANISM_FIELDS)
        varm = adata.varm.get(wanted.varm) if wanted.varm else None
        return Labels(
            obs.set_axis(as_names(obs.index)),
            list(adata.obs),
            var.set_axis(as_names(var.index)),
            next((name for name in declared if isinstance(name, str)), None),
            varm if isinstance(varm, pd.DataFrame) else None,
            None if slot == "raw/X" else columns,
            None if (np.diff(rows) > 0).all() else np.argsort(ascending),
            None if slot == "raw/X" else whole.n_vars,
            other_var=whole.var.set_axis(as_names(whole.var_names))
            if var is not whole.var
            else None,
        )

    return [
        Candidate(
            "",
            slot,
            partial(_matrix, matrix, np.sort(rows), f"{slot} in the AnnData"),
            partial(labels, slot),
            is_cellxgene=CELLXGENE_COLUMN in adata.obs,
        )
        for slot, matrix in matrices.items()
        if matrix is not None
    ]


def _matrix(given: Any, rows: np.ndarray, place: str) -> Matrix:
    whole: Matrix
    if isinstance(given, np.ndarray) or sparse.issparse(given):
        whole = HeldMatrix(given, place)
    else:
        node = given if is_array(given) else getattr(given, "group", None)
        whole = Tree(None, _home(node, place)).matrix(node, place)
    return whole if len(rows) == whole.shape[0] else Picked(whole, rows)


def _home(node: Any, place: str) -> LocalPlace:
    if isinstance(node, h5py.HLObject):
        node.file.flush()
        path = Path(node.file.filename)
        if not (
            path.exists() and os.path.samestat(path.stat(), os.fstat(node.file.id.get_vfd_handle()))
        ):
            raise InputError(
                f"{place} is backed by {path}, which is no longer there: it has moved, or the "
                "working folder has changed. Pass the file's full path."
            )
    elif isinstance(getattr(node, "store", None), LocalStore):
        path = node.store.root
    else:
        raise InputError(f"{place} is neither in memory nor in a local file. Pass its path or URL.")
    return LocalPlace.at(path)
