"""Cut an atlas into parts, each a fixed run of blocks. The cut depends on the data alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from scribe_dist.atlas.block import Block

BLOCK_NONZEROS = (2**20, 2**22)
"""The least and the greatest aim for a block's size."""
BLOCK_CELLS = 2**15
BLOCKS_PER_PART = 8
ENOUGH_PARTS = 32


class Reader(Protocol):
    """A picklable recipe for some consecutive blocks."""

    @property
    def in_memory(self) -> bool:
        """Whether it carries the counts with it, and so is costly to send."""

    def blocks(self) -> Iterator[Block]: ...


class Part(NamedTuple):
    rows: slice
    reader: Reader


class Matrix(Protocol):
    """A cells x genes matrix in one storage layout."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def offsets(self) -> np.ndarray:
        """The nonzeros before each row and in all, or an estimate of them."""

    @property
    def band(self) -> int:
        """The number of rows that are stored, and so decoded, together."""

    def reader(self, bounds: np.ndarray) -> Reader:
        """A reader of the blocks between consecutive row bounds."""


@dataclass(frozen=True)
class HeldBlock:
    block: Block
    in_memory = True

    def blocks(self) -> Iterator[Block]:
        yield self.block


class Choice(NamedTuple):
    """Which cells take part, and optionally each one's count of one extra, pooled gene."""

    kept_n: np.ndarray
    pooled_n: np.ndarray | None
    n_genes: int

    @property
    def width(self) -> int:
        """The number of genes, the pooled one included."""
        return self.n_genes + (self.pooled_n is not None)

    def within(self, rows: slice) -> "Choice":
        pooled_n = None if self.pooled_n is None else self.pooled_n[rows]
        return Choice(self.kept_n[rows], pooled_n, self.n_genes)

    def apply(self, blocks: Sequence[Block]) -> list[Block]:
        chosen, start = [], 0
        for block in blocks:
            here = self.within(slice(start, start + block.n_cells))
            start += block.n_cells
            if here.pooled_n is not None:
                block = block.with_gene(self.n_genes, here.pooled_n)
            chosen.append(block.select(here.kept_n))
        return chosen


def cut(matrix: Matrix, block_nonzeros: int | None = None) -> list[Part]:
    offsets, n_cells = matrix.offsets, matrix.shape[0]
    aim = block_nonzeros or int(np.clip(offsets[-1] // ENOUGH_PARTS, *BLOCK_NONZEROS))
    # Counting each cell as some nonzeros keeps a block of nearly empty droplets small too.
    weight = offsets + np.arange(n_cells + 1) * (aim / BLOCK_CELLS)
    inner = np.searchsorted(weight, np.linspace(0, weight[-1], int(weight[-1] // aim) + 2)[1:-1])
    if offsets[min(matrix.band, n_cells)] <= BLOCKS_PER_PART * aim:
        inner -= inner % matrix.band
    bounds = np.unique([0, *inner, n_cells])
    n_blocks = len(bounds) - 1
    blocks_per_part = np.clip(weight[-1] // aim // ENOUGH_PARTS, 1, BLOCKS_PER_PART)
    n_parts = min(n_blocks, int(np.ceil((weight[-1] // aim + 1) / blocks_per_part)))
    firsts = np.linspace(0, n_blocks, n_parts + 1).round().astype(int)
    return [
        Part(slice(int(bounds[first]), int(bounds[last])), matrix.reader(bounds[first : last + 1]))
        for first, last in pairwise(firsts)
    ]
