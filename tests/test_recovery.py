"""Simulated truth: the simulator's own moments, and the coverage of the fit's intervals."""

import anndata
import numpy as np
import pytest
from scipy import stats

import scribe_dist
from scribe_dist.demo import recovery
from tests.helpers import HUMAN, fit


def covered(data, name, true):
    return (data[f"{name}_lower"].values <= true) & (true <= data[f"{name}_upper"].values)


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


def test_a_simulation_depends_on_its_seed_alone(tmp_path):
    first, again, other = (
        anndata.read_zarr(scribe_dist.simulate(tmp_path / name, 50, 40, seed=seed, progress=False))
        for name, seed in [("a", 1), ("b", 1), ("c", 2)]
    )
    assert (first.X != again.X).nnz == 0
    assert (first.X != other.X).nnz > 0
