"""How far each gene's log μ varies between datasets.

A gene's evidence for its scale is taken on a lattice of log scales, with its mean integrated out.
The genes are then solved under the one variance that shrinks as that scale's posterior does.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from scribe_dist.models import families
from scribe_dist.models.contract import Leaf
from scribe_dist.models.families import Family
from scribe_dist.models.lattice import REACH, SPACING, STENCIL, TO_POWERS
from scribe_dist.models.sites import Cavity

LOG_SCALES = np.arange(-7, 2.6, SPACING)
LARGEST_VARIANCE = 9.0
"""In a mean over scales. Those beyond it lie outside a 95% interval, and would swamp it."""


class Deviations(NamedTuple):
    hyper_3: Leaf
    variance_g: Leaf
    excess_g: Leaf
    """The posterior mean of the variance beyond that, which the intervals need."""


def update(
    family: Family,
    before: Deviations,
    groups: Iterable[tuple[Cavity, Sequence[Cavity]]],
    informs_g: np.ndarray,
    rate: float,
) -> tuple[Deviations, float]:
    """Of each group, its prior and its strata's likelihoods, as functions of a change in its mean.

    Also gives what the family adds to the ELBO.
    """
    evidence_vg = jnp.zeros((len(LOG_SCALES), len(informs_g)))
    log_precision_g, n_strata = np.zeros(len(informs_g)), 0
    for prior, strata in groups:
        sums_3vg = functools.reduce(_add_stratum, strata, jnp.zeros((3, *evidence_vg.shape)))
        evidence_vg = _add_group(evidence_vg, prior, sums_3vg)
        log_precision_g += sum(np.log(each.bend) for each in strata)
        n_strata += len(strata)
    inputs = evidence_vg, np.exp(log_precision_g / n_strata), informs_g, rate
    found, log_gain = jax.device_get(_learn(family, before, *inputs))
    return found, float(log_gain)


@jax.jit
def _add_stratum(sums_3vg: Array, stratum: Cavity) -> Array:
    variance_v1 = np.exp(2 * LOG_SCALES)[:, None]
    gain_vg = 1 / (1 + stratum.bend * variance_v1)
    value_vg = (stratum.slope**2 * variance_v1 * gain_vg + jnp.log(gain_vg)) / 2
    return sums_3vg + jnp.stack([value_vg, gain_vg * stratum.slope, gain_vg * stratum.bend])


@jax.jit
def _add_group(evidence_vg: Array, prior: Cavity, sums_3vg: Array) -> Array:
    value_vg, slope_vg, bend_vg = sums_3vg[0], sums_3vg[1] + prior.slope, sums_3vg[2] + prior.bend
    return evidence_vg + value_vg + (slope_vg**2 / bend_vg - jnp.log(bend_vg)) / 2


def _weights(variance_l: Array) -> Array:
    """Of the lattice's nodes, for each variance."""
    x_l = (jnp.log(variance_l) / 2).clip(LOG_SCALES[0], LOG_SCALES[-1])
    below_l = ((x_l - LOG_SCALES[0]) / SPACING).astype(int)
    first_l = (below_l + 1 - STENCIL // 2).clip(0, len(LOG_SCALES) - STENCIL)
    offset_l = x_l - LOG_SCALES[0] - SPACING * first_l - REACH
    weights_ls = jnp.stack([offset_l**power for power in range(STENCIL)], axis=1) @ TO_POWERS
    nodes_lsv = jax.nn.one_hot(first_l[:, None] + np.arange(STENCIL), len(LOG_SCALES))
    return (weights_ls[:, :, None] * nodes_lsv).sum(axis=1)


def _log_joint(family: Family, hyper_3: Array, evidence_vg: Array) -> Array:
    variance_l, log_weight_l = family.variances(hyper_3)
    return _weights(variance_l) @ evidence_vg + log_weight_l[:, None]


def _log_evidence(family: Family, hyper_3: Array, evidence_vg: Array) -> Array:
    return logsumexp(_log_joint(family, hyper_3, evidence_vg), axis=0)


@jax.jit
def _learn(
    family: Family,
    before: Deviations,
    evidence_vg: Array,
    precision_g: Array,
    informs_g: Array,
    rate: float,
) -> tuple[Deviations, Array]:
    evidence_vg -= evidence_vg.max(axis=0)
    hyper_3, _ = families.learn(
        family, _log_evidence, before.hyper_3, evidence_vg, informs_g, rate, 2
    )
    log_joint_lg = _log_joint(family, hyper_3, evidence_vg)
    variance_l = family.variances(hyper_3)[0].clip(*np.exp(2 * LOG_SCALES[[0, -1]]))
    wanted_g = families.effective_variance(log_joint_lg, variance_l, precision_g)
    variance_g = before.variance_g * (wanted_g / before.variance_g) ** rate
    gain_g = logsumexp(log_joint_lg, axis=0) - (_weights(variance_g).T * evidence_vg).sum(axis=0)
    mean_g = variance_l.clip(max=LARGEST_VARIANCE) @ jax.nn.softmax(log_joint_lg, axis=0)
    found = Deviations(hyper_3, variance_g, (mean_g - wanted_g).clip(0))
    return found, gain_g @ informs_g + family.log_hyperprior(hyper_3)
