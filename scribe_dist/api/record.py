"""What the census found, and how it goes into a result."""

from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from scribe_dist.anchors.choosing import NOT_CHOSEN
from scribe_dist.anchors.missing import UNMEASURED
from scribe_dist.anchors.scale import Scale
from scribe_dist.api.options import SurveyOptions
from scribe_dist.atlas.source import Atlas
from scribe_dist.engine.scan import Population, Sample
from scribe_dist.models.contract import Arrays
from scribe_dist.results.variables import table

PACKAGES = ("scribe-dist", "anndata", "dask", "jax", "numba", "numpy", "xarray", "zarr")


class Census(NamedTuple):
    atlas: Atlas
    population: Population
    sample: Sample
    scale: Scale
    min_counts: int
    per_cell: Arrays
    """What is known of every cell, excluded or not."""
    chosen_g: np.ndarray
    missing_genes: list[str | None]
    """What each file's are, if it lacks any."""
    scratch_bytes: int
    notes: list[str]

    def genes(self, columns: Arrays) -> xr.Dataset:
        """The pooled gene, which is the last if there is one, is not reported."""
        var, statistics = self.atlas.var, self.population.statistics
        n_measuring_g = statistics.coverage.sum_where_measured()[: len(var)]
        reason_g = var["not_mrna"].to_numpy(object, copy=True)
        reason_g[(reason_g == "") & (n_measuring_g == 0)] = UNMEASURED
        if "ambiguous" in var:
            reason_g[var["ambiguous"].to_numpy()] = "ambiguous name"
        reason_g[~self.chosen_g] = NOT_CHOSEN
        columns = {name: column[: len(var)] for name, column in columns.items()}
        if (left_out_g := reason_g != "").any():
            columns = {name: np.where(left_out_g, np.nan, each) for name, each in columns.items()}
        if statistics.partial:
            columns["n_cells_measured"] = n_measuring_g
        for name in ("gene_id", "symbol"):
            if name in var and not np.array_equal(var[name], var.index):
                columns[name] = var[name].fillna("").to_numpy(object)
        return table("gene", var.index, columns | {"excluded": reason_g}, self.scale.units)

    def cells(self, columns_of_kept: Arrays) -> xr.Dataset:
        atlas, kept_n, columns = self.atlas, self.per_cell["excluded"] == "", dict(self.per_cell)
        for name, values in columns_of_kept.items():
            columns[name] = values
            if not kept_n.all():
                blank = np.nan if values.dtype.kind == "f" else False
                columns[name] = np.full(len(kept_n), blank, values.dtype)
                columns[name][kept_n] = values
        if atlas.is_collection:
            columns["file"] = np.array([file.name for file in atlas.files], object)[atlas.file_n]
        columns = {name: values[atlas.order] for name, values in columns.items()}
        return table("cell", atlas.cell_names[atlas.order], columns, self.scale.units)

    def attrs(self, options: SurveyOptions) -> dict[str, Any]:
        files = self.atlas.files
        return {
            "source": [file.path for file in files] if self.atlas.is_collection else files[0].path,
            "layer": ", ".join(dict.fromkeys(file.layer for file in files)),
            "files": [
                {
                    "source": file.path,
                    "layer": file.layer,
                    "layer_reason": file.layer_reason,
                    "n_cells": file.matrix.shape[0],
                    "n_genes": len(file.labels.var),
                    "missing_genes": missing,
                }
                for file, missing in zip(files, self.missing_genes, strict=True)
            ],
            "organism": self.scale.organism,
            "organism_reason": self.scale.organism_reason,
            "units": self.scale.units,
            "total_mrna": self.scale.total_mrna and float(self.scale.total_mrna),
            "total_mrna_sigma": self.scale.sigma,
            "scale_reason": self.scale.reason,
            "min_counts": self.min_counts,
            "notes": self.notes,
            "options": options.record(),
            "versions": {package: version(package) for package in PACKAGES},
        }
