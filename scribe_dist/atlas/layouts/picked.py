"""Some rows of another matrix: a view of a backed AnnData."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from scribe_dist.atlas.checks import Rows
from scribe_dist.atlas.layouts.contract import Corner, Matrix, Reader, Scratch, Spans


class Picked(Matrix):
    def __init__(self, whole: Matrix, rows: np.ndarray) -> None:
        """The rows ascend strictly."""
        self._whole, self._rows = whole, rows
        self.shape = len(rows), whole.shape[1]
        # A row weighs as much as the gap after it, so that a long gap ends a block, unread.
        self.offsets = whole.offsets[np.r_[rows, rows[-1] + 1]] - whole.offsets[rows[0]]
        self.grain, self.is_transposed = whole.grain, whole.is_transposed

    def corner(self) -> Corner:
        return self._whole.corner()

    def readers(self, parts: Sequence[Spans], scratch: Scratch) -> list[Reader]:
        hulls = [self._rows[spans - [0, 1]] + [0, 1] for spans in parts]
        return [
            PickedReader(
                reader, [(first, self._rows[first:last]) for first, last in spans.tolist()]
            )
            for reader, spans in zip(self._whole.readers(hulls, scratch), parts, strict=True)
        ]


@dataclass(frozen=True)
class PickedReader:
    whole: Reader
    picks: list[tuple[int, np.ndarray]]

    @property
    def in_memory(self) -> bool:
        return self.whole.in_memory

    def rows(self) -> Iterator[Rows]:
        for (first, picked), rows in zip(self.picks, self.whole.rows(), strict=True):
            length_n = np.diff(rows.indptr)
            is_picked_n = np.isin(np.arange(len(length_n)), picked - rows.first)
            entries = np.repeat(is_picked_n, length_n)
            indptr = np.r_[0, np.cumsum(length_n[is_picked_n])]
            yield Rows(first, indptr, rows.indices[entries], rows.data[entries])
