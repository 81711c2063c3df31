"""How a worker gets a part's blocks. Recipes are picklable, and can be followed again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from scribe_dist.atlas.block import Block
from scribe_dist.atlas.checks import EntryError
from scribe_dist.atlas.intake import to_block
from scribe_dist.atlas.layouts.contract import Reader


class Recipe(Protocol):
    @property
    def in_memory(self) -> bool:
        """Whether it carries the counts with it, and so is costly to send."""

    def blocks(self) -> Iterator[Block]: ...


class Panels(NamedTuple):
    """Which genes were measured in which cells. Cells that share a set of genes share a panel."""

    panel_n: np.ndarray
    measured_pg: np.ndarray

    def of(self, cells: np.ndarray | slice) -> "Panels":
        """Those of some cells, without the panels that none of them has."""
        used, panel_n = np.unique(self.panel_n[cells], return_inverse=True)
        return Panels(panel_n.astype(np.int32), self.measured_pg[used])


@dataclass(frozen=True)
class HeldBlock:
    block: Block
    in_memory = True

    def blocks(self) -> Iterator[Block]:
        yield self.block


class Stretch(NamedTuple):
    """Some blocks of one file."""

    file: int
    reader: Reader
    gene_of_column: np.ndarray
    wanted_n: np.ndarray
    panels: Panels | None
    """Given only where counts could contradict them."""

    def blocks(self) -> Iterator[Block]:
        start = 0
        for rows in self.reader.rows():
            cells = slice(start, start := start + len(rows.indptr) - 1)
            block = to_block(rows, self.gene_of_column, self.wanted_n[cells])
            if self.panels:
                self._check_measured(block, rows.first, cells, self.panels)
            yield block

    def _check_measured(self, block: Block, first: int, cells: slice, panels: Panels) -> None:
        entries = block.to_csr(panels.measured_pg.shape[1]).tocoo()
        is_allowed = panels.measured_pg[panels.panel_n[cells][entries.row], entries.col]
        if (wrong := np.flatnonzero(self.wanted_n[cells][entries.row] & ~is_allowed)).size:
            column = int(np.argmax(self.gene_of_column == entries.col[wrong[0]]))
            fault = "there is a count, though `measured` says that the gene was not measured"
            mend = "Check that the mask is True where a dataset did measure a gene."
            raise EntryError(first + int(entries.row[wrong[0]]), column, fault, mend)


@dataclass(frozen=True)
class Stretches:
    stretches: list[Stretch]

    @property
    def in_memory(self) -> bool:
        return any(stretch.reader.in_memory for stretch in self.stretches)

    def blocks(self) -> Iterator[Block]:
        for stretch in self.stretches:
            try:
                yield from stretch.blocks()
            except EntryError as error:
                error.file = stretch.file
                raise
