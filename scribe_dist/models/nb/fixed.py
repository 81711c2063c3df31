"""New cells' capture, from the genes as a result reports them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.scale import Scale
from scribe_dist.models import lattice
from scribe_dist.models.contract import Arrays, Cells
from scribe_dist.models.nb import capture
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.model import NegativeBinomial, Settled
from scribe_dist.models.padding import padded
from scribe_dist.models.quantiles import Z95


class FixedGenes(NamedTuple):
    variables: Mapping[str, np.ndarray]
    """`mu` and `phi`, with their intervals."""
    scale: Scale
    n_fitted_cells: int
    measured_pg: np.ndarray
    share_p: np.ndarray


def cell_variables(fixed: FixedGenes, cells: Cells, own: Arrays | None) -> Arrays:
    """They are NaN for a cell with no `matched_counts`."""
    scale, (below, above) = fixed.scale, capture.MARGINS
    assert scale.total_mrna
    median_2g, lower_2g, upper_2g = (
        padded(np.log([fixed.variables[f"mu{side}"], fixed.variables[f"phi{side}"]]))
        for side in ("", "_lower", "_upper")
    )
    q = Gaussian(median_2g, np.eye(2)[:, :, None] * ((upper_2g - lower_2g) / (2 * Z95)) ** 2)
    nodes_j = lattice.nodes_covering(min(-np.log(scale.total_mrna), 0) - below, above)
    model = NegativeBinomial(scale, nodes_j, np.empty(0), False, None, fixed.share_p)
    tables = model.tables(q, padded(np.ones(fixed.measured_pg.shape[1], bool)), fixed.measured_pg)
    settled = Settled(tables, 0.0, scale.sigma**2 / fixed.n_fitted_cells)
    size_n = cells.library_size_n
    found = model.cell_variables(settled, cells, None)
    return {name: np.where(size_n > 0, each, np.nan) for name, each in found.items()} | {
        "matched_counts": size_n.astype(float)
    }
