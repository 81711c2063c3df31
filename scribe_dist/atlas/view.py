"""The counts as a model is shown them: some genes of them, or one side of a random split."""

from typing import NamedTuple

import numba
import numpy as np

from scribe_dist.atlas.block import Block
from scribe_dist.atlas.checks import Rows
from scribe_dist.atlas.intake import to_block

TRAINING_SHARE = 0.8


class View(NamedTuple):
    n_genes: int
    gene_of_column: np.ndarray
    """Where each of the atlas's genes goes, unless it is `DROPPED`."""
    split_seed: int | None = None
    """With it each UMI is either for training or held out, and the view has the former."""

    @property
    def changes_nothing(self) -> bool:
        in_place = np.array_equal(self.gene_of_column, np.arange(self.n_genes))
        return in_place and self.split_seed is None

    def apply(self, block: Block, index_n: np.ndarray, held_out: bool = False) -> Block:
        """A UMI's side depends on the seed, its gene and its cell's index, and on no layout."""
        counts = block.to_csr(len(self.gene_of_column))
        data = counts.data
        if self.split_seed is not None:
            key = np.random.SeedSequence(self.split_seed).generate_state(1, np.uint64)[0]
            training = _training_counts(counts.indptr, counts.indices, data, index_n, key)
            data = data - training if held_out else training
        return to_block(Rows(0, counts.indptr, counts.indices, data), self.gene_of_column)


@numba.njit(inline="always")
def _mixed(state: np.uint64) -> np.uint64:
    """SplitMix64's output function."""
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


@numba.njit(nogil=True, cache=True)
def _training_counts(
    indptr: np.ndarray, genes: np.ndarray, counts: np.ndarray, index_n: np.ndarray, key: np.uint64
) -> np.ndarray:
    training, limit = np.empty_like(counts), np.uint64(TRAINING_SHARE * 2.0**64)
    for n, index in enumerate(index_n):
        of_cell = _mixed(key + np.uint64(index))
        for entry in range(indptr[n], indptr[n + 1]):
            state, kept = _mixed(of_cell + np.uint64(genes[entry])), 0
            for _ in range(counts[entry]):
                state += np.uint64(0x9E3779B97F4A7C15)
                kept += _mixed(state) < limit
            training[entry] = kept
    return training
