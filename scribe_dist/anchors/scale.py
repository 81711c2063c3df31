"""The scale of a fit (how many molecules a cell holds), and the mean anchors on that scale."""

import math
from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.organism import ORGANISMS, read_organism
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.atlas.source import Atlas

MOLECULES, RELATIVE, COUNTS = "molecules per cell", "relative", "counts per cell"
DEFAULT_SIGMA = 0.5
RELATIVE_TOTAL = 200_000
TOLERATED_SHARE = 1 / 20
GET_MOLECULES = (
    'For molecules per cell, pass priors={"organism": ...} (--organism) if these are whole cells '
    'with all their genes, or else priors={"eta_capture": (log of the total mRNA of these genes, '
    "its sd)} (--eta-capture)."
)


class ScaleOptions(NamedTuple):
    variable_capture: bool = True
    organism: str | None = None
    eta_capture: tuple[float, float] | None = None


class Scale(NamedTuple):
    total_mrna: float | None
    """M₀; None without variable capture."""
    sigma: float
    units: str
    organism: str | None
    reason: str

    def capture(self, library_size_n: np.ndarray) -> np.ndarray:
        """Each cell's capture as its library size alone suggests it."""
        if self.total_mrna is None:
            return np.ones(len(library_size_n))
        return np.minimum(1, library_size_n / self.total_mrna)

    def saturated(self, library_size_n: np.ndarray) -> np.ndarray:
        return library_size_n > (self.total_mrna or math.inf)

    def objection(self, library_size_n: np.ndarray) -> str | None:
        """Why these cells cannot be fitted on this scale, if they cannot."""
        share = self.saturated(library_size_n).mean()
        if share <= TOLERATED_SHARE:
            return None
        return (
            f"{share:.0%} of the cells have more counts than the {self.total_mrna:,.0f} molecules "
            f"assumed per cell ({self.reason}), so these are read counts, not UMIs, or that total "
            'is wrong. Give the right one as priors={"eta_capture": (log of the total, its sd)} '
            "(--eta-capture)."
        )


def choose_scale(
    options: ScaleOptions, atlas: Atlas, library_size_n: np.ndarray, has_totals: bool
) -> Scale:
    """`has_totals` says that the library sizes are the whole cells', whatever genes were cut."""
    organism, reason = (
        (options.organism, f"the organism was given as {options.organism}")
        if options.organism
        else read_organism(atlas.declared_organisms, atlas.var)
    )
    if not options.variable_capture:
        return Scale(None, 0.0, COUNTS, organism, "variable_capture is off, so no total is assumed")
    if options.eta_capture:
        log_total, sigma = options.eta_capture
        return Scale(math.exp(log_total), sigma, MOLECULES, organism, "eta_capture was given")
    if organism:
        doubt = None if options.organism else _not_whole_cells(atlas, organism, has_totals)
        if not doubt:
            return Scale(ORGANISMS[organism].total_mrna, DEFAULT_SIGMA, MOLECULES, organism, reason)
        reason = f"{reason}, but {doubt}"
    total = max(RELATIVE_TOTAL, 2 * int(library_size_n.max()))
    return Scale(total, DEFAULT_SIGMA, RELATIVE, organism, reason)


def _not_whole_cells(atlas: Atlas, organism: str, has_totals: bool) -> str | None:
    suspension = atlas.obs.get("suspension_type")
    if suspension is not None and suspension.isin(["nucleus"]).mean() > TOLERATED_SHARE:
        return "nuclei hold only part of a cell's mRNA"
    if has_totals:
        return None
    if len(atlas.var) < ORGANISMS[organism].least_genes:
        return f"{len(atlas.var):,} genes are not its whole transcriptome"
    if "highly_variable" in atlas.var and atlas.var["highly_variable"].isin([True]).all():
        return "only its highly variable genes are left"
    return None


def mean_anchors(statistics: Statistics, scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's anchor, and the anchor's coefficient of variation."""
    mean_g = (statistics.total_counts_g + 0.5) / statistics.n_cells
    # With r by moments, (1 / mean + 1 / r) / C is this; no gene is steadier than a Poisson.
    cv_g = np.sqrt(np.maximum(statistics.variance_g, mean_g) / statistics.n_cells) / mean_g
    return mean_g / scale.capture(statistics.library_size_n).mean(), cv_g
