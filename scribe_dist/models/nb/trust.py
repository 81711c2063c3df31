"""How far one iteration may move each gene of a stratum."""

import numpy as np

from scribe_dist.models.nb import extras
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.likelihood import Gaussian

RADIUS = 1.0
"""The most that any coordinate moves."""
SHARP_VARIANCE, SHARP_ALLOWANCE = 0.01**2, 25
"""A mean that is known this well is never a straggler, though it may lie this much farther off."""
SHRINK, REGROW, ANNEAL = np.float32(0.6), np.float32(1.1), np.float32(0.75)


def share_within_radius(move_dg: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(np.abs(move_dg).max(axis=0) / RADIUS, 1)


class Damping:
    """Of a prior's steps. Weak counts answer a change in it more than their sites foretell."""

    def __init__(self) -> None:
        self.size, self._last = 1.0, np.zeros(3)

    def observe(self, step_3: np.ndarray) -> None:
        overshot = step_3 @ self._last < -0.3 * self._last @ self._last
        self.size, self._last = (
            float(np.clip(self.size * (0.5 if overshot else 1.1), 0.05, 1)),
            step_3,
        )


class TrustRegion:
    """It tightens while a gene keeps overshooting.

    Where φ, the gate and ω explain the same variance, a few genes have no fixed point. So there
    each overshoot also lowers the longest step for good, and such a gene rests on its ridge.
    """

    def __init__(self, design: Design, q: Gaussian) -> None:
        self._least_e1 = np.array([extras.LEAST[name] for name in design.extras])[:, None]
        self.dampings = [Damping() for _ in design.shapes]
        self.sharp_distance = 0.0
        self._anneals = bool(design.extras)
        self._averaged = slice(1 if design.extras else 2)
        """The coordinates whose variance a site depends on."""
        self.size_g = np.ones(q.mean_dg.shape[1], np.float32)
        self._longest_g: np.ndarray | float = 1.0
        self._heading_hg = np.zeros((len(q.mean_dg) + 1, len(self.size_g)), np.float32)

    def move(
        self, q: Gaussian, target: Gaussian, variance_dg: np.ndarray
    ) -> tuple[Gaussian, np.ndarray]:
        """Also how far it has still to go, in sd of these variances."""
        move_dg, widening_22g = target.mean_dg - q.mean_dg, target.covariance_22g - q.covariance_22g
        move_dg[2:] = np.maximum(
            move_dg[2:], (q.mean_dg[2:] / 10).clip(self._least_e1) - q.mean_dg[2:]
        )
        widening_g = np.trace(widening_22g[self._averaged, self._averaged])
        heading_hg = np.concatenate([move_dg, widening_g[None]], dtype=np.float32)
        overshot_g = (
            np.einsum("hg,hg->g", heading_hg + 0.3 * self._heading_hg, self._heading_hg) < 0
        )
        distance_g = np.maximum(
            np.sqrt((move_dg**2 / variance_dg).max(axis=0)),
            np.abs(widening_g) / variance_dg[self._averaged].sum(axis=0) / 2,
        )
        is_sharp_g = variance_dg[0] < SHARP_VARIANCE
        self.sharp_distance = distance_g.max(where=is_sharp_g, initial=0) / SHARP_ALLOWANCE
        if self._anneals:
            self._longest_g = self._longest_g * np.where(
                overshot_g & (distance_g > 0.05), ANNEAL, 1
            )
            distance_g *= self._longest_g
        self.size_g = np.minimum(
            self.size_g * np.where(overshot_g, SHRINK, REGROW), self._longest_g
        )
        self._heading_hg, step_g = heading_hg, self.size_g * share_within_radius(heading_hg)
        covariance_22g = q.covariance_22g + step_g * widening_22g
        if self._anneals:
            covariance_22g[1, 1] = target.covariance_22g[1, 1]
        return Gaussian(q.mean_dg + step_g * move_dg, covariance_22g), distance_g.astype(np.float32)
