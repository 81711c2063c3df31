"""What the census and the rounds found, and how it goes into a result."""

import warnings
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.choosing import NOT_CHOSEN
from scribe_dist.anchors.missing import UNMEASURED
from scribe_dist.anchors.scale import Scale
from scribe_dist.api.options import Options
from scribe_dist.atlas.source import Atlas
from scribe_dist.engine.population import Population
from scribe_dist.engine.rounds import Outcome
from scribe_dist.engine.scan import Sample
from scribe_dist.models.contract import Arrays
from scribe_dist.results.streaming import Piece
from scribe_dist.results.variables import Columns, described, table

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

    @property
    def gene_exclusions(self) -> np.ndarray:
        var, statistics = self.atlas.var, self.population.statistics
        reason_g = var["not_mrna"].to_numpy(object, copy=True)
        is_measured_g = statistics.coverage.measured_pg.any(axis=0)[: len(var)]
        reason_g[(reason_g == "") & ~is_measured_g] = UNMEASURED
        if "ambiguous" in var:
            reason_g[var["ambiguous"].to_numpy()] = "ambiguous name"
        reason_g[~self.chosen_g] = NOT_CHOSEN
        return reason_g

    def genes(self, given: Columns) -> xr.Dataset:
        """The pooled gene, which is the last if there is one, is not reported."""
        var, statistics, reason_g = self.atlas.var, self.population.statistics, self.gene_exclusions
        columns: dict[str, Any] = {
            name: each[..., : len(var)] for name, each in described("gene", given, "").items()
        }
        if (reason_g != "").any():
            is_in_g = xr.Variable("gene", reason_g == "")
            columns = {name: each.where(is_in_g) for name, each in columns.items()}
        if statistics.partial and "n_cells_measured" not in columns:
            columns["n_cells_measured"] = statistics.coverage.sum_where_measured()[: len(var)]
        for name in ("gene_id", "symbol"):
            if name in var and not np.array_equal(var[name], var.index):
                columns[name] = var[name].fillna("").to_numpy(object)
        return table("gene", var.index, columns | {"excluded": reason_g}, self.scale.units)

    def cells(self, columns_of_kept: Arrays) -> xr.Dataset:
        atlas, kept_n, columns = self.atlas, self.per_cell["excluded"] == "", dict(self.per_cell)
        for name, values in columns_of_kept.items():
            columns[name] = values
            if not kept_n.all():
                blank = {"f": np.nan, "O": ""}.get(values.dtype.kind, False)
                columns[name] = np.full(len(kept_n), blank, values.dtype)
                columns[name][kept_n] = values
        if atlas.is_collection:
            columns["file"] = np.array([file.name for file in atlas.files], object)[atlas.file_n]
        columns = {name: values[atlas.order] for name, values in columns.items()}
        return table("cell", atlas.cell_names[atlas.order], columns, self.scale.units)

    def saturated(self, saturated_n: np.ndarray) -> np.ndarray:
        if saturated_n.any():
            self.notes.append(
                f"Cells with more counts than total_mrna are held at a capture of 1 and flagged as "
                f"saturated: {saturated_n.sum():,} of them."
            )
        return saturated_n

    @property
    def rows_of_kept(self) -> np.ndarray:
        """Their places in a result, which has the cells in the user's order."""
        row_n = np.arange(self.atlas.n_cells)
        row_n[self.atlas.order] = row_n.copy()
        return row_n[self.population.given["index"]]

    def pieces(self, parts: Iterable[tuple[slice, Arrays]], units: str) -> Iterator[Piece]:
        """From the variables of runs of the kept cells. A second axis is that of the programs."""
        row_n = self.rows_of_kept
        for among_kept, found in parts:
            columns = {
                name: xr.Variable(("cell", "program")[: each.ndim], each)
                for name, each in found.items()
            }
            yield Piece(row_n[among_kept], described("cell", columns, units))

    def attrs(self, options: Options) -> dict[str, Any]:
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


def history_of(outcome: Outcome) -> xr.Dataset:
    rounds = pd.DataFrame(outcome.history)
    return table("round", rounds.index + 1, {name: rounds[name].to_numpy() for name in rounds})


def progress_of(outcome: Outcome) -> dict[str, Any]:
    return {"converged": bool(outcome.converged), "passes": outcome.passes}


def warn_unless_converged(outcome: Outcome) -> None:
    if not outcome.converged:
        message = f"The fit did not converge in {outcome.passes} passes; see its history."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
