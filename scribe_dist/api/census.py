"""What every entry point does first: read the counts, choose the cells and settle the scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr

from scribe_dist.anchors.cells import exclusions, pooled_counts
from scribe_dist.anchors.scale import RELATIVE, Scale
from scribe_dist.anchors.total import GET_MOLECULES, choose_scale
from scribe_dist.api.options import SurveyOptions
from scribe_dist.atlas.block import Block
from scribe_dist.atlas.parts import Choice, cut
from scribe_dist.atlas.source import Atlas, Source, open_atlas
from scribe_dist.destination import check_destination
from scribe_dist.engine.cluster import connect
from scribe_dist.engine.job import Job
from scribe_dist.engine.scan import Population, choose_sample, scan
from scribe_dist.errors import InputError
from scribe_dist.models.contract import Arrays
from scribe_dist.progress import Progress
from scribe_dist.results.variables import table

PACKAGES = ("scribe-dist", "anndata", "dask", "jax", "numba", "numpy", "xarray", "zarr")


class Census(NamedTuple):
    atlas: Atlas
    population: Population
    sample: list[Block]
    scale: Scale
    min_counts: int
    per_cell: Arrays
    """What is known of every cell, excluded or not."""
    notes: list[str]

    def genes(self, columns: Arrays) -> xr.Dataset:
        """The pooled gene, which is the last if there is one, is not reported."""
        names = self.atlas.var.index.astype(str)
        columns = {name: column[: len(names)] for name, column in columns.items()}
        columns["excluded"] = np.full(len(names), "", dtype=object)
        return table("gene", names, columns, self.scale.units)

    def cells(self, columns_of_kept: Arrays) -> xr.Dataset:
        kept_n, columns = self.population.choice.kept_n, {}
        for name, values in columns_of_kept.items():
            blank = np.nan if values.dtype.kind == "f" else False
            columns[name] = np.full(len(kept_n), blank, values.dtype)
            columns[name][kept_n] = values
        names = self.atlas.obs.index.astype(str)
        return table("cell", names, columns | self.per_cell, self.scale.units)

    def attrs(self, options: SurveyOptions) -> dict[str, Any]:
        return {
            "source": self.atlas.path,
            "layer": self.atlas.layer,
            "organism": self.scale.organism,
            "units": self.scale.units,
            "total_mrna": self.scale.total_mrna and float(self.scale.total_mrna),
            "total_mrna_sigma": self.scale.sigma,
            "scale_reason": self.scale.reason,
            "min_counts": self.min_counts,
            "notes": self.notes,
            "options": options.record(),
            "versions": {package: version(package) for package in PACKAGES},
        }


@contextmanager
def surveyed(
    source: Source, options: SurveyOptions, sampling: bool
) -> Iterator[tuple[Job, Census, Progress]]:
    """Inside the block the job is open, and its workers have the counts cached."""
    atlas = open_atlas(source, options.layer)
    if options.out is not None:
        check_destination(options.out, options.overwrite, atlas.path)
    with (
        atlas.naming_entries(),
        connect(options.client) as client,
        Job(client) as job,
        Progress(options.progress) as progress,
    ):
        yield job, _take(job, atlas, options, sampling, progress), progress


def _take(
    job: Job, atlas: Atlas, options: SurveyOptions, sampling: bool, progress: Progress
) -> Census:
    n_cells, n_genes = atlas.matrix.shape
    shards = job.distribute(cut(atlas.matrix, dask.config.get("scribe-dist.block-nonzeros", None)))

    def survey(stage: str, choice: Choice) -> tuple[Any, list[Block]]:
        progress.begin(stage, n_cells)
        sampled_n = choose_sample(choice.kept_n, int(atlas.matrix.offsets[-1]), options.seed)
        return scan(job, shards, choice, progress, sampled_n & sampling)

    statistics, sample = survey("survey", Choice(np.ones(n_cells, bool), None, n_genes))
    row_sum_n, notes = statistics.library_size_n, []
    if not row_sum_n.any():
        raise InputError(f"{atlas.place} holds no counts: every value is 0.")
    per_cell = {"library_size": row_sum_n, "n_genes": statistics.n_genes_n}
    column, pooled_n = pooled_counts(atlas.obs, row_sum_n) or (None, None)
    size_n = row_sum_n
    if pooled_n is not None:
        per_cell["pooled_counts"], size_n = pooled_n, row_sum_n + pooled_n
        notes.append(
            f"The matrix holds {row_sum_n.sum() / size_n.sum():.0%} of obs[{column!r}]. The other "
            "counts are taken as one pooled gene, so that the scale is the whole cell's."
        )

    min_counts, per_cell["excluded"] = exclusions(size_n, options.min_counts)
    choice = Choice(size_n >= min_counts, pooled_n, n_genes)
    if not choice.kept_n.any():
        raise InputError(
            f"No cell has min_counts={min_counts:,} counts: the largest has {size_n.max():,}."
        )
    if min_counts > 1 and not options.min_counts:
        notes.append(
            f"These look like raw droplets, so barcodes below the knee at {min_counts:,} counts "
            "are excluded as ambient. Set min_counts (--min-counts) to choose another limit."
        )
    if pooled_n is not None or size_n[~choice.kept_n].any():
        statistics, sample = survey("survey of the chosen cells", choice)
    else:  # only empty cells go, and they add nothing to the histogram
        statistics = statistics._replace(
            library_size_n=size_n[choice.kept_n], n_genes_n=statistics.n_genes_n[choice.kept_n]
        )

    scale = choose_scale(options.scale, atlas, statistics.library_size_n, pooled_n is not None)
    if scale.units == RELATIVE:
        notes.append(f"The scale is relative: compare genes with each other only. {GET_MOLECULES}")
    population = Population(shards, choice, statistics)
    return Census(atlas, population, sample, scale, int(min_counts), per_cell, notes)
