"""What users do with programs and fits once they have them."""

import shutil
import tracemalloc

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import scribe_dist
from scribe_dist import InputError, Programs
from scribe_dist.engine import cluster
from scribe_dist.engine.job import Job
from scribe_dist.results import storage, streaming
from tests.helpers import HUMAN, distance_in_sd, fit, named, write_h5ad
from tests.programs import factorize


def transform(result, source, **options):
    return result.transform(source, progress=False, **options)


def test_the_worked_factors_give_the_worked_means():
    programs = Programs.from_factors([[2, 1], [1, 3]], [[0.5, 1, 0.5], [1, 0.5, 2]])
    np.testing.assert_allclose(programs.expected_counts(), [[2, 2.5, 3], [3.5, 2.5, 6.5]])
    np.testing.assert_allclose(programs.cells.intensity.sum("program"), [7.5, 12.5])
    # The second program yields more, and so comes first.
    np.testing.assert_allclose(programs.genes.rate, [[2 / 7, 1 / 7, 4 / 7], [0.25, 0.5, 0.25]])
    np.testing.assert_allclose(programs.cells.proportion[0], [3.5 / 7.5, 4 / 7.5])
    np.testing.assert_allclose(programs.programs.share, [0.7, 0.3])
    np.testing.assert_allclose(programs.expected_counts(["1"], ["2", "0"]), [[6.5, 3.5]])


def test_the_worked_rates_give_the_worked_probability(tmp_path):
    Programs.from_factors([[1]], pd.DataFrame({"a": [7], "b": [4]})).save(tmp_path / "a.zarr")
    found = transform(scribe_dist.load(tmp_path / "a.zarr"), named(np.array([[1, 3]]), ["b", "a"]))
    assert np.exp(found.cells.log_likelihood.item()) == pytest.approx(5488 / 14641, rel=1e-5)


@pytest.mark.parametrize(
    ("theta", "beta", "message"),
    [
        ([[1, 2]], [[1, 2]], "2 programs as columns, and beta 1"),
        ([[-1]], [[1]], "none below 0"),
        ([["a"]], [[1]], "table of numbers"),
        ([[1]], [[0]], "above 0 somewhere"),
        (pd.DataFrame({"a": [1]}), pd.DataFrame([[1]], ["b"]), "same labels"),
    ],
)
def test_wrong_factors_are_refused(theta, beta, message):
    with pytest.raises(InputError, match=message):
        Programs.from_factors(theta, beta)


def test_labelled_factors_are_paired_by_label():
    theta, beta = (
        pd.DataFrame({"a": [2, 0], "b": [1, 0]}),
        pd.DataFrame([[0, 1], [1, 0]], ["b", "a"]),
    )
    programs = Programs.from_factors(theta, beta)
    np.testing.assert_allclose(programs.expected_counts(), [[2, 1], [0, 0]])
    assert list(programs.cells.excluded) == ["", "empty"]


def test_top_genes_are_distinctive_and_not_abundant():
    beta = pd.DataFrame({"everywhere": [900, 850], "first": [50, 1], "second": [2, 40]})
    top = Programs.from_factors([[2, 1]], beta).top_genes(1)
    assert top["gene"].to_dict() == {(0, 1): "first", (1, 1): "second"}
    assert top["log2_fold_change"][0, 1] == pytest.approx(np.log2(50 / 952 * 891))


def test_intervals_cover_the_truth(tmp_path):
    priors = {"theta": (0.5, 0.002), "beta": (1, 400)}
    path = scribe_dist.simulate_programs(tmp_path / "a", 900, 400, 4, priors=priors, progress=False)
    planted = anndata.read_zarr(path)
    beta = pd.DataFrame(planted.varm["true_beta"].T, columns=planted.var_names)
    truth = Programs.from_factors(planted.obsm["true_theta"], beta)
    fitted = factorize(planted, 4, priors=priors)
    for label, found, true, name in [
        ("given the programs", transform(truth, planted).cells, truth.cells, "intensity"),
        ("given the programs", transform(truth, planted).cells, truth.cells, "proportion"),
        ("fitted", fitted.cells, truth.cells, "proportion"),
        ("fitted", fitted.genes, truth.genes, "rate"),
    ]:
        true = true[name].values
        coverage = np.mean(
            (found[f"{name}_lower"].values <= true) & (true <= found[f"{name}_upper"].values)
        )
        print(f"\nCoverage of {name}, {label}: {coverage:.1%}")
        assert 0.88 < coverage < 0.98


def test_new_cells_genes_are_matched_in_any_order_and_missing_ones_unmeasured(programs, planted):
    same = transform(programs, planted)
    np.testing.assert_allclose(same.cells.proportion, programs.cells.proportion, atol=5e-3)
    assert same.attrs["overlap"]["n_genes"] == 400

    fewer = planted[:, np.random.default_rng(0).permutation(400)[:260]].copy()
    fewer.var_names = [*fewer.var_names[:250], *(f"stranger{g}" for g in range(10))]
    found = transform(programs, fewer)
    is_measured_g = programs.genes.gene.isin(fewer.var_names).values
    np.testing.assert_array_equal(found.genes.excluded == "", is_measured_g)
    share = programs.genes.total_counts[is_measured_g].sum() / programs.genes.total_counts.sum()
    assert found.attrs["overlap"]["share_of_fitted_counts"] == pytest.approx(share.item(), rel=0.01)
    assert "250 of the 400 fitted genes" in repr(found)
    assert (found.cells.intensity.sum() / same.cells.intensity.sum()).item() == pytest.approx(
        1, abs=0.01
    )
    assert np.abs(found.cells.proportion - same.cells.proportion).mean() < 0.015
    widths = [
        (each.cells.proportion_upper - each.cells.proportion_lower).mean() for each in (found, same)
    ]
    assert widths[0] > 1.1 * widths[1]
    as_zeros = transform(programs, fewer, missing_genes="zero")
    assert as_zeros.cells.intensity.sum() < 0.8 * same.cells.intensity.sum()

    with pytest.raises(InputError, match=r"Only 0 genes.*one kind of identifier"):
        transform(programs, named(planted.X))
    with pytest.raises(InputError, match="Unknown option 'restarts'"):
        transform(programs, planted, restarts=2)


def cut_in_every_way(adata):
    """Pairs of a fit's source and options, and a new source of the same cells."""
    some_g, with_totals = np.arange(adata.n_vars) % 2 == 0, adata.copy()
    with_totals.obs["total_counts"] = np.ravel(adata.X.sum(axis=1)).astype(int)
    part, part_with_totals = adata[:, some_g].copy(), with_totals[:, some_g].copy()
    yield adata, {}, [part, part_with_totals]
    yield adata, {"genes": some_g}, [adata, part, adata[:, 100:].copy()]
    yield part_with_totals, {}, [adata, part, part_with_totals]
    yield part, {}, [adata]


@pytest.mark.parametrize("exposure", ["capture", "library_size"])
def test_an_exposure_keeps_its_scale_whichever_genes_a_source_has(planted, exposure):
    for source, options, others in cut_in_every_way(planted):
        programs = factorize(source, 4, exposure=exposure, priors=HUMAN, **options)
        for other in others:
            ratio_n = transform(programs, other).cells.exposure / programs.cells.exposure
            assert ratio_n.median() == pytest.approx(1, abs=0.06)


def test_capture_keeps_its_scale_whichever_genes_a_source_has(adata):
    for source, options, others in cut_in_every_way(adata):
        fitted = fit(source, priors=HUMAN, **options)
        for other in others:
            ratio_n = transform(fitted, other).cells.capture / fitted.cells.capture
            assert ratio_n.median() == pytest.approx(1, abs=0.06)


def test_a_cell_with_no_count_in_the_programs_genes_has_no_programs(planted):
    chosen = list(planted.var_names[:6])
    is_empty_n = np.ravel(planted[:, chosen].X.sum(axis=1)) == 0
    assert is_empty_n.any()
    programs = factorize(planted, 2, genes=chosen)
    for cells in (programs.cells, transform(programs, planted).cells):
        np.testing.assert_array_equal(cells.excluded == "no fitted genes", is_empty_n)
        np.testing.assert_array_equal(cells.proportion.isnull().all("program"), is_empty_n)


def test_identifiers_outrank_names_in_a_transform(planted):
    planted.var["gene_ids"] = [f"ENSG{g:011}.{g % 3}" for g in range(400)]
    programs = factorize(planted, 4)
    by_id = named(planted.X[:, ::-1], [f"ENSG{g:011}" for g in range(400)][::-1])
    found = transform(programs, by_id)
    assert found.attrs["overlap"]["matched_by"] == "gene_id"
    by_id.obs_names = planted.obs_names
    programs.annotate(by_id)
    np.testing.assert_array_equal(by_id.varm["scribe_rate"], programs.genes.rate[:, ::-1].T)
    np.testing.assert_allclose(found.cells.proportion, programs.cells.proportion, atol=5e-3)


def test_a_fit_gives_new_cells_their_capture(tmp_path, adata, fitted):
    fitted.save(tmp_path / "fit.zarr")
    same = transform(
        scribe_dist.load(tmp_path / "fit.zarr"), adata[:, ::-1].copy(), out=tmp_path / "new.zarr"
    )
    assert distance_in_sd(fitted.cells, same.cells, "capture").max() < 0.1
    xr.testing.assert_identical(scribe_dist.load(tmp_path / "new.zarr").cells, same.cells)

    adata = anndata.read_zarr(scribe_dist.simulate(tmp_path / "a", 1_200, 400, progress=False))
    unseen = adata[1::2, 150:].copy()
    unseen.X = unseen.X.toarray()
    unseen.X[0, 1:], unseen.X[0, 0], unseen.var_names = 0, 9, ["stranger", *unseen.var_names[1:]]
    cells = transform(fit(adata[::2].copy(), priors=HUMAN), unseen).cells
    assert cells.matched_counts[0] == 0
    assert cells.capture[0] < cells.capture[1:].min()
    true_n = unseen.obs["true_capture"].to_numpy()
    assert 0.9 < ((cells.capture_lower <= true_n) & (true_n <= cells.capture_upper)).mean() < 0.995


def test_a_fit_with_fixed_capture_or_none_transforms_as_it_was_made(adata):
    fixed = fit(adata, priors={"eta_capture": (np.log(1e5), 0)})
    np.testing.assert_allclose(
        transform(fixed, adata).cells.capture, fixed.cells.capture, rtol=1e-3
    )
    with pytest.raises(InputError, match="variable_capture=False"):
        transform(fit(adata, variable_capture=False), adata)


def test_annotate_fills_obsm_and_varm_by_name(tmp_path, programs, planted):
    other = planted[::-1, ::2].copy()
    programs.annotate(other)
    np.testing.assert_array_equal(other.obsm["scribe_proportion"], programs.cells.proportion[::-1])
    np.testing.assert_array_equal(other.obsm["scribe_intensity"], programs.cells.intensity[::-1])
    np.testing.assert_array_equal(other.varm["scribe_rate"], programs.genes.rate[:, ::2].T)
    write_h5ad(tmp_path / "annotated.h5ad", other)

    other.obs_names = ["stranger", *other.obs_names[1:]]
    with pytest.warns(UserWarning, match="1 cells have no programs"):
        programs.annotate(other)
    assert np.isnan(other.obsm["scribe_proportion"][0]).all()


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(storage, "LOADED_BYTES", 0)
    monkeypatch.setattr(streaming, "CHUNK_ENTRIES", 800)


@pytest.mark.usefixtures("on_disk")
def test_streamed_cells_equal_those_in_memory(tmp_path, planted):
    """The view has its cells in another order than its matrix, and whole chunks are excluded."""
    planted.obs["batch"] = list("ab") * 450
    view, out = planted[np.random.default_rng(0).permutation(900)], tmp_path / "a.zarr"
    options = {"cells": np.arange(900) > 250, "dataset_key": "batch", "restarts": 2}
    held, streamed = factorize(view, 4, **options), factorize(view, 4, out=out, **options)
    np.testing.assert_allclose(
        held.cells.intensity.sum("program")[251:], held.cells.library_size[251:], atol=9, rtol=0.05
    )
    streamed.save(tmp_path / "copy.zarr")
    for other in (streamed, scribe_dist.load(out), scribe_dist.load(tmp_path / "copy.zarr")):
        for group in ("genes", "cells", "programs", "sweep"):
            xr.testing.assert_identical(getattr(other, group), getattr(held, group))
        assert other.attrs == held.attrs
        assert repr(other) == repr(held)
    with xr.open_datatree(out, engine="zarr", consolidated=False) as tree:
        xr.testing.assert_equal(tree["cells"].proportion, held.cells.proportion)
        for group in tree.children.values():
            assert all(
                {"units", "description"} <= set(each.attrs) for each in group.data_vars.values()
            )


@pytest.mark.usefixtures("on_disk")
def test_tables_on_disk_are_never_those_of_another_result(tmp_path, programs):
    out = tmp_path / "a.zarr"
    programs.save(out)
    first = scribe_dist.load(out)
    second = scribe_dist.load(out)
    second.save(out, overwrite=True)
    xr.testing.assert_identical(second.cells, programs.cells)
    with pytest.raises(InputError, match="moved or replaced"):
        first.cells.proportion.to_numpy()
    shutil.rmtree(out)
    with pytest.raises(InputError, match="moved or replaced"):
        second.cells.proportion.to_numpy()


def test_workers_wait_for_a_slow_writer(tmp_path, planted, monkeypatch):
    submitted, written, submit, stream = [], [], Job._submit, storage.stream

    def counted(job, name, *call):
        submitted.append(name == "_over_cells")
        return submit(job, name, *call)

    def watched(pieces):
        for piece in pieces:
            written.append(sum(submitted) - len(written))
            yield piece

    monkeypatch.setattr(Job, "_submit", counted)
    monkeypatch.setattr(cluster, "CPU_COUNT", 2)
    monkeypatch.setattr(storage, "stream", lambda *call: stream(*call[:2], watched(call[2])))
    with dask.config.set({"scribe-dist.block-nonzeros": 10_000}):
        factorize(planted, 4, out=tmp_path / "a.zarr", tolerance=0.1)
    assert len(written) > 12
    assert max(written) <= 6


def test_the_cells_tables_are_never_whole_in_memory(tmp_path):
    n_cells, n_programs = 400_000, 50
    cells = xr.Dataset(coords={"cell": np.arange(n_cells)})
    part = xr.Variable(("cell", "program"), np.ones((10_000, n_programs), np.float32))
    pieces = (
        streaming.Piece(rows, {"proportion": part}) for rows in np.split(np.arange(n_cells), 40)
    )
    tracemalloc.start()
    groups = {"genes": xr.Dataset(), "cells": cells}
    storage.write(tmp_path / "a", "programs", groups, {"files": []}, False, pieces)
    table = storage.read_group(tmp_path / "a", "cells").proportion
    assert table[-1].sum() == n_programs
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 3
