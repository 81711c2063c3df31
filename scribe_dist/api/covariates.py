"""What a factorization is told of each cell: its exposure, its dataset and its measured genes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from scribe_dist.anchors.choosing import labels_of, required_column
from scribe_dist.anchors.scale import Scale
from scribe_dist.anchors.statistics import Statistics
from scribe_dist.api.options import Options
from scribe_dist.api.record import Census
from scribe_dist.atlas.source import Atlas
from scribe_dist.engine.population import Population
from scribe_dist.engine.rounds import Rounds
from scribe_dist.errors import InputError
from scribe_dist.models.contract import Arrays, Cells

LIBRARY_SIZE, CAPTURE, GIVEN = "library_size", "capture", "an array"
NO_FITTED_GENES = "no fitted genes"
MOST_DATASETS = 2_000
EXPOSURES = 1e-9, 1e12


@dataclass(frozen=True, kw_only=True)
class CovariateOptions(Options):
    exposure: Any = None
    dataset_key: str | None = None

    FITS_POOLED_GENE = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.dataset_key, str | None):
            raise InputError(f"dataset_key must name a column of obs, not {self.dataset_key!r}.")
        shape = np.shape(self.exposure)
        if self.exposure_name == GIVEN and not (shape and shape[1:] in [(), (1,)]):
            raise InputError(
                'exposure must be "library_size", "capture", a column of obs, or a number for '
                f"each cell, not values of the shape {shape}."
            )

    def check(self, atlas: Atlas) -> None:
        self.stated_exposure(atlas)

    @property
    def exposure_name(self) -> str | None:
        return self.exposure if isinstance(self.exposure, str | None) else GIVEN

    @property
    def uses_scale(self) -> bool:
        return self.exposure_name == CAPTURE

    @property
    def label_columns(self) -> list[str]:
        return [] if self.dataset_key is None else [self.dataset_key]

    @property
    def columns(self) -> list[str]:
        return self.label_columns + [self.exposure] * isinstance(self.exposure, str)

    def stated_exposure(self, atlas: Atlas) -> np.ndarray | None:
        """Over all the cells, where it is the user's own."""
        if self.exposure_name in (None, LIBRARY_SIZE, CAPTURE):
            return None
        if isinstance(self.exposure, str):
            column = required_column(atlas, self.exposure, also=(LIBRARY_SIZE, CAPTURE))
        else:
            column = _in_atlas_order(self.exposure, atlas)
        if not pd.api.types.is_numeric_dtype(column):
            raise InputError(
                f"The exposure ({self.exposure_name}) must hold numbers, not {column.dtype}."
            )
        return column.to_numpy(float, na_value=np.nan)

    def record(self) -> dict[str, Any]:
        record = super().record() | {
            "exposure": self.exposure_name,
            "dataset_key": self.dataset_key,
        }
        return {name: value for name, value in record.items() if name not in self.WITHOUT}


class Covariates(NamedTuple):
    """Of the kept cells. A stratum is those of one dataset that measured one panel of genes."""

    exposure_n: np.ndarray
    stratum_n: np.ndarray
    dataset_l: np.ndarray
    panel_l: np.ndarray
    datasets: pd.Index | None

    @property
    def given(self) -> Arrays:
        return {"exposure": self.exposure_n, "stratum": self.stratum_n}


def covariates(
    census: Census, options: CovariateOptions, statistics: Statistics, scale: Scale
) -> Covariates:
    index_n, panel_n = census.population.given["index"], census.population.given["panel"]
    dataset_n, datasets = np.zeros(len(index_n), int), None
    if options.dataset_key is not None:
        level_n, levels = labels_of(census.atlas, options.dataset_key)
        used, dataset_n = np.unique(level_n[index_n], return_inverse=True)
        if len(datasets := levels[used]) > MOST_DATASETS:
            raise InputError(
                f"obs[{options.dataset_key!r}] has {len(datasets):,} levels, and the limit is "
                f"{MOST_DATASETS:,}. dataset_key is for chemistries, studies or samples."
            )
    n_panels = int(panel_n.max()) + 1
    strata, stratum_n = np.unique(dataset_n * n_panels + panel_n, return_inverse=True)
    exposure_n = _exposure(census, options, statistics, scale).astype(np.float32)
    return Covariates(
        exposure_n, stratum_n.astype(np.int32), *np.divmod(strata, n_panels), datasets
    )


def cell_table(
    census: Census, known: Covariates, rounds: Rounds, cells: Population, program_k: np.ndarray
) -> xr.Dataset:
    """A result's cells, before their programs. Those with no count that the model sees get none."""
    columns = {"exposure": known.exposure_n}
    if known.datasets is not None:
        columns["dataset"] = known.datasets.to_numpy(object)[known.dataset_l[known.stratum_n]]
    size_n = census.per_cell["library_size"][cells.given["index"]].astype(float)
    if cells.view and not cells.view.changes_nothing:
        columns["matched_counts"] = size_n
        for rows, found in rounds.over_cells(_sizes, (), cells, "genes"):
            size_n[rows] = found["size"]
    table = census.cells(columns).assign_coords(program=program_k)
    reason_n = table["excluded"].values.copy()
    reason_n[census.rows_of_kept[size_n == 0]] = NO_FITTED_GENES
    return table.assign(excluded=table["excluded"].copy(data=reason_n))


def _sizes(_: tuple, cells: Cells, own: Arrays | None) -> Arrays:
    return {"size": cells.library_size_n}


def intensity_units(exposure_name: str | None, scale_units: str) -> str:
    units = {None: "counts", LIBRARY_SIZE: "counts per count", CAPTURE: scale_units}
    return units.get(exposure_name, "counts per unit of exposure")


def _exposure(
    census: Census, options: CovariateOptions, statistics: Statistics, scale: Scale
) -> np.ndarray:
    index_n, coverage = census.population.given["index"], statistics.coverage
    if options.exposure_name == CAPTURE:
        if objection := scale.objection(statistics):
            raise InputError(objection)
        return scale.capture(statistics)
    if options.exposure_name == LIBRARY_SIZE:
        return census.per_cell["library_size"][index_n] / coverage.share_p[coverage.panel_n]
    if (stated_n := options.stated_exposure(census.atlas)) is None:
        return np.ones(statistics.n_cells)
    least, most = EXPOSURES
    if len(wrong := index_n[~((stated_n[index_n] >= least) & (stated_n[index_n] <= most))]):
        raise InputError(
            f"The exposure ({options.exposure_name}) of cell {census.atlas.cell_names[wrong[0]]!r} "
            f"is {stated_n[wrong[0]]:g}. It must be from {least:g} to {most:g}, and is not in "
            f"{len(wrong):,} cells. Give it unlogged, or leave those cells out."
        )
    return stated_n[index_n]


def _in_atlas_order(values: Any, atlas: Atlas) -> pd.Series:
    """Matched by name if they have names, and else in the order in which the user has the cells."""
    column = values.to_series() if hasattr(values, "to_series") else values
    if not isinstance(column, pd.Series):
        column = pd.DataFrame(values).iloc[:, 0]
    names = atlas.cell_names[atlas.order]
    if pd.api.types.is_string_dtype(column.index) and not np.array_equal(column.index, names):
        if column.index.has_duplicates:
            raise InputError("The exposure's cell names repeat. Give it as a plain array.")
        return column.reindex(atlas.cell_names)
    if len(column) != len(names):
        raise InputError(f"The exposure has {len(column):,} values for {len(names):,} cells.")
    return column.iloc[np.argsort(np.arange(len(names))[atlas.order])]
