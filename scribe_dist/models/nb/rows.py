"""The rows of a stratum's summary, and of the table that its cells read.

Each gene has a row for its counts. With extras it has one for its cells that have a count, and
with ω one for each rung that it reaches. The columns are the capture nodes.
"""

from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from scribe_dist.models.contract import Cells
from scribe_dist.models.nb import extras, likelihood, rungs
from scribe_dist.models.nb.extras import Extras, Ladder
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.padding import padded, padded_length

_plain_terms = jax.jit(likelihood.expected_terms)


class Rows(NamedTuple):
    extras: Extras
    n_genes: int
    """Padded."""
    n_rungs_g: np.ndarray

    @classmethod
    def of(cls, extras: Extras, histogram_gk: sparse.csr_array) -> "Rows":
        n_rungs_g, n_genes = np.zeros(0, np.int8), padded_length(histogram_gk.shape[0])
        if "omega" in extras:
            largest_g, entries = np.zeros(n_genes, np.int64), histogram_gk.tocoo()
            np.maximum.at(largest_g, entries.row, entries.col)
            n_rungs_g = rungs.n_nodes(largest_g).astype(np.int8)
        return cls(extras, n_genes, n_rungs_g)

    @property
    def n_rows(self) -> int:
        return self.n_genes * (1 + bool(self.extras)) + self._padded_rungs

    @property
    def _padded_rungs(self) -> int:
        return padded_length(int(self.n_rungs_g.sum()) + 1, 2) if len(self.n_rungs_g) else 0

    def ladder(self) -> Ladder:
        gene_r = np.repeat(np.arange(len(self.n_rungs_g), dtype=np.int32), self.n_rungs_g)
        node_r = np.arange(len(gene_r)) - self._first_g()[gene_r]
        spare = 0, self._padded_rungs - len(gene_r)
        return Ladder(np.pad(gene_r, spare), rungs.NODES[np.pad(node_r, spare)])

    def seen_by(self, cells: Cells) -> tuple[Cells, sparse.csr_array | None]:
        """The cells to multiply by, and what their genes add to each row if not their own."""
        if not self.extras:
            return cells, None
        recoded, histogram = cells.by_count()
        gene_e, count_e = histogram.coords
        entry_e = np.arange(len(gene_e))
        parts = [(count_e, entry_e, gene_e), (np.ones(len(gene_e)), entry_e, self.n_genes + gene_e)]
        if "omega" in self.extras:
            steps = rungs.weights(count_e).tocoo()
            row = 2 * self.n_genes + self._first_g()[gene_e[steps.row]] + steps.col
            parts.append((steps.data, steps.row, row))
        weight, *places = map(np.concatenate, zip(*parts, strict=True))
        return recoded, sparse.csr_array((weight, tuple(places)), (len(gene_e), self.n_rows))

    def table(
        self, q: Gaussian, log_capture_j: np.ndarray, used_pg: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What a unit of each row adds to a cell's log likelihood, and what no count does."""
        q = Gaussian(*(each.astype(float) for each in q))
        if self.extras:
            terms = extras.expected_terms(self.extras, q, log_capture_j, self.ladder())
            by_gene_j3g, by_rung_jr = jax.device_get(terms)
            count_jg, present_jg, cell_jg = by_gene_j3g.swapaxes(0, 1)
            further = [present_jg, by_rung_jr]
        else:
            (count_jg, cell_jg), further = jax.device_get(_plain_terms(q, log_capture_j)), []
        # With log ν in it and a constant taken out, an entry is as small as the information in a
        # count. Float32 then serves a cell of a hundred million counts as well as one of a hundred.
        table_jr = np.concatenate([count_jg + log_capture_j[:, None], *further], axis=1)
        table_jr -= table_jr[len(log_capture_j) // 2]
        dtype = float if self.extras else np.float32  # their rows cancel, and are added up first
        return table_jr.T.astype(dtype, "C"), padded(used_pg) @ cell_jg.T

    def _first_g(self) -> np.ndarray:
        return np.cumsum(self.n_rungs_g, dtype=np.int64) - self.n_rungs_g
