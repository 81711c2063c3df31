"""Arrays in a Zarr store, decoded by zarrs where it can reach them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import zarr
from zarr.buffer.cpu import NDBuffer
from zarr.core.sync import sync
from zarr.storage import LocalStore
from zarrs import ZarrsCodecPipeline

from scribe_dist.atlas.storage.places import Place, reading
from scribe_dist.atlas.storage.zips import Archive, place_of
from scribe_dist.atlas.storage.zstd_chunks import inflate, is_plain_zstd


@dataclass(frozen=True)
class ZarrArray:
    home: Place | Archive
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...]
    fill: float

    @classmethod
    def of(cls, array: zarr.Array, home: Place | Archive) -> Self:
        fill = array.fill_value or 0
        return cls(home, array.path, array.shape, np.dtype(array.dtype), array.chunks, fill)

    @property
    def name(self) -> str:
        return f"{self._place.name}/{self.key.removeprefix(getattr(self.home, 'key', '') + '/')}"

    def within(self, start: int, stop: int) -> Self:
        return replace(self)  # not opened, so that a worker that cannot see the store finds out

    def decode(self, *selection: slice, out: np.ndarray | None = None) -> np.ndarray:
        array, rest = self._opened, out
        if out is not None and self._folder:
            done = inflate(array, self._folder, selection[0].start, out)
            if done == len(out):
                return out
            selection, rest = (slice(selection[0].start + done, selection[0].stop),), out[done:]
        where = ", ".join(f"{axis.start}:{axis.stop}" for axis in selection)
        with reading(self._place, f"decode {self.name}[{where}]"):
            buffer = None if rest is None else NDBuffer.from_numpy_array(rest)
            decoded = array.get_basic_selection(selection, out=buffer)
        return np.asarray(decoded) if out is None else out

    def absent_chunk(self, entry: int) -> str | None:
        array = self._opened
        key = array.metadata.encode_chunk_key((entry // (array.shards or array.chunks)[0],))
        with reading(self._place):
            return None if sync((array.store_path / key).exists()) else key

    @property
    def _place(self) -> Place:
        return place_of(self.home)

    @cached_property
    def _folder(self) -> Path | None:
        """Of its chunks, if they can be inflated directly."""
        store = self._opened.store
        if isinstance(store, LocalStore) and is_plain_zstd(self._opened):
            return store.root / self.key
        return None

    @cached_property
    def _opened(self) -> zarr.Array:
        with reading(self._place, f"open {self.name}"):
            array = zarr.open_array(self.home.zarr_root()[0], path=self.key, mode="r")
        # Elsewhere zarr's own pipeline serves: it overlaps its requests.
        if isinstance(array.store, LocalStore) and self.dtype.isnative:
            pipeline = ZarrsCodecPipeline.from_array_metadata_and_store(array.metadata, array.store)
            # Not through zarr's configuration, which other threads share.
            object.__setattr__(array.async_array, "codec_pipeline", pipeline)
        return array
