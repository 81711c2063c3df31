"""The likelihood with zero inflation, a beta prior on the negative binomial, or both.

Its coordinates are log μ − t, which is the log of the mean count, and log φ + t; then t, which is
−log(1 − gate), and log(1 + ω). In the last two it is nearly quadratic, whereas in logit gate and
log ω it is flat on one side. So it is averaged over the first coordinate alone, on two points.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scribe_dist.models.contract import Leaf
from scribe_dist.models.nb import rungs
from scribe_dist.models.nb.likelihood import Gaussian

LEAST = {"gate": 1e-9, "omega": 1e-5}
"""Of each coordinate, where the likelihood is evaluated. Below it rounding swamps the curvature."""
NUDGE, LEAST_SD = 1e-4, 1e-4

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
    rungs_ig: Leaf
    """The same rungs over all nodes."""


class Natural(NamedTuple):
    log_mu: Array
    r: Array
    inverse_phi: Array
    gate: Array
    log_open: Array
    """log(1 − gate)."""
    excess: Array
    """1 / (κ − 1), which is 0 for a negative binomial."""


def _natural(extras: Extras, point_dg: Array) -> Natural:
    given = dict(zip(extras, point_dg[2:], strict=True))
    r_g = jnp.exp(point_dg[0] + point_dg[1])
    t_g, omega_g = given.get("gate", 0 * r_g), jnp.expm1(given.get("omega", 0 * r_g))
    of_gate = jnp.exp(t_g - point_dg[1]), -jnp.expm1(-t_g), -t_g
    return Natural(point_dg[0] + t_g, r_g, *of_gate, omega_g / (r_g + 1 + omega_g))


def _gene_terms(extras: Extras, natural: Natural, capture: Array) -> tuple[Array, Array, Array]:
    """Of a count, less log ν; of a cell with a count, beyond one without; and of that one."""
    log_mu, r, inverse_phi, gate, log_open, excess = natural
    odds, stretch = capture * inverse_phi, excess * (r + 1)
    zero = -r * jnp.log1p(odds / (1 + stretch))
    if "omega" in extras:
        zero += _rise(r, excess / (1 + excess)) - _rise(r, excess / (1 + excess + odds))
    cell = jnp.log(gate + jnp.exp(log_open + zero)) if "gate" in extras else zero
    return log_mu - jnp.log1p(odds + stretch), log_open + zero - cell, cell


def _shape_term(inverse_r: Array, rung: Array) -> Array:
    return jnp.log1p(rung * inverse_r)


def _rise(r: Array, z: Array) -> Array:
    """lnΓ(x + r) − lnΓ(x) − r log(x + r) + r at x = 1 / z, which is at least 2, by Stirling."""

    def remainder(z: Array) -> Array:
        return z * (1 / 12 - z**2 * (1 / 360 - z**2 * (1 / 1260 - z**2 / 1680)))

    return (1 / z - 0.5) * jnp.log1p(r * z) + remainder(z / (1 + r * z)) - remainder(z)


def _on_rungs(natural: Natural, ladder: Ladder) -> tuple[Array, Array]:
    """α / ν and r + κ, each over the rung."""
    by_gene = natural.inverse_phi / natural.excess, 1 / natural.excess + natural.r + 1
    return by_gene[0][ladder.gene_r] / ladder.rung_r, by_gene[1][ladder.gene_r] / ladder.rung_r


def _rung_term(on_rungs: tuple[Array, Array], capture: Array) -> Array:
    alpha, rest = on_rungs[0] * capture, on_rungs[1]
    return jnp.log1p(rest / (alpha * (alpha + rest + 1)))


def _pair(q: Gaussian) -> Array:
    """Most terms are proportional to μ, whose mean is exact on these two points."""
    reach_g = jnp.arccosh(jnp.exp((q.covariance_22g[0, 0] + LEAST_SD**2) / 2))
    return jnp.stack([jnp.asarray(q.mean_dg).at[0].add(side * reach_g) for side in (-1, 1)])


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
        return (totals[0] + by_gene_j3g / 2, totals[1] + by_rung_jr / 2), None

    shapes = (3, q.mean_dg.shape[1]), ladder.gene_r.shape
    start = tuple(jnp.zeros((len(log_capture_j), *shape)) for shape in shapes)
    return jax.lax.scan(add, (start[0], start[1]), _pair(q))[0]


@jax.jit
def _shape_value(q: Gaussian, rungs_ig: Array) -> Array:
    inverse_r_p1g = jnp.exp(-_pair(q)[:, :2].sum(axis=1, keepdims=True))
    terms_pig = _shape_term(inverse_r_p1g, rungs.NODES[: len(rungs_ig), None])
    return (terms_pig.mean(axis=0) * rungs_ig).sum(axis=0)


def expected_log_likelihood(
    extras: Extras, q: Gaussian, log_capture_j: Array, ladder: Ladder, weights: Weights
) -> np.ndarray:
    by_gene_j3g, by_rung_jr = expected_terms(extras, q, log_capture_j, ladder)
    by_gene_g = np.einsum("jtg,jtg->g", by_gene_j3g, weights.by_gene_j3g)
    by_gene_g += np.asarray(_shape_value(q, weights.rungs_ig))
    by_rung_r = np.einsum("jr,jr->r", by_rung_jr, weights.by_rung_jr)
    return by_gene_g + np.bincount(ladder.gene_r, by_rung_r, len(by_gene_g))


def expected_derivatives(
    extras: Extras, q: Gaussian, log_capture_j: Array, ladder: Ladder, weights: Weights
) -> tuple[Array, Array]:
    """The gradient, and the negative Hessian from its differences, which cost a fifth as much."""
    points_pdg, nudge_eg = _points(extras, q)
    gradients_pdg = _gene_gradients(extras, points_pdg, log_capture_j, weights.by_gene_j3g)
    gradients_pdg += _shape_gradients(points_pdg, weights.rungs_ig)
    if "omega" in extras:
        inputs = points_pdg, log_capture_j, ladder, weights.by_rung_jr
        gradients_pdg += _rung_gradients(extras, *inputs)
    return _differences(points_pdg, gradients_pdg, nudge_eg)


@functools.partial(jax.jit, static_argnums=0)
def _points(extras: Extras, q: Gaussian) -> tuple[Array, Array]:
    """The pair, and then the pair nudged in each further coordinate."""
    least_e1, pair_2dg = np.array([LEAST[name] for name in extras])[:, None], _pair(q)
    nudge_eg = jnp.concatenate([NUDGE + 0 * q.mean_dg[:1], NUDGE * q.mean_dg[2:] + least_e1])
    nudged = [pair_2dg.at[:, axis].add(nudge_g) for axis, nudge_g in enumerate(nudge_eg, 1)]
    return jnp.concatenate([pair_2dg, *nudged]), nudge_eg


@jax.jit
def _differences(points_pdg: Array, gradients_pdg: Array, nudge_eg: Array) -> tuple[Array, Array]:
    mean_ddg = (gradients_pdg[::2] + gradients_pdg[1::2]) / 2
    # Over tanh, since for a multiple of μ that gives the mean slope exactly.
    reach_g = (points_pdg[1, 0] - points_pdg[0, 0]) / 2
    first_dg = (gradients_pdg[1] - gradients_pdg[0]) / (2 * jnp.tanh(reach_g))
    further_edg = (mean_ddg[1:] - mean_ddg[0]) / nudge_eg[:, None]
    hessian_ddg = jnp.concatenate([first_dg.at[1:].set(further_edg[:, 0])[None], further_edg])
    return mean_ddg[0], -(hessian_ddg + hessian_ddg.swapaxes(0, 1)) / 2


@functools.partial(jax.jit, static_argnums=0)
def _gene_gradients(
    extras: Extras, points_pdg: Array, log_capture_j: Array, weights: Array
) -> Array:
    def term(natural: Natural, capture: Array, weight_3g: Array) -> Array:
        terms = _gene_terms(extras, natural, capture)
        return jnp.asarray(sum(w * each for w, each in zip(weight_3g, terms, strict=True)))

    prepare = functools.partial(_natural, extras)
    return _gradients(prepare, term, points_pdg, log_capture_j, weights)


@jax.jit
def _shape_gradients(points_pdg: Array, rungs_ig: Array) -> Array:
    return _gradients(
        lambda point_dg: jnp.exp(-point_dg[0] - point_dg[1]),
        lambda inverse_r_g, rung, weight_g: weight_g * _shape_term(inverse_r_g, rung),
        points_pdg,
        jnp.log(rungs.NODES[: len(rungs_ig)]),
        rungs_ig,
    )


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
