"""Few array shapes, so that compiled code is reused between atlases."""

from typing import Any

import numpy as np


def padded_length(length: int, per_doubling: int = 4) -> int:
    return length + -length % max(512, 2 ** (length.bit_length() - 1) // per_doubling)


def padded(array: np.ndarray, mode: Any = "constant", axis: int = -1) -> np.ndarray:
    """Lengthen the genes' axis to one of four sizes per doubling."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, padded_length(array.shape[axis]) - array.shape[axis]
    return np.pad(array, widths, mode=mode)
