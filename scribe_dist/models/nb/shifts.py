"""The common scale of each stratum, and each dataset's total mRNA.

The counts cannot see (log μ + s, log φ − s, log ν − s), and alternating steps would crawl along it.
So the shifts s are solved for together, from the cells' priors and from what ties the genes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.models import families
from scribe_dist.models.families import Family
from scribe_dist.models.nb import shapes
from scribe_dist.models.nb.design import Design
from scribe_dist.models.sites import Cavity

LARGEST_STEP = 0.5


class Totals(NamedTuple):
    log_ratio_d: np.ndarray
    """Of each dataset's total mRNA to the scale's. There are none without capture scaling."""
    hyper_3: np.ndarray
    variance_d: np.ndarray
    """Of the normal prior that stands for the family."""


class Cells(NamedTuple):
    """What their priors say of each stratum's shift, given the scale's total."""

    precision_s: np.ndarray
    """0 where capture is fixed, and the shift with it."""
    mean_s: np.ndarray
    offset_s: np.ndarray
    """How far they lay from the priors under which they were fitted."""


class Step(NamedTuple):
    shift_s: np.ndarray
    log_ratio_d: np.ndarray
    covariance: np.ndarray
    """Of the shifts, and then the log ratios."""

    @property
    def distance(self) -> float:
        step = np.concatenate([self.shift_s, self.log_ratio_d])
        return float(np.max(np.abs(step) / np.sqrt(np.diag(self.covariance) + 1e-300)))


def newton(
    design: Design,
    cells: Cells,
    shift_s: np.ndarray,
    totals: Totals,
    of_genes: Sequence[tuple[np.ndarray, np.ndarray]],
    rate: float,
) -> Step:
    """`of_genes` has each group's gradient and information, in the shifts of its strata."""
    n_strata, n_totals = len(shift_s), len(totals.log_ratio_d)
    member_sd = design.dataset_s[:, None] == np.arange(n_totals)
    pull_s = cells.precision_s * _residual(design, cells, shift_s, totals)
    gradient = np.r_[pull_s, -pull_s @ member_sd - totals.log_ratio_d / totals.variance_d]
    information = np.diag(
        np.r_[cells.precision_s, cells.precision_s @ member_sd + 1 / totals.variance_d]
    )
    information[:n_strata, n_strata:] = -cells.precision_s[:, None] * member_sd
    information[n_strata:, :n_strata] = information[:n_strata, n_strata:].T
    for members, (gradient_s, information_ss) in zip(design.members, of_genes, strict=True):
        # Away from the optimum the sites can sum to negative curvature: take its size.
        values, vectors = np.linalg.eigh(information_ss)
        information[np.ix_(members, members)] += (vectors * np.abs(values)) @ vectors.T
        gradient[members] += gradient_s
    free = np.ix_(*[np.r_[cells.precision_s > 0, np.ones(n_totals, bool)]] * 2)
    covariance = np.zeros_like(information)
    covariance[free] = np.linalg.inv(information[free])
    step = covariance @ gradient
    step *= rate / max(np.abs(step).max() / LARGEST_STEP, 1)
    return Step(step[:n_strata], step[n_strata:], covariance)


def moved(family: Family | None, totals: Totals, step: Step) -> Totals:
    if family is None:
        return totals
    log_ratio_d = totals.log_ratio_d + step.log_ratio_d
    precision_d = 1 / np.diag(step.covariance)[len(step.shift_s) :]
    cavity = Cavity(precision_d * log_ratio_d, (precision_d - 1 / totals.variance_d).clip(0))
    hyper_3, variance_d = jax.device_get(_learn(family, totals.hyper_3, cavity))
    # Halfway, since each dataset's cavity holds the others' variances.
    return Totals(log_ratio_d, hyper_3, np.sqrt(variance_d * totals.variance_d))


def log_gain(design: Design, cells: Cells, shift_s: np.ndarray, totals: Totals) -> float:
    """The change in the cells' log prior, and the totals' own."""
    residual_s = _residual(design, cells, shift_s, totals)
    of_totals = totals.log_ratio_d**2 / totals.variance_d
    return float(cells.precision_s @ (cells.offset_s**2 - residual_s**2) - of_totals.sum()) / 2


def log_ratios(design: Design, totals: Totals) -> np.ndarray:
    """Of each stratum."""
    return totals.log_ratio_d[design.dataset_s] if design.totals else 0.0 * design.dataset_s


def _residual(design: Design, cells: Cells, shift_s: np.ndarray, totals: Totals) -> np.ndarray:
    return cells.mean_s + log_ratios(design, totals) - shift_s


@jax.jit
def _learn(family: Family, hyper_3: Array, cavity: Cavity) -> tuple[Array, Array]:
    everyone_d = jnp.ones(cavity.bend.shape)
    hyper_3, _ = families.learn(family, shapes.scale_evidence, hyper_3, cavity, everyone_d, 1.0, 1)
    log_joint_ld = shapes.scale_mixture(family, hyper_3, cavity).log_weight_lg
    return hyper_3, families.effective_variance(
        log_joint_ld, family.variances(hyper_3)[0], cavity.bend
    )
