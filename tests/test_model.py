"""What each option of the model does, through `fit_zarr`."""

import numpy as np
import pytest
from scipy import optimize, sparse, stats

import scribe_dist
from scribe_dist import InputError
from scribe_dist.engine import rounds, scan
from scribe_dist.models.nb.model import NegativeBinomial
from tests.helpers import HUMAN, distance_in_sd, fit, log_sd, named


def maximum_likelihood(counts_n, capture_n):
    def loss(point):
        phi = np.exp(point[1])
        return -stats.nbinom.logpmf(counts_n, np.exp(point.sum()), phi / (phi + capture_n)).sum()

    start = [np.log(counts_n.sum() / capture_n.sum()), np.log(capture_n.mean()) - 1]
    return np.exp(optimize.minimize(loss, start, method="Nelder-Mead").x)


@pytest.mark.parametrize("variable_capture", [True, False])
def test_known_capture_gives_scipys_estimates_in_one_pass(adata, variable_capture):
    size_n = np.asarray(adata.X.sum(axis=1)).ravel()
    if variable_capture:
        result, capture_n = fit(adata, priors={"eta_capture": (np.log(2e5), 0)}), size_n / 2e5
    else:
        result, capture_n = fit(adata, variable_capture=False), np.ones(adata.n_obs)
        assert result.genes.mu.attrs["units"] == "counts per cell"
    assert (result.attrs["passes"], result.attrs["converged"]) == (1, True)
    for side in ("", "_lower", "_upper"):
        np.testing.assert_allclose(result.cells[f"capture{side}"], capture_n, rtol=1e-6)
    for gene in np.argsort(result.genes.total_counts.values)[-5:]:
        mu, phi = maximum_likelihood(adata.X[:, gene].toarray().ravel(), capture_n)
        row = result.genes.isel(gene=gene)
        assert abs(np.log(row.mu / mu)) < 0.2 * log_sd(row, "mu")
        assert abs(np.log(row.phi / phi)) < 0.3 * log_sd(row, "phi")


def test_derived_parameters_follow_from_mu_phi_and_capture(fitted):
    genes, cells = fitted.genes, fitted.cells
    np.testing.assert_allclose(genes.r, genes.mu * genes.phi)
    np.testing.assert_allclose(genes.p_lower, 1 / (1 + genes.phi_upper))
    np.testing.assert_allclose(cells.eta_upper, -np.log(cells.capture_lower), rtol=1e-6)
    np.testing.assert_allclose(cells.capture_odds, 1 / cells.capture - 1, rtol=1e-6)


def test_the_assumed_total_scales_mu_and_leaves_r(store, fitted):
    doubled = fit(store, priors={"eta_capture": (np.log(400_000), 0.5)})
    assert doubled.attrs["total_mrna"] == pytest.approx(400_000)
    np.testing.assert_allclose(doubled.genes.mu, 2 * fitted.genes.mu, rtol=0.02)
    np.testing.assert_allclose(doubled.cells.capture, fitted.cells.capture / 2, rtol=0.01)
    assert distance_in_sd(doubled.genes, fitted.genes, "r").max() < 0.1


def test_intervals_include_the_common_scale(fitted):
    assert log_sd(fitted.genes, "mu").min() > 0.5 / np.sqrt(fitted.cells.sizes["cell"])


def test_a_shared_phi_is_one_number_and_the_true_one():
    rng = np.random.default_rng(0)
    mu_g, capture_n = 200_000 * rng.dirichlet(np.ones(300)), rng.uniform(0.005, 0.02, (800, 1))
    counts = rng.negative_binomial(0.02 * mu_g, 0.02 / (0.02 + capture_n))
    genes = fit(named(counts), priors={**HUMAN, "odds_ratio": "shared"}).genes
    np.testing.assert_allclose(genes.phi, genes.phi[0], rtol=1e-9)
    assert genes.phi_lower[0] < 0.02 < genes.phi_upper[0] < 1.15 * genes.phi_lower[0]


def test_a_tight_anchor_holds_all_but_the_rarest_genes(adata):
    adata.X = sparse.hstack([adata.X[:, :-1], sparse.eye(adata.n_obs, 1)], "csr")
    genes = fit(adata, priors=HUMAN, expression_anchor=True, expression_anchor_sigma=0.001).genes
    anchored = genes.total_counts >= 10
    np.testing.assert_allclose(genes.mu[anchored], genes.anchor[anchored], rtol=0.01)
    assert log_sd(genes, "mu")[-1] > 0.3


def test_empty_cells_are_excluded_and_change_nothing(adata, fitted):
    empty = sparse.csr_matrix((3, adata.n_vars))
    result = fit(named(sparse.vstack([empty, adata.X], "csr")), priors=HUMAN)
    assert list(result.cells.excluded.values[:4]) == ["empty"] * 3 + [""]
    assert np.isnan(result.cells.capture[:3]).all()
    assert list(result.cells.library_size.values[:3]) == [0] * 3
    np.testing.assert_allclose(result.genes.mu, fitted.genes.mu, rtol=1e-9)


def test_min_counts_equals_cutting_the_cells_first(adata):
    kept_n = np.asarray(adata.X.sum(axis=1)).ravel() >= 2000
    result, expected = fit(adata, min_counts=2000), fit(adata[kept_n].copy())
    assert set(result.cells.excluded.values[~kept_n]) == {"min_counts"}
    np.testing.assert_allclose(result.genes.mu, expected.genes.mu, rtol=1e-9)
    np.testing.assert_allclose(result.cells.capture[kept_n], expected.cells.capture, rtol=1e-9)
    with pytest.raises(InputError, match="No cell has min_counts"):
        fit(adata, min_counts=10**7)


def test_a_few_saturated_cells_are_flagged_and_many_refused(adata):
    size_n = np.asarray(adata.X.sum(axis=1)).ravel()
    total = np.quantile(size_n, 0.98) + 0.5
    result = fit(adata, priors={"eta_capture": (np.log(total), 0.5)})
    assert result.attrs["converged"]
    np.testing.assert_array_equal(result.cells.saturated, size_n > total)
    assert (result.cells.capture[size_n > total] == 1).all()
    assert result.cells.capture_upper.max() <= 1
    with pytest.raises(InputError, match=r"read counts.*eta_capture"):
        fit(adata, priors={"eta_capture": (np.log(np.quantile(size_n, 0.9)), 0.5)})


@pytest.mark.parametrize(
    "counts",
    [
        [[3]],
        [[1, 0, 4]],
        [[2], [9], [4]],
        np.full((50, 4), 7),
        np.eye(30, dtype=int),
        np.random.default_rng(0).negative_binomial(2, np.geomspace(1e-7, 0.5, 100), (50, 100)),
    ],
    ids=["one count", "one cell", "one gene", "constant", "diagonal", "huge"],
)
def test_degenerate_counts_get_a_finite_posterior(counts):
    result = fit(named(np.array(counts)))
    assert result.attrs["converged"]
    for data in (result.genes.drop_vars("excluded"), result.cells.drop_vars("excluded")):
        assert np.isfinite(data.to_dataarray()).all()


def test_sampled_rounds_save_passes_and_leave_the_answer(tmp_path, monkeypatch):
    path = tmp_path / "a.zarr"
    scribe_dist.simulate(path, 24_000, 400, capture=0.002, n_types=6, progress=False)
    plain = fit(path, priors=HUMAN)
    monkeypatch.setattr(scan, "LEAST_SAMPLED_NONZEROS", 0)
    for seed in (0, 1):
        sampled = fit(path, priors=HUMAN, seed=seed)
        assert sampled.history.n_cells[0] < 4_000
        assert sampled.history.n_cells[-1] == 24_000
        assert sampled.attrs["passes"] <= plain.attrs["passes"]
        assert distance_in_sd(plain.genes, sampled.genes, "mu").max() < 0.1
        assert distance_in_sd(plain.genes, sampled.genes, "phi").max() < 0.1
        assert distance_in_sd(plain.cells, sampled.cells, "capture").max() < 0.1


def test_only_fast_rounds_may_stop_early():
    def history(*movements):
        return [rounds.Round(0, movement, 10, 1, 0) for movement in movements]

    assert rounds._has_settled(history(400, 30, 2), 3)
    assert not rounds._has_settled(history(400, 90, 2), 3)
    assert not rounds._has_settled(history(2), 3)


def test_a_fit_that_has_not_settled_says_so(store, monkeypatch):
    monkeypatch.setattr(NegativeBinomial, "max_passes", 1)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = fit(store, priors=HUMAN)
    assert result.attrs["converged"] is False
    assert "NOT CONVERGED" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expresion_anchor": True}, "Did you mean 'expression_anchor'"),
        ({"organism": "human"}, "priors={'organism': 'human'}"),
        ({"priors": {"organsim": "human"}}, "Did you mean 'organism'"),
        ({"priors": {"organism": "humna"}}, "Did you mean 'human'"),
        ({"priors": {"odds_ratio": "share"}}, "Did you mean 'shared'"),
        ({"priors": {"eta_capture": (200_000, 0.5)}}, "natural log"),
        ({"priors": {"eta_capture": (12, -1)}}, "sd of that log"),
        ({"priors": {"eta_capture": 12}}, "eta_capture must be"),
        ({"priors": {"eta_capture": (12, 0.5)}, "variable_capture": False}, "needs variable_"),
        ({"priors": "human"}, "priors must be a dict"),
        ({"expression_anchor": "no"}, "True or False"),
        ({"expression_anchor_sigma": 0.1}, "needs expression_anchor"),
        ({"min_counts": 2.5}, "whole number"),
        ({"layer": "count"}, "Unknown layer"),
        ({"client": 8786}, "Dask Client"),
    ],
)
def test_a_wrong_option_names_its_mend(store, options, message):
    with pytest.raises(InputError, match=message):
        fit(store, **options)
