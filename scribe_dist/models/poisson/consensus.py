"""Match the programs of several runs, and merge them."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from scribe_dist.models.poisson.model import Guess

LEAST_LIKENESS = 0.5


def consensus(best: Guess, others: Sequence[Guess]) -> Guess:
    """Each of the best run's programs as the median of its matches that resemble it."""
    counts_gk = best.evidence.counts_gk
    shares = [_shares(counts_gk)]
    for other in others:
        partner_k, likeness_k = matched(counts_gk, other.evidence.counts_gk)
        theirs_gk = other.evidence.counts_gk[:, partner_k]
        shares.append(np.where(likeness_k >= LEAST_LIKENESS, _shares(theirs_gk), shares[0]))
    counts_gk = _shares(np.median(shares, axis=0)) * counts_gk.sum(axis=0)
    return best._replace(evidence=best.evidence._replace(counts_gk=counts_gk))


def matched(ours_gk: np.ndarray, theirs_gk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair two runs' allocated counts one to one: each of our programs' partner, and how alike.

    All programs share the abundant genes, so likeness is the correlation of their Pearson
    residuals from the average cell.
    """
    total_g = (ours_gk + theirs_gk).sum(axis=1, keepdims=True)
    average_g = total_g / total_g.sum()

    def unit_residuals(counts_gk: np.ndarray) -> np.ndarray:
        residual_gk = (_shares(counts_gk) - average_g) / np.sqrt(total_g + 1)
        return residual_gk / np.maximum(np.linalg.norm(residual_gk, axis=0), 1e-30)

    likeness_kk = unit_residuals(ours_gk).T @ unit_residuals(theirs_gk)
    if len(likeness_kk) == 1:  # the one program is the average cell
        likeness_kk[:] = 1
    ours_k, partner_k = linear_sum_assignment(likeness_kk, maximize=True)
    return partner_k, likeness_kk[ours_k, partner_k].clip(-1, 1)


def _shares(counts_gk: np.ndarray) -> np.ndarray:
    """A sparse prior can leave a program with no counts at all."""
    return counts_gk / np.maximum(counts_gk.sum(axis=0), 1e-30)
