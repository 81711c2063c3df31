"""Few array shapes, so that compiled code is reused between atlases."""

from typing import Any

import numpy as np


def padded(array: np.ndarray, mode: Any = "constant", axis: int = -1) -> np.ndarray:
    """Lengthen the genes' axis to one of four sizes per doubling."""
    n_genes, widths = array.shape[axis], [(0, 0)] * array.ndim
    widths[axis] = 0, -n_genes % max(512, 2 ** (n_genes.bit_length() - 3))
    return np.pad(array, widths, mode=mode)
