"""Which of the cells that were read take part in a fit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scribe_dist.atlas.block import Block


class Choice(NamedTuple):
    kept_n: np.ndarray
    n_genes: int
    pooled_n: np.ndarray | None = None
    """Each cell's count of one extra gene, which stands for those cut from the matrix."""

    @property
    def width(self) -> int:
        """The number of genes, the pooled one included."""
        return self.n_genes + (self.pooled_n is not None)

    def within(self, rows: slice) -> "Choice":
        pooled_n = None if self.pooled_n is None else self.pooled_n[rows]
        return Choice(self.kept_n[rows], self.n_genes, pooled_n)

    def apply(self, blocks: Sequence[Block]) -> list[Block]:
        chosen, start = [], 0
        for block in blocks:
            here = self.within(slice(start, start + block.n_cells))
            start += block.n_cells
            if here.pooled_n is not None:
                block = block.with_gene(self.n_genes, here.pooled_n)
            chosen.append(block.select(here.kept_n))
        return chosen
