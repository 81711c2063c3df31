"""A result on disk: a Zarr v3 store with one group per Dataset, and JSON attributes."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.storage import LocalStore

from scribe_dist.destination import KIND, check_destination, staged
from scribe_dist.errors import InputError
from scribe_dist.results import crossed
from scribe_dist.results.streaming import Piece, in_pieces, stream
from scribe_dist.results.variables import in_order

FORMAT_VERSION = 1
CHUNK = 2**20
HOME = "scribe_dist_home"
LOADED_BYTES = 2**25
"""A table over cells that is larger stays on disk until it is used."""


def write(
    out: str | os.PathLike[str],
    kind: str,
    groups: dict[str, xr.Dataset],
    attrs: dict[str, Any],
    overwrite: bool,
    pieces: Iterable[Piece] = (),
) -> None:
    """`pieces` are further variables of the cells."""
    cells = groups["cells"]
    tables = cells[_tables(cells)]
    genes = groups["genes"]
    by_pair = [name for name, each in genes.items() if each.dims == crossed.DIMS]
    groups = groups | {
        "cells": cells.drop_vars(tables.data_vars),
        "genes": genes.drop_vars(by_pair),
    }
    path = check_destination(out, overwrite, [file["source"] for file in attrs["files"]])
    root = xr.Dataset(attrs={**attrs, KIND: kind, "format_version": FORMAT_VERSION})
    encoding = {
        f"/{group}": {
            name: {"chunks": _chunks(variable.shape)} for name, variable in data.variables.items()
        }
        for group, data in groups.items()
    }
    with staged(path, overwrite) as draft:
        pieces = iter(pieces)
        pieces = chain(list(islice(pieces, 1)), pieces)  # the workers go on while names are written
        tree = xr.DataTree.from_dict({"/": root, **groups})
        # Every chunk is written, so that `read` can tell a lost one from one of fill values.
        tree.to_zarr(
            draft, zarr_format=3, consolidated=False, encoding=encoding, write_empty_chunks=True
        )
        for name in by_pair:
            group = zarr.open_group(draft, path="genes", mode="r+")
            crossed.write(
                group, str(name), genes[name].variable, groups["datasets"]["n_cells"].values > 0
            )
        group = zarr.open_group(draft, path="cells", mode="r+")
        stream(group, cells.sizes["cell"], chain(in_pieces(tables), pieces))


def read(
    path: str | os.PathLike[str], kinds: Collection[str]
) -> tuple[str, dict[str, xr.Dataset], dict[str, Any]]:
    store = Path(path).expanduser()
    try:
        root = zarr.open_group(store, mode="r")
    except (OSError, ValueError):
        raise InputError(f"There is no saved result at {store}.") from None
    attrs: dict[str, Any] = dict(root.attrs)
    kind, version = attrs.pop(KIND, None), attrs.pop("format_version", 0)
    if version > FORMAT_VERSION:
        raise InputError(f"{store} has format version {version}. Upgrade scribe-dist to open it.")
    if kind not in kinds:
        raise InputError(f"{store} is not a saved result. To fit counts, pass them to fit_zarr.")
    arrays = {name: each for name, each in root.members(None) if isinstance(each, zarr.Array)}
    by_pair = [
        a for a in arrays.values() if getattr(a.metadata, "dimension_names", ()) == crossed.DIMS
    ]
    without = [array.basename for array in by_pair]
    occurs_kd = np.asarray(arrays["datasets/n_cells"]) > 0 if by_pair else np.zeros(0)
    for name, array in arrays.items():
        if array.nchunks_initialized < (
            occurs_kd.sum() if array.basename in without else array.nchunks
        ):
            raise InputError(f"Chunks of {name} in {store} are missing. Copy the result again.")
    groups = {name: read_group(store, name, without) for name in root.group_keys()}
    variables = {array.basename: crossed.read(array, occurs_kd) for array in by_pair}
    return kind, groups | {"genes": in_order(groups["genes"].assign(variables))}, attrs


def read_group(path: str | os.PathLike[str], name: str, without: Iterable[Any] = ()) -> xr.Dataset:
    store: Any = _SameStore(Path(path).expanduser())
    settings: dict[str, Any] = {"consolidated": False, "decode_timedelta": False, "cache": False}
    with xr.open_dataset(
        store, engine="zarr", group=name, drop_variables=without, **settings
    ) as data:
        found = _in_memory(data)
    for table in _tables(found):
        found[table].encoding[HOME] = store.root
    return found


def has_tables_in(cells: xr.Dataset, path: str | os.PathLike[str]) -> bool:
    home = Path(path).expanduser().resolve()
    return any(each.encoding.get(HOME) == home for each in cells.data_vars.values())


class _SameStore(LocalStore):
    """Reads that come late must not meet another result at this path, or take no chunk for NaN."""

    def __init__(self, root: Path, *, read_only: bool = True) -> None:
        super().__init__(root.resolve(), read_only=read_only)
        self._identity = self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = (self.root / "zarr.json").stat()
            return status.st_ino, status.st_mtime_ns
        return None

    async def get(self, *args: Any, **settings: Any) -> Any:
        if self._stamp() != self._identity:
            raise InputError(
                f"{self.root} was moved or replaced, and this result's tables over cells were "
                "still in it. Open it again with scribe_dist.load."
            )
        return await super().get(*args, **settings)


def _tables(data: xr.Dataset) -> list[Any]:
    return [name for name, each in data.items() if "cell" in each.dims and each.ndim > 1]


def _chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Whole rows, as many as fit."""
    row = int(np.prod(shape[1:]))
    return shape and (min(shape[0], max(CHUNK // row, 1)), *shape[1:])


def _in_memory(data: xr.Dataset) -> xr.Dataset:
    """Text as Python strings, as a fresh result has it."""
    large = [name for name in _tables(data) if data[name].nbytes > LOADED_BYTES]
    data = data.drop_vars(large).load().assign(data[large]).drop_encoding()
    text = {
        name: var.astype(object) for name, var in data.variables.items() if var.dtype.kind == "T"
    }
    return in_order(data.assign(text))
