"""The cells' variables arrive in pieces, and go to memory or straight to a store."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
import zarr

CHUNK_ENTRIES = 2**18


class Piece(NamedTuple):
    rows: np.ndarray
    """Among all the cells. Those that no piece has are NaN."""
    variables: dict[str, xr.Variable]

    @property
    def where(self) -> np.ndarray | slice:
        """A slice where it can be, which is much faster to write to."""
        is_run = (np.diff(self.rows) == 1).all()
        return slice(self.rows[0], self.rows[-1] + 1) if is_run else self.rows


def collected(cells: xr.Dataset, pieces: Iterable[Piece]) -> xr.Dataset:
    whole: dict[str, xr.Variable] = {}
    for piece in pieces:
        where = piece.where
        for name, part in piece.variables.items():
            if name not in whole:
                blank = np.full((cells.sizes["cell"], *part.shape[1:]), np.nan, part.dtype)
                whole[name] = xr.Variable(part.dims, blank, part.attrs)
            whole[name].data[where] = part.data
    return cells.assign(whole)


def in_pieces(cells: xr.Dataset) -> Iterator[Piece]:
    """Variables that may be on disk, and too large to read at once."""
    for name, variable in cells.data_vars.items():
        step = 16 * _chunk_rows(variable.shape)
        for first in range(0, len(variable), step):
            part = variable.variable[first : first + step].compute()
            yield Piece(first + np.arange(len(part)), {str(name): part})


def stream(group: zarr.Group, n_cells: int, pieces: Iterable[Piece]) -> None:
    """Uncompressed: these floats would shrink by a tenth, for more time than writing them takes."""
    arrays: dict[str, zarr.Array] = {}
    is_written: dict[str, np.ndarray] = {}
    for piece in pieces:
        where = piece.where
        for name, part in piece.variables.items():
            step = _chunk_rows(shape := (n_cells, *part.shape[1:]))
            if name not in arrays:
                is_written[name] = np.zeros(-(-n_cells // step), bool)
                arrays[name] = group.create_array(
                    name,
                    shape=shape,
                    chunks=(step, *shape[1:]),
                    dtype=part.dtype,
                    fill_value=np.nan,
                    compressors=None,
                    dimension_names=list(map(str, part.dims)),
                    attributes=part.attrs,
                    config={"write_empty_chunks": True},
                )
            arrays[name].oindex[where] = part.data
            is_written[name][piece.rows // step] = True
    for name, array in arrays.items():
        for chunk in np.flatnonzero(~is_written[name]).tolist():
            array.blocks[chunk] = np.nan


def _chunk_rows(shape: tuple[int, ...]) -> int:
    return min(shape[0], CHUNK_ENTRIES // max(int(np.prod(shape[1:])), 8))
