"""Groups and datasets: their labels, their tables, and what else a fit with them can do."""

from dataclasses import replace

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import scribe_dist
from scribe_dist import InputError
from scribe_dist.engine import scan
from scribe_dist.results import crossed
from tests.family import covered, fit_human, simulated
from tests.helpers import distance_in_sd, log_sd, named

BOTH = {"group_key": "cell_type", "dataset_key": "donor"}


def with_donors(adata):
    """The last donor has no cell of the first type."""
    donor_n = np.arange(adata.n_obs) % np.where(adata.obs["cell_type"] == "type0", 2, 3)
    adata.obs["donor"] = np.array(["a", "b", "c"], object)[donor_n]
    return adata


@pytest.fixture(scope="module")
def nested(store):
    return fit_human(with_donors(anndata.read_zarr(store)), **BOTH)


@pytest.fixture(scope="module")
def by_type(store):
    return fit_human(store, group_key="cell_type")


def test_each_group_is_close_to_its_own_fit(adata, by_type):
    assert by_type.genes.mu.dims == by_type.genes.anchor.dims == ("group", "gene")
    for name in by_type.genes.group.values:
        is_in_n = (adata.obs["cell_type"] == name).to_numpy()
        alone, genes = fit_human(adata, cells=is_in_n).genes, by_type.genes.sel(group=name)
        np.testing.assert_allclose(genes.anchor, alone.anchor)
        assert by_type.groups.n_cells.sel(group=name) == is_in_n.sum()
        assert distance_in_sd(alone, genes, "mu")[alone.total_counts > 200].max() < 1


def test_labels_are_those_that_occur_and_one_cell_stays_near_the_others(adata):
    labels = adata.obs["cell_type"].cat.add_categories(["lone", "unused"])
    labels.iloc[0], labels.iloc[1:4] = "lone", np.nan
    adata.obs["cell_type"] = labels
    result = fit_human(adata, group_key="cell_type")
    assert list(result.genes.group.values) == ["lone", "type0", "type1", "type2"]
    assert list(result.cells.group.values[:5]) == ["lone", "", "", "", "type0"]
    assert "3 no cell_type" in repr(result)
    lone, others = (
        result.genes.isel(group=0),
        result.genes.isel(group=slice(1, None)).drop_vars("excluded").median("group"),
    )
    assert np.quantile(np.abs(np.log(lone.mu / others.mu)), 0.95) < 0.7
    assert (log_sd(lone, "mu") > 0.45).all()
    assert ((lone.mu_lower < others.mu) & (others.mu < lone.mu_upper)).mean() > 0.95


def test_small_groups_keep_their_scale_and_phi_however_small_phi_is(tmp_path):
    adata = simulated(tmp_path, 600, 400, planted={"phi": 0.007})
    adata.obs["type"] = np.minimum(np.arange(600) // 2, 20)
    genes = fit_human(adata, group_key="type").genes
    assert genes.mu.sum("gene").median() == pytest.approx(200_000, rel=0.1)
    assert covered(genes, "phi", 0.007).mean() > 0.9


@pytest.mark.parametrize("family", ["horseshoe", "neg"])
def test_a_small_phi_does_not_drag_the_datasets_totals(tmp_path, family):
    adata = simulated(tmp_path, 600, 400, n_datasets=2, planted={"phi": 0.007})
    result = fit_human(adata, dataset_key="dataset", capture_scaling_prior=family)
    np.testing.assert_allclose(result.datasets.total_mrna, 200_000, rtol=0.1)


def test_one_dataset_gives_the_plain_fit(adata, fitted):
    adata.obs["donor"] = "only"
    genes = fit_human(adata, dataset_key="donor").genes
    np.testing.assert_allclose(genes.mu, fitted.genes.mu, rtol=1e-3)
    np.testing.assert_allclose(genes.mu_dataset_upper[0], fitted.genes.mu_upper, rtol=1e-3)


def test_a_small_groups_marker_survives(adata):
    counts = adata.X.toarray()
    marker = np.argmin(counts.sum(axis=0))
    counts[:5, marker] = 4
    adata = named(
        counts,
        obs={"type": np.minimum(np.arange(adata.n_obs) // 5, 1 + np.arange(adata.n_obs) % 6)},
    )
    genes = fit_human(adata, group_key="type").genes.isel(gene=marker)
    assert genes.mu[0] > 0.5 * genes.anchor[0]
    assert genes.mu_lower[0] > 10 * genes.mu[1:].max()


def test_several_columns_make_the_groups_that_occur(adata):
    result = fit_human(
        with_donors(adata),
        group_key=["cell_type", "donor"],
        expression_anchor=True,
        expression_anchor_sigma=0.001,
    )
    assert list(result.genes.group.values[:3]) == ["type0|a", "type0|b", "type1|a"]
    assert "".join(result.groups.key_1.values) == "ababcabc"
    is_anchored = (result.genes.total_counts >= 10).values
    np.testing.assert_allclose(
        result.genes.mu.values[is_anchored], result.genes.anchor.values[is_anchored], rtol=0.01
    )


def test_blocks_order_and_sampled_rounds_leave_the_answer(adata, nested, monkeypatch):
    adata = with_donors(adata)[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    monkeypatch.setattr(scan, "LEAST_SAMPLED_NONZEROS", 0)
    monkeypatch.setattr(scan, "LEAST_SAMPLE_CELLS", 0)
    monkeypatch.setattr(scan, "SAMPLE_SHARE", 0.6)
    with dask.config.set({"scribe-dist.block-nonzeros": 40_000}):
        result = fit_human(adata, **BOTH)
    assert result.history.n_cells[0] < adata.n_obs
    for table, name in [
        ("genes", "mu"),
        ("genes", "mu_dataset"),
        ("genes", "phi"),
        ("cells", "capture"),
    ]:
        assert distance_in_sd(getattr(nested, table), getattr(result, table), name).max() < 0.1


def test_files_are_datasets_and_a_gene_that_one_lacks_follows_the_others(adata):
    result = fit_human(
        [adata[::2].copy(), adata[1::2, 100:].copy()],
        dataset_key="file",
        missing_genes="unmeasured",
    )
    first, second = result.genes.mu_dataset.values
    assert np.median(second / first) == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(second[:100], result.genes.mu[:100], rtol=1e-3)


def test_only_the_pairs_that_occur_are_held_and_stored(nested, tmp_path, monkeypatch):
    means = nested.genes.mu_dataset
    assert means.dims == ("group", "dataset", "gene")
    np.testing.assert_array_equal(means.notnull().all("gene"), nested.datasets.n_cells > 0)
    assert means.sel(group="type0", dataset="c").isnull().all()
    np.testing.assert_array_equal(nested.datasets.total_mrna, 200_000)
    nested.save(path := tmp_path / "fit.zarr")
    chunks = list(path.glob("genes/mu_dataset/c/*/*/*"))
    assert len(chunks) == 8
    tree = xr.open_datatree(path, engine="zarr", consolidated=False)
    np.testing.assert_array_equal(tree["genes"].mu_dataset, means)
    loaded = scribe_dist.load(path)
    for name in ("genes", "cells", "groups", "datasets", "dependence"):
        xr.testing.assert_identical(getattr(loaded, name), getattr(nested, name))
    chunks[0].unlink()
    with pytest.raises(InputError, match="Chunks of genes/mu_dataset"):
        scribe_dist.load(path)


def test_a_large_product_of_groups_and_datasets_is_never_made():
    rows_sg = np.random.default_rng(0).random((2_000, 3_000))
    means = xr.DataArray(crossed.crossed(rows_sg, np.eye(2_000, dtype=bool), {}))  # 96 GB if dense
    np.testing.assert_array_equal(means[7, 7], rows_sg[7])
    np.testing.assert_array_equal(means[[1, 3], 1:3, 5], [[rows_sg[1, 5], np.nan], [np.nan] * 2])


def test_annotate_labels_the_tables(adata, by_type):
    adata = adata[:, ::-1].copy()
    by_type.annotate(adata)
    pd.testing.assert_series_equal(
        adata.varm["scribe_mu"]["type1"],
        by_type.genes.mu.sel(group="type1").to_series()[::-1],
        check_names=False,
        check_index_type=False,
    )
    assert (adata.obs["scribe_group"].astype(str) == adata.obs["cell_type"].astype(str)).all()


def test_an_annotated_anndata_has_every_table_and_can_be_written(adata, nested, tmp_path):
    names = np.array(["T/NK", "T_NK", "_index"], object)
    replace(nested, genes=nested.genes.assign_coords(group=names)).annotate(adata)
    adata.write_h5ad(tmp_path / "a.h5ad")
    tables = anndata.read_h5ad(tmp_path / "a.h5ad").varm
    assert list(tables["scribe_anchor"]) == ["T_NK", "T_NK_", "_index_"]
    assert tables["scribe_mu_dataset_lower"].shape == (400, 8)
    np.testing.assert_array_equal(
        tables["scribe_mu_dataset"]["_index|c"], nested.genes.mu_dataset[2, 2]
    )


@pytest.mark.parametrize("extras", [{}, {"zero_inflation": True, "overdispersion": "bnb"}])
def test_new_cells_meet_their_own_strata(adata, nested, extras):
    adata = with_donors(adata)
    result = fit_human(adata, **BOTH, **extras) if extras else nested
    found = result.transform(adata[::5, ::-1].copy(), progress=False)
    assert distance_in_sd(found.cells, result.cells, "capture").max() < 0.1
    assert list(found.cells.dataset.values) == list(adata.obs["donor"][::5])


def test_new_cells_of_an_unknown_dataset_or_group(adata, nested):
    adata = adata[:50].copy()
    with pytest.raises(InputError, match="dataset_key=None"):
        nested.transform(adata)
    adata.obs["donor"] = "z"
    found, average = (
        nested.transform(adata, progress=False, **each) for each in ({}, {"dataset_key": None})
    )
    assert "50 cells, such as those of 'z'" in found.attrs["notes"][-1]
    np.testing.assert_array_equal(found.cells.capture, average.cells.capture)
    adata.obs["cell_type"] = "typ0"
    with pytest.raises(InputError, match=r"not in the fit. Did you mean 'type0'"):
        nested.transform(adata, progress=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_key": "celltype"}, "Did you mean 'cell_type'"),
        ({"group_key": np.arange(3)}, "group_key must name"),
        ({"group_key": []}, "group_key must name"),
        ({"dataset_key": ["a", "b"]}, "dataset_key must name one"),
        ({"capture_scaling_prior": "neg"}, "needs datasets"),
        (
            {"capture_scaling_prior": "neg", "dataset_key": "cell_type", "variable_capture": False},
            "is fixed here",
        ),
        ({"priors": {"mean_expression": "neg"}}, "needs datasets"),
        ({"priors": {"zero_inflation": "neg"}}, "needs zero_inflation=True"),
        ({"priors": {"overdispersion": "neg"}}, 'needs overdispersion="bnb"'),
        (
            {"priors": {"zero_inflation": "shared"}, "zero_inflation": True},
            "Unknown zero_inflation prior",
        ),
        ({"zero_inflation": "horseshoe"}, "True or False"),
        ({"overdispersion": True}, "Choose from: none, bnb"),
        ({"parameterization": "cannonical"}, "Did you mean 'canonical'"),
    ],
)
def test_a_wrong_option_names_its_mend(store, options, message):
    with pytest.raises(InputError, match=message):
        fit_human(store, **options)


def test_a_column_of_measurements_is_refused_as_groups():
    adata = named(sparse.eye(3_000, format="csr"), obs={"age": np.arange(3_000.0)})
    with pytest.raises(InputError, match=r"3,000 sets of cells.*limit"):
        fit_human(adata, group_key="age")
