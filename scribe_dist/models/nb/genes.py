"""The global step: natural-gradient ascent of every gene's Gaussian, given the cells' summary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from scribe_dist.models import pairs
from scribe_dist.models.contract import Leaf
from scribe_dist.models.nb import hierarchy, likelihood
from scribe_dist.models.nb.hierarchy import Hyper, Priors
from scribe_dist.models.nb.likelihood import Gaussian, Summary

TRUST_RADIUS = 1.0
"""The most that one iteration moves a gene's log μ or log φ."""
LEAST_PRECISION = 0.25
"""A posterior keeps at least this share of its prior's precision, however convex the likelihood."""
# Full steps settle nearly every fit; shrinking later ones ends the rare oscillation.
HYPER_STEPS = optax.chain(
    optax.clip(0.5), optax.scale_by_schedule(optax.linear_schedule(1.0, 0.2, 60, 20))
)


class Ascent(NamedTuple):
    q: Gaussian
    hyper: Hyper
    hyper_steps: optax.OptState
    step_size_g: Array
    heading_3g: Array
    """Where the last iteration wanted log μ, log φ and their variance to go."""
    iterations: Array
    distance: Array
    """How far the farthest parameter still is from its optimum, in posterior sd."""
    response_22g: Array
    location_covariance_33: Array


class Optimum(NamedTuple):
    q: Gaussian
    hyper: Hyper
    marginal_covariance_22g: Leaf
    shift: Leaf
    shift_variance: Leaf
    elbo: Leaf
    iterations: Leaf
    distance: Leaf


@jax.jit
def optimize(
    q: Gaussian,
    hyper: Hyper,
    priors: Priors,
    summary: Summary,
    tolerance: float,
    most_iterations: int,
) -> Optimum:
    """Fit the genes and what they share, and move both onto the scale that the priors choose."""
    curves = likelihood.exposure_curves(summary.cells_kj, summary.log_capture_j)
    n_genes = len(summary.total_g)
    start = Ascent(
        q,
        hyper,
        HYPER_STEPS.init(hyper),
        step_size_g=jnp.ones(n_genes),
        heading_3g=jnp.zeros((3, n_genes)),
        iterations=jnp.array(0),
        distance=jnp.array(jnp.inf),
        response_22g=jnp.zeros((2, 2, n_genes)),
        location_covariance_33=jnp.zeros((3, 3)),
    )
    end = jax.lax.while_loop(
        lambda ascent: (ascent.distance > tolerance) & (ascent.iterations < most_iterations),
        lambda ascent: _iterate(ascent, priors, summary, curves),
        start,
    )
    shift = end.hyper.location_3[2]
    added_22g = hierarchy.shared_covariance(priors, end.response_22g, end.location_covariance_33)
    return Optimum(
        end.q._replace(mean_2g=end.q.mean_2g + shift * hierarchy.SHIFT_DIRECTION[:, None]),
        end.hyper._replace(location_3=end.hyper.location_3.at[2].set(0)),
        end.q.covariance_22g + added_22g,
        shift,
        end.location_covariance_33[2, 2],
        _elbo(end.q, end.hyper, priors, summary, curves),
        end.iterations,
        end.distance,
    )


def _iterate(ascent: Ascent, priors: Priors, summary: Summary, curves: Array) -> Ascent:
    q = ascent.q
    gradient_2g, curvature_22g = likelihood.expected_derivatives(q, summary, curves)

    def combine(hyper: Hyper) -> tuple[Gaussian, Array, Array, Array]:
        """Prior times site, in a form that stays finite where the prior's variance is 0."""
        mean_2g, variance_2g = hierarchy.moments(hyper, priors)
        site_22g = _guarded(curvature_22g, variance_2g)
        gain_22g = pairs.inverse(jnp.eye(2)[:, :, None] + site_22g * variance_2g)
        pull_2g = pairs.apply(gain_22g, gradient_2g + pairs.apply(site_22g, q.mean_2g - mean_2g))
        posterior = Gaussian(mean_2g + variance_2g * pull_2g, variance_2g[:, None] * gain_22g)
        return posterior, pull_2g, pairs.product(gain_22g, site_22g), gain_22g.swapaxes(0, 1)

    proposal, pull_2g, stiffness_22g, _ = combine(ascent.hyper)
    # A gene far from its optimum speaks to the priors only from within its trust region. Its site
    # would widen them, and so its own next proposal, without end.
    variance_2g = hierarchy.moments(ascent.hyper, priors)[1]
    precision_2g = jnp.where(variance_2g > 0, 1 / variance_2g, 0)
    move_2g, widening_22g, heading_3g = _towards(q, proposal)
    beyond_g = 1 - _trusted_share(heading_3g)
    pull_2g -= beyond_g * precision_2g * move_2g
    stiffness_22g += beyond_g * precision_2g[:, None] * widening_22g * precision_2g
    direction, location_covariance_33 = hierarchy.natural_gradient(
        ascent.hyper, priors, q.mean_2g[0], pull_2g, stiffness_22g
    )
    updates, hyper_steps = HYPER_STEPS.update(direction, ascent.hyper_steps)
    hyper = optax.apply_updates(ascent.hyper, updates)
    target, _, _, response_22g = combine(hyper)

    # A trust region for each gene, which tightens while the gene keeps overshooting.
    move_2g, widening_22g, heading_3g = _towards(q, target)
    overshot_g = (heading_3g * ascent.heading_3g).sum(axis=0) < -0.3 * (ascent.heading_3g**2).sum(
        axis=0
    )
    step_size_g = jnp.minimum(ascent.step_size_g * jnp.where(overshot_g, 0.6, 1.1), 1)
    step_g = step_size_g * _trusted_share(heading_3g)
    # A shared φ has no spread of its own, so every gene must follow it all the way.
    step_2g = jnp.stack([step_g, jnp.where(priors.shared_phi, 1, step_g)])
    moved = Gaussian(q.mean_2g + step_2g * move_2g, q.covariance_22g + step_g * widening_22g)

    variance_2g = jnp.stack([target.covariance_22g[0, 0], target.covariance_22g[1, 1]])
    sd_2g = jnp.sqrt(variance_2g + jnp.diag(location_covariance_33)[:2, None] * (variance_2g == 0))
    distance_g = jnp.maximum(
        (jnp.abs(move_2g) / sd_2g).max(axis=0), jnp.abs(heading_3g[2]) / variance_2g.sum(axis=0) / 2
    )
    return Ascent(
        moved,
        hyper,
        hyper_steps,
        step_size_g,
        heading_3g,
        ascent.iterations + 1,
        distance_g.max(),
        response_22g,
        location_covariance_33,
    )


def _towards(q: Gaussian, target: Gaussian) -> tuple[Array, Array, Array]:
    """The change in the mean, the change in the covariance, and the two as one heading."""
    move_2g, widening_22g = target.mean_2g - q.mean_2g, target.covariance_22g - q.covariance_22g
    return move_2g, widening_22g, jnp.concatenate([move_2g, jnp.trace(widening_22g)[None]])


def _trusted_share(heading_3g: Array) -> Array:
    return 1 / jnp.maximum(jnp.abs(heading_3g).max(axis=0) / TRUST_RADIUS, 1)


def _guarded(curvature_22g: Array, variance_2g: Array) -> Array:
    """Add the least curvature along log r, where alone it can be negative, that keeps q proper."""
    sd_2g = jnp.sqrt(variance_2g)
    spare_22g = (1 - LEAST_PRECISION) * jnp.eye(2)[:, :, None]
    spare_22g += curvature_22g * sd_2g[:, None] * sd_2g[None]
    at_fixed_r_2g = jnp.stack([sd_2g[1], -sd_2g[0]])
    slope_g = (at_fixed_r_2g * pairs.apply(spare_22g, at_fixed_r_2g)).sum(axis=0)
    return curvature_22g + jnp.maximum(-pairs.determinant(spare_22g) / slope_g, 0)


def _elbo(q: Gaussian, hyper: Hyper, priors: Priors, summary: Summary, curves: Array) -> Array:
    mean_2g, variance_2g = hierarchy.moments(hyper, priors)
    # A shared log φ is a point under both prior and posterior: stand in equal unit Gaussians.
    is_point_2g = variance_2g == 0
    variance_2g += is_point_2g
    covariance_22g = q.covariance_22g + pairs.diagonal(is_point_2g)
    scatter_2g = (
        jnp.stack([covariance_22g[0, 0], covariance_22g[1, 1]]) + (q.mean_2g - mean_2g) ** 2
    )
    divergence_g = 0.5 * (
        (scatter_2g / variance_2g + jnp.log(variance_2g) - 1).sum(axis=0)
        - jnp.log(pairs.determinant(covariance_22g))
    )
    per_gene_g = likelihood.expected_log_likelihood(q, summary, curves) - divergence_g
    return jnp.sum(per_gene_g * priors.observed_g) + hierarchy.log_hyperprior(hyper, priors)


@jax.jit
def cell_tables(q: Gaussian, observed_g: Array, log_capture_j: Array) -> tuple[Array, Array]:
    """The log likelihood of each gene, per count and per cell, at each capture node.

    They are derivatives of the genes' own objective, so both steps climb the same function.
    """

    by_node_jj = jnp.eye(len(log_capture_j))
    curves = likelihood.exposure_curves(by_node_jj, log_capture_j)

    def objective(counts_jg: Array, cells_jg: Array) -> Array:
        no_counts = jnp.zeros(len(observed_g)), jnp.zeros((0, len(observed_g))), jnp.zeros(0)
        summary = Summary(*no_counts, counts_jg, by_node_jj, cells_jg, log_capture_j)
        return jnp.sum(likelihood.expected_log_likelihood(q, summary, curves) * observed_g)

    nothing_jg = jnp.zeros((len(log_capture_j), len(observed_g)))
    table_jg, exposure_jg = jax.grad(objective, (0, 1))(nothing_jg, nothing_jg)
    # With log ν in it and a constant taken out, an entry is as small as the information in a
    # count. Float32 then serves a cell of a hundred million counts as well as one of a hundred.
    table_jg += log_capture_j[:, None]
    table_jg -= table_jg[len(log_capture_j) // 2]
    return table_jg.T.astype(jnp.float32), exposure_jg.T
