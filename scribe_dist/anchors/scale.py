"""The scale of a fit (how many molecules a cell holds), and the mean anchors on that scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.statistics import Statistics

MOLECULES, RELATIVE, COUNTS = "molecules per cell", "relative", "counts per cell"
TOLERATED_SHARE = 1 / 20


class Scale(NamedTuple):
    total_mrna: float | None
    """M₀; None without variable capture."""
    sigma: float
    units: str
    organism: str | None
    reason: str
    organism_reason: str = ""

    def capture(self, statistics: Statistics) -> np.ndarray:
        """Each cell's capture as its library size alone suggests it."""
        if self.total_mrna is None:
            return np.ones(statistics.n_cells)
        return np.minimum(1, statistics.whole_size_n / self.total_mrna)

    def exposure(self, statistics: Statistics) -> np.ndarray:
        """That capture, summed over the cells that measured each gene."""
        return statistics.coverage.sum_where_measured(self.capture(statistics))

    def saturated(self, statistics: Statistics) -> np.ndarray:
        return statistics.whole_size_n > (self.total_mrna or math.inf)

    def objection(self, statistics: Statistics) -> str | None:
        """Why these cells cannot be fitted on this scale, if they cannot."""
        return self.objection_to(self.saturated(statistics))

    def objection_to(self, saturated_n: np.ndarray) -> str | None:
        share = saturated_n.mean()
        if share <= TOLERATED_SHARE:
            return None
        return (
            f"{share:.0%} of the cells have more counts than the {self.total_mrna:,.0f} molecules "
            f"assumed per cell ({self.reason}), so these are read counts, not UMIs, or that total "
            'is wrong. Give the right one as priors={"eta_capture": (log of the total, its sd)} '
            "(--eta-capture)."
        )


def pooled_anchors(strata: Sequence[Statistics], scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's counts and its anchor. If no cell measured it, one typical cell stands in."""
    total_g = np.sum([each.total_counts_g for each in strata], axis=0)
    exposure_g = np.sum([scale.exposure(each) for each in strata], axis=0)
    typical = scale.capture(strata[0]).mean()
    return total_g, (total_g + 0.5) / np.where(exposure_g > 0, exposure_g, typical)


def mean_anchors(statistics: Statistics, scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's anchor, and the anchor's coefficient of variation."""
    n_cells_g, (total_g, anchor_g) = statistics.n_measuring_g, pooled_anchors([statistics], scale)
    mean_g = (total_g + 0.5) / n_cells_g
    # With r by moments, (1 / mean + 1 / r) / C is this; no gene is steadier than a Poisson.
    return anchor_g, np.sqrt(np.maximum(statistics.variance_g, mean_g) / n_cells_g) / mean_g
