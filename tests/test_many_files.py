"""Several files as one atlas, and the genes that some of them lack."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import scribe_dist
from scribe_dist import InputError
from scribe_dist.engine import scan
from tests.helpers import (
    HUMAN,
    distance_in_sd,
    fit,
    log_sd,
    named,
    survey,
    write_h5ad,
    write_store,
)

COUNTS = np.random.default_rng(0).poisson(3, (20, 30)) + 1
IDENTIFIERS, SYMBOLS = [f"ENSG{g:011}" for g in range(30)], [f"S{g}" for g in range(30)]
PIG = [f"ENSSSCG{g:011}" for g in range(30)]


def test_a_glob_of_shuffled_files_gives_the_whole_stores_fit(tmp_path, adata, fitted):
    rng = np.random.default_rng(0)
    for number, rows in enumerate(np.split(np.arange(adata.n_obs), [1, 300, 310, 900])):
        piece = adata[rows, rng.permutation(adata.n_vars)].copy()
        (write_store if number % 2 else write_h5ad)(tmp_path / f"sample{number}", piece)
    result = fit(tmp_path / "sample*", priors=HUMAN, out=tmp_path / "fit.zarr")
    for name in ("mu", "phi"):
        assert distance_in_sd(fitted.genes, result.genes, name).max() < 0.1
    assert distance_in_sd(fitted.cells, result.cells, "capture").max() < 0.1
    assert result.genes.sizes == fitted.genes.sizes
    assert result.cells.file.sel(cell="cell305") == str(tmp_path / "sample2")
    assert scribe_dist.load(tmp_path / "fit.zarr").cells.identical(result.cells)
    with pytest.raises(InputError, match="overlaps the input"):
        fit(tmp_path / "sample*", out=tmp_path / "sample3" / "fit.zarr")


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"genes": IDENTIFIERS}, {"genes": [f"{name}.7" for name in IDENTIFIERS]}),
        (
            {"genes": SYMBOLS, "var": {"gene_ids": IDENTIFIERS}},
            {"genes": SYMBOLS[::-1], "var": {"ensembl": IDENTIFIERS}},
        ),
        ({"genes": IDENTIFIERS, "var": {"feature_name": SYMBOLS}}, {"genes": SYMBOLS}),
        ({"genes": ["A", *SYMBOLS[2:], "A"]}, {"genes": ["A", *SYMBOLS[2:], "A"]}),
    ],
    ids=["versions", "renamed symbols", "symbols alone", "repeated names"],
)
def test_genes_are_aligned_by_identifier(first, second):
    turned = named(2 * COUNTS, **second)[:, [0, *range(28, 0, -1), 29]]
    genes = survey([named(COUNTS, **first), turned]).genes
    assert list(genes.gene.values) == first["genes"]
    np.testing.assert_array_equal(genes.total_counts, 3 * COUNTS.sum(axis=0))


def test_files_that_make_no_atlas_are_refused(tmp_path):
    path = write_store(tmp_path / "a.zarr", named(COUNTS))
    human, yeast = (named(COUNTS, uns={"organism": name}) for name in ("human", "yeast"))
    for sources, message in [
        ([named(COUNTS, IDENTIFIERS), named(COUNTS, SYMBOLS)], "AnnData 2 shares almost no genes"),
        (
            [named(COUNTS, SYMBOLS, var={"gene_ids": ids}) for ids in (IDENTIFIERS, PIG)],
            "almost no",
        ),
        ([human, yeast], "mix organisms"),
        ([path, tmp_path / "*.zarr"], "among the sources twice"),
        ([path, named(COUNTS / 2)], "X in AnnData 2, at cell 'c0'"),
        (tmp_path / "*.h5ad", "matches nothing"),
        ([], "is empty"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(sources)


def test_only_the_raw_file_of_several_is_cut_at_its_knee():
    rng = np.random.default_rng(0)
    raw = np.r_[rng.lognormal(8.5, 0.3, 100), rng.lognormal(2, 0.5, 5_000)].astype(int)
    reasons = survey([named(raw[:, None]), named(np.full((50, 1), 20))]).cells.excluded.values
    assert set(reasons[:100]) == set(reasons[5_100:]) == {""}
    assert "" not in reasons[100:5_100]


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    path = tmp_path_factory.mktemp("truth") / "a.zarr"
    adata = anndata.read_zarr(
        scribe_dist.simulate(path, 3_000, 1_000, capture=0.01, progress=False)
    )
    adata.X = adata.X.astype(np.int64)
    adata.obs["dataset"] = np.repeat(["a", "b", "c"], 1_000)
    return adata


IS_LACKED = np.arange(1_000) % 10 == 3


@pytest.fixture(scope="module")
def thirds(truth):
    return [
        truth[:1_000].copy(),
        *(truth[n : n + 1_000, ~IS_LACKED].copy() for n in (1_000, 2_000)),
    ]


@pytest.mark.parametrize("anchor", [False, True])
def test_a_tenth_of_the_genes_missing_from_two_thirds_of_the_cells(truth, thirds, anchor):
    result = fit(thirds, priors=HUMAN, expression_anchor=anchor)
    genes, true_g = result.genes, truth.var["true_mu"].to_numpy()
    assert [file["missing_genes"] for file in result.attrs["files"]] == [None, *["unmeasured"] * 2]
    np.testing.assert_array_equal(genes.n_cells_measured, np.where(IS_LACKED, 1_000, 3_000))
    biases = [np.log(genes.mu.values / true_g)[some].mean() for some in (IS_LACKED, ~IS_LACKED)]
    print("bias", biases)
    assert np.abs(biases).max() < 0.05
    assert np.mean(((genes.mu_lower < true_g) & (true_g < genes.mu_upper))[IS_LACKED]) > 0.88
    # Unless their expected total allows for the genes, the later cells' capture is 10% too low.
    error_n = np.log(result.cells.capture.values / truth.obs["true_capture"].to_numpy())
    assert np.abs(error_n.reshape(3, -1).mean(axis=1)).max() < 0.01
    measured = truth.X[:1_000].toarray()[:, IS_LACKED]
    expected = (measured.sum(axis=0) + 0.5) / (truth.X[:1_000].sum() / 200_000)
    np.testing.assert_allclose(genes.anchor[IS_LACKED], expected, rtol=1e-9)


def test_missing_genes_are_what_the_user_says(truth, thirds):
    dense = truth.X.toarray()
    as_zeros, unmeasured = (
        survey(thirds, missing_genes=kind).genes for kind in ("zero", "unmeasured")
    )
    np.testing.assert_allclose(as_zeros["mean"][IS_LACKED], dense[:1_000, IS_LACKED].sum(0) / 3_000)
    np.testing.assert_allclose(
        unmeasured.variance[IS_LACKED], dense[:1_000, IS_LACKED].var(0, ddof=1)
    )


def test_sampled_rounds_know_each_cells_panel(thirds, monkeypatch):
    plain = fit(thirds, priors=HUMAN, min_counts=1_200)
    monkeypatch.setattr(scan, "LEAST_SAMPLED_NONZEROS", 0)
    monkeypatch.setattr(scan, "LEAST_SAMPLE_CELLS", 0)
    sampled = fit(thirds, priors=HUMAN, min_counts=1_200)
    assert sampled.history.n_cells[0] < 500
    assert distance_in_sd(plain.genes, sampled.genes, "mu").max() < 0.1


def test_many_files_with_a_panel_each(truth):
    rng = np.random.default_rng(0)
    files = [truth[n : n + 60, rng.random(1_000) < 0.6] for n in range(0, 3_000, 60)]
    result = fit(files, priors=HUMAN, missing_genes="unmeasured")
    genes = result.genes.sel(gene=truth.var_names.to_numpy())
    score_g = np.log(genes.mu / truth.var["true_mu"].to_numpy()) / log_sd(genes, "mu")
    assert result.attrs["converged"]
    assert 0.92 < np.mean(np.abs(score_g) < 1.96) < 0.99


def test_a_joined_store_with_a_mask_equals_its_files(tmp_path, truth, thirds):
    joined = anndata.concat(thirds, join="outer")[:, truth.var_names].copy()
    mask = pd.DataFrame([~IS_LACKED, IS_LACKED | True, ~IS_LACKED], list("cab"), truth.var_names)
    joined.varm["seen"] = mask.T
    expected = fit(thirds, priors=HUMAN)
    path = write_store(tmp_path / "joined.zarr", joined)
    for source, table in [(joined, mask.iloc[:, ::-1]), (joined, "seen"), (path, "seen")]:
        result = fit(source, priors=HUMAN, measured=("dataset", table))
        np.testing.assert_allclose(result.genes.mu, expected.genes.mu, rtol=1e-4)
        np.testing.assert_allclose(result.cells.capture, expected.cells.capture, rtol=1e-4)
        assert distance_in_sd(result.genes, expected.genes, "phi").max() < 0.01
    without_a = survey(path, measured=("dataset", "seen"), cells={"dataset": ["b", "c"]}).genes
    np.testing.assert_array_equal(without_a.excluded == "unmeasured", IS_LACKED)
    for source, table, message in [
        (truth, mask, r"cell 'cell[12]\d{3}' .*gene 'gene\d*3'.*not measured"),
        (joined, mask[:2], "no row for the dataset 'b'"),
        (joined, mask & np.array([~IS_LACKED, IS_LACKED, ~IS_LACKED]), "shares almost no genes"),
        (joined, "unseen", "no DataFrame varm"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(source, measured=("dataset", table))


def test_a_file_with_an_all_zero_gene_was_not_filtered_whichever_cells_are_chosen():
    counts = COUNTS.copy()
    counts[:10, 0] = 0
    chosen = np.r_[np.ones(30, bool), np.zeros(10, bool)]
    for last, verdict in [(counts, "zero"), (counts * (np.arange(30) > 0), "unmeasured")]:
        result = survey([named(COUNTS), named(sparse.csr_matrix(last[:, :-2]))], cells=chosen)
        assert result.attrs["files"][1]["missing_genes"] == verdict
        assert f"missing_genes={verdict!r}" in result.attrs["notes"][0]


def filtered(adata):
    return adata[:, np.ravel((adata.X > 0).sum(axis=0)) >= 3]


@pytest.fixture(scope="module")
def sorted_samples(pbmc):
    by_type = pbmc.obs.groupby("celltype", observed=True).indices
    return [filtered(pbmc[rows]) for rows in by_type.values()]


def test_filtered_samples_give_marker_genes_the_whole_files_mu(pbmc, pbmc_fit, sorted_samples):
    result = fit(sorted_samples)
    assert {file["missing_genes"] for file in result.attrs["files"]} == {"zero"}
    assert result.attrs["units"] == "molecules per cell"
    markers = ["GZMB", "GNLY", "NKG7", "CD79A", "MS4A1", "CD3E", "CD8B", "LYZ", "S100A8", "CD34"]
    genes = pbmc.var_names[pbmc.var["symbol"].isin(markers)].to_numpy()
    ratio = result.genes.mu.sel(gene=genes) / pbmc_fit.genes.mu.sel(gene=genes)
    print("markers", ratio.values)
    assert len(genes) == len(markers)
    np.testing.assert_allclose(ratio, 1, atol=0.1)


@pytest.mark.parametrize("kept", [0.8, 0.5])
def test_samples_still_look_filtered_after_losing_cells(sorted_samples, kept):
    result = survey([each[: int(kept * each.n_obs)] for each in sorted_samples])
    assert {file["missing_genes"] for file in result.attrs["files"]} == {"zero"}


def test_mitochondrial_and_ribosomal_genes_removed_from_a_filtered_file_are_unmeasured(pbmc):
    is_removed = pbmc.var["symbol"].str.match(r"MT-|RP[LS]\d+[AX]?$|RPLP|MALAT1").to_numpy(bool)
    result = survey([filtered(pbmc[::2]), filtered(pbmc[1::2, ~is_removed])])
    genes = pbmc.var_names[pbmc.var["symbol"].isin(["MT-CO1", "RPL13", "ACTB"])].to_numpy()
    assert result.attrs["files"][1]["missing_genes"] == "zero"
    anchors = [each.genes.anchor.sel(gene=genes) for each in (result, survey(pbmc))]
    np.testing.assert_allclose(*anchors, rtol=0.05)


@pytest.mark.parametrize("placeholder", ["NA", "", None, "no identifier"])
def test_genes_without_an_identifier_go_by_their_names(placeholder):
    adata = named(COUNTS, SYMBOLS, var={"ensembl": [placeholder] * 3 + IDENTIFIERS[3:]})
    total_g = survey([adata, adata[:, 1:]]).genes.total_counts
    np.testing.assert_array_equal(total_g, COUNTS.sum(axis=0) * np.r_[1, [2] * 29])


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_namesakes_are_kept_apart_or_not_reported():
    kinds = ["Gene Expression"] * 29 + ["Antibody Capture"]
    adata = named(COUNTS, ["CD4", "A", "A", *SYMBOLS[3:29], "CD4"], var={"feature_types": kinds})
    reasons = survey([adata, adata[:, 2:]]).genes.excluded.values
    assert list(reasons[[0, 1, 2, 3, 29]]) == [
        "",
        "ambiguous name",
        "ambiguous name",
        "",
        "antibody",
    ]


def test_each_file_has_its_own_column_of_totals():
    size_n = COUNTS.sum(axis=1)
    files = [
        named(COUNTS, obs={"total_counts": np.r_[np.nan, 4 * size_n[1:]]}),
        named(COUNTS, obs={"n_counts": 4 * size_n}),
        named(COUNTS),
    ]
    np.testing.assert_array_equal(survey(files).cells.pooled_counts, np.tile(3 * size_n, 3))


def test_a_named_organism_and_an_empty_sample_among_files():
    human, mouse = (named(COUNTS, uns={"organism": name}) for name in ("hsapiens", "Mus musculus"))
    result = survey([human, human[:0], mouse], priors=HUMAN)
    assert list(result.cells.excluded.values) == [""] * 20 + ["other organism"] * 20
    assert any("is empty" in note for note in result.attrs["notes"])


def test_barcodes_that_repeat_between_files(tmp_path):
    first, second = (
        named(COUNTS, IDENTIFIERS, var={"symbol": SYMBOLS}),
        named(2 * COUNTS[:5], IDENTIFIERS),
    )
    with pytest.raises(InputError, match="Several cells are called 'c1'"):
        survey([first, second], cells=["c1"])
    survey([second, first]).annotate(first)
    np.testing.assert_array_equal(first.obs["scribe_library_size"], COUNTS.sum(axis=1))
    assert set(first.obs["scribe_file"]) == {"AnnData 2"}
    write_h5ad(tmp_path / "annotated.h5ad", first)
