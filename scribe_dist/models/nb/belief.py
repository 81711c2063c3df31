"""What a global step is given, and what it revises.

Per-gene arrays are padded with unobserved genes to one of a few lengths.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from scipy import sparse
from scipy.special import gammaln

from scribe_dist.anchors.scale import Scale, pooled_anchors
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models.families import Learned
from scribe_dist.models.nb import shifts
from scribe_dist.models.nb.cells import Stratum
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.deviations import Deviations
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.joint import Anchors
from scribe_dist.models.nb.levels import Levels
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.rows import Rows
from scribe_dist.models.padding import padded
from scribe_dist.models.sites import Normal

LEAST_ANCHORED_COUNTS = 10


class Counted(NamedTuple):
    """What the survey found of the cells that are being fitted."""

    histograms: list[sparse.csr_array]
    strata: list[Stratum]
    share_s: np.ndarray
    """Of its group's counts."""
    log_capture_k: np.ndarray
    """Of each group's typical cell."""
    anchors: list[Anchors | None]
    measured_pg: np.ndarray
    informs_g: np.ndarray
    """1 for a gene with a count. The others follow the priors but do not inform them."""
    log_factorials: float

    @classmethod
    def of(cls, design: Design, scale: Scale, statistics: Statistics) -> Self:
        strata, histogram_gk = statistics.strata or (statistics,), statistics.histogram_gk
        size_s = np.array([each.library_size_n.sum() for each in strata])
        share_s = size_s / np.bincount(design.group_s, size_s)[design.group_s]
        capture_s = [scale.capture(each).mean() for each in strata]
        return cls(
            [each.histogram_gk for each in strata],
            [_stratum(design, each) for each in strata],
            share_s,
            np.log(np.bincount(design.group_s, share_s * capture_s)),
            [_anchors(design, scale, [strata[s] for s in members]) for members in design.members],
            statistics.coverage.measured_pg,
            padded(statistics.total_counts_g > 0).astype(float),
            histogram_gk.data @ gammaln(histogram_gk.indices + 1.0),
        )

    @property
    def used_pg(self) -> np.ndarray:
        """The genes that inform the cells of each panel."""
        return self.measured_pg & (self.informs_g[: self.measured_pg.shape[1]] > 0)


class Problem(NamedTuple):
    design: Design
    counted: Counted
    evidence: list[Evidence]
    cells: shifts.Cells


class Group(NamedTuple):
    point_dg: np.ndarray
    prior: Normal
    """The normals that stand for its priors."""
    learned: list[Learned]
    """Of the coordinates after the first."""
    odds_2g: np.ndarray | None
    """Where log r is no sum of coordinates: log φ's mean and variance, without log r's prior."""


class Belief(NamedTuple):
    q: list[Gaussian]
    """Of each stratum, on the scale of its summary. All else is on the common scale."""
    shift_s: np.ndarray
    groups: list[Group]
    levels: Levels
    deviations: Deviations | None
    totals: shifts.Totals

    def shifted_mean(self, design: Design, s: int) -> np.ndarray:
        """A stratum's, on the common scale."""
        return self.q[s].mean_dg + self.shift_s[s] * design.shift_d[:, None]


def copy_as(dtype: type, tree: Any) -> Any:
    """Between steps the genes' tables are float32: with many strata they are gigabytes."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if np.ndim(leaf) > 1 else leaf, tree)


def _stratum(design: Design, statistics: Statistics) -> Stratum:
    rows = Rows.of(design.extras, statistics.histogram_gk)
    return Stratum(rows, np.unique(statistics.coverage.panel_n))


def _anchors(design: Design, scale: Scale, strata: Sequence[Statistics]) -> Anchors | None:
    if design.anchor_sigma is None:
        return None
    total_g, anchor_g = pooled_anchors(strata, scale)
    precision_g = (total_g >= LEAST_ANCHORED_COUNTS) / design.anchor_sigma**2
    return Anchors(padded(np.log(anchor_g)), padded(precision_g))
