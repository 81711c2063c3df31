"""The model's arithmetic on summaries, against dense float64 formulas."""

import anndata
import numpy as np
import pytest
from scipy import sparse, special, stats

import scribe_dist
from scribe_dist.anchors.scale import Scale
from scribe_dist.models import lattice
from scribe_dist.models.nb import cells as local
from scribe_dist.models.nb import likelihood, rungs
from scribe_dist.models.nb.design import Design
from scribe_dist.models.nb.evidence import Evidence
from scribe_dist.models.nb.likelihood import Gaussian, OnNodes, Summary
from scribe_dist.models.nb.model import NegativeBinomial
from scribe_dist.models.nb.rows import Rows
from scribe_dist.models.padding import padded
from tests.steps import added, cells_of, statistics_of

pytestmark = pytest.mark.usefixtures("float64")


def draw(seed, n_cells=200, n_genes=30):
    """Genes from nearly absent to thousands of counts, and from very bursty to Poisson."""
    rng = np.random.default_rng(seed)
    point_2g = np.array([rng.uniform(-2, 11, n_genes), rng.uniform(-6, 6, n_genes)])
    capture_n = np.exp(rng.uniform(-7, -0.5, n_cells))
    return rng.negative_binomial(*law(point_2g, capture_n).args), point_2g, capture_n


def law(point_2g, capture_n):
    phi_g = np.exp(point_2g[1])
    return stats.nbinom(np.exp(point_2g.sum(axis=0)), phi_g / (phi_g + capture_n[:, None]))


def summary_of(counts_ng, capture_n, measured_pg=None):
    """Cells take the panels in turn."""
    measured_pg = np.ones((1, 30)) if measured_pg is None else measured_pg
    nodes_j = lattice.nodes_covering(-10, 2)
    first_n, weights_ns = lattice.stencil(np.log(capture_n), nodes_j)
    basis_nj = np.zeros((len(capture_n), len(nodes_j)))
    np.put_along_axis(basis_nj, first_n[:, None] + np.arange(8), weights_ns, axis=1)
    rungs_ig = rungs.on_nodes(statistics_of(counts_ng).histogram_gk)
    total_g, counts_jg = counts_ng.sum(axis=0), basis_nj.T @ counts_ng
    cells_pj = np.array([basis_nj[p :: len(measured_pg)].sum(0) for p in range(len(measured_pg))])
    of_cells = likelihood.factored(cells_pj, measured_pg)
    steps = OnNodes.of(rungs_ig, total_g - (counts_ng > 0).sum(axis=0))
    return Summary(total_g, steps, OnNodes.of(counts_jg, total_g), *of_cells, nodes_j)


def expected_log_likelihood(q, counts_ng, capture_n, measured_pg=None):
    summary = summary_of(counts_ng, capture_n, measured_pg)
    curves = likelihood.exposure_curves(summary.cells_kj, summary.log_capture_j)
    constant_g = np.log(capture_n) @ counts_ng - special.gammaln(counts_ng + 1).sum(axis=0)
    return likelihood.expected_log_likelihood(q, summary, curves) + constant_g


def dense_gradient(counts_ng, point_2g, capture_n):
    r_g, phi_g, nu = np.exp(point_2g.sum(axis=0)), np.exp(point_2g[1]), capture_n[:, None]
    by_r = r_g * (special.digamma(counts_ng + r_g) - special.digamma(r_g) - np.log1p(nu / phi_g))
    by_phi = (r_g * nu - counts_ng * phi_g) / (nu + phi_g)
    return np.array([by_r.sum(axis=0), (by_r + by_phi).sum(axis=0)])


@pytest.mark.parametrize("seed", range(4))
def test_the_summary_likelihood_and_its_derivatives_equal_dense_ones(seed):
    counts_ng, point_2g, capture_n = draw(seed)
    summary, q = summary_of(counts_ng, capture_n), Gaussian(point_2g, np.zeros((2, 2, 30)))
    # Interpolation errs in proportion to the counts, by far less than their noise.
    size_g = counts_ng.sum(axis=0) + 10

    value_g = expected_log_likelihood(q, counts_ng, capture_n)
    dense_g = law(point_2g, capture_n).logpmf(counts_ng).sum(axis=0)
    assert np.max(np.abs(value_g - dense_g) / size_g) < 1e-5

    curves = likelihood.exposure_curves(summary.cells_kj, summary.log_capture_j)
    gradient_2g, curvature_22g = likelihood.expected_derivatives(q, summary, curves)
    dense_2g = dense_gradient(counts_ng, point_2g, capture_n)
    assert np.max(np.abs(gradient_2g - dense_2g) / size_g) < 1e-5
    # Each further derivative of an interpolant is a few times less exact.
    for axis, step in enumerate(1e-3 * np.eye(2)[:, :, None]):
        below, above = (dense_gradient(counts_ng, point_2g + s, capture_n) for s in (-step, step))
        assert np.max(np.abs(curvature_22g[axis] - (below - above) / 2e-3) / size_g) < 5e-5


@pytest.mark.parametrize("n_panels", [3, 50])
def test_unmeasured_genes_stay_out_of_the_likelihood(n_panels):
    counts_ng, point_2g, capture_n = draw(0)
    measured_pg = np.random.default_rng(1).random((n_panels, 30)) < 0.7
    measured_ng = measured_pg[np.arange(200) % n_panels]
    counts_ng, q = counts_ng * measured_ng, Gaussian(point_2g, np.zeros((2, 2, 30)))
    dense_g = (law(point_2g, capture_n).logpmf(counts_ng) * measured_ng).sum(axis=0)
    error_g = expected_log_likelihood(q, counts_ng, capture_n, measured_pg) - dense_g
    assert np.max(np.abs(error_g) / (counts_ng.sum(axis=0) + 10)) < 1e-5


def test_the_expected_likelihood_equals_a_dense_quadrature():
    counts_ng, point_2g, capture_n = draw(0)
    root_22 = np.array([[0.2, 0], [-0.15, 0.3]])
    q = Gaussian(point_2g, (root_22 @ root_22.T)[:, :, None] * np.ones(30))
    points, weights = np.polynomial.hermite_e.hermegauss(9)
    dense_g = sum(
        v * w * law(point_2g + root_22 @ [[a], [b]], capture_n).logpmf(counts_ng).sum(axis=0)
        for a, v in zip(points, weights / weights.sum(), strict=True)
        for b, w in zip(points, weights / weights.sum(), strict=True)
    )
    error_g = expected_log_likelihood(q, counts_ng, capture_n) - dense_g
    assert np.max(np.abs(error_g) / (counts_ng.sum(axis=0) + 10)) < 1e-5


def shared_by(scale, counts_ng, point_dg, extras=()):
    statistics, used_pg = statistics_of(counts_ng), np.ones((1, counts_ng.shape[1]), bool)
    stratum = local.Stratum(Rows.of(extras, statistics.histogram_gk), np.zeros(1, int))
    q = Gaussian(padded(point_dg, "edge"), np.zeros((2, 2, stratum.rows.n_genes)))
    return local.share(
        scale, local.capture_nodes(scale, statistics, False), used_pg, {0: (stratum, q)}
    )


def extra_log_pmf(counts_ng, capture_n, point_dg, extras):
    """By scipy. Its beta negative binomial takes only a whole r."""
    given = dict(zip(extras, point_dg[2:], strict=True))
    gate_g, r_g = -np.expm1(-given.get("gate", 0)), np.exp(point_dg[:2].sum(axis=0)).round()
    mean_ng = capture_n[:, None] * np.exp(point_dg[0]) / (1 - gate_g)
    log_p = stats.nbinom.logpmf(counts_ng, r_g, r_g / (r_g + mean_ng))
    if "omega" in extras:
        kappa_g = 2 + (r_g + 1) / np.expm1(given["omega"])
        log_p = stats.betanbinom.logpmf(counts_ng, r_g, kappa_g, (kappa_g - 1) * mean_ng / r_g)
    log_p += np.log1p(-gate_g)
    return np.where(counts_ng == 0, np.log(gate_g + np.exp(np.minimum(log_p, 0)) + 1e-300), log_p)


@pytest.mark.parametrize("extras", [("gate",), ("omega",), ("gate", "omega")])
@pytest.mark.parametrize("total_mrna", [None, 200_000])
def test_zinb_and_bnb_equal_scipys_for_genes_and_for_cells(extras, total_mrna):
    rng, scale = np.random.default_rng(0), Scale(total_mrna, 0.0, "", None, "")
    log_mu_g, r_g = (
        rng.uniform(0, 9, 60) - 4 * (total_mrna is None),
        np.exp(rng.uniform(0, 6, 60)).round(),
    )
    point_dg = np.array(
        [log_mu_g, np.log(r_g) - log_mu_g, *np.exp(rng.uniform(-7, 0, (len(extras), 60)))]
    )
    mean_ng = np.exp(log_mu_g + (total_mrna is not None) * rng.normal(-4, 0.7, (400, 1)))
    counts_ng = rng.negative_binomial(r_g, r_g / (r_g + mean_ng))
    counts_ng *= rng.random(counts_ng.shape) < np.exp(-point_dg[2] * ("gate" in extras))
    statistics, cells = statistics_of(counts_ng), cells_of(sparse.csr_array(counts_ng))
    shared, capture_n = shared_by(scale, counts_ng, point_dg, extras), scale.capture(statistics)
    rows, summary = shared.strata[0].rows, added(local.local_step(shared, cells)[0])
    of_cells = summary["rows 0"], summary["cells 0"], np.ones((1, 60), bool), shared.log_capture_j
    q = Gaussian(padded(point_dg, "edge"), np.zeros((2, 2, rows.n_genes)))
    value_g = Evidence(rows, statistics.histogram_gk, *of_cells).log_likelihood(q)[:60]
    value_g += np.log(capture_n) @ counts_ng - special.gammaln(counts_ng + 1).sum(axis=0)
    error_g = value_g - extra_log_pmf(counts_ng, capture_n, point_dg, extras).sum(axis=0)
    # A gate's terms bend faster than the lattice is fine. On a node, at a capture of 1, none errs.
    allowed = 2e-4 if total_mrna and "gate" in extras else 1e-5
    assert np.max(np.abs(error_g) / (counts_ng.sum(axis=0) + 10)) < allowed

    table_rj, (exposure_j,) = rows.table(q, shared.log_capture_j, np.ones((1, 60), bool))
    recoded, basis = rows.seen_by(cells)
    first, second = len(exposure_j) // 2 - np.array([1, 2])
    value_nj = recoded.sums(basis @ table_rj) + exposure_j
    dense_n, other_n = (
        extra_log_pmf(
            counts_ng, np.full(400, np.exp(shared.log_capture_j[j])), point_dg, extras
        ).sum(axis=1)
        for j in (first, second)
    )
    np.testing.assert_allclose(
        value_nj[:, first] - value_nj[:, second], dense_n - other_n, atol=0.01, rtol=1e-4
    )


@pytest.mark.parametrize(("sigma", "error"), [(0.01, 0.02), (0.5, 0.02), (1.0, 0.02), (5.0, 0.05)])
@pytest.mark.parametrize("total_mrna", [3_000, 200_000])
def test_a_cells_posterior_equals_a_dense_quadrature(sigma, error, total_mrna):
    """From cells of one count to those at the bound ν = 1."""
    rng = np.random.default_rng(0)
    mu_g = np.exp(rng.normal(0, 1.8, 200))
    point_2g = np.array([np.log(total_mrna * mu_g / mu_g.sum()), rng.normal(-1.3, 1.3, 200)])
    counts_ng = rng.negative_binomial(*law(point_2g, np.geomspace(1 / total_mrna, 1, 60)).args)
    counts_ng = counts_ng[(counts_ng.sum(axis=1) > 0) & (counts_ng.sum(axis=1) < total_mrna)]
    scale = Scale(total_mrna, sigma, "", None, "")
    shared = shared_by(scale, counts_ng, point_2g)
    fitted_n3 = local.local_step(shared, cells_of(sparse.csr_array(counts_ng)))[1]["log_capture"]

    for counts_g, fitted_3 in zip(counts_ng, fitted_n3, strict=True):
        width = fitted_3[2] - fitted_3[0]
        x = np.linspace(fitted_3[0] - 2 * width, min(fitted_3[2] + 2 * width, 0), 600)
        log_density = law(point_2g, np.exp(x)).logpmf(counts_g).sum(axis=1)
        log_density += stats.norm.logpdf(x, np.log(counts_g.sum() / total_mrna), sigma)
        density = np.exp(log_density - log_density.max())
        cdf = np.cumsum(np.r_[0, density[1:] + density[:-1]])
        dense_3 = np.interp([0.025, 0.5, 0.975], cdf / cdf[-1], x)
        np.testing.assert_allclose(fitted_3, dense_3, atol=error * width, err_msg=counts_g.sum())


@pytest.mark.parametrize("weight", [10, 100, 1_000])
def test_the_global_step_is_stable_far_from_a_samples_fit(tmp_path, weight):
    """A sample's fit is the start for an atlas that holds `weight` times its evidence."""
    path = scribe_dist.simulate(
        tmp_path / "a.zarr", 3_000, 2_000, capture=3e-4, n_types=5, progress=False
    )
    counts = anndata.read_zarr(path).X

    def one_round(rows, previous):
        statistics = statistics_of(counts[rows])
        state = model.start(statistics, previous)
        return state, added(
            model.local_step(model.broadcast(state), cells_of(counts[rows]), None)[0]
        )

    model = NegativeBinomial.for_atlas(
        Design(), Scale(2e5, 0.5, "", None, ""), statistics_of(counts)
    )
    of_sample = model.global_step(*one_round(slice(None, None, 10), None))[0]
    state, summary = one_round(slice(None), of_sample)
    state = state._replace(
        counted=state.counted._replace(histograms=[weight * state.counted.histograms[0]])
    )
    state, report = model.global_step(
        state, {name: weight * each for name, each in summary.items()}
    )
    assert np.isfinite(report).all()
    means = np.exp(state.offered.q[0].mean_dg[0, :2_000])
    assert means.sum() == pytest.approx(200_000, rel=0.1)
