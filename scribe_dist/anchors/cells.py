"""Which barcodes are cells, and how many of their counts the matrix leaves out."""

import numpy as np
import pandas as pd

from scribe_dist.atlas.checks import MAX_COUNT
from scribe_dist.atlas.source import Atlas

TOTALS_COLUMNS = ("total_counts", "n_counts", "nCount_RNA")
CLEAR_EXCESS = 1.1
MAX_AMBIENT_MEDIAN = 100


def whole_cell_totals(
    atlas: Atlas, wanted_n: np.ndarray, row_sum_n: np.ndarray
) -> tuple[str, np.ndarray] | None:
    """The column of totals taken before genes were cut, and its values for the wanted cells."""
    if (atlas.var["not_mrna"] != "").any():  # the totals may count antibodies or spike-ins
        return None
    for name in TOTALS_COLUMNS:
        column = atlas.column(name)
        if column is None or not pd.api.types.is_numeric_dtype(column):
            continue
        total_n = np.where(wanted_n, column.to_numpy(np.float64, na_value=np.nan), 0)
        are_counts = np.all((total_n == np.round(total_n)) & (total_n <= MAX_COUNT))
        # Totals of normalized values are fractional, or all alike, or below some row's sum.
        fall_short = np.sum(total_n < row_sum_n) > 0.01 * wanted_n.sum()
        if not are_counts or np.ptp(total_n[wanted_n]) == 0 or fall_short:
            continue
        if total_n.sum() > CLEAR_EXCESS * row_sum_n.sum():
            return name, np.maximum(total_n.astype(np.int64), row_sum_n)
    return None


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
