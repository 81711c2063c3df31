"""The entry point `survey`, and its result."""

from typing import Any

from dask.system import CPU_COUNT

from scribe_dist.anchors.scale import mean_anchors
from scribe_dist.api.census import surveyed
from scribe_dist.api.options import Options
from scribe_dist.api.record import Census
from scribe_dist.atlas.source import Source
from scribe_dist.results.result import Result


class Survey(Result):
    """Library sizes, gene statistics and anchors, from one pass over the counts."""

    kind = "survey"

    def _facts(self) -> dict[str, str]:
        memory, scratch = (self.attrs[f"fit_{name}_bytes"] / 1e9 for name in ("memory", "scratch"))
        needs = f"needs about {memory:.1f} GB of memory here, and {scratch:.1f} GB of scratch space"
        return {**super()._facts(), **self._scale_facts(), "a fit": needs}


def survey(source: Source, **options: Any) -> Survey:
    """Read and check the counts once, for library sizes, gene statistics and anchors.

    `source` and the options are those of `fit_zarr`, less those that choose a model.
    """
    chosen = Options.parse(options)
    with surveyed(source, chosen, sampling=None) as (_, census, _):
        statistics = census.population.statistics
    if objection := census.scale.objection(statistics):
        census.notes.append(f"A fit would be refused. {objection}")
    anchor_g, anchor_cv_g = mean_anchors(statistics, census.scale)
    genes = {
        "total_counts": statistics.total_counts_g,
        "n_cells": statistics.n_cells_g,
        "mean": statistics.total_counts_g / statistics.n_measuring_g,
        "variance": statistics.variance_g,
        "anchor": anchor_g,
        "anchor_cv": anchor_cv_g,
    }
    needs = {
        "fit_memory_bytes": _memory_for_a_fit(census),
        "fit_scratch_bytes": census.scratch_bytes,
    }
    result = Survey(census.genes(genes), census.cells({}), census.attrs(chosen) | needs)
    if chosen.out is not None:
        result.save(chosen.out, chosen.overwrite)
    return result


def _memory_for_a_fit(census: Census) -> int:
    """On this machine, without a cluster. The terms are fitted to docs/benchmarks.md."""
    n_cells, n_genes = census.atlas.n_cells, len(census.atlas.var)
    n_threads = min(CPU_COUNT, len(census.population.shards))
    return int(6e8 + 1e8 * n_threads + 400 * n_cells + 5_000 * n_genes)
