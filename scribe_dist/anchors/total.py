"""Choose the total mRNA per cell: from the user's word, from the data, or not at all."""

import math
from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.organism import ORGANISMS, read_organism
from scribe_dist.anchors.scale import COUNTS, MOLECULES, RELATIVE, TOLERATED_SHARE, Scale
from scribe_dist.atlas.source import Atlas

DEFAULT_SIGMA = 0.5
RELATIVE_TOTAL = 200_000
GET_MOLECULES = (
    'For molecules per cell, pass priors={"organism": ...} (--organism) if these are whole cells '
    'with all their genes, or else priors={"eta_capture": (log of the total mRNA of these genes, '
    "its sd)} (--eta-capture)."
)


class ScaleOptions(NamedTuple):
    variable_capture: bool = True
    organism: str | None = None
    eta_capture: tuple[float, float] | None = None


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
