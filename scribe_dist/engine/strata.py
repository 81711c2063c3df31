"""The survey's statistics again, for each set of cells that has genes of its own."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from scribe_dist.anchors.statistics import Statistics, summarize
from scribe_dist.atlas.block import Block, split
from scribe_dist.engine.job import Job
from scribe_dist.engine.population import Population, Portion
from scribe_dist.engine.workspace import Workspace
from scribe_dist.progress import Progress


def stratified(job: Job, cells: Population, progress: Progress) -> Population:
    """By `given["stratum"]`, which numbers them from 0. It takes one pass over cached blocks."""
    whole, stratum_n = cells.statistics, cells.given["stratum"]
    if not stratum_n.any():
        return cells
    progress.begin("survey by group and dataset", cells.n_cells, is_routine=True)
    shards, rows, portions = zip(*cells.portions(), strict=True)
    histograms: dict[int, sparse.csr_array] = {}
    for part, found in job.each(shards, _histograms, [(each,) for each in portions], paced=True):
        for stratum, histogram in found.items():
            histograms[stratum] = histograms.get(stratum, 0) + histogram
        progress.advance(rows[part].stop - rows[part].start)

    def of(stratum: int, members: np.ndarray) -> Statistics:
        partial = whole.partial and whole.partial._replace(panel_n=whole.partial.panel_n[members])
        return Statistics(histograms[stratum], whole.library_size_n[members], partial)

    members = np.split(np.argsort(stratum_n, kind="stable"), np.bincount(stratum_n).cumsum()[:-1])
    strata = tuple(of(*each) for each in enumerate(members))
    return replace(cells, statistics=whole._replace(strata=strata))


def _histograms(_: Workspace, blocks: list[Block], portion: Portion) -> dict[int, sparse.csr_array]:
    parts = split(portion.choice.apply(blocks), portion.given["stratum"])
    return {label: summarize(some, portion.choice.width).histogram_gk for label, _, some in parts}
