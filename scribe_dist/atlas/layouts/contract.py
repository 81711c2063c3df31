"""What every storage layout of a cells x genes matrix offers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from scribe_dist.atlas.checks import Rows

CORNER_ENTRIES = 2**18
Spans = np.ndarray
"""The first row and the end of each of some blocks, in ascending order: two columns."""


class Entries(NamedTuple):
    """Unchecked nonzeros, in any order."""

    cells: np.ndarray
    genes: np.ndarray
    values: np.ndarray


class Corner(NamedTuple):
    """All the entries of the first few cells or genes: what tells one matrix from another."""

    shape: tuple[int, int]
    entries: Entries


class Scratch(NamedTuple):
    folder: Path
    advance: Callable[[int], None]
    """Takes the work done there, in cells."""


class Reader(Protocol):
    """A picklable recipe for some spans of rows."""

    @property
    def in_memory(self) -> bool:
        """Whether it carries the counts with it, and so is costly to send."""

    def rows(self) -> Iterator[Rows]:
        """One for each span; the next may overwrite it."""


class Matrix:
    shape: tuple[int, int]
    offsets: np.ndarray
    """The nonzeros before each row and in all, or an estimate of them."""
    band = 1
    """The number of rows that are decoded together."""
    grain = 1
    """The number of nonzeros that are decoded together."""
    is_transposed = False
    """Whether `readers` first copies it to scratch."""

    def corner(self) -> Corner:
        raise NotImplementedError

    def readers(self, parts: Sequence[Spans], scratch: Scratch) -> list[Reader]:
        raise NotImplementedError


def corner_of_rows(rows: Rows, n_genes: int) -> Corner:
    cells = np.repeat(np.arange(len(rows.indptr) - 1), np.diff(rows.indptr))
    return Corner((len(rows.indptr) - 1, n_genes), Entries(cells, rows.indices, rows.data))


def leading(offsets: np.ndarray) -> int:
    """The number of rows in a corner."""
    return min(int(np.searchsorted(offsets, CORNER_ENTRIES)), len(offsets) - 1)
