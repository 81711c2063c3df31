"""Choose the total mRNA per cell: from the user's word, from the data, or not at all."""

import math
from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.organism import ORGANISMS, Evidence, read_organism
from scribe_dist.anchors.scale import COUNTS, MOLECULES, RELATIVE, TOLERATED_SHARE, Scale
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.anchors.suitability import organisms_of
from scribe_dist.atlas.source import Atlas
from scribe_dist.errors import InputError

SUSPENSION = "suspension_type"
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


def common_organism(atlas: Atlas, wanted_n: np.ndarray, options: ScaleOptions) -> Evidence:
    """The user's word, or else the files' own, or else what their genes show."""
    example_of: dict[str, str] = {}
    for file, rows in zip(atlas.files, atlas.rows, strict=True):
        declared = organisms_of(file.labels)[wanted_n[rows]].dropna().unique()
        example_of = dict.fromkeys(declared, file.name) | example_of
    totals = {ORGANISMS[name].total_mrna if name in ORGANISMS else name for name in example_of}
    if len(totals) > 1 and len(set(example_of.values())) > 1:
        mixture = ", ".join(f"{name} in {file}" for name, file in example_of.items())
        raise InputError(
            f"The files mix organisms whose cells hold different amounts of mRNA: {mixture}. "
            "Fit each organism by itself."
        )
    if options.organism:
        others = ", ".join(sorted(set(example_of) - {options.organism}))
        though = f", though the file declares {others}" if others else ""
        return Evidence(options.organism, f"the organism was given as {options.organism}{though}")
    return read_organism(sorted(example_of), atlas.var[atlas.var["not_mrna"] == ""])


def choose_scale(
    options: ScaleOptions,
    evidence: Evidence,
    atlas: Atlas,
    kept_n: np.ndarray,
    statistics: Statistics,
    has_totals: bool,
) -> Scale:
    """`has_totals` says that the whole cells' counts are known, whatever genes were cut."""
    organism, reason = evidence

    def scale(total: float | None, sigma: float, units: str, why: str) -> Scale:
        return Scale(total, sigma, units, organism, why, evidence.reason)

    if not options.variable_capture:
        return scale(None, 0.0, COUNTS, "variable_capture is off, so no total is assumed")
    if options.eta_capture:
        log_total, sigma = options.eta_capture
        return scale(math.exp(log_total), sigma, MOLECULES, "eta_capture was given")
    if organism:
        doubt = _nuclei(atlas, kept_n) or (not has_totals and _too_few(atlas, statistics, organism))
        if options.organism or not doubt:
            return scale(ORGANISMS[organism].total_mrna, DEFAULT_SIGMA, MOLECULES, reason)
        reason = f"{reason}, but {doubt}"
    total = max(RELATIVE_TOTAL, 2 * int(statistics.whole_size_n.max()))
    return scale(total, DEFAULT_SIGMA, RELATIVE, reason)


def _nuclei(atlas: Atlas, kept_n: np.ndarray) -> str | None:
    suspension = atlas.column(SUSPENSION)
    if suspension is not None and suspension.isin(["nucleus"])[kept_n].mean() > TOLERATED_SHARE:
        return "nuclei hold only part of a cell's mRNA"
    return None


def _too_few(atlas: Atlas, statistics: Statistics, organism: str) -> str | None:
    genes = atlas.var[statistics.coverage.measured_pg.any(axis=0) & (atlas.var["not_mrna"] == "")]
    if len(genes) < ORGANISMS[organism].least_genes:
        return f"{len(genes):,} genes are not its whole transcriptome"
    if "highly_variable" in genes and genes["highly_variable"].isin([True]).all():
        return "only its highly variable genes are left"
    return None
