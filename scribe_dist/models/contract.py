"""What the engine asks of a model, and what it offers in return."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from scribe_dist.anchors.statistics import Statistics

Arrays = dict[str, np.ndarray]
Leaf = Any
"""A field of a state: numpy's between steps, and JAX's inside one."""


Summary = dict[str, Any]
"""Arrays that add over cells. One that is mostly zeros may be given as a `Patch`."""


class Patch(NamedTuple):
    """Some rows of a matrix, from one column on. All else is zero."""

    shape: tuple[int, int]
    rows: np.ndarray
    first_column: int
    values: np.ndarray


class Quotients(NamedTuple):
    """Sums over the nonzeros, whose rates are weights @ table.T."""

    by_cell_nk: np.ndarray
    """(counts / rates) @ table, unless `logs` alone was asked for."""
    log_n: np.ndarray
    """Each cell's Σ count × log rate, if `logs` was asked for."""
    by_gene_gk: np.ndarray
    """(counts / rates).T @ weights, if `genes` was."""


class Cells(Protocol):
    """Some cells' counts on a worker's devices, usable only through sparse products."""

    @property
    def library_size_n(self) -> np.ndarray: ...

    @property
    def given(self) -> Arrays:
        """Each cell's `index` in the atlas, its `panel` of measured genes, the `size` that it would
        have with all genes, and what else the model was promised."""

    def held_out(self) -> "Cells":
        """The other side, where these are the training side of a split."""

    def split(self, label_n: np.ndarray) -> Iterator[tuple[int, Any, "Cells"]]:
        """Each label that occurs, where its cells are among these, and those cells."""

    def by_count(self) -> tuple["Cells", sparse.coo_array]:
        """Cells with one count of each (gene, count) that they have, and the histogram of those."""

    def log_factorials_n(self) -> np.ndarray: ...

    def gather(self, table_gk: np.ndarray, first_n: np.ndarray, width: int) -> np.ndarray:
        """Of each row n of counts @ table, the `width` columns from `first_n` on, in float32."""

    def scatter(self, weights_nw: np.ndarray, first_n: np.ndarray, n_columns: int) -> np.ndarray:
        """counts.T @ a banded matrix, whose row n holds its weights from column `first_n` on."""

    def sums(self, table_gk: np.ndarray) -> np.ndarray:
        """counts @ table."""

    def totals(self, weights_nk: np.ndarray) -> np.ndarray:
        """counts.T @ weights."""

    def quotients(self, table_gk: np.ndarray) -> Callable[..., Quotients]:
        """A function of (weights_nk, logs=False, genes=False), in float32."""

    def map(
        self, step: Callable[..., tuple[Any, Any]], shared: Any, *per_cell: np.ndarray
    ) -> tuple[Any, Any]:
        """Run a JAX function over the cells, which are split among the devices.

        `step(shared, *per_cell)` returns two pytrees whose leaves lead with the cells' axis. The
        first comes back as it is, and the second summed over the cells.
        """


class Report(NamedTuple):
    elbo: float
    movement: float
    """How far the step moved the parameters, where 1 or less means that they have settled."""


class Conclusion(NamedTuple):
    genes: Arrays
    attrs: dict[str, Any]
    shared: Any
    """What the cells' variables need of the global parameters."""


class Model(Protocol):
    """A few pure functions. The object holds options; all that changes is in a numpy state."""

    @property
    def max_sampled(self) -> int: ...

    @property
    def max_passes(self) -> int: ...

    def start(self, statistics: Statistics, previous: Any) -> Any:
        """The state for fitting these cells, warmed by a fit to others if there is one."""

    def broadcast(self, state: Any) -> Any:
        """The global parameters in the form that the local step reads."""

    def local_step(self, shared: Any, cells: Cells, own: Arrays | None) -> tuple[Summary, Arrays]:
        """A summary that adds over cells, and the cells' own values.

        Those come back as `own` in the next round, unless a worker was lost.
        """

    def global_step(self, state: Any, summary: Arrays) -> tuple[Any, Report]: ...

    def conclude(self, state: Any, summary: Arrays) -> Conclusion:
        """What is reported of the last global step, which gave `state` from `summary`."""
