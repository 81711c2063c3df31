"""Zero inflation and the beta negative binomial, as what they add to a negative binomial.

That one has the same r and the same mean count, so its coordinates are log μ − t and log φ + t,
where t = −log(1 − gate). The further coordinates are t and log(1 + ω): in them the likelihood is
nearly quadratic, whereas in logit gate and log ω it is flat on one side.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.models.contract import Leaf
from scribe_dist.models.nb.likelihood import Gaussian

LEAST = {"gate": 1e-9, "omega": 1e-5}
"""Of each coordinate, where the likelihood is evaluated. Below it rounding swamps the curvature."""
NUDGE, LEAST_SD = 1e-3, 1e-4
CORNERS = np.array([[-1.0, -1.0, 1.0, 1.0], [-1.0, 1.0, -1.0, 1.0]])

Extras = tuple[str, ...]
"""Of "gate" and "omega", in that order."""


class Ladder(NamedTuple):
    """The rungs that each gene's counts reach, in one list."""

    gene_r: Leaf
    rung_r: Leaf


class Weights(NamedTuple):
    """What multiplies each term, at each capture node."""

    by_gene_j3g: Leaf
    """The counts, the cells that have one, and all cells."""
    by_rung_jr: Leaf


class Natural(NamedTuple):
    r: Array
    inverse_phi: Array
    """That of the negative binomial which is added to."""
    gate: Array
    open: Array
    """1 / (1 − gate)."""
    excess: Array
    """1 / (κ − 1), which is 0 for a negative binomial."""


def _natural(extras: Extras, point_dg: Array) -> Natural:
    given = dict(zip(extras, point_dg[2:], strict=True))
    r_g = jnp.exp(point_dg[0] + point_dg[1])
    t_g, omega_g = given.get("gate", 0 * r_g), jnp.expm1(given.get("omega", 0 * r_g))
    gate = -jnp.expm1(-t_g), jnp.exp(t_g)
    return Natural(r_g, jnp.exp(-point_dg[1]), *gate, omega_g / (r_g + 1 + omega_g))


def _gene_terms(extras: Extras, natural: Natural, capture: Array) -> tuple[Array, Array, Array]:
    r, inverse_phi, gate, open_, excess = natural
    plain, stretch = capture * inverse_phi, 1 + excess * (r + 1)
    odds = plain * open_
    zero = -r * jnp.log1p(odds / stretch)
    if "omega" in extras:
        zero += _rise(r, excess / (1 + excess)) - _rise(r, excess / (1 + excess + odds))
    cell = jnp.log(gate + jnp.exp(zero) / open_) if "gate" in extras else zero
    count = jnp.log(open_ * (1 + plain) / (odds + stretch))
    return count, zero - jnp.log(open_) - cell, cell + r * jnp.log1p(plain)


def _rise(r: Array, z: Array) -> Array:
    """lnΓ(x + r) − lnΓ(x) − r log(x + r) + r at x = 1 / z, which is at least 2, by Stirling."""

    def remainder(z: Array) -> Array:
        return z * (1 / 12 - z**2 * (1 / 360 - z**2 * (1 / 1260 - z**2 / 1680)))

    return (1 / z - 0.5) * jnp.log1p(r * z) + remainder(z / (1 + r * z)) - remainder(z)


def _on_rungs(natural: Natural, ladder: Ladder) -> tuple[Array, Array]:
    """α / ν and r + κ, each over the rung."""
    r, inverse_phi, _, open_, excess = natural
    by_gene = inverse_phi * open_ / excess, 1 / excess + r + 1
    return by_gene[0][ladder.gene_r] / ladder.rung_r, by_gene[1][ladder.gene_r] / ladder.rung_r


def _rung_term(on_rungs: tuple[Array, Array], capture: Array) -> Array:
    alpha, rest = on_rungs[0] * capture, on_rungs[1]
    return jnp.log1p(rest / (alpha * (alpha + rest + 1)))


def _corners(q: Gaussian) -> tuple[Array, Array]:
    """Four points that stand for the Gaussian, and the factor that takes `CORNERS` to them."""
    (mu_variance_g, cross_g), (_, phi_variance_g) = q.covariance_22g
    mu_variance_g += LEAST_SD**2
    # Most terms are proportional to μ, whose mean is exact at this distance.
    reach_g, slope_g = jnp.arccosh(jnp.exp(mu_variance_g / 2)), cross_g / mu_variance_g
    rest_g = jnp.sqrt(jnp.maximum(phi_variance_g - slope_g * cross_g, LEAST_SD**2))
    factor_22g = jnp.array([[reach_g, 0 * reach_g], [slope_g * reach_g, rest_g]])
    offsets_p2g = (CORNERS.T[:, None, :, None] * factor_22g).sum(axis=2)
    return jnp.tile(q.mean_dg, (4, 1, 1)).at[:, :2].add(offsets_p2g), factor_22g


@functools.partial(jax.jit, static_argnums=0)
def expected_terms(
    extras: Extras, q: Gaussian, log_capture_j: Array, ladder: Ladder
) -> tuple[Array, Array]:
    """What each of `Weights` multiplies."""
    capture_j1 = jnp.exp(log_capture_j)[:, None]

    def add(totals: tuple[Array, Array], point_dg: Array) -> tuple[tuple[Array, Array], None]:
        natural = _natural(extras, point_dg)
        by_gene_j3g = jnp.stack(_gene_terms(extras, natural, capture_j1), axis=1)
        by_rung_jr = _rung_term(_on_rungs(natural, ladder), capture_j1)
        return (totals[0] + by_gene_j3g / 4, totals[1] + by_rung_jr / 4), None

    shapes = (3, q.mean_dg.shape[1]), ladder.gene_r.shape
    start = tuple(jnp.zeros((len(log_capture_j), *shape)) for shape in shapes)
    return jax.lax.scan(add, (start[0], start[1]), _corners(q)[0])[0]


def expected_log_likelihood(
    extras: Extras, q: Gaussian, log_capture_j: Array, ladder: Ladder, weights: Weights
) -> np.ndarray:
    by_gene_j3g, by_rung_jr = expected_terms(extras, q, log_capture_j, ladder)
    by_gene_g = np.einsum("jtg,jtg->g", by_gene_j3g, weights.by_gene_j3g)
    by_rung_r = np.einsum("jr,jr->r", by_rung_jr, weights.by_rung_jr)
    return by_gene_g + np.bincount(ladder.gene_r, by_rung_r, len(by_gene_g))


def expected_derivatives(
    extras: Extras, q: Gaussian, log_capture_j: Array, ladder: Ladder, weights: Weights
) -> tuple[Array, Array]:
    """The gradient, and the negative Hessian from its differences, which cost a fifth as much."""
    points_pdg, factor_22g, nudge_eg = _points(extras, q)
    gradients_pdg = _gene_gradients(extras, points_pdg, log_capture_j, weights.by_gene_j3g)
    if "omega" in extras:
        inputs = points_pdg, log_capture_j, ladder, weights.by_rung_jr
        gradients_pdg += _rung_gradients(extras, *inputs)
    return _differences(gradients_pdg, factor_22g, nudge_eg)


@functools.partial(jax.jit, static_argnums=0)
def _points(extras: Extras, q: Gaussian) -> tuple[Array, Array, Array]:
    """The corners, the mean, and the mean nudged in each further coordinate."""
    corners_pdg, factor_22g = _corners(q)
    nudge_eg = NUDGE * q.mean_dg[2:] + np.array([LEAST[name] for name in extras])[:, None]
    nudged = [q.mean_dg.at[2 + axis].add(nudge_g) for axis, nudge_g in enumerate(nudge_eg)]
    return jnp.concatenate([corners_pdg, jnp.stack([q.mean_dg, *nudged])]), factor_22g, nudge_eg


@jax.jit
def _differences(gradients_pdg: Array, factor_22g: Array, nudge_eg: Array) -> tuple[Array, Array]:
    first_dg, second_dg = (CORNERS[:, :, None, None] * gradients_pdg[:4]).mean(axis=1)
    by_phi_dg = second_dg / factor_22g[1, 1]
    by_mu_dg = (first_dg - by_phi_dg * factor_22g[1, 0]) / factor_22g[0, 0]
    main_2dg = jnp.stack([by_mu_dg, by_phi_dg])
    further_eeg = (gradients_pdg[5:, 2:] - gradients_pdg[4, 2:]) / nudge_eg[:, None]
    below_edg = jnp.concatenate([main_2dg[:, 2:].swapaxes(0, 1), further_eeg], axis=1)
    hessian_ddg = jnp.concatenate([main_2dg, below_edg])
    return gradients_pdg[:4].mean(axis=0), -(hessian_ddg + hessian_ddg.swapaxes(0, 1)) / 2


@functools.partial(jax.jit, static_argnums=0)
def _gene_gradients(
    extras: Extras, points_pdg: Array, log_capture_j: Array, weights: Array
) -> Array:
    def term(natural: Natural, capture: Array, weight_3g: Array) -> Array:
        terms = _gene_terms(extras, natural, capture)
        return jnp.asarray(sum(w * each for w, each in zip(weight_3g, terms, strict=True)))

    prepare = functools.partial(_natural, extras)
    return _gradients(prepare, term, points_pdg, log_capture_j, weights)


@functools.partial(jax.jit, static_argnums=0)
def _rung_gradients(
    extras: Extras, points_pdg: Array, log_capture_j: Array, ladder: Ladder, weights_jr: Array
) -> Array:
    return _gradients(
        lambda point_dg: _on_rungs(_natural(extras, point_dg), ladder),
        lambda on_rungs, capture, weight_r: weight_r * _rung_term(on_rungs, capture),
        points_pdg,
        log_capture_j,
        weights_jr,
    )


def _gradients(
    prepare: Callable, term: Callable, points_pdg: Array, log_capture_j: Array, weights: Array
) -> Array:
    """Node by node, so that what the reverse pass needs stays in the cache: ten times as fast."""

    def at(point_dg: Array) -> Array:
        prepared, back = jax.vjp(prepare, point_dg)

        def add(total: tuple, node: tuple[Array, Array]) -> tuple[tuple, None]:
            gradient = jax.grad(lambda given: term(given, *node).sum())(prepared)
            return jax.tree.map(jnp.add, total, gradient), None

        nothing = jax.tree.map(jnp.zeros_like, prepared)
        return back(jax.lax.scan(add, nothing, (jnp.exp(log_capture_j), weights))[0])[0]

    return jax.lax.map(at, points_pdg)
