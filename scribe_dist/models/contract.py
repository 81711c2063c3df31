"""What the engine asks of a model, and what it offers in return."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from scribe_dist.anchors.statistics import Statistics

Arrays = dict[str, np.ndarray]
Leaf = Any
"""A field of a state: numpy's between steps, and JAX's inside one."""


class Cells(Protocol):
    """Some cells' counts on a worker's devices, usable only through sparse products."""

    @property
    def library_size_n(self) -> np.ndarray: ...

    @property
    def panel_n(self) -> np.ndarray:
        """Each cell's row in the coverage of the statistics: which genes it measured."""

    def gather(self, table_gk: np.ndarray, first_n: np.ndarray, width: int) -> np.ndarray:
        """Of each row n of counts @ table, the `width` columns from `first_n` on, in float32."""

    def scatter(self, weights_nw: np.ndarray, first_n: np.ndarray, n_columns: int) -> np.ndarray:
        """counts.T @ a banded matrix, whose row n holds its weights from column `first_n` on."""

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
    attrs: dict[str, float]
    shared: Any
    """What the cells' variables need of the global parameters."""


class Model(Protocol):
    """A few pure functions. The object holds options; all that changes is in a numpy state."""

    def start(self, statistics: Statistics, previous: Any | None) -> Any:
        """The state for fitting these cells, warmed by a fit to others if there is one."""

    def broadcast(self, state: Any) -> Any:
        """The global parameters in the form that the local step reads."""

    def local_step(self, shared: Any, cells: Cells) -> tuple[Arrays, Arrays]:
        """Fit the cells' own parameters: a summary that adds over cells, and per-cell values."""

    def global_step(self, state: Any, summary: Arrays) -> tuple[Any, Report]: ...

    def conclude(self, state: Any, summary: Arrays) -> Conclusion:
        """What is reported of the last global step, which gave `state` from `summary`."""

    def cell_variables(self, shared: Any, per_cell: Arrays) -> Arrays:
        """What is reported of some cells. It runs on the client, and so without JAX."""
