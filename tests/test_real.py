"""Real counts, read from ../shared/data/real."""

import numpy as np
import pytest
from scipy import sparse

from scribe_dist import InputError
from tests.helpers import distance_in_sd, fit, named, read_real


@pytest.mark.parametrize("anchor", [False, True])
def test_pbmc_comes_out_in_molecules(pbmc_store, pbmc_fit, anchor):
    result = fit(pbmc_store, expression_anchor=True) if anchor else pbmc_fit
    assert result.attrs["converged"]
    assert result.attrs["organism"] == "human"
    assert result.genes.mu.attrs["units"] == "molecules per cell"
    assert float(result.genes.mu.sum()) == pytest.approx(200_000, rel=0.05)
    assert result.attrs["log_phi_mean"] == pytest.approx(-1.3, abs=0.2)
    assert result.attrs["log_phi_sd"] == pytest.approx(1.3, abs=0.2)


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("rnamix_control", "molecules per cell"),
        ("kang_ifnb_2k", "molecules per cell"),
        ("pbmc_3chem", "molecules per cell"),
        ("bsub_probac_probes", "relative"),
        ("yeast_jackson_chr1", "relative"),
    ],
)
def test_every_set_converges(name, units):
    result = fit(read_real(name))
    kept = result.cells.where(result.cells.excluded == "", drop=True)
    assert result.attrs["converged"]
    assert result.genes.mu.attrs["units"] == units
    genes = result.genes.isel(gene=~result.genes.gene.str.startswith("ERCC-").values)
    for data, variable in [(genes, "mu"), (genes, "phi"), (kept, "capture")]:
        assert np.isfinite(data[f"{variable}_upper"]).all()
        assert (data[f"{variable}_lower"] > 0).all()
        assert (data[f"{variable}_lower"] <= data[variable]).all()
        assert (data[variable] <= data[f"{variable}_upper"]).all()


def test_raw_droplets_agree_with_their_cells():
    droplets = read_real("mouse_brain_raw_droplets")
    size_n = np.asarray(droplets.X.sum(axis=1)).ravel()
    raw, cells = fit(droplets), fit(droplets[size_n >= 1000].copy())
    well_counted = cells.genes.total_counts >= 100
    assert raw.attrs["converged"]
    assert well_counted.sum() > 500
    assert (abs(raw.genes.mu / cells.genes.mu - 1)[well_counted] < 0.1).mean() >= 0.9
    assert set(raw.cells.excluded.values[size_n == 0]) == {"empty"}
    assert set(raw.cells.excluded.values[(size_n > 0) & (size_n < 100)]) == {"ambient"}


@pytest.fixture
def cut_pbmc(pbmc):
    genes = np.sort(np.random.default_rng(0).choice(pbmc.n_vars, 2000, replace=False))
    return pbmc[:, genes].copy()


def test_cut_genes_give_a_relative_scale(cut_pbmc):
    result = fit(cut_pbmc)
    assert result.genes.mu.attrs["units"] == "relative"
    assert "--organism" in repr(result)
    with pytest.raises(InputError, match=r"expression_anchor needs.*eta_capture"):
        fit(cut_pbmc, expression_anchor=True)


def test_cut_genes_with_their_totals_keep_the_whole_cells_scale(pbmc, pbmc_fit, cut_pbmc):
    cut_pbmc.obs["total_counts"] = np.asarray(pbmc.X.sum(axis=1)).ravel()
    result = fit(cut_pbmc)
    assert result.genes.mu.attrs["units"] == "molecules per cell"
    assert list(result.genes.gene.values) == list(cut_pbmc.var_names)
    assert float((result.genes.mu / pbmc_fit.genes.mu).median()) == pytest.approx(1, abs=0.05)


def test_empty_genes_move_no_other(pbmc, pbmc_fit):
    padded = sparse.hstack([pbmc.X, sparse.csr_matrix((pbmc.n_obs, 40_000), dtype=np.int32)], "csr")
    names = [*pbmc.var_names, *(f"empty{g}" for g in range(40_000))]
    result = fit(named(padded, names), priors={"organism": "human"})
    assert float(abs(result.genes.mu / pbmc_fit.genes.mu - 1).max()) < 0.01
    assert np.isfinite(result.genes.mu_upper).all()
    assert float(result.genes.mu[pbmc.n_vars :].max()) < float(pbmc_fit.genes.mu.min())


def test_sorting_the_cells_by_type_changes_nothing(pbmc):
    shuffled = fit(pbmc[np.random.default_rng(0).permutation(pbmc.n_obs)].copy())
    by_type = fit(pbmc[np.argsort(pbmc.obs["celltype"].to_numpy(), kind="stable")].copy())
    assert distance_in_sd(shuffled.genes, by_type.genes, "mu").max() < 0.1
    assert distance_in_sd(shuffled.genes, by_type.genes, "phi").max() < 0.1
    assert distance_in_sd(shuffled.cells, by_type.cells, "capture").max() < 0.1
