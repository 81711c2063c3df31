"""A result on disk: a Zarr v3 store with one group per Dataset, and JSON attributes."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import xarray as xr
import zarr

from scribe_dist.destination import KIND, check_destination, staged
from scribe_dist.errors import InputError
from scribe_dist.results.variables import in_order

FORMAT_VERSION = 1
CHUNK = 2**20


def write(
    out: str | os.PathLike[str],
    kind: str,
    groups: dict[str, xr.Dataset],
    attrs: dict[str, Any],
    overwrite: bool,
) -> None:
    path = check_destination(out, overwrite, [file["source"] for file in attrs["files"]])
    root = xr.Dataset(attrs={**attrs, KIND: kind, "format_version": FORMAT_VERSION})
    encoding = {
        f"/{group}": {
            name: {"chunks": tuple(min(size, CHUNK) for size in variable.shape)}
            for name, variable in data.variables.items()
        }
        for group, data in groups.items()
    }
    with staged(path, overwrite) as draft:
        tree = xr.DataTree.from_dict({"/": root, **groups})
        # Every chunk is written, so that `read` can tell a lost one from one of fill values.
        tree.to_zarr(
            draft, zarr_format=3, consolidated=False, encoding=encoding, write_empty_chunks=True
        )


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
    for name, member in root.members(max_depth=None):
        if isinstance(member, zarr.Array) and member.nchunks_initialized < member.nchunks:
            raise InputError(f"Chunks of {name} in {store} are missing. Copy the result again.")
    with xr.open_datatree(store, engine="zarr", consolidated=False, decode_timedelta=False) as tree:
        groups = {name: _in_memory(node.to_dataset()) for name, node in tree.children.items()}
    return kind, groups, attrs


def _in_memory(data: xr.Dataset) -> xr.Dataset:
    """Text as Python strings, as a fresh result has it."""
    data = data.load().drop_encoding()
    text = {
        name: var.astype(object) for name, var in data.variables.items() if var.dtype.kind == "T"
    }
    return in_order(data.assign(text))
