"""New cells' capture, from the genes as a result reports them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from scribe_dist.anchors.scale import Scale
from scribe_dist.models.contract import Arrays, Cells
from scribe_dist.models.nb import cells as local
from scribe_dist.models.nb import extras, posterior
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.padding import padded
from scribe_dist.models.quantiles import Z95


def gaussian(variables: Mapping[str, np.ndarray]) -> Gaussian:
    """In a stratum's coordinates, from the medians and intervals of the variables that it has."""
    median_2g, lower_2g, upper_2g = (
        np.log([variables[f"mu{side}"], variables[f"phi{side}"]])
        for side in ("", "_lower", "_upper")
    )
    further = []
    if "gate" in variables:
        further.append(np.maximum(-np.log1p(-variables["gate"]), extras.LEAST["gate"]))
        median_2g += [[-1], [1]] * further[0]
    if "omega" in variables:
        further.append(np.maximum(np.log1p(variables["omega"]), extras.LEAST["omega"]))
    covariance_22g = np.eye(2)[:, :, None] * ((upper_2g - lower_2g) / (2 * Z95)).clip(max=2) ** 2
    return Gaussian(
        *(
            padded(np.array(each, np.float32), "edge")
            for each in ([*median_2g, *further], covariance_22g)
        )
    )


@dataclass
class FixedGenes:
    scale: Scale
    log_capture_j: np.ndarray
    measured_pg: np.ndarray
    strata: list[tuple[local.Stratum, Gaussian]]
    shift_variance_s: np.ndarray
    made: local.Shared | None = None
    """A worker's tasks share this object, and so make its tables once."""


def cell_variables(fixed: FixedGenes, cells: Cells, own: Arrays | None) -> Arrays:
    if fixed.made is None:
        strata = dict(enumerate(fixed.strata))
        fixed.made = local.share(fixed.scale, fixed.log_capture_j, fixed.measured_pg, strata)
    log_capture_n3 = local.local_step(fixed.made, cells)[1]["log_capture"]
    variance_n = fixed.shift_variance_s[cells.given["stratum"]]
    found = posterior.cell_variables(log_capture_n3, 0 * variance_n, variance_n)
    return found | {"matched_counts": cells.library_size_n.astype(float)}
