"""The options of a fit, composed: one likelihood, a prior family for each layer, and the strata."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from scribe_dist.models.families import GAUSSIAN, SHARED, Family

ODDS_LOCATION, EXTRA_LOCATION = 0.0, -5.0
WIDE, NARROW = 0.0, -2.0
"""Where the prior of a Gaussian family's scale is centred, before the softplus."""


@dataclass(frozen=True)
class Design:
    """A stratum is the cells of one group and one dataset. Only those that occur are listed.

    A group's coordinates are those of its priors: log μ (log r if canonical and not warped), log φ,
    and the extras. A stratum's are those of the likelihood; see `extras`.
    """

    odds_ratio: str = GAUSSIAN
    zero_inflation: str | None = None
    overdispersion: str | None = None
    mean_expression: str | None = None
    """Like the two above and the one below it names a family, or is None for no such layer."""
    capture_scaling: str | None = None
    canonical: bool = False
    anchor_sigma: float | None = None
    group_s: np.ndarray = field(default_factory=lambda: np.zeros(1, int))
    dataset_s: np.ndarray = field(default_factory=lambda: np.zeros(1, int))

    @cached_property
    def shapes(self) -> dict[str, Family]:
        """The families of a group's coordinates after the first."""
        extras = {"gate": self.zero_inflation, "omega": self.overdispersion}
        return {"phi": Family(self.odds_ratio, ODDS_LOCATION, WIDE)} | {
            name: Family(family, EXTRA_LOCATION, NARROW)
            for name, family in extras.items()
            if family
        }

    @property
    def extras(self) -> tuple[str, ...]:
        return tuple(self.shapes)[1:]

    @property
    def is_plain(self) -> bool:
        """One negative binomial for each gene."""
        return not self.extras and len(self.group_s) == 1

    @property
    def is_warped(self) -> bool:
        """φ is taken in another coordinate; see `shapes`."""
        return bool(self.extras) and self.odds_ratio != SHARED

    @property
    def stragglers(self) -> float:
        """The share of the means that need not settle: those between two modes, or on a ridge."""
        return 0.005 if self.extras else 0.001 * (not self.is_plain)

    @property
    def deviations(self) -> Family | None:
        return Family(self.mean_expression, None, WIDE) if self.mean_expression else None

    @property
    def compares_datasets(self) -> bool:
        """Else nothing tells a dataset's deviation from its group's mean, and it is taken as 0."""
        return len(self.group_s) > len(self.members)

    @property
    def totals(self) -> Family | None:
        return Family(self.capture_scaling, None, NARROW) if self.capture_scaling else None

    @cached_property
    def members(self) -> list[np.ndarray]:
        """Each group's strata."""
        return [np.flatnonzero(self.group_s == k) for k in range(self.group_s.max() + 1)]

    @cached_property
    def to_reported(self) -> np.ndarray:
        """From a group's coordinates to log μ, log φ and the extras."""
        matrix_dd = np.eye(1 + len(self.shapes))
        matrix_dd[0, 1] = -float(self.canonical and not self.is_warped)
        return matrix_dd

    @cached_property
    def from_reported(self) -> np.ndarray:
        """From those to a stratum's coordinates."""
        matrix_dd = np.eye(1 + len(self.shapes))
        if self.zero_inflation:
            matrix_dd[:2, 2] = -1, 1
        return matrix_dd

    @cached_property
    def to_stratum(self) -> np.ndarray:
        return self.from_reported @ self.to_reported

    @cached_property
    def odds_d(self) -> np.ndarray:
        """Takes a stratum's coordinates to log φ."""
        return np.linalg.inv(self.from_reported)[1]

    @cached_property
    def shift_d(self) -> np.ndarray:
        """How a stratum's coordinates move with the common scale, which the counts cannot see."""
        return np.array([1.0, -1.0] + [0.0] * len(self.extras))

    @cached_property
    def group_shift_d(self) -> np.ndarray:
        return np.linalg.solve(self.to_stratum, self.shift_d)
