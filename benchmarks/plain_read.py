"""Decode `data` and `indices` of a CSR store with zarrs on every core, and print the seconds."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import zarr
from dask.system import CPU_COUNT

SLICE = 2**22


def read(store):
    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    arrays = [zarr.open_array(store, path=f"X/{name}", mode="r") for name in ("data", "indices")]

    def decode(start):
        for array in arrays:
            array[start : start + SLICE]

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(decode, range(0, arrays[0].shape[0], SLICE)))


if __name__ == "__main__":
    began = time.perf_counter()
    read(sys.argv[1])
    print(time.perf_counter() - began)
