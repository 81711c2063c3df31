"""The reported variables: each parameter's median and central 95% interval, and how they covary."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from scribe_dist.models import sites
from scribe_dist.models.contract import Arrays
from scribe_dist.models.families import GAUSSIAN, SHARED
from scribe_dist.models.nb import levels, overdispersion, shapes
from scribe_dist.models.nb.genes import Group, Optimum, Problem, layer
from scribe_dist.models.nb.joint import Joint, Posterior
from scribe_dist.models.quantiles import widened


class Described(NamedTuple):
    """One group. A loading is a correlation with one of some independent normal factors."""

    genes: Arrays
    strata: list[Arrays]
    """The means of its datasets, if there are any."""
    phi_prior_3: np.ndarray
    scale_sd: float


class _Factors(NamedTuple):
    """A group's reported coordinates, on the common scale, φ's location and then each gene's own."""

    loading_dfg: np.ndarray
    scale_sd: float
    on_scale_s: np.ndarray
    """Each shift's covariance with the first factor."""
    own_variance_s: np.ndarray


def describe(problem: Problem, optimum: Optimum, k: int) -> Described:
    design, joint, group = problem.design, optimum.joints[k], optimum.belief.groups[k]
    posterior = joint.posterior(group.prior)
    group = _with_joint_locations(group, joint, posterior, problem.informs_g)
    factors = _factors(problem, optimum, k, group, posterior)
    sd_dg = np.linalg.norm(factors.loading_dfg, axis=1)
    loading_dfg = factors.loading_dfg / sd_dg[:, None]
    correlation_dg = (loading_dfg[0] * loading_dfg).sum(axis=1)
    mean_dg = design.to_reported @ posterior.mean_dg
    log_phi_3g, phi_prior_3 = _log_phi(problem, optimum, k, group, posterior, factors)
    genes = {"loading": loading_dfg.astype(np.float32)}
    log_mu_3g, variance_g = np.tile(mean_dg[0], (3, 1)), sd_dg[0] ** 2
    for axis, name in enumerate(design.extras, 2):
        z_3g = layer(design, group, joint, None, axis).quantiles(group.learned[axis - 1])
        genes |= with_interval(name, expit(z_3g) if name == "gate" else np.exp(z_3g))
        if name == "gate":  # log μ is a line in this skewed coordinate, plus a normal
            slope_g = (correlation_dg[2] * sd_dg[0] / sd_dg[2]).clip(0, 1)
            log_mu_3g += slope_g * (np.logaddexp(0, z_3g) - mean_dg[2])
            variance_g = variance_g - (slope_g * sd_dg[2]) ** 2
    log_mu_3g = widened(log_mu_3g, variance_g)
    mu_3g, phi_3g = log_mu_3g - log_mu_3g[1], log_phi_3g - log_phi_3g[1]
    sides_3g = np.sqrt((mu_3g**2 + phi_3g**2 + 2 * correlation_dg[1] * mu_3g * phi_3g).clip(0))
    genes |= {
        **with_interval("mu", np.exp(log_mu_3g)),
        **with_interval("phi", np.exp(log_phi_3g)),
        **with_interval("r", np.exp(log_mu_3g[1] + log_phi_3g[1] + np.sign(phi_3g) * sides_3g)),
        **with_interval("p", expit(-log_phi_3g[::-1])),
    }
    strata = (
        list(_datasets(problem, joint, posterior, factors, log_mu_3g[1]))
        if design.deviations
        else []
    )
    return Described(genes, strata, phi_prior_3, factors.scale_sd)


def _with_joint_locations(
    group: Group, joint: Joint, posterior: Posterior, informs_g: np.ndarray
) -> Group:
    """Each prior's location was learned given the others', but they explain the same variance."""
    if len(group.learned) == 1:
        return group
    bend_ddg = joint.whole.bend_ddg
    stiffness_ddg = bend_ddg - np.einsum(
        "ijg,jkg,klg->ilg", bend_ddg, posterior.covariance_ddg, bend_ddg
    )
    effect_eg = np.concatenate([-np.ones((1, len(informs_g))), -np.expm1(-posterior.mean_dg[2:])])
    overlap_ee = (effect_eg[:, None] * effect_eg * stiffness_ddg[1:, 1:]) @ informs_g
    known_e = np.array([max(1 / each.location_variance - 1, 0) for each in group.learned])
    unit_e = np.sqrt(known_e / np.diag(overlap_ee).clip(1e-300))
    variance_e = np.diag(np.linalg.inv(overlap_ee * np.outer(unit_e, unit_e) + np.eye(len(unit_e))))
    learned = [
        each._replace(location_variance=np.clip(variance, each.location_variance, 1))
        for each, variance in zip(group.learned, variance_e, strict=True)
    ]
    return group._replace(learned=learned)


def _factors(
    problem: Problem, optimum: Optimum, k: int, group: Group, posterior: Posterior
) -> _Factors:
    design, members = problem.design, problem.design.members[k]
    share_s, covariance_ss = (
        problem.share_s[members],
        optimum.step.covariance[np.ix_(members, members)],
    )
    scale_sd = np.sqrt(share_s @ covariance_ss @ share_s)
    on_scale_s = covariance_ss @ share_s / (scale_sd or 1)
    rest_ss = covariance_ss - np.outer(on_scale_s, on_scale_s)
    effect_sdg = optimum.joints[k].shift_effects(posterior, share_s)
    own_ddg = np.einsum("sig,sjg->ijg", effect_sdg, np.tensordot(rest_ss, effect_sdg, 1))
    own_ddg += posterior.covariance_ddg
    if deviations := optimum.belief.deviations:
        moved_sdg = optimum.joints[k].deviation_effects(posterior)
        own_ddg += deviations.excess_g * np.einsum("sig,sjg->ijg", moved_sdg, moved_sdg)
    level_dg, odds_dg = posterior.covariance_ddg[:2] / group.prior.variance[:2, None]
    own_ddg += levels.WIDENING * optimum.belief.levels.variance_kg[k] * level_dg * level_dg[:, None]
    common = (
        np.tensordot(on_scale_s, effect_sdg, 1),
        odds_dg * np.sqrt(group.learned[0].location_variance),
    )
    own_ddg = sites.cholesky(sites.sandwiched(design.to_reported, own_ddg))
    loading_dfg = np.concatenate(
        [(design.to_reported @ np.array(common)).swapaxes(0, 1), own_ddg], axis=1
    )
    return _Factors(loading_dfg, float(scale_sd), on_scale_s, np.diag(rest_ss).clip(0))


def _log_phi(
    problem: Problem,
    optimum: Optimum,
    k: int,
    group: Group,
    posterior: Posterior,
    factors: _Factors,
) -> tuple[np.ndarray, np.ndarray]:
    """Its quantiles, and its prior's hyperparameters."""
    design, belief, joint = problem.design, optimum.belief, optimum.joints[k]
    warp = optimum.warps[k]
    odds, hyper_3 = layer(design, group, joint, warp, 1), group.learned[0].hyper_3
    if design.odds_ratio == SHARED:
        log_phi_3g = np.full((3, len(problem.informs_g)), hyper_3[0])
    elif warp is None:
        strata = (
            (problem.evidence[s], belief.q[s], site.moved(belief.shift_s[s] * design.shift_d))
            for s, site in zip(design.members[k], joint.strata, strict=True)
        )
        inputs = odds.family, hyper_3, odds.cavity, posterior.mean_dg[1], strata, problem.informs_g
        log_phi_3g, hyper_3 = overdispersion.integrate(*inputs)
    else:
        log_phi_3g = odds.quantiles(group.learned[0])
    # What the genes share. A bank's quantiles have the location's part already.
    return widened(
        log_phi_3g, (factors.loading_dfg[1, : 1 if warp else 2] ** 2).sum(axis=0)
    ), hyper_3


def _datasets(
    problem: Problem, joint: Joint, posterior: Posterior, factors: _Factors, log_mu_g: np.ndarray
) -> Iterator[Arrays]:
    design = problem.design
    point_dg = design.to_stratum @ posterior.mean_dg
    for stratum, on_scale in enumerate(factors.on_scale_s):
        at_zero_g, slope_dg, variance_g = joint.deviation(stratum)
        row_dg = design.from_reported.T @ slope_dg + np.eye(len(slope_dg), 1)
        on_shift_g = -design.shift_d @ slope_dg
        loading_fg = np.einsum("dg,dfg->fg", row_dg, factors.loading_dfg)
        loading_fg[0] += on_scale * on_shift_g
        own_g = np.sqrt(variance_g + factors.own_variance_s[stratum] * on_shift_g**2)
        loading_fg = np.concatenate([loading_fg, own_g[None]])
        median_g = log_mu_g + at_zero_g + (slope_dg * point_dg).sum(axis=0)
        log_3g = widened(np.tile(median_g, (3, 1)), (loading_fg**2).sum(axis=0))
        yield with_interval("mu_dataset", np.exp(log_3g)) | {
            "dataset_loading": _standardized(loading_fg)
        }


def _standardized(loading_fg: np.ndarray) -> np.ndarray:
    return (loading_fg / np.linalg.norm(loading_fg, axis=-2, keepdims=True)).astype(np.float32)


def cell_variables(
    log_capture_n3: np.ndarray, shift_n: np.ndarray, variance_n: np.ndarray
) -> Arrays:
    """In float32, since they are the one thing that grows with the cells."""
    eta_3n = -np.ascontiguousarray(log_capture_n3.T[::-1], np.float32)
    shift_n, variance_n = (eta_3n[0] < eta_3n[2]) * np.array([shift_n, variance_n], np.float32)
    eta_3n = widened(eta_3n + shift_n, variance_n).clip(0)
    return {
        **with_interval("capture", np.exp(-eta_3n[::-1])),
        **with_interval("eta", eta_3n),
        **with_interval("capture_odds", np.expm1(eta_3n)),
    }


def with_interval(name: str, quantiles_3: np.ndarray) -> Arrays:
    return {name: quantiles_3[1], f"{name}_lower": quantiles_3[0], f"{name}_upper": quantiles_3[2]}
