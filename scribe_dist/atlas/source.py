"""Open what the user passed as an atlas: its matrix, its names and what it says of itself."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import zarr
from scipy import sparse

from scribe_dist.atlas.checks import RAW_COUNTS, REWRITE, EntryError
from scribe_dist.atlas.held import HeldMatrix
from scribe_dist.atlas.parts import Matrix
from scribe_dist.atlas.stored import StoredCsr, StoredDense
from scribe_dist.errors import InputError, check_choice

Source = str | os.PathLike[str] | anndata.AnnData

TOTALS_COLUMNS = ("total_counts", "n_counts", "nCount_RNA")
ORGANISM_FIELDS = ("organism_ontology_term_id", "organism")
OBS_COLUMNS = (*TOTALS_COLUMNS, *ORGANISM_FIELDS, "suspension_type")
MAX_GENES = 1_000_000


@dataclass(frozen=True)
class Atlas:
    path: str | None
    """The store's absolute path, or None for an `AnnData` in memory."""
    layer: str
    other_layers: list[str]
    matrix: Matrix
    obs: pd.DataFrame
    """The cells' names, with those of `OBS_COLUMNS` that the file has."""
    var: pd.DataFrame
    uns: Mapping[str, Any]

    def __post_init__(self) -> None:
        n_cells, n_genes = self.matrix.shape
        if not n_cells or not n_genes:
            raise InputError(f"{self.place} is empty: {n_cells} cells by {n_genes} genes.")
        if n_genes > MAX_GENES:
            raise InputError(
                f"{self.place} has {n_genes:,} genes, above the limit of {MAX_GENES:,}. "
                "Cells must be the rows: transpose it if they are not."
            )
        if (len(self.obs), len(self.var)) != (n_cells, n_genes):
            raise InputError(
                f"{self.place} is {n_cells} by {n_genes}, but there are {len(self.obs)} cell names "
                f"and {len(self.var)} gene names. {REWRITE}"
            )

    @property
    def place(self) -> str:
        return f"{self.layer} in {self.path or 'the AnnData'}"

    @property
    def declared_organisms(self) -> list[str]:
        for field in ORGANISM_FIELDS:
            if field in self.obs and len(names := self.obs[field].dropna().unique()):
                return sorted(map(str, names))
            if isinstance(self.uns.get(field), str):
                return [self.uns[field]]
        return []

    @contextmanager
    def naming_entries(self) -> Iterator[None]:
        """Readers know a bad entry's position; give it its cell's and gene's names."""
        try:
            yield
        except EntryError as error:
            cell, gene, fault, mend = error.args
            where = f"cell {self.obs.index[cell]!r} (row {cell})"
            if gene is not None:
                where += f", gene {self.var.index[gene]!r} (column {gene})"
            if mend == RAW_COUNTS and self.other_layers:
                mend += f" If they are in {' or '.join(self.other_layers)}, name that as `layer`."
            raise InputError(f"In {self.place}, at {where}: {fault}. {mend}") from None


def open_atlas(source: Source, layer: str | None = None) -> Atlas:
    if isinstance(source, anndata.AnnData):
        return _from_memory(source, layer)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Pass the path of an AnnData Zarr store or an AnnData, not a {type(source).__name__}."
        )
    return _from_store(Path(source).expanduser().resolve(), layer)


def _find_layer(layer: str | None, keys: list[str], name: str) -> tuple[str, list[str]]:
    """The key of the chosen matrix, and what to call the others."""
    if not keys:
        raise InputError(f"{name} holds no matrix: there is no X, no raw/X and no layer.")
    by_name = {key.removeprefix("layers/").removesuffix("/X"): key for key in reversed(keys)}
    wanted = "X" if layer is None else layer
    if wanted not in keys:
        check_choice("layer", wanted, sorted(by_name))
        wanted = by_name[wanted]
    return wanted, [repr(name) for name, key in by_name.items() if key != wanted]


def _from_memory(adata: anndata.AnnData, layer: str | None) -> Atlas:
    matrices = {"X": adata.X, "raw/X": None if adata.raw is None else adata.raw.X}
    matrices |= {f"layers/{name}": adata.layers[name] for name in adata.layers if name is not None}
    present = [key for key, matrix in matrices.items() if matrix is not None]
    key, others = _find_layer(layer, present, "The AnnData")
    if not (isinstance(matrices[key], np.ndarray) or sparse.issparse(matrices[key])):
        raise InputError(
            f"{key} of the AnnData is not in memory. Pass the path of its Zarr store, or "
            "adata.to_memory()."
        )
    matrix = HeldMatrix(matrices[key], f"{key} in the AnnData")
    obs = adata.obs[[column for column in OBS_COLUMNS if column in adata.obs]]
    var = adata.raw.var if adata.raw and key == "raw/X" else adata.var
    return Atlas(None, key, others, matrix, obs, var, adata.uns)


def _from_store(path: Path, layer: str | None) -> Atlas:
    root = _open_root(path)
    keys = [key for key in ("X", "raw/X") if key in root]
    keys += [f"layers/{name}" for name in sorted(root.get("layers", ()))]
    key, others = _find_layer(layer, keys, str(path))
    matrix = _open_matrix(root, str(path), key)
    try:
        obs = _read_frame(root["obs"], OBS_COLUMNS)
        var = _read_frame(root["raw/var" if key == "raw/X" else "var"])
        fields = [field for field in ORGANISM_FIELDS if f"uns/{field}" in root]
        uns = {field: anndata.io.read_elem(root[f"uns/{field}"]) for field in fields}
    except (KeyError, ValueError, RuntimeError, OSError) as error:
        raise InputError(
            f"Cannot read obs and var of {path} ({error!r}). Copy the store again, or write it "
            "anew with a current anndata."
        ) from error
    return Atlas(str(path), key, others, matrix, obs, var, uns)


def _open_root(path: Path) -> Any:
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass the path of an AnnData Zarr store.")
    try:
        # Consolidated metadata can outlive the arrays that it describes.
        return zarr.open_group(path, mode="r", use_consolidated=False)
    except (OSError, ValueError):
        raise InputError(
            f"{path} is not an AnnData Zarr store. Pass the folder that holds X, obs and var; "
            "adata.write_zarr(path) makes one."
        ) from None


def _open_matrix(root: Any, store: str, key: str) -> Matrix:
    element = root[key]
    if isinstance(element, zarr.Array) and element.ndim == 2:
        return StoredDense(store, key)
    encoding = element.attrs.get("encoding-type")
    if encoding != "csr_matrix":
        raise InputError(
            f"{key} in {store} is stored as {encoding}, and only CSR and dense matrices can be "
            "streamed. Convert it with .tocsr() and write the store again."
        )
    n_cells, n_genes = element.attrs["shape"]
    return StoredCsr(store, key, (n_cells, n_genes))


def _read_frame(element: Any, wanted: tuple[str, ...] | None = None) -> pd.DataFrame:
    """Read a table's index and the wanted columns; a million cells' others are slow to read."""
    if isinstance(element, zarr.Array):  # before anndata 0.7 a table was one structured array
        table = pd.DataFrame(element[:])
        return table.set_index(table.columns[0]).rename(index=_text).rename_axis(None)
    if wanted is None or element.attrs.get("encoding-version") != "0.2.0":
        return anndata.io.read_elem(element)
    index = pd.Index(anndata.io.read_elem(element[element.attrs["_index"]]))
    columns = {name: anndata.io.read_elem(element[name]) for name in wanted if name in element}
    return pd.DataFrame(columns, index=index)


def _text(name: object) -> str:
    return name.decode() if isinstance(name, bytes) else str(name)
