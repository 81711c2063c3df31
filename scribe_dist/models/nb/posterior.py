"""The reported variables: each parameter's median and central 95% interval, and how they covary."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit

from scribe_dist.models import sites
from scribe_dist.models.contract import Arrays
from scribe_dist.models.families import SHARED, Learned
from scribe_dist.models.nb import levels, overdispersion
from scribe_dist.models.nb.belief import Problem
from scribe_dist.models.nb.genes import Optimum
from scribe_dist.models.quantiles import widened
from scribe_dist.models.threads import each_of


def gene_variables(problem: Problem, optimum: Optimum) -> tuple[Arrays, dict[str, Any]]:
    """By group, or by stratum for the datasets' means; and what is not by gene."""
    design, n_genes = problem.design, problem.counted.measured_pg.shape[1]
    variables: Arrays = {}

    def put(found: Arrays, place: int, n_places: int) -> None:
        for name, values in found.items():
            values = values[..., :n_genes]
            if name not in variables:
                variables[name] = np.empty((n_places, *values.shape), values.dtype)
            variables[name][place] = values

    def describe(k: int) -> tuple[Arrays, list[Arrays], list[float]]:
        group = _Described(problem, optimum, k)
        return group.genes, list(group.datasets()), [*group.phi_prior_3[:2], group.scale_sd]

    facts = []
    for k, (genes, datasets, of_group) in enumerate(each_of(len(design.members), describe)):
        put(genes, k, len(design.members))
        for s, found in zip(design.members[k], datasets, strict=False):
            put(found, s, len(design.group_s))
        facts.append(of_group)
    location_k, log_scale_k, scale_sd_k = np.array(facts).T
    variance_d = np.diag(optimum.step.covariance)[len(design.group_s) :]
    return variables, {
        "log_phi_mean": location_k,
        "log_phi_sd": np.exp(log_scale_k) * (design.odds_ratio != SHARED),
        "scale_sd": scale_sd_k,
        "log_ratio_3d": widened(np.tile(optimum.belief.totals.log_ratio_d, (3, 1)), variance_d),
    }


class _Described:
    """One group. Its reported coordinates load on independent normal factors: the common scale,
    φ's location, and then as many of each gene's own."""

    def __init__(self, problem: Problem, optimum: Optimum, k: int) -> None:
        self._problem, self._design, self._belief = problem, problem.design, optimum.belief
        self._group = group = optimum.groups[k]
        self._posterior = group.posterior()
        self._learned = self._with_joint_locations()
        covariance_ss = optimum.step.covariance[np.ix_(group.members, group.members)]
        self.scale_sd = np.sqrt(group.share_s @ covariance_ss @ group.share_s)
        self._on_scale_s = covariance_ss @ group.share_s / (self.scale_sd or 1)
        self._rest_ss = covariance_ss - np.outer(self._on_scale_s, self._on_scale_s)
        self._loading_dfg = self._loadings(optimum.belief.levels.variance_kg[k])
        log_phi_3g, self.phi_prior_3 = self._log_phi()
        self.genes = self._genes(log_phi_3g)

    def datasets(self) -> Iterator[Arrays]:
        design = self._design
        point_dg = design.to_stratum @ self._posterior.mean_dg
        for stratum, on_scale in enumerate(self._on_scale_s if design.deviations else ()):
            at_zero_g, slope_dg, variance_g = self._group.joint.deviation(stratum)
            row_dg = design.from_reported.T @ slope_dg + np.eye(len(slope_dg), 1)
            on_shift_g = -design.shift_d @ slope_dg
            loading_fg = np.einsum("dg,dfg->fg", row_dg, self._loading_dfg)
            loading_fg[0] += on_scale * on_shift_g
            own_g = np.sqrt(variance_g + max(self._rest_ss[stratum, stratum], 0) * on_shift_g**2)
            loading_fg = np.concatenate([loading_fg, own_g[None]])
            median_g = np.log(self.genes["mu"]) + at_zero_g + (slope_dg * point_dg).sum(axis=0)
            log_3g = widened(np.tile(median_g, (3, 1)), (loading_fg**2).sum(axis=0))
            loadings = {"dataset_loading": _standardized(loading_fg)}
            yield with_interval("mu_dataset", np.exp(log_3g)) | loadings

    def _genes(self, log_phi_3g: np.ndarray) -> Arrays:
        mean_dg, loading_dfg = self._design.to_reported @ self._posterior.mean_dg, self._loading_dfg
        covariance_dg, variance_dg = (
            (each * loading_dfg).sum(axis=1) for each in (loading_dfg[0], loading_dfg)
        )
        genes = {"loading": _standardized(loading_dfg)}
        log_mu_3g, variance_g = np.tile(mean_dg[0], (3, 1)), variance_dg[0]
        for axis, name in enumerate(self._design.extras, 2):
            z_3g = self._group.layer(axis).quantiles(self._learned[axis - 1])
            genes |= with_interval(name, expit(z_3g) if name == "gate" else np.exp(z_3g))
            if name == "gate":  # log μ is a line in this skewed coordinate, plus a normal
                slope_g = (covariance_dg[2] / variance_dg[2]).clip(0, 1)
                log_mu_3g += slope_g * (np.logaddexp(0, z_3g) - mean_dg[2])
                variance_g = variance_g - slope_g**2 * variance_dg[2]
        log_mu_3g = widened(log_mu_3g, variance_g)
        mu_3g, phi_3g = log_mu_3g - log_mu_3g[1], log_phi_3g - log_phi_3g[1]
        correlation_g = covariance_dg[1] / np.sqrt(variance_dg[0] * variance_dg[1])
        sides_3g = np.sqrt((mu_3g**2 + phi_3g**2 + 2 * correlation_g * mu_3g * phi_3g).clip(0))
        return genes | {
            **with_interval("mu", np.exp(log_mu_3g)),
            **with_interval("phi", np.exp(log_phi_3g)),
            **with_interval("r", np.exp(log_mu_3g[1] + log_phi_3g[1] + np.sign(phi_3g) * sides_3g)),
            **with_interval("p", expit(-log_phi_3g[::-1])),
        }

    def _with_joint_locations(self) -> list[Learned]:
        """Each prior's location was learned given the others', which explain the same variance."""
        learned, (mean_dg, covariance_ddg) = self._group.learned, self._posterior
        if len(learned) == 1:
            return learned
        bend_ddg, informs_g = self._group.joint.whole.bend_ddg, self._problem.counted.informs_g
        stiffness_ddg = bend_ddg - np.einsum("ijg,jkg,klg->ilg", bend_ddg, covariance_ddg, bend_ddg)
        effect_eg = np.concatenate([-np.ones_like(mean_dg[:1]), -np.expm1(-mean_dg[2:])])
        overlap_ee = (effect_eg[:, None] * effect_eg * stiffness_ddg[1:, 1:]) @ informs_g
        known_e = np.array([max(1 / each.location_variance - 1, 0) for each in learned])
        unit_e = np.sqrt(known_e / np.diag(overlap_ee).clip(1e-100))
        information_ee = overlap_ee * np.outer(unit_e, unit_e) + np.eye(len(unit_e))
        return [
            each._replace(location_variance=np.clip(variance, each.location_variance, 1))
            for each, variance in zip(learned, np.diag(np.linalg.inv(information_ee)), strict=True)
        ]

    def _loadings(self, tie_variance_g: np.ndarray) -> np.ndarray:
        group, posterior, matrix_dd = self._group, self._posterior, self._design.to_reported
        effect_sdg = group.joint.shift_effects(posterior, group.share_s)
        own_ddg = np.einsum("sig,sjg->ijg", effect_sdg, np.tensordot(self._rest_ss, effect_sdg, 1))
        own_ddg += posterior.covariance_ddg
        if deviations := self._belief.deviations:
            moved_sdg = group.joint.deviation_effects(posterior)
            own_ddg += deviations.excess_g * np.einsum("sig,sjg->ijg", moved_sdg, moved_sdg)
        level_dg, odds_dg = posterior.covariance_ddg[:2] / group.prior.variance[:2, None]
        own_ddg += levels.WIDENING * tie_variance_g * level_dg * level_dg[:, None]
        common_fdg = [
            np.tensordot(self._on_scale_s, effect_sdg, 1),
            odds_dg * np.sqrt(self._learned[0].location_variance),
        ]
        own_ddg = sites.cholesky(sites.sandwiched(matrix_dd, own_ddg))
        return np.concatenate([(matrix_dd @ common_fdg).swapaxes(0, 1), own_ddg], axis=1)

    def _log_phi(self) -> tuple[np.ndarray, np.ndarray]:
        """Its quantiles, and its prior's hyperparameters."""
        problem, belief, group = self._problem, self._belief, self._group
        odds, hyper_3, mean_g = group.layer(1), group.learned[0].hyper_3, self._posterior.mean_dg[1]
        if self._design.odds_ratio == SHARED:
            log_phi_3g = np.full((3, len(mean_g)), hyper_3[0])
        elif group.warp:
            log_phi_3g = odds.quantiles(self._learned[0])
        else:
            strata = (
                (
                    problem.evidence[s],
                    belief.q[s],
                    site.moved(belief.shift_s[s] * self._design.shift_d),
                )
                for s, site in zip(group.members, group.sites, strict=True)
            )
            inputs = odds.family, hyper_3, odds.cavity, mean_g, strata, problem.counted.informs_g
            log_phi_3g, hyper_3 = overdispersion.integrate(*inputs)
        # What the genes share. A bank's quantiles have the location's part already.
        shared_fg = self._loading_dfg[1, : 1 if group.warp else 2]
        return widened(log_phi_3g, (shared_fg**2).sum(axis=0)), hyper_3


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
