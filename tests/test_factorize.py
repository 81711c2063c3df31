"""What `factorize` finds, against planted programs and real data."""

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import scribe_dist
from scribe_dist import InputError
from scribe_dist.api import factorizing
from scribe_dist.atlas.view import View
from tests.helpers import HUMAN, named, read_real
from tests.programs import factorize, held_out_score, paired, split, variance_explained
from tests.steps import block_of


def assert_recovers(programs, planted, least=0.95):
    beta_kg = planted.varm["true_beta"].T
    partner_k, correlation_k = paired(beta_kg, programs.genes.rate.values)
    assert correlation_k.min() > least
    intensity_nk = planted.obsm["true_theta"] * beta_kg.sum(axis=1)
    proportion_nk = intensity_nk / intensity_nk.sum(axis=1, keepdims=True)
    same_k, correlation_k = paired(proportion_nk.T, programs.cells.proportion.values.T)
    assert correlation_k.min() > least
    np.testing.assert_array_equal(same_k, partner_k)


def test_planted_programs_come_back(programs, planted):
    assert programs.attrs["converged"]
    assert_recovers(programs, planted, 0.99)
    assert (np.diff(programs.history.elbo) >= 0).all()


def test_results_are_on_the_stated_scale_and_in_the_stated_order(programs):
    genes, cells = programs.genes, programs.cells
    assert genes.rate.dims == ("program", "gene")
    assert cells.intensity.dims == cells.proportion.dims == ("cell", "program")
    np.testing.assert_allclose(genes.rate.sum("gene"), 1, rtol=1e-5)
    np.testing.assert_allclose(
        cells.proportion, cells.intensity / cells.intensity.sum("program"), rtol=1e-5
    )
    np.testing.assert_allclose(
        cells.intensity.sum("program"), cells.library_size, atol=2, rtol=1e-3
    )
    np.testing.assert_allclose(genes.program_counts.sum("program"), genes.total_counts, rtol=1e-4)
    share_k = cells.intensity.sum("cell") / cells.intensity.sum()
    np.testing.assert_allclose(programs.programs.share, share_k, rtol=1e-3)
    assert (np.diff(share_k) < 0).all()
    for data, name in [(genes, "rate"), (cells, "intensity"), (cells, "proportion")]:
        assert ((data[f"{name}_lower"] < data[name]) & (data[name] < data[f"{name}_upper"])).all()


def test_the_prior_gives_a_count_the_worked_mean_and_variance(tmp_path):
    priors = {"theta": (2, 1), "beta": (3, 2)}
    path = scribe_dist.simulate_programs(
        tmp_path / "a", 4_000, 3_000, 1, priors=priors, progress=False
    )
    counts = anndata.read_zarr(path).X.toarray()
    assert counts.mean() == pytest.approx(3, rel=0.04)
    assert counts.var() == pytest.approx(12, rel=0.1)


def test_the_sweep_finds_the_number_of_programs(planted):
    swept = factorize(planted, [7, 2, 3, 4, 5], restarts=3)
    assert swept.attrs["n_programs"] == 4
    assert_recovers(swept, planted, 0.99)
    assert swept.programs.stability.min() > 0.99
    assert "K = 4 held-out score" in " ".join(repr(swept).split())
    (line,) = [
        each
        for each in swept.plot_sweep().lines
        if each.get_linestyle() == "-" and each.get_marker() == "o"
    ]
    np.testing.assert_array_equal(line.get_xydata().T, [[2, 3, 4, 5, 7], swept.sweep.score])


def test_programs_that_fit_noise_are_unstable():
    counts = np.random.default_rng(0).negative_binomial(1, 0.2, (900, 400))
    noise = factorize(named(counts), 4, restarts=3)
    assert noise.programs.stability.mean() < 0.7


@pytest.mark.parametrize("shape", [0.3, 0.05])
def test_a_sparse_prior_traps_no_program_at_zero(planted, shape):
    swept = factorize(
        planted, (size for size in (4, 12)), restarts=2, priors={"theta": shape, "beta": shape}
    )
    assert swept.attrs["n_programs"] == 4
    assert_recovers(swept, planted, 0.99)
    again = swept.transform(planted, progress=False)
    assert np.mean(np.abs(again.cells.proportion - swept.cells.proportion) > 0.05) < 0.002


def test_the_sweeps_score_is_that_of_its_training_counts(planted):
    view, block = View(400, np.arange(400), split_seed=5), block_of(planted.X)
    training, held_out = (
        view.apply(block, np.arange(900), side).to_csr(400) for side in (False, True)
    )
    assert (training + held_out != planted.X).nnz == 0
    kept = training[planted.X.toarray() == 6]
    assert (
        stats.chisquare(
            np.bincount(kept.clip(2))[2:],
            len(kept) * np.diff([0, *stats.binom.cdf(range(2, 7), 6, 0.8)]),
        ).pvalue
        > 0.01
    )

    alone = factorize(named(training), 3, seed=5)
    score = held_out_score(
        training, held_out.tocoo(), alone.cells.intensity.values, alone.genes.rate.values
    )
    assert factorize(planted, [3], seed=5).sweep.score.item() == pytest.approx(score, rel=1e-4)


def test_samples_lead_to_the_same_programs_in_a_sorted_atlas(tmp_path, monkeypatch):
    path = scribe_dist.simulate_programs(tmp_path / "a", 9_000, 400, 4, progress=False)
    planted = anndata.read_zarr(path)
    planted = planted[np.argsort(planted.obsm["true_theta"].argmax(axis=1))].copy()
    monkeypatch.setattr(factorizing, "SAMPLE_CELLS", 300)
    monkeypatch.setattr(factorizing, "LEAST_CELLS_PER_PROGRAM", 0)
    for n_programs in (4, [3, 4]):
        sampled = factorize(planted, n_programs)
        assert_recovers(sampled, planted, 0.99)
        assert sampled.attrs["passes"] < 10
        assert len(set(sampled.history.n_cells.values)) == (3 if n_programs == 4 else 1)


def test_the_layout_of_blocks_does_not_matter(planted, programs):
    with dask.config.set({"scribe-dist.block-nonzeros": 40_000}):
        split_up = factorize(planted, 4)
    assert paired(split_up.genes.rate.values, programs.genes.rate.values)[1].min() > 0.9999


@pytest.mark.parametrize("kind", ["library_size", "capture", "depth", "array", "series"])
def test_intensity_is_per_unit_of_exposure(planted, programs, kind):
    size_n = np.ravel(planted.X.sum(axis=1))
    planted.obs["depth"] = depth_n = np.random.default_rng(0).lognormal(2, 1, 900)
    depth_n = depth_n * (1e-7 if kind == "array" else 1)
    exposure = {"array": depth_n[:, None], "series": planted.obs["depth"][::-1]}.get(kind, kind)
    exposure_n = {"library_size": size_n, "capture": size_n / 200_000}.get(kind, depth_n)
    found = factorize(planted, 4, exposure=exposure, priors=HUMAN)
    np.testing.assert_allclose(found.cells.exposure, exposure_n, rtol=1e-6)
    totals_n = found.expected_counts().sum("gene")
    np.testing.assert_allclose(
        totals_n, found.cells.intensity.sum("program") * exposure_n, rtol=1e-4
    )
    assert np.median(totals_n / size_n) == pytest.approx(1, abs=0.01)
    assert paired(found.genes.rate.values, programs.genes.rate.values)[1].min() > 0.999
    assert (found.cells.intensity.units == "molecules per cell") == (kind == "capture")
    again = found.transform(
        planted, progress=False, **{"exposure": exposure} if kind in ("array", "series") else {}
    )
    np.testing.assert_allclose(
        again.cells.intensity.sum("program"), found.cells.intensity.sum("program"), rtol=1e-3
    )


def test_one_program_with_fixed_priors_has_the_conjugate_posterior(planted):
    found = factorize(planted, 1, priors={"theta": (30, 2), "beta": (200, 5)}, tolerance=1e-8)
    scale, counts_ng = found.programs.scale.item(), planted.X.toarray()
    theta_n, beta_g = found.cells.intensity.values[:, 0] / scale, found.genes.rate.values[0] * scale
    np.testing.assert_allclose(
        theta_n, (30 + counts_ng.sum(axis=1)) / (2 + beta_g.sum()), rtol=1e-3
    )
    np.testing.assert_allclose(
        beta_g, (200 + counts_ng.sum(axis=0)) / (5 + theta_n.sum()), rtol=1e-3
    )
    assert (found.cells.proportion_lower == 1).all()


def test_unmeasured_genes_are_left_out(planted):
    files = [planted[:450].copy(), planted[450:, 150:].copy()]
    assert_recovers(factorize(files, 4, missing_genes="unmeasured"), planted, 0.99)
    as_zeros = factorize(files, 4, missing_genes="zero")
    assert paired(planted.varm["true_beta"].T, as_zeros.genes.rate.values)[1].min() < 0.95


def test_only_the_chosen_genes_and_cells_are_factorized(planted):
    chosen_g, chosen_n = np.arange(400) % 2 == 0, np.arange(900) % 3 > 0
    found = factorize(planted, 4, genes=chosen_g, cells=chosen_n)
    cut = factorize(planted[chosen_n][:, chosen_g].copy(), 4)
    np.testing.assert_allclose(found.genes.rate[:, chosen_g], cut.genes.rate, rtol=1e-3)
    np.testing.assert_allclose(found.cells.proportion[chosen_n], cut.cells.proportion, atol=1e-4)
    assert found.genes.rate[:, ~chosen_g].isnull().all()
    assert found.cells.proportion[~chosen_n].isnull().all()


def test_spike_ins_and_cut_genes_belong_to_no_program(planted, programs):
    planted.obs["total_counts"] = 3 * np.ravel(planted.X.sum(axis=1)).astype(int)
    np.testing.assert_allclose(factorize(planted, 4).genes.rate, programs.genes.rate, rtol=1e-4)
    planted.var_names = ["ERCC-00002", *planted.var_names[1:]]
    found = factorize(planted, 4)
    assert found.genes.excluded[0] == "spike-in"
    np.testing.assert_allclose(found.genes.rate[:, 1:].sum("gene"), 1, rtol=1e-5)


def test_multipliers_take_up_what_differs_between_datasets(planted):
    rng = np.random.default_rng(0)
    multiplier_dg, dataset_n = rng.lognormal(0, 0.6, (3, 400)), np.arange(900) % 3
    mean_ng = planted.obsm["true_theta"] @ planted.varm["true_beta"].T * multiplier_dg[dataset_n]
    planted.X = sparse.csr_matrix(rng.poisson(mean_ng))
    planted.obs["batch"] = pd.Categorical.from_codes(dataset_n, list("abc")).add_categories(
        "unused"
    )
    assert variance_explained(factorize(planted, 6).cells.proportion.values, dataset_n) > 0.1

    planted.obs.loc["cell0", "batch"] = None
    found = factorize(planted, [4], dataset_key="batch")
    assert found.cells.excluded[0] == "no batch"
    assert variance_explained(found.cells.proportion.values[1:], dataset_n[1:]) < 0.01
    assert list(found.genes.dataset) == list("abc")
    is_common_g = found.genes.total_counts.values > 1_000
    ratios = (
        np.log(each[0] / each[1])[is_common_g]
        for each in (found.genes.multiplier.values, multiplier_dg)
    )
    assert np.corrcoef(*ratios)[0, 1] > 0.99
    expected_ng = found.expected_counts().values[1:]
    assert np.corrcoef(expected_ng.ravel(), mean_ng[1:].ravel())[0, 1] > 0.99
    training, held_out = split(planted.X[1:])
    rate = (
        expected_ng
        / expected_ng.sum(axis=1, keepdims=True)
        / (training.sum(axis=0) + 0.5)
        * training.sum()
    )[held_out.row, held_out.col]
    assert found.sweep.score.item() == pytest.approx(
        np.average(np.log(rate), weights=held_out.data), rel=0.03
    )

    again = found.transform(planted, progress=False)
    np.testing.assert_allclose(again.cells.proportion, found.cells.proportion, atol=0.02)
    np.testing.assert_allclose(
        again.cells.log_likelihood[1],
        stats.multinomial.logpmf(
            planted.X[1].toarray()[0],
            planted.X[1].sum(),
            np.float64(expected_ng[0]) / expected_ng[0].sum(dtype=float),
        ),
        atol=0.5,
    )
    with pytest.raises(InputError, match="pass dataset_key=None"):
        found.transform(named(planted.X, planted.var_names))
    planted.obs["batch"] = "d"
    assert "such as 'd'" in found.transform(planted, progress=False).attrs["notes"][-1]


@pytest.mark.parametrize(
    ("counts", "n_programs"),
    [
        ([[3]], 1),
        (np.full((50, 6), 7), 4),
        (np.eye(30, dtype=int), 4),
        (np.random.default_rng(0).negative_binomial(2, np.geomspace(1e-7, 0.5, 100), (50, 100)), 4),
    ],
    ids=["one count", "constant", "diagonal", "huge"],
)
def test_degenerate_counts_get_a_finite_posterior(counts, n_programs):
    found = factorize(named(np.array(counts)), n_programs)
    assert found.attrs["converged"]
    for data in (found.genes, found.cells, found.programs):
        for name, values in data.drop_vars("excluded", errors="ignore").items():
            assert np.isfinite(values).all(), name


def test_a_run_that_is_cut_short_says_so(planted):
    with pytest.warns(RuntimeWarning, match="did not converge in 2 passes"):
        assert "NOT CONVERGED" in repr(factorize(planted, 4, max_passes=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_programs": None}, "how many programs"),
        ({"n_programs": []}, "whole number"),
        ({"n_programs": [4, 2.5]}, "whole number"),
        ({"n_programs": 201}, "from 1 to 200"),
        ({"n_programs": 6, "genes": ["gene1", "gene2"]}, "more than the 2 genes"),
        ({"n_programs": 6, "cells": ["cell1"]}, "more than the 1 cells"),
        ({"restarts": 2_000}, "limit is 5,000"),
        ({"restart": 2}, "Did you mean 'restarts'"),
        ({"variable_capture": False}, "Unknown option"),
        ({"priors": {"thetta": (1, 1)}}, "Did you mean 'theta'"),
        ({"priors": {"beta": (1, 0)}}, "The rate of"),
        ({"priors": {"beta": (1, 2, 3)}}, r"\(shape, rate\)"),
        ({"priors": {"theta": (9, 1e-9), "beta": (9, 1e-9)}}, "priors' mean count"),
        ({"exposure": 2}, "a number for each cell"),
        ({"priors": {"multiplier": 2}}, "needs dataset_key"),
        ({"priors": {"eta_capture": (12, 0.5)}}, 'needs exposure="capture"'),
        ({"exposure": "libary_size"}, "Did you mean 'library_size'"),
        ({"exposure": "label"}, "must hold numbers"),
        ({"exposure": "logged"}, "cell 'cell0' is -1"),
        ({"exposure": np.ones(3)}, "3 values for 900 cells"),
        ({"dataset_key": "lable"}, "Did you mean 'label'"),
    ],
)
def test_a_wrong_option_names_its_mend(planted, options, message):
    planted.obs["label"], planted.obs["logged"] = "a", np.linspace(-1, 1, 900)
    with pytest.raises(InputError, match=message):
        factorize(planted, **{"n_programs": 4} | options)


def test_pbmcs_held_out_counts_are_predicted_and_their_markers_lead(pbmc):
    training, held_out = split(pbmc.X)
    found = factorize(anndata.AnnData(training, pbmc.obs, pbmc.var), 12)
    score = held_out_score(
        training, held_out, found.cells.intensity.values, found.genes.rate.values
    )
    print(f"\nThe held-out score of pbmc_facs: {score:.4f}")
    assert score > 0.11
    top = found.top_genes(10)
    for kind, marker in [("CD19+ B", "CD79A"), ("CD56+ NK", "GNLY"), ("CD14+ Monocyte", "S100A8")]:
        program = (
            found.cells.proportion[(pbmc.obs["celltype"] == kind).to_numpy()].mean("cell").idxmax()
        )
        assert marker in set(top.loc[int(program), "symbol"])


def test_three_programs_recover_known_mixtures():
    mixtures = read_real("rnamix_control")
    known_kn = mixtures.obs[["H2228_prop", "H1975_prop", "HCC827_prop"]].to_numpy().T
    for dataset_key in (None, "protocol"):
        found = factorize(mixtures, 3, dataset_key=dataset_key)
        correlation_k = paired(known_kn, found.cells.proportion.values.T)[1]
        print(f"\nCorrelations with the known mixtures, {dataset_key=}: {correlation_k.round(3)}")
        assert correlation_k.min() > 0.95


def test_dataset_key_takes_chemistry_out_of_the_programs():
    pbmcs = read_real("pbmc_3chem")
    label_n = pbmcs.obs["chemistry"].to_numpy(str)
    plain, adjusted = (
        variance_explained(factorize(pbmcs, 12, dataset_key=key).cells.proportion.values, label_n)
        for key in (None, "chemistry")
    )
    print(f"\nChemistry explains {plain:.1%} of the variance, and {adjusted:.1%} with dataset_key")
    assert adjusted < plain / 10
