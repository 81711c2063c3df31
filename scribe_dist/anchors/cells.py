"""Which barcodes are cells, and how many of their counts the matrix leaves out."""

import numpy as np
import pandas as pd

from scribe_dist.atlas.checks import MAX_COUNT
from scribe_dist.atlas.source import Atlas

TOTALS_COLUMNS = ("total_counts", "n_counts", "nCount_RNA")
CLEAR_EXCESS = 1.1
MAX_AMBIENT_MEDIAN = 100


def whole_cell_totals(
    atlas: Atlas, row_sum_n: np.ndarray, wanted_n: np.ndarray, are_alike: bool
) -> tuple[list[str], np.ndarray | None]:
    """The columns of totals taken before genes were cut, and the wanted cells' totals.

    A cell without one is taken to have lost as much as the others of its file, or, if all files
    measured the same genes, as the other files.
    """
    total_n, columns = np.full(atlas.n_cells, np.nan), set()
    for file, rows in zip(atlas.files, atlas.rows, strict=True):
        if wanted_n[rows].any() and not file.has_other_features:  # its totals may count those
            for name in (name for name in TOTALS_COLUMNS if name in file.labels.obs):
                given_n = _as_totals(file.labels.obs[name], row_sum_n[rows], wanted_n[rows])
                if given_n is not None:
                    total_n[rows] = _filled(given_n, row_sum_n[rows])
                    columns.add(name)
                    break
    if not columns or not (are_alike or np.isfinite(total_n[wanted_n]).all()):
        return [], None
    total_n = np.maximum(_filled(total_n, row_sum_n) * wanted_n, row_sum_n).astype(np.int64)
    return sorted(columns), total_n if total_n.sum() > CLEAR_EXCESS * row_sum_n.sum() else None


def _as_totals(column: pd.Series, row_sum_n: np.ndarray, wanted_n: np.ndarray) -> np.ndarray | None:
    """Totals of normalized values are fractional, or all alike, or below some row's sum."""
    if not pd.api.types.is_numeric_dtype(column):
        return None
    total_n = np.where(wanted_n, column.to_numpy(np.float64, na_value=np.nan), np.nan)
    totals, sums = total_n[~np.isnan(total_n)], row_sum_n[~np.isnan(total_n)]
    if not sums.any() or (totals != np.round(totals)).any() or totals.max() > MAX_COUNT:
        return None
    return None if np.ptp(totals) == 0 or np.mean(totals < sums) > 0.01 else total_n


def _filled(total_n: np.ndarray, row_sum_n: np.ndarray) -> np.ndarray:
    is_known_n = ~np.isnan(total_n)
    ratio = total_n[is_known_n].sum() / row_sum_n[is_known_n].sum()
    return np.where(is_known_n, total_n, np.round(ratio * row_sum_n))


def knee(library_size_n: np.ndarray) -> int | None:
    """The least library size of a cell in a matrix of raw droplets; None for any other matrix."""
    sizes = np.sort(library_size_n[library_size_n > 0])
    if not sizes.size:
        return None
    # Weighted by counts, so that it is a real cell's size however many barcodes are ambient.
    cell = sizes[np.searchsorted(np.cumsum(sizes), 0.75 * sizes.sum())]
    if np.median(sizes) > min(cell / 100, MAX_AMBIENT_MEDIAN):
        return None
    # The rank plot is steepest where the fewest barcodes lie, within a factor of 1.5 each way.
    candidates = np.geomspace(cell / 100, cell / 2, 100)
    nearby = np.searchsorted(sizes, candidates * 1.5) - np.searchsorted(sizes, candidates / 1.5)
    return int(np.ceil(candidates[nearby.argmin()]))


def exclusions(library_size_n: np.ndarray, min_counts: int | None) -> tuple[int, np.ndarray]:
    """The least library size kept, and why each cell is left out ("" if it is not)."""
    least = min_counts or knee(library_size_n) or 1
    reasons = np.array(["", "min_counts" if min_counts else "ambient", "empty"], dtype=object)
    return least, reasons[(library_size_n < least).astype(int) + (library_size_n == 0)]
