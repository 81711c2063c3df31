"""The factorization's steps and intervals, against dense formulas."""

from itertools import product

import jax
import numpy as np
import pytest
from scipy import sparse, stats

from scribe_dist.engine.devices import DeviceCells
from scribe_dist.models.poisson import curvature
from scribe_dist.models.poisson.cells import Allocator
from scribe_dist.models.poisson.factors import Prior
from scribe_dist.models.poisson.genes import Layout, Priors
from scribe_dist.models.poisson.model import BACK, WARM_STEPS, Factorization
from scribe_dist.models.poisson.start import guesses
from tests.reference import dense_factorization as dense
from tests.steps import block_of

pytestmark = pytest.mark.usefixtures("float64")

N_CELLS, N_GENES, N_PROGRAMS = 60, 40, 4
VARYING = Prior(0.5, 0, True), Prior(1.0, 0, True)
PRIORS = {"varying rates": VARYING, "fixed rates": (Prior(2.0, 1.0, False), Prior(0.3, 2.0, False))}


def started(priors, dataset_l, seed=0, leaps=False):
    """Cells with exposures, of which a third did not measure ten genes."""
    rng = np.random.default_rng(seed)
    exposure_n, stratum_n = rng.lognormal(0, 0.5, N_CELLS), np.arange(N_CELLS) % 3
    measured_gl = np.ones((N_GENES, 3), bool)
    measured_gl[:10, 2] = False
    reach_ng = exposure_n[:, None] * measured_gl.T[stratum_n]
    mean_ng = rng.gamma(0.5, 8, (N_CELLS, N_PROGRAMS)) @ rng.gamma(0.4, 1, (N_PROGRAMS, N_GENES))
    counts_ng = rng.poisson(reach_ng * mean_ng)
    given = {"index": np.arange(N_CELLS), "stratum": stratum_n, "exposure": np.float32(exposure_n)}
    cells = DeviceCells([block_of(sparse.csr_array(counts_ng))], N_GENES, given)
    layout, priors = Layout(measured_gl, np.array(dataset_l)), Priors(*priors, Prior(4, 4, False))
    model = Factorization(N_GENES, 100, leaps=leaps)
    state = model.start(None, guesses(layout, priors, [(N_PROGRAMS, 0)], seed, cells)[0])
    return model, state, cells, counts_ng, reach_ng


@pytest.mark.parametrize("priors", PRIORS)
def test_full_batch_updates_equal_dense_ones(priors):
    model, state, cells, counts_ng, reach_ng = started(PRIORS[priors], [0, 0, 0])
    theta_prior, beta_prior = jax.tree.map(float, state.best.priors[:2])
    counts_nk = Allocator(model.broadcast(state).programs, cells).cold_start().counts_nk
    own, (counts_gk, usage_lk, _) = {"counts": counts_nk, "before": counts_nk}, state.best.evidence
    usage_gk = state.best.layout.measured_gl[:N_GENES] @ usage_lk.astype(float)
    beta = dense.update(counts_gk[:N_GENES].astype(float), usage_gk, beta_prior)

    for _ in range(5):
        for _ in range(WARM_STEPS + 1):
            theta = dense.update(counts_nk.astype(float), reach_ng @ beta.q.mean, theta_prior)
            allocation_ngk = dense.allocation_ngk(counts_ng, theta, beta)
            counts_nk = allocation_ngk.sum(axis=1)
        elbo = dense.elbo(counts_ng, reach_ng, theta, beta, theta_prior, beta_prior)
        theta = dense.update(counts_nk, reach_ng @ beta.q.mean, theta_prior)
        usage_gk = reach_ng.T @ theta.q.mean
        beta = dense.update(allocation_ngk.sum(axis=0), usage_gk, beta_prior)
        usage_gk *= dense.best_scales(theta, beta, theta_prior, beta_prior)
        if theta_prior.varies:
            theta_prior = theta_prior._replace(rate=1 / theta.prior_rate.mean())
            beta_prior = beta_prior._replace(rate=1 / beta.prior_rate.mean())
        beta = dense.update(allocation_ngk.sum(axis=0), usage_gk, beta_prior)

        summary, own = model.local_step(model.broadcast(state), cells, own)
        state, report = model.global_step(state, summary)
        assert report.elbo == pytest.approx(elbo, rel=1e-5)
        np.testing.assert_allclose(own["counts"], counts_nk, rtol=1e-3, atol=1e-4)
        np.testing.assert_allclose(state.genes.mean_gk[:N_GENES], beta.q.mean, rtol=1e-3)


@pytest.mark.parametrize("dataset_l", [[0, 0, 0], [0, 1, 1]], ids=["one dataset", "two"])
@pytest.mark.parametrize("priors", PRIORS)
def test_no_round_lowers_the_elbo(priors, dataset_l):
    ends, went_back = [], False
    for seed, leaps in product(range(3), (False, True)):
        model, state, cells, counts_ng, _ = started(PRIORS[priors], dataset_l, seed, leaps)
        elbos, own = [], None
        for _ in range(60):
            summary, own = model.local_step(model.broadcast(state), cells, own)
            state, report = model.global_step(state, summary)
            elbos.append(report.elbo)
            went_back |= state.momentum == BACK
        assert np.diff(elbos).min() > -1e-6 * counts_ng.sum()  # float32's rounding
        ends.append(elbos[-1])
    assert went_back
    assert (np.diff(ends)[::2] > -1e-3 * counts_ng.sum()).all()


@pytest.mark.parametrize(("n_genes", "tolerance"), [(300, 1e-3), (8_000, 0.25)])
def test_the_covariance_is_the_inverse_information(n_genes, tolerance):
    """A sketch holds 300 genes whole, and samples 8,000."""
    rng = np.random.default_rng(0)
    markers_gk = (rng.random((n_genes, 6)) < 0.05) * rng.normal(1.5, 1, (n_genes, 6))
    rate_gk = np.exp(rng.normal(0, 1.8, (n_genes, 1)) + markers_gk)
    rate_gk /= rate_gk.sum(axis=0)
    counts_nk = rng.gamma(0.5, 600, (curvature.BATCH, 6))
    found_kkn = curvature.log_covariance(
        np.float32(counts_nk), curvature.gene_sketch(rate_gk)[1], 0.5
    )
    for counts_k, found_kk in zip(counts_nk, np.moveaxis(found_kkn, 2, 0), strict=True):
        parts_gk = rate_gk * counts_k
        information_kk = (parts_gk.T / parts_gk.sum(axis=1)) @ parts_gk
        variance_k = np.diag(np.linalg.inv(information_kk + 0.5 * np.eye(6)))
        np.testing.assert_allclose(np.sqrt(np.diag(found_kk)), np.sqrt(variance_k), rtol=tolerance)


def test_programs_that_share_no_gene_have_gamma_and_beta_intervals():
    shape_nk = np.float32(np.random.default_rng(0).lognormal(3, 1.5, (curvature.BATCH, 3)) + 1)
    covariance_kkn = curvature.log_covariance(shape_nk - 1, np.eye(3, dtype=np.float32), 1)
    found = curvature.with_interval("x", shape_nk, covariance_kkn)
    found |= curvature.shares_with_interval("share", shape_nk, covariance_kkn)
    share = stats.beta(shape_nk, shape_nk.sum(axis=1, keepdims=True) - shape_nk)
    for side, level in [("lower", 0.025), ("upper", 0.975)]:
        np.testing.assert_allclose(found[f"x_{side}"], stats.gamma.ppf(level, shape_nk), rtol=1e-3)
        np.testing.assert_allclose(share.cdf(found[f"share_{side}"]), level, atol=0.006)
