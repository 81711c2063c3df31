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

SIDES = "", "_lower", "_upper"
VARIABLES = [name + side for name in ("mu", "phi") for side in SIDES]


class FixedGenes(NamedTuple):
    variables: Mapping[str, np.ndarray]
    scale: Scale
    n_fitted_cells: int
    measured_pg: np.ndarray


def cell_variables(fixed: FixedGenes, cells: Cells, own: Arrays | None) -> Arrays:
    scale, (below, above) = fixed.scale, capture.MARGINS
    assert scale.total_mrna
    median_2g, lower_2g, upper_2g = (
        padded(np.log([fixed.variables[f"mu{side}"], fixed.variables[f"phi{side}"]]))
        for side in SIDES
    )
    q = Gaussian(median_2g, np.eye(2)[:, :, None] * ((upper_2g - lower_2g) / (2 * Z95)) ** 2)
    nodes_j = lattice.nodes_covering(
        np.log(min(cells.given["size"].min(), 1) / scale.total_mrna) - below, above
    )
    model = NegativeBinomial(scale, nodes_j, np.empty(0), False, None, len(fixed.measured_pg))
    tables = model.tables(q, padded(np.ones(fixed.measured_pg.shape[1], bool)), fixed.measured_pg)
    settled = Settled(tables, 0.0, scale.sigma**2 / fixed.n_fitted_cells)
    return model.cell_variables(settled, cells, None) | {
        "matched_counts": cells.library_size_n.astype(float)
    }
