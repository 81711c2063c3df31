"""Which cells and genes take part: by the user's choice, and by what a file says of them."""

import inspect

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

from scribe_dist import InputError
from tests.helpers import HUMAN, assert_same_fit, fit, named, survey, write_h5ad, write_store

COUNTS = np.random.default_rng(0).poisson(3, (40, 8)) + 1


def test_choosing_cells_equals_cutting_them_first(store, adata):
    is_chosen = adata.obs["cell_type"] != "type1"
    expected = fit(adata[is_chosen].copy(), priors=HUMAN)
    for cells in [
        {"cell_type": ["type0", "type2"]},
        is_chosen.to_numpy(),
        is_chosen[::-1],
        xr.DataArray(is_chosen.to_numpy()),
        adata.obs_names[is_chosen],
        set(adata.obs_names[is_chosen]),
    ]:
        result = fit(store, priors=HUMAN, cells=cells)
        assert set(result.cells.excluded.values[~is_chosen]) == {"not chosen"}
        assert result.cells.capture[~is_chosen.to_numpy()].isnull().all()
        np.testing.assert_array_equal(result.cells.library_size, np.ravel(adata.X.sum(axis=1)))
        result.cells = result.cells.isel(cell=is_chosen.to_numpy())
        assert_same_fit(result, expected, rtol=1e-9)


def test_choosing_marker_genes_leaves_their_mu(store, fitted):
    markers = [f"gene{g}" for g in range(0, 400, 20)]
    result = fit(store, priors=HUMAN, genes=markers)
    np.testing.assert_allclose(
        result.genes.mu.sel(gene=markers), fitted.genes.mu.sel(gene=markers), rtol=1e-9
    )
    others = result.genes.drop_sel(gene=markers)
    assert set(others.excluded.values) == {"not chosen"}
    assert others.mu.isnull().all()
    assert "20 of 400 (excluded: 380 not chosen)" in repr(result)


@pytest.mark.parametrize("method", ["write_zarr", "write_h5ad"])
def test_columns_and_layers_that_are_stored_by_number(tmp_path, method):
    obs = {"CD4/CD8": pd.array([1, 2, None, 1] * 10), "site": pd.array(["a", None] * 20, "string")}
    write = getattr(named(np.log(COUNTS), obs=obs, layers={"raw/umi": COUNTS}), method)
    if "compat" not in inspect.signature(write).parameters:
        pytest.skip("this anndata does not write that layout")
    write(tmp_path / "a", compat="0.14")
    result = survey(tmp_path / "a", cells={"CD4/CD8": 1, "site": "a"})
    np.testing.assert_array_equal(result.genes.total_counts, COUNTS[::4].sum(axis=0))


def test_a_gene_answers_to_its_symbol():
    adata = named(
        COUNTS, [f"ENSG{g:011}" for g in range(8)], var={"feature_name": list("ABCDEFGH")}
    )
    genes = survey(adata, genes=["C", "ENSG00000000005"]).genes
    assert list(genes.symbol.values[genes.excluded == ""]) == ["C", "F"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": {"celltype": "type0"}}, "Did you mean 'cell_type'"),
        ({"cells": {"cell_type": ["Type0"]}}, "Did you mean 'type0'"),
        ({"cells": np.ones(5, bool)}, "5 values for 1,200 cells"),
        ({"cells": [0, 1, 2]}, "mask or a list of names"),
        ({"cells": np.zeros(1200, bool)}, "chooses none"),
        ({"cells": ["cell1", "cel2"]}, "no cell 'cel2'.*Did you mean 'cell2'"),
        ({"genes": "GENE7"}, "Did you mean 'gene7'"),
        ({"genes": []}, "chooses none"),
        ({"missing_genes": "zeros"}, "Did you mean 'zero'"),
        ({"measured": "cell_type"}, "measured must be"),
        ({"storage_options": {"anon": True}}, "every source is local"),
    ],
)
def test_a_wrong_choice_names_its_mend(store, options, message):
    with pytest.raises(InputError, match=message):
        fit(store, **options)


@pytest.fixture
def cellxgene():
    """Cells 0 to 4 are repeats, 5 to 9 hold estimated reads, and 10 is a mouse's."""
    counts, n = COUNTS.astype(np.float32), np.arange(40)
    counts[5:10] += 0.5
    obs = {
        "is_primary_data": n >= 5,
        "assay": pd.Categorical(np.where((n >= 5) & (n < 10), "Smart-seq2", "10x 3' v3")),
        "organism_ontology_term_id": np.where(n == 10, "NCBITaxon:10090", "NCBITaxon:9606"),
        "tissue": np.where(n < 30, "lung", "blood"),
    }
    return named(sparse.csr_matrix(counts), obs=obs)


@pytest.mark.parametrize("write", [write_store, write_h5ad])
def test_cellxgene_cells_that_do_not_belong_are_excluded_and_counted(tmp_path, cellxgene, write):
    result = survey(write(tmp_path / "a", cellxgene), cells={"tissue": "lung"})
    reasons = np.repeat(
        ["repeat", "read counts", "other organism", "", "not chosen"], [5, 5, 1, 19, 10]
    )
    np.testing.assert_array_equal(result.cells.excluded, reasons)
    np.testing.assert_array_equal(result.genes.total_counts, COUNTS[11:30].sum(axis=0))
    assert result.attrs["organism"] == "human"
    assert "repeats of others (is_primary_data) are excluded: 5." in result.attrs["notes"][0]


def test_an_explicit_choice_wins(cellxgene):
    cellxgene.X = sparse.csr_matrix(COUNTS)
    for cells, left in [
        (None, {"repeat", "read counts", "other organism"}),
        ({"is_primary_data": [True, False]}, {"read counts", "other organism"}),
        ({"assay": ["Smart-seq2", "10x 3' v3"]}, {"repeat", "other organism"}),
        (np.ones(40, bool), set()),
    ]:
        assert set(survey(cellxgene, cells=cells).cells.excluded.values) == {"", *left}
    assert survey(cellxgene, priors={"organism": "mouse"}).genes.n_cells.max() == 1


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"is_primary_data": [False] * 40}, r"No cell.*repeats.*cells=\{'is_primary_data'"),
        ({"assay_ontology_term_id": ["EFO:0008931"] * 40}, "No cell.*Smart-seq"),
        ({"organism": ["Homo sapiens", "Mus musculus"] * 20}, "mixes organisms.*`cells`"),
    ],
)
def test_a_file_of_nothing_suitable_gets_a_message(obs, message):
    with pytest.raises(InputError, match=message):
        fit(named(COUNTS, obs=obs))


def test_antibodies_and_spike_ins_are_not_mrna(adata, fitted):
    extra = np.random.default_rng(0).poisson(900, (adata.n_obs, 3)) + np.array([0, 0, 0.25])
    counts = sparse.csr_matrix(np.hstack([extra[:, :1], adata.X.toarray(), extra[:, 1:]]))
    kinds = ["Gene Expression"] * 401 + ["Antibody Capture"] * 2
    both = named(
        counts,
        ["ERCC-00002", "ERCC1", *adata.var_names[1:], "CD3", "CD4"],
        var={"feature_types": kinds},
        obs={"total_counts": np.ravel(counts.sum(axis=1)).round()},
    )
    result = fit(both, priors=HUMAN)
    assert list(result.genes.excluded.values[[0, 1, -1]]) == ["spike-in", "", "antibody"]
    np.testing.assert_array_equal(result.cells.library_size, fitted.cells.library_size)
    np.testing.assert_allclose(result.genes.mu[1:-2], fitted.genes.mu, rtol=1e-4)
    assert "pooled_counts" not in survey(both[:, 1:-2]).cells

    both.raw = named(counts, both.var_names)
    np.testing.assert_array_equal(survey(both, layer="raw").genes.excluded, result.genes.excluded)


def test_choices_as_they_come_from_tables_and_matrices():
    adata = named(sparse.csr_matrix(COUNTS), obs={"dose": np.float32([0.1, 2] * 20)})
    assert survey(adata, cells={"dose": 0.1}).genes.n_cells.max() == 20
    assert survey(adata, cells=adata.X.sum(axis=1) > 32).genes.n_cells.max() == np.sum(
        COUNTS.sum(1) > 32
    )
    assert survey(adata, genes=["g1", np.nan, None]).genes["mean"].count() == 1


def test_cellxgene_counts_are_found_behind_leading_read_estimates(cellxgene):
    cellxgene.obs["assay_ontology_term_id"] = "EFO:0009922"
    cellxgene.raw, cellxgene.X = cellxgene.copy(), cellxgene.X.log1p()
    np.testing.assert_array_equal(survey(cellxgene).genes.total_counts, COUNTS[11:].sum(axis=0))
