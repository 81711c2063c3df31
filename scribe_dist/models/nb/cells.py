"""The local step: fit each cell's capture to its stratum's genes, and sum the cells up."""

from typing import NamedTuple

import numpy as np

from scribe_dist.anchors.scale import Scale
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.models import lattice
from scribe_dist.models.contract import Arrays, Cells, Patch, Summary
from scribe_dist.models.lattice import STENCIL
from scribe_dist.models.nb import capture
from scribe_dist.models.nb.likelihood import Gaussian
from scribe_dist.models.nb.rows import Rows
from scribe_dist.models.threads import each_of

SCALING_MARGIN = 2.0
"""How much farther the lattice reaches each way, where datasets have totals of their own."""


class Stratum(NamedTuple):
    """All that a stratum's cells need, but for the genes' posterior."""

    rows: Rows
    panel_p: np.ndarray
    """The panels that they have, in order."""
    log_ratio: float = 0.0
    """Of their dataset's total mRNA to the scale's."""


class Tables(NamedTuple):
    table_rj: np.ndarray
    exposure_pj: np.ndarray


class Shared(NamedTuple):
    scale: Scale
    log_capture_j: np.ndarray
    strata: dict[int, Stratum]
    tables: dict[int, Tables]
    """Empty where capture is fixed."""


def capture_nodes(scale: Scale, statistics: Statistics, has_totals: bool) -> np.ndarray:
    centre_n, spare = np.log(scale.capture(statistics)), SCALING_MARGIN * has_totals
    below, above = capture.MARGINS if scale.sigma else (lattice.REACH, lattice.REACH)
    return lattice.nodes_covering(centre_n.min() - below - spare, centre_n.max() + above + spare)


def share(
    scale: Scale,
    log_capture_j: np.ndarray,
    used_pg: np.ndarray,
    strata: dict[int, tuple[Stratum, Gaussian]],
) -> Shared:
    """`used` has the genes that inform the cells of each panel."""
    pairs = list(strata.values())

    def tables_of(place: int) -> Tables:
        stratum, q = pairs[place]
        return Tables(*stratum.rows.table(q, log_capture_j, used_pg[stratum.panel_p]))

    tables = dict(zip(strata, each_of(len(pairs), tables_of), strict=True)) if scale.sigma else {}
    return Shared(scale, log_capture_j, {s: each for s, (each, _) in strata.items()}, tables)


def local_step(shared: Shared, cells: Cells) -> tuple[Summary, Arrays]:
    nodes_j, library_size_n = shared.log_capture_j, cells.library_size_n.astype(float)
    # A total of one molecule saturates every cell, which is the model without capture.
    centre_n = np.log(cells.given["size"] / (shared.scale.total_mrna or 1))
    # A saturated cell is held at ν = 1, and has no say in the common scale.
    held_n = (centre_n > 0) | (not shared.tables)
    held_x, parts = np.minimum(centre_n[held_n], 0), []
    for number, where, some in cells.split(cells.given["stratum"]):
        stratum = shared.strata[number]
        centre_n[where] -= stratum.log_ratio
        panel_n = np.searchsorted(stratum.panel_p, some.given["panel"])
        parts.append((number, where, panel_n, *stratum.rows.seen_by(some)))

    own = {"log_capture": np.empty((len(held_n), 3), np.float32)}
    first_n, weights_ns = np.empty(len(held_n), np.int32), np.empty((len(held_n), STENCIL))
    offset_n, elbo = np.zeros(len(held_n)), library_size_n[held_n] @ held_x
    if shared.tables:
        window_n = lattice.first_node(centre_n, nodes_j, capture.WINDOW, capture.WINDOW_BELOW)
        gathered_nw = np.empty((len(held_n), capture.WINDOW))
        for number, where, panel_n, some, basis in parts:
            table_rj, exposure_pj = shared.tables[number]
            table_rj = table_rj if basis is None else basis @ table_rj
            nodes_nw = window_n[where, None] + np.arange(capture.WINDOW)
            gathered_nw[where] = exposure_pj[panel_n[:, None], nodes_nw]
            gathered_nw[where] += some.gather(table_rj, window_n[where], capture.WINDOW)
        inputs = library_size_n, centre_n, ~held_n, window_n, gathered_nw
        own, sums = cells.map(
            capture.fit_capture, capture.Shared(shared.scale.sigma, nodes_j), *inputs
        )
        first_n, weights_ns, offset_n = (own.pop(name) for name in ("first", "weights", "offset"))
        elbo += sums["elbo"]
    first_n[held_n], weights_ns[held_n] = lattice.stencil(held_x, nodes_j)
    own["log_capture"][held_n], offset_n[held_n] = held_x[:, None], 0

    summary: Summary = {"elbo": elbo}
    for number, where, panel_n, some, basis in parts:
        stratum, first = shared.strata[number], int(first_n[where].min())
        width = first_n[where].max() + STENCIL - first
        band_rw = some.scatter(weights_ns[where], first_n[where] - first, width)
        band_rw = band_rw if basis is None else basis.T @ band_rw
        rows = np.flatnonzero(np.abs(band_rw) @ np.ones(width, band_rw.dtype)).astype(np.int32)
        slots_ns = (panel_n * len(nodes_j) + first_n[where])[:, None] + np.arange(STENCIL)
        n_slots = len(stratum.panel_p) * len(nodes_j)
        cells_pj = np.bincount(slots_ns.ravel(), weights_ns[where].ravel(), n_slots)
        summary |= {
            f"rows {number}": Patch(
                (stratum.rows.n_rows, len(nodes_j)), rows, first, band_rw.take(rows, 0)
            ),
            f"cells {number}": cells_pj.reshape(-1, len(nodes_j)),
            f"free {number}": np.array([np.sum(~held_n[where]), offset_n[where].sum()]),
        }
    return summary, own
