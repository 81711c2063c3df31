"""Simulated truth: the simulator's own moments, and the coverage of the fit's intervals."""

import anndata
import numpy as np
import pytest
from scipy import stats

import scribe_dist
from scribe_dist.demo import recovery
from tests.family import covered, simulated
from tests.helpers import HUMAN, fit


@pytest.mark.parametrize(
    ("n_cells", "n_genes", "capture"), [(2_000, 8_000, 0.004), (3_000, 2_000, 0.01)]
)
def test_intervals_cover_the_truth(tmp_path, n_cells, n_genes, capture):
    hits = {"mu": [], "rare mu": [], "phi": [], "capture": []}
    for seed in range(3):
        path = tmp_path / f"{seed}.zarr"
        scribe_dist.simulate(path, n_cells, n_genes, capture=capture, seed=seed, progress=False)
        truth, result = anndata.read_zarr(path), fit(path, priors=HUMAN)
        mu = covered(result.genes, "mu", truth.var["true_mu"].to_numpy())
        is_rare = truth.var["true_mu"].to_numpy() * truth.obs["true_capture"].sum() < 30
        hits["mu"] += [mu]
        hits["rare mu"] += [mu[is_rare]]
        hits["phi"] += [covered(result.genes, "phi", truth.var["true_phi"].to_numpy())]
        hits["capture"] += [covered(result.cells, "capture", truth.obs["true_capture"].to_numpy())]
        assert recovery(result, truth).loc["mu", "truth inside 95% interval"] == mu.mean()
    shares = {name: np.concatenate(each).mean() for name, each in hits.items()}
    print(shares)
    assert all(0.92 <= share <= 0.98 for share in shares.values()), shares


def test_simulated_counts_follow_scipys_negative_binomial(tmp_path):
    path = scribe_dist.simulate(tmp_path / "a.zarr", 3_000, 300, capture=0.01, progress=False)
    truth = anndata.read_zarr(path)
    mu_g, phi_g = truth.var["true_mu"].to_numpy(), truth.var["true_phi"].to_numpy()
    law = stats.nbinom(mu_g * phi_g, phi_g / (phi_g + truth.obs[["true_capture"]].to_numpy()))
    counts = truth.X.toarray()
    uniform = law.cdf(counts - 1) + np.random.default_rng(0).random(counts.shape) * law.pmf(counts)
    assert mu_g.sum() == pytest.approx(200_000)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01


def test_simulated_gates_and_tails_follow_scipys_laws(tmp_path):
    planted = {"gate": np.linspace(0, 0.5, 40), "omega": np.linspace(2, 0.1, 40)}
    mu_g = simulated(tmp_path, 1, 40, capture=1e-4, planted=planted).var["true_mu"].to_numpy()
    truth = simulated(tmp_path, 500, 40, capture=1e-4, planted=planted | {"phi": 3 / mu_g})
    counts, kappa_g = truth.X.toarray().astype(int), 2 + 4 / planted["omega"]
    alpha_ng = (kappa_g - 1) * truth.obs[["true_capture"]].to_numpy() * mu_g / 3
    mass_kng = (1 - planted["gate"]) * stats.betanbinom.pmf(
        np.arange(counts.max() + 1)[:, None, None], 3, kappa_g, alpha_ng
    )
    mass_kng[0] += planted["gate"]
    top, mass = (
        np.take_along_axis(each, counts[None], 0) for each in (mass_kng.cumsum(0), mass_kng)
    )
    uniform = top - mass * np.random.default_rng(0).random(counts.shape)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.01
    assert mu_g @ (1 - planted["gate"]) == pytest.approx(200_000)


@pytest.mark.parametrize("scaling", ["none", "horseshoe"])
def test_simulated_datasets_differ_in_total_only_with_capture_scaling(tmp_path, scaling):
    truth = simulated(
        tmp_path, 10, n_datasets=4, capture_scaling_prior=scaling, priors={"mean_expression": "neg"}
    )
    total_d = truth.varm["true_mu_dataset"][:, 0].sum(axis=0)
    np.testing.assert_allclose(total_d, truth.uns["true_total_mrna"])
    assert np.allclose(total_d, 200_000, rtol=1e-3) == (scaling == "none")


def test_a_simulation_depends_on_its_seed_alone(tmp_path):
    first, again, other = (
        anndata.read_zarr(scribe_dist.simulate(tmp_path / name, 50, 40, seed=seed, progress=False))
        for name, seed in [("a", 1), ("b", 1), ("c", 2)]
    )
    assert (first.X != again.X).nnz == 0
    assert (first.X != other.X).nnz > 0
