"""Anderson acceleration of a fixed-point iteration whose every step costs a pass over the data."""

from typing import NamedTuple

import numpy as np

MEMORY = 5


class Trail(NamedTuple):
    """The last few outputs of the iteration, and how far each lay from its input."""

    outputs: tuple[np.ndarray, ...] = ()
    residuals: tuple[np.ndarray, ...] = ()


def extrapolate(
    trail: Trail, given: np.ndarray, output: np.ndarray, weight: np.ndarray
) -> tuple[Trail, np.ndarray]:
    """The next input: the mix of recent outputs whose mixed, weighted residual is least."""
    residual = output - given

    def size(vector: np.ndarray) -> float:
        return float(np.linalg.norm(weight * vector))

    if trail.residuals and size(residual) > size(trail.residuals[-1]):
        trail = Trail()  # the linear picture failed, so start it afresh
    trail = Trail((*trail.outputs, output)[-MEMORY:], (*trail.residuals, residual)[-MEMORY:])
    if len(trail.outputs) == 1:
        return trail, output
    changes = (weight * np.diff(trail.residuals, axis=0)).reshape(len(trail.outputs) - 1, -1)
    mix = np.linalg.lstsq(changes.T, (weight * residual).ravel(), rcond=1e-3)[0]
    jump = -np.tensordot(mix, np.diff(trail.outputs, axis=0), 1)
    return trail, output + jump / max(1, np.abs(jump).max())
