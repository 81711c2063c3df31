"""A zipped Zarr store, wherever it is.

zarr's own ZipStore needs a local path, reads one member at a time, and on Python 3.11 reads a
whole shard to reach one chunk of it.
"""

import asyncio
import functools
import struct
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from scribe_dist.atlas.storage.places import Place
from scribe_dist.errors import InputError

HEADER_BYTES = 30
ROOT_MARKS = ("zarr.json", ".zgroup")


class Archive(NamedTuple):
    place: Place
    fingerprint: int
    """Tells this archive's directory from that of an earlier file at the same place."""

    @classmethod
    def at(cls, place: Place) -> "Archive":
        with place.open() as file:
            file.seek(max(file.seek(0, 2) - 2**16, 0))
            return cls(place, zlib.crc32(file.read()))

    def zarr_root(self) -> tuple[Store, str]:
        """The outermost group, since zipping a folder puts the store inside it."""
        members = _members(self)
        folders = [
            folder
            for folder, _, name in (member.rpartition("/") for member in members)
            if name in ROOT_MARKS
        ]
        root = min(folders, key=len, default=None)
        if root is None or not all(
            f"{folder}/".startswith(root and f"{root}/") for folder in folders
        ):
            raise InputError(f"{self.place.name} does not hold exactly one Zarr store. Unzip it.")
        return _ZipStore(self.place, members), root


def place_of(home: Place | Archive) -> Place:
    return home.place if isinstance(home, Archive) else home


@functools.lru_cache(maxsize=4)
def _members(archive: Archive) -> dict[str, zipfile.ZipInfo]:
    """Of a repeated name the last copy is the valid one."""
    try:
        with archive.place.open() as file, zipfile.ZipFile(file) as zipped:
            return {
                info.filename.removeprefix("./"): info
                for info in zipped.infolist()
                if not info.is_dir() and not info.filename.startswith("__MACOSX")
            }
    except zipfile.BadZipFile as error:
        raise OSError(error) from None


class _ZipStore(Store):
    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, place: Place, members: dict[str, zipfile.ZipInfo]) -> None:
        super().__init__(read_only=True)
        self._place, self._members = place, members
        self._inflated = functools.lru_cache(maxsize=1)(self._whole)  # a shard, for its chunks

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return self._place.name

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self._members:
            return None
        return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, key, byte_range))

    def _read(self, key: str, request: Any) -> bytes:
        info = self._members[key]
        if request is None:
            return self._whole(key)
        if isinstance(request, RangeByteRequest):
            start, stop = request.start, min(request.end, info.file_size)
        elif isinstance(request, OffsetByteRequest):
            start, stop = request.offset, info.file_size
        else:
            start, stop = max(info.file_size - request.suffix, 0), info.file_size
        if info.compress_type == zipfile.ZIP_STORED:
            return self._stored(info, start, stop)
        return self._inflated(key)[start:stop]

    def _whole(self, key: str) -> bytes:
        info = self._members[key]
        content = self._stored(info, 0, info.compress_size)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            content = zlib.decompress(content, -zlib.MAX_WBITS)
        elif info.compress_type != zipfile.ZIP_STORED:
            raise InputError(f"{self._place.name} is neither stored nor deflated. Unzip it.")
        if zlib.crc32(content) != info.CRC:
            raise OSError(f"the checksum of {key} is wrong")
        return content

    def _stored(self, info: zipfile.ZipInfo, start: int, stop: int) -> bytes:
        (header,) = self._place.read_ranges([info.header_offset], [HEADER_BYTES])
        content = info.header_offset + HEADER_BYTES + sum(struct.unpack("<HH", header[-4:]))
        return b"".join(self._place.read_ranges([content + start], [stop - start]))

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return key in self._members

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self._members:
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = f"{prefix.rstrip('/')}/".lstrip("/")
        inside = [key.removeprefix(folder) async for key in self.list_prefix(folder)]
        for name in dict.fromkeys(key.partition("/")[0] for key in inside):
            yield name
