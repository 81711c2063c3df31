"""Inflate the chunks of a local Zarr v3 vector straight into their buffer.

This is anndata's default layout. zarrs copies each chunk and hands the work between threads, which
makes a survey a sixth slower. Whatever is unusual or damaged is left to zarrs.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import zarr
from numcodecs import CRC32C, Zstd

LEAST_CHUNK = 2**14
PLAIN = [{"name": "bytes", "configuration": {"endian": "little"}}]
INDEX = [*PLAIN, {"name": "crc32c"}]
ENTRY_BYTES, CHECKSUM_BYTES = 16, 4
UNWRITTEN = np.frombuffer(b"unwritten", np.uint8)


def is_plain_zstd(array: zarr.Array) -> bool:
    if array.metadata.zarr_format != 3 or array.ndim != 1 or array.chunks[0] < LEAST_CHUNK:
        return False
    codecs: list = [codec.to_dict() for codec in array.metadata.codecs]
    if array.shards:
        shard = codecs[0]["configuration"]
        if (
            len(codecs) > 1
            or list(shard["index_codecs"]) != INDEX
            or shard["index_location"] != "end"
        ):
            return False
        codecs = list(shard["codecs"])
    return codecs[:-1] == PLAIN and codecs[-1]["name"] == "zstd"


def inflate(array: zarr.Array, folder: Path, start: int, out: np.ndarray) -> int:
    """Fill `out` with whole chunks from the entry `start` on. Returns the entries filled."""
    size, file_size, done = array.chunks[0], (array.shards or array.chunks)[0], 0
    with suppress(OSError, ValueError, RuntimeError):
        while done + size <= len(out):
            number, offset = divmod(start + done, file_size)
            n_chunks = min(len(out) - done, file_size - offset) // size
            with (folder / array.metadata.encode_chunk_key((number,))).open("rb") as file:
                ranges = _index(file, file_size // size) if array.shards else [[0, -1]]
                for address, length in ranges[offset // size :][:n_chunks]:
                    file.seek(address)
                    _fill(out[done : done + size].view(np.uint8), file.read(length))
                    done += size
    return done


def _index(shard: BinaryIO, n_chunks: int) -> list[list[int]]:
    """Each chunk's address and length; an absent one has -1 for both."""
    shard.seek(-(ENTRY_BYTES * n_chunks + CHECKSUM_BYTES), os.SEEK_END)
    index = CRC32C().decode(shard.read())
    return np.frombuffer(index, "<i8").reshape(-1, 2).tolist()


def _fill(target: np.ndarray, compressed: bytes) -> None:
    tail = target[-len(UNWRITTEN) :]
    tail[:] = UNWRITTEN
    Zstd().decode(compressed, out=target)
    if np.array_equal(tail, UNWRITTEN):
        raise ValueError("the chunk is too short")
