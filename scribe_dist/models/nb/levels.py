"""The prior of log μ (or log r): normal over genes, and with groups Student's t about each gene's.

Each group has a location of its own, so that the tie has no say in its common scale.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from scribe_dist.models.quantiles import LEVELS, Z95
from scribe_dist.models.sites import Cavity, Normal

LOCATION_PRIOR_SD, SPREAD_PRIOR_SD = 10.0, 5.0
FREEDOM, LOG_TIE_PRIOR, LEAST_TIE = 4, np.log(0.5), 0.25
"""With a smaller scale a small group's marker would need more than five counts to stand out."""
WIDENING = (stats.t.ppf(LEVELS[-1], FREEDOM) / Z95) ** 2 - 1
"""What the tails add to a variance that the prior alone decides, for a 95% interval."""
LARGEST_STEP = 0.5


class Levels(NamedTuple):
    location_k: np.ndarray
    log_spread: float
    log_tie: float
    variance_kg: np.ndarray
    """Of a group about the gene's level, as its local scale now stands. It is 0 for one group."""

    @classmethod
    def near(cls, level_kg: np.ndarray, informs_g: np.ndarray) -> "Levels":
        # Wide at first, so that a marker finds the mode that its own counts favour.
        variance_kg = np.full(level_kg.shape, float(len(level_kg) > 1))
        known_kg = level_kg[:, informs_g > 0]
        return cls(known_kg.mean(axis=1), np.log(known_kg.std() + 0.2), LOG_TIE_PRIOR, variance_kg)

    def first_prior(self, level_g: np.ndarray) -> Normal:
        """Of a group that starts at these levels."""
        if len(self.location_k) > 1:
            return Normal(level_g, self.variance_kg[0])
        return Normal(self.location_k[0], np.exp(2 * self.log_spread))


def update(
    levels: Levels, cavity: Cavity, informs_g: np.ndarray, rate: float
) -> tuple[Levels, Normal, float]:
    """From all groups' cavities. Also each one's prior given the others, and a term of the ELBO."""
    location_k, log_spread, log_tie, variance_kg = levels
    pull_kg, stiffness_kg = cavity.pull(Normal(location_k[:, None], variance_kg))
    stiffness_g, spread = stiffness_kg.sum(axis=0), np.exp(log_spread)
    variance_g = 1 / (spread**-2 + stiffness_g)
    gradient_k = pull_kg @ informs_g - stiffness_kg @ (informs_g * variance_g * pull_kg.sum(axis=0))
    information_kk = np.diag(stiffness_kg @ informs_g + LOCATION_PRIOR_SD**-2)
    information_kk -= (stiffness_kg * (informs_g * variance_g)) @ stiffness_kg.T
    step_k = np.linalg.solve(information_kk, gradient_k - location_k / LOCATION_PRIOR_SD**2)
    step_k = rate * step_k.clip(-LARGEST_STEP, LARGEST_STEP)
    pull_kg -= stiffness_kg * step_k[:, None]
    location_k, pull_g = location_k + step_k, pull_kg.sum(axis=0)

    prior_bend = (spread / SPREAD_PRIOR_SD) ** 2
    (_, score), (_, (_, information)) = Cavity(pull_g, stiffness_g).scores(
        Normal(0, spread**2), informs_g
    )
    log_spread += rate * _clipped((score + 1 - prior_bend) / (information + max(2 * prior_bend, 1)))
    precision_g = np.exp(-2 * log_spread) + stiffness_g
    others_kg = 1 / (np.exp(-2 * log_spread) + (stiffness_g - stiffness_kg))
    prior = Normal(location_k[:, None] + others_kg * (pull_g - pull_kg), others_kg + variance_kg)

    log_gain = log_spread - (prior_bend + location_k @ location_k / LOCATION_PRIOR_SD**2) / 2
    if len(location_k) > 1:
        # Each group's ELBO counts the gene's level under the others' posterior, and not just once.
        own_g = np.log(precision_g) + 2 * log_spread + pull_g**2 / precision_g**2 / spread**2
        log_gain += _overcount(pull_kg, pull_g, precision_g, others_kg, own_g) @ informs_g
        pull_kg, stiffness_kg = cavity.pull(prior)
        informed_kg = variance_kg * stiffness_kg
        square_kg = variance_kg * (1 + variance_kg * pull_kg**2 - informed_kg)
        score = ((square_kg / variance_kg - 1) @ informs_g).sum() + LOG_TIE_PRIOR - log_tie
        step = rate * _clipped(score / (2 * (informed_kg**2 @ informs_g).sum() + 1))
        step = max(step, np.log(LEAST_TIE) - log_tie)
        # A gene that its counts do not inform follows the scale at once.
        square_kg += np.expm1(2 * step) * (variance_kg - variance_kg * informed_kg)
        log_tie += step
        variance_kg = (FREEDOM * np.exp(2 * log_tie) + square_kg) / (FREEDOM + 1)
        ratio_kg = np.exp(2 * log_tie) / variance_kg
        log_gain += FREEDOM / 2 * ((np.log(ratio_kg) + 1 - ratio_kg) @ informs_g).sum()
        prior = prior._replace(variance=others_kg + variance_kg)
    return Levels(location_k, log_spread, log_tie, variance_kg), prior, log_gain


def _overcount(
    pull_kg: np.ndarray,
    pull_g: np.ndarray,
    precision_g: np.ndarray,
    others_kg: np.ndarray,
    own_g: np.ndarray,
) -> np.ndarray:
    moved_kg = pull_g / precision_g - others_kg * (pull_g - pull_kg)
    return ((np.log(precision_g * others_kg) + moved_kg**2 / others_kg).sum(axis=0) - own_g) / 2


def _clipped(step: float) -> float:
    return float(np.clip(step, -LARGEST_STEP, LARGEST_STEP))
