import anndata
import numpy as np
import pytest
import xarray as xr
import zarr

import scribe_dist
from scribe_dist import InputError
from tests.helpers import fit, named, survey, write_store


def test_fit_is_fit_zarr():
    assert scribe_dist.fit is scribe_dist.fit_zarr


@pytest.mark.parametrize("run", [fit, survey])
def test_a_saved_result_comes_back_whole(tmp_path, store, run):
    out = tmp_path / "new" / "result.zarr"
    result = run(store, out=out, min_counts=1000)
    loaded = scribe_dist.load(out)
    assert type(loaded) is type(result)
    assert loaded.attrs == result.attrs
    assert repr(loaded) == repr(result)
    with xr.open_datatree(out, engine="zarr", consolidated=False) as tree:
        assert tree.attrs["format_version"] == 1
        for name, group in tree.children.items():
            xr.testing.assert_identical(getattr(loaded, name), getattr(result, name))
            assert set(group.data_vars) == set(getattr(result, name))
            assert all({"units", "description"} <= set(group[v].attrs) for v in group.data_vars)
    assert [path.name for path in out.parent.iterdir()] == ["result.zarr"]


def test_nothing_is_overwritten_unasked(tmp_path, store, fitted):
    out = tmp_path / "fit.zarr"
    fitted.save(out)
    with pytest.raises(InputError, match="overwrite=True"):
        survey(store, out=out)
    assert isinstance(scribe_dist.load(out), scribe_dist.Fit)
    survey(store, out=out, overwrite=True)
    assert isinstance(scribe_dist.load(out), scribe_dist.Survey)

    other = write_store(tmp_path / "other.zarr", named(np.eye(2)))
    (tmp_path / "notes.txt").write_text("mine")
    for path in (other, tmp_path / "notes.txt", tmp_path):
        with pytest.raises(InputError, match="never replaced"):
            fitted.save(path, overwrite=True)


def test_a_failed_write_leaves_the_earlier_result(tmp_path, fitted):
    out = tmp_path / "fit.zarr"
    fitted.save(out)
    unwritable = fitted.history.assign(bad=("round", [{}] * fitted.history.sizes["round"]))
    with pytest.raises((TypeError, ValueError)):
        scribe_dist.Fit(fitted.genes, fitted.cells, fitted.attrs, unwritable).save(out, True)
    xr.testing.assert_identical(scribe_dist.load(out).history, fitted.history)
    assert list(tmp_path.iterdir()) == [out]


def test_load_refuses_what_it_cannot_return_whole(tmp_path, store, fitted):
    out = tmp_path / "fit.zarr"
    with pytest.raises(InputError, match="no saved result"):
        scribe_dist.load(out)
    with pytest.raises(InputError, match="not a saved result"):
        scribe_dist.load(store)
    fitted.save(out)
    (out / "genes" / "mu" / "c" / "0").unlink()
    with pytest.raises(InputError, match=r"genes/mu.*missing"):
        scribe_dist.load(out)
    zarr.open_group(out, mode="r+").attrs["format_version"] = 99
    with pytest.raises(InputError, match="Upgrade"):
        scribe_dist.load(out)


def test_annotate_matches_by_name(tmp_path, adata, fitted):
    other = named(np.ones((2, 3)), ["gene7", "unknown", "gene2"])
    other.obs_names = ["stranger", "cell5"]
    fitted.annotate(other)
    mu = fitted.genes.mu.values
    np.testing.assert_array_equal(other.var["scribe_mu"], [mu[7], np.nan, mu[2]])
    np.testing.assert_array_equal(other.obs["scribe_capture"], [np.nan, fitted.cells.capture[5]])
    other.write_h5ad(tmp_path / "annotated.h5ad")
    assert "scribe_phi_upper" in anndata.read_h5ad(tmp_path / "annotated.h5ad").var

    fitted.annotate(adata, prefix="")
    np.testing.assert_array_equal(adata.var["mu"], mu)
    with pytest.raises(InputError, match="shares no gene or cell name"):
        fitted.annotate(named(np.ones((2, 2))))


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_names_are_annotated_only_by_position():
    adata = named(np.array([[1, 5, 2], [3, 4, 0]]), ["a", "a", "b"])
    result = survey(adata)
    result.annotate(adata)
    assert list(adata.var["scribe_total_counts"]) == [4, 9, 2]
    with pytest.raises(InputError, match="'a' is repeated"):
        result.annotate(adata[:, ::-1].copy())


def test_the_repr_states_convergence_and_keeps_names_as_text(fitted):
    assert "converged after" in repr(fitted)
    page = survey(named(np.eye(3), uns={"organism": "<script>"}))._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
