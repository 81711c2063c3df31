"""Each option of the model against a known truth."""

import numpy as np
import pytest
from scipy import stats

from tests.family import covered, fit_human, simulated, simulated_for, truth_of
from tests.helpers import distance_in_sd, log_sd, named

BY_DATASET = {"dataset_key": "dataset"}
MODELS = {
    "groups": {"group_key": "cell_type"},
    "datasets": BY_DATASET,
    "horseshoe means": BY_DATASET | {"priors": {"mean_expression": "horseshoe"}},
    "neg means": BY_DATASET | {"priors": {"mean_expression": "neg"}},
    "horseshoe phi": {"priors": {"odds_ratio": "horseshoe"}},
    "neg phi": {"priors": {"odds_ratio": "neg"}},
    "canonical": {"parameterization": "canonical"},
    "zinb": {"zero_inflation": True},
    "canonical zinb": {"parameterization": "canonical", "zero_inflation": True},
    "bnb": {"overdispersion": "bnb"},
    "all at once": BY_DATASET
    | {"group_key": "cell_type", "zero_inflation": True, "overdispersion": "bnb"},
}


@pytest.mark.parametrize("model", MODELS)
def test_intervals_cover_the_truth(tmp_path, model):
    # Shallow counts leave phi to its prior, once a gate and omega can explain their variance too.
    hits, capture = {}, 0.01 if model == "all at once" else 0.005
    for seed in range(2):
        adata = simulated_for(tmp_path, MODELS[model], 3_000, capture=capture, seed=seed)
        for name, (data, true) in truth_of(adata, fit_human(adata, **MODELS[model])).items():
            hits.setdefault(name, []).append(covered(data, name, true).mean())
    shares = {name: round(np.mean(each), 3).item() for name, each in hits.items()}
    print(model, shares)
    assert all(0.90 <= share <= 0.98 for share in shares.values()), shares


def among_the_top_half(adata, every):
    rank_g = stats.rankdata(-adata.var["true_mu"], "ordinal")
    return rank_g <= adata.n_vars / 2, (rank_g <= adata.n_vars / 2) & (rank_g % every == 1)


@pytest.mark.parametrize("family", ["gaussian", "horseshoe"])
def test_a_planted_gate_comes_back(tmp_path, family):
    settings = {"n_cells": 4_000, "capture": 0.08}
    is_high_g, is_planted_g = among_the_top_half(simulated(tmp_path, 1, capture=0.08), 17)
    adata = simulated(tmp_path, **settings, planted={"gate": 0.3 * is_planted_g})
    gate_g = fit_human(
        adata, zero_inflation=True, priors={"zero_inflation": family}
    ).genes.gate.values
    print(np.abs(gate_g[is_planted_g] - 0.3).max(), gate_g[is_high_g & ~is_planted_g].max())
    assert is_planted_g.mean() == 0.03
    np.testing.assert_allclose(gate_g[is_planted_g], 0.3, atol=0.05)
    assert gate_g[is_high_g & ~is_planted_g].max() < 0.02


def test_planted_heavy_tails_come_back(tmp_path):
    is_high_g, is_planted_g = among_the_top_half(simulated(tmp_path, 1), 17)
    adata = simulated(tmp_path, 4_000, capture=0.08, planted={"omega": 1.0 * is_planted_g})
    genes = fit_human(adata, overdispersion="bnb").genes
    print(genes.omega.values[is_planted_g], genes.omega.values[is_high_g & ~is_planted_g].max())
    assert np.median(genes.omega[is_planted_g]) == pytest.approx(1, abs=0.15)
    assert genes.omega_lower[is_planted_g].min() > 0.3
    assert np.quantile(genes.omega[is_high_g & ~is_planted_g], 0.99) < 0.02


@pytest.mark.parametrize("options", [{"zero_inflation": True}, {"overdispersion": "bnb"}])
@pytest.mark.parametrize("variable_capture", [True, False])
def test_on_negative_binomial_counts_the_extras_vanish(tmp_path, options, variable_capture):
    rng = np.random.default_rng(0)
    mu_g, phi_g = np.exp(rng.normal([[4], [-1.3]], [[1.8], [1]], (2, 400)))
    capture_n1 = 0.02 * np.exp(variable_capture * rng.normal(0, 0.5, (1_500, 1)))
    adata = named(rng.negative_binomial(mu_g * phi_g, phi_g / (phi_g + capture_n1)))
    plain, wider = (
        fit_human(adata, variable_capture=variable_capture, **each).genes for each in ({}, options)
    )
    assert wider["gate" if "gate" in wider else "omega"].median() < 0.01
    assert np.median(distance_in_sd(plain, wider, "mu")) < 0.05
    assert np.median(log_sd(wider, "mu") / log_sd(plain, "mu")) == pytest.approx(1, abs=0.02)
    # A small omega adds variance just as 1 / phi does, and so takes a little of its part.
    assert covered(wider, "phi", plain.phi.values).mean() > 0.98


def test_where_few_genes_depart_the_horseshoe_errs_less(tmp_path):
    phi_g = 0.1 * np.exp(-2.5 * (np.arange(500) % 25 == 0))
    adata = simulated(tmp_path, planted={"phi": phi_g})
    errors = {
        family: np.std(
            np.log(fit_human(adata, priors={"odds_ratio": family}).genes.phi.values / phi_g)
        )
        for family in ("gaussian", "horseshoe")
    }
    print(errors)
    assert errors["horseshoe"] < 0.8 * errors["gaussian"]


def two_datasets(gain, depths):
    """They agree but for 40 genes, which add the share `gain` to the second one's mRNA."""
    rng = np.random.default_rng(0)
    mu_g, phi_g = np.exp(rng.normal([[0], [-1.3]], [[1.5], [1]], (2, 500)))
    mu_dg = np.tile(2e5 * mu_g / mu_g.sum(), (2, 1))
    mu_dg[1, :40] *= 1 + gain * 2e5 / mu_dg[1, :40].sum()
    dataset_n = np.arange(1_600) % 2
    capture_n = np.array(depths)[dataset_n] * np.exp(rng.normal(0, 0.4, len(dataset_n)))
    counts = rng.negative_binomial(mu_dg[dataset_n] * phi_g, phi_g / (phi_g + capture_n[:, None]))
    return named(counts, obs={"dataset": dataset_n}), mu_dg, capture_n


@pytest.mark.parametrize("family", ["gaussian", "horseshoe", "neg"])
def test_capture_scaling_finds_the_larger_total(family):
    adata, mu_dg, _ = two_datasets(0.5, [0.02, 0.01])
    result = fit_human(
        adata, **BY_DATASET, capture_scaling_prior=family, priors={"mean_expression": "horseshoe"}
    )
    total_d, ratio_g = (
        result.datasets.total_mrna.values,
        np.divide(*result.genes.mu_dataset.values[::-1]),
    )
    print(total_d)
    assert total_d[1] / total_d[0] == pytest.approx(1.5, abs=0.05)
    assert np.median(ratio_g[40:]) == pytest.approx(1, abs=0.02)
    assert np.median(ratio_g[:40]) == pytest.approx(mu_dg[1, 0] / mu_dg[0, 0], rel=0.05)


@pytest.mark.parametrize("key", ["dataset_key", "group_key"])
def test_one_biology_at_two_depths_differs_in_capture_alone(key):
    adata, _, capture_n = two_datasets(0, [0.02, 0.002])
    result = fit_human(adata, **{key: "dataset"})
    mu_2g = result.genes["mu" if key == "group_key" else "mu_dataset"].values
    assert np.median(mu_2g[1] / mu_2g[0]) == pytest.approx(1, abs=0.02)
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        assert np.median(result.cells.capture[rows] / capture_n[rows]) == pytest.approx(1, abs=0.02)


def test_an_anchor_allows_for_the_gate(tmp_path):
    adata = simulated(tmp_path, capture=0.08, planted={"gate": 0.4})
    genes = fit_human(
        adata, zero_inflation=True, expression_anchor=True, expression_anchor_sigma=0.01
    ).genes
    assert np.median(genes.mu / adata.var["true_mu"].to_numpy()) == pytest.approx(1, abs=0.03)
    assert np.median(genes.mu / genes.anchor) == pytest.approx(1 / 0.6, rel=0.03)


def test_mean_prob_is_mean_odds_and_canonical_is_not(store, fitted):
    np.testing.assert_array_equal(
        fit_human(store, parameterization="mean_prob").genes.mu, fitted.genes.mu
    )
    distance_g = distance_in_sd(
        fitted.genes, fit_human(store, parameterization="canonical").genes, "phi"
    )
    assert 0.01 < np.median(distance_g) < 1
