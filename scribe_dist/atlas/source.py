"""Open what the user passed as one atlas: its files, one after another, over all their genes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from glob import has_magic
from itertools import pairwise
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd

from scribe_dist.atlas.alignment import align
from scribe_dist.atlas.checks import EntryError, NoCellsError
from scribe_dist.atlas.files import File, open_file
from scribe_dist.atlas.formats.contract import Wanted
from scribe_dist.atlas.storage.places import LocalPlace, Place, RemotePlace, places_at
from scribe_dist.errors import InputError

OneSource = str | os.PathLike[str] | anndata.AnnData
Source = OneSource | Sequence[OneSource]
OPEN_AT_ONCE = 8


@dataclass(frozen=True)
class Atlas:
    files: list[File]
    var: pd.DataFrame
    """The genes, with `not_mrna` and, if known, `gene_id`, `symbol` and `highly_variable`."""
    genes_of_file: list[np.ndarray]
    is_collection: bool
    """Whether it was given as a list or a glob, even one of a single file."""
    notes: list[str]

    @cached_property
    def rows(self) -> list[slice]:
        """Those of each file."""
        bounds = np.cumsum([0, *(file.matrix.shape[0] for file in self.files)]).tolist()
        return [slice(*pair) for pair in pairwise(bounds)]

    @property
    def n_cells(self) -> int:
        return self.rows[-1].stop

    @property
    def file_n(self) -> np.ndarray:
        sizes = [rows.stop - rows.start for rows in self.rows]
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

    @cached_property
    def cell_names(self) -> pd.Index:
        return pd.Index(np.concatenate([file.labels.obs.index for file in self.files]), object)

    @cached_property
    def order(self) -> np.ndarray | slice:
        """The rows as the user has them. A view may have them in another order than its file."""
        if all(file.labels.order is None for file in self.files):
            return slice(None)
        order = np.arange(self.n_cells)
        for file, rows in zip(self.files, self.rows, strict=True):
            if file.labels.order is not None:
                order[rows] = rows.start + file.labels.order
        return order

    @property
    def name(self) -> str:
        return self.files[0].place if len(self.files) == 1 else f"these {len(self.files)} files"

    def column(self, name: str) -> pd.Series | None:
        """Of obs, and missing in the files that lack it; None if all do."""
        tables = [file.labels.obs for file in self.files]
        if not any(name in obs for obs in tables):
            return None
        pieces = [obs[name] if name in obs else pd.Series(np.nan, obs.index) for obs in tables]
        if len(pieces) == 1:
            return pieces[0]
        return pd.Series(
            np.concatenate([piece.to_numpy(object) for piece in pieces])
        ).infer_objects()

    @contextmanager
    def naming_entries(self) -> Iterator[None]:
        """Readers know a bad entry's position; give it its cell's and gene's names."""
        try:
            yield
        except EntryError as error:
            raise self.files[error.file].named(error) from None


def open_atlas(
    source: Source, layer: str | None, wanted: Wanted, storage_options: Mapping[str, Any]
) -> Atlas:
    is_list = isinstance(source, list | tuple | Iterator | pd.Series | pd.Index)
    is_list |= isinstance(source, np.ndarray) and source.ndim == 1
    given: list[Any] = list(source) if is_list else [source]  # type: ignore[arg-type]
    sources = [found for each in given for found in _expand(each, storage_options)]
    is_remote = any(isinstance(each, RemotePlace) for each in sources)
    _refuse_repeats(sources)
    if storage_options and not is_remote:
        raise InputError("storage_options are for URLs, and every source is local.")

    def opened(number: int) -> File | NoCellsError:
        name = f"AnnData {number + 1}" if is_list else "the AnnData"
        try:
            return open_file(sources[number], name, layer, wanted)
        except NoCellsError as error:
            return error

    with ThreadPoolExecutor(OPEN_AT_ONCE) as pool:
        results = list((pool.map if is_remote else map)(opened, range(len(sources))))
    files = [each for each in results if isinstance(each, File)]
    notes = [str(each) for each in results if isinstance(each, NoCellsError)]
    if not files:
        raise InputError(notes[0] if notes else "The list of sources is empty.")
    notes += dict.fromkeys(file.labels.note for file in files if file.labels.note)
    return Atlas(files, *align(files), is_list or _is_glob(given[0]), notes)


def _refuse_repeats(sources: list[Place | anndata.AnnData]) -> None:
    seen = set()
    for each in sources:
        identity: object = id(each) if isinstance(each, anndata.AnnData) else each
        if isinstance(each, LocalPlace):
            identity = Path(each.name).resolve()
        if identity in seen:
            name = getattr(each, "name", "An AnnData")
            raise InputError(f"{name} is among the sources twice, and its cells would count twice.")
        seen.add(identity)


def _expand(source: Any, storage_options: Mapping[str, Any]) -> Sequence[Place | anndata.AnnData]:
    if isinstance(source, anndata.AnnData):
        return [source]
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"Pass a path, a URL or an AnnData, or a list of them, not a {type(source).__name__}."
        )
    return places_at(source, storage_options)


def _is_glob(source: Any) -> bool:
    text = "" if isinstance(source, anndata.AnnData) else os.fspath(source)
    return (
        has_magic(text)
        and not text.startswith(("http:", "https:"))
        and not Path(text).expanduser().exists()
    )
