"""Every layout gives numpy's numbers, and every damaged one a message with its place."""

import shutil

import dask
import numpy as np
import pytest
import zarr
from scipy import sparse

from scribe_dist import InputError
from tests.helpers import assert_same_fit, fit, named, survey, write_store

DENSE = np.random.default_rng(0).negative_binomial(0.6, 0.3, (90, 40))


def csr(dense=DENSE, dtype=np.float32):
    return sparse.csr_matrix(dense.astype(dtype))


@pytest.fixture
def small_blocks():
    with dask.config.set({"scribe-dist.block-nonzeros": 150}):
        yield


LAYOUTS = {
    "csr in memory": lambda _: named(csr()),
    "csc in memory": lambda _: named(csr().tocsc()),
    "dense in memory": lambda _: named(np.asfortranarray(DENSE)),
    "view in memory": lambda _: named(csr(np.vstack([DENSE, DENSE])))[:90],
    "csr v2": lambda path: write_store(path, named(csr(dtype=np.uint8)), 2, chunks=(64,)),
    "csr v3": lambda path: write_store(path, named(csr(dtype=np.float64)), chunks=(1000,)),
    "csr sharded": lambda path: write_store(path, named(csr()), chunks=(32,), shards=(256,)),
    "dense v2": lambda path: write_store(path, named(DENSE.astype("f2")), 2, chunks=(7, 16)),
    "dense v3": lambda path: write_store(path, named(DENSE.astype("i2")), chunks=(90, 3)),
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_survey_equals_numpy(tmp_path, layout):
    result = survey(LAYOUTS[layout](tmp_path / "a.zarr"), priors={"organism": "ecoli"})
    size_n, genes = DENSE.sum(axis=1), result.genes
    np.testing.assert_array_equal(result.cells.library_size, size_n)
    np.testing.assert_array_equal(result.cells.n_genes, (DENSE > 0).sum(axis=1))
    np.testing.assert_array_equal(genes.total_counts, DENSE.sum(axis=0))
    np.testing.assert_array_equal(genes.n_cells, (DENSE > 0).sum(axis=0))
    np.testing.assert_allclose(genes["mean"], DENSE.mean(axis=0), rtol=1e-12)
    np.testing.assert_allclose(genes.variance, DENSE.var(axis=0, ddof=1), rtol=1e-12)
    anchor_g = (DENSE.mean(axis=0) + 0.5 / 90) / np.minimum(1, size_n / 3000).mean()
    np.testing.assert_allclose(genes.anchor, anchor_g, rtol=1e-12)
    assert list(result.cells.cell.values) == [f"c{n}" for n in range(90)]


def test_one_block_gives_exactly_one_fit_in_any_layout(tmp_path):
    fits = [fit(LAYOUTS[name](tmp_path / name)) for name in ("csr in memory", "csr v2", "dense v3")]
    assert_same_fit(fits[0], fits[1], rtol=0)
    assert_same_fit(fits[0], fits[2], rtol=0)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("layout", ["memory", "csr", "dense"])
@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (-1, "is negative"),
        (1.5, "is not a whole number"),
        (np.nan, "is not a finite number"),
        (np.inf, "is not a finite number"),
        (2.0**31, "is above the limit"),
    ],
)
def test_a_bad_value_is_named(tmp_path, layout, value, fault):
    dense = DENSE.astype(np.float32)
    dense[71, 5] = value
    adata = named(dense if layout == "dense" else csr(dense), layers={"counts": csr()})
    source = adata if layout == "memory" else write_store(tmp_path / "a.zarr", adata)
    with pytest.raises(InputError, match=rf"cell 'c71'.*gene 'g5'.*{fault}.*'counts'.*layer"):
        fit(source, layer="X")
    assert survey(source, layer="counts").genes.total_counts.sum() == DENSE.sum()


@pytest.fixture
def chunked(tmp_path):
    return write_store(tmp_path / "a.zarr", named(csr()), 2, chunks=(32,))


@pytest.mark.parametrize(
    ("array", "at", "value", "message"),
    [
        ("indices", 0, 40, "cell 'c0'.*index 40 is out of range"),
        ("indices", -1, -3, "cell 'c89'.*index -3 is out of range"),
        ("indptr", 5, 10**6, "indptr.*falls"),
        ("indptr", -1, 10**6, "indptr.*data has"),
        ("indptr", 0, 1, "indptr.*runs from 1"),
        ("indptr", 50, -(2**31), "int32"),
    ],
)
def test_a_broken_structure_is_named(chunked, array, at, value, message):
    zarr.open_array(chunked / "X" / array, mode="r+")[at] = value
    with pytest.raises(InputError, match=message):
        fit(chunked)


@pytest.mark.parametrize("array", ["data", "indices", "indptr"])
@pytest.mark.parametrize("chunk", ["0", "2"])
def test_a_lost_chunk_is_named(chunked, array, chunk):
    (chunked / "X" / array / chunk).unlink()
    with pytest.raises(InputError, match=f"Chunk {chunk} of .*X/{array} is missing.*copy it again"):
        fit(chunked)


def test_a_cut_chunk_is_named(chunked):
    chunk = chunked / "X" / "data" / "3"
    chunk.write_bytes(chunk.read_bytes()[:20])
    with pytest.raises(InputError, match=r"Cannot decode .*X/data"):
        fit(chunked)


@pytest.mark.parametrize("part", ["X/indices", "obs", "var/_index"])
def test_a_lost_array_is_named(chunked, part):
    shutil.rmtree(chunked / part)
    with pytest.raises(InputError, match=part.removesuffix("/_index")):
        fit(chunked)


def test_an_absent_dense_chunk_is_zeros(tmp_path):
    path = write_store(tmp_path / "a.zarr", named(DENSE), 2, chunks=(30, 20))
    (path / "X" / "1.0").unlink()
    assert survey(path).genes.total_counts.sum() == DENSE.sum() - DENSE[30:60, :20].sum()


def test_chunks_that_rightly_hold_only_zeros_are_read(tmp_path):
    dense = np.zeros((200, 3), np.int32)
    dense[80:, 0] = 4
    path = write_store(tmp_path / "a.zarr", named(csr(dense)), chunks=(32,))
    np.testing.assert_array_equal(survey(path).cells.library_size, dense.sum(axis=1))


def test_what_is_no_atlas_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    zarr.open_group(tmp_path / "group.zarr", mode="w")
    for source, message in [
        (tmp_path / "absent.zarr", "does not exist"),
        (tmp_path / "notes.txt", "not an AnnData"),
        (tmp_path, "not an AnnData"),
        (tmp_path / "group.zarr", "holds no matrix"),
        (DENSE, "not a ndarray"),
        (named(csr(DENSE * 0)), "holds no counts"),
        (named(csr(DENSE[:0])), "is empty"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(source)


def test_the_input_is_never_changed(chunked):
    def contents():
        return {path: path.read_bytes() for path in chunked.rglob("*") if path.is_file()}

    before = contents()
    fit(chunked)
    for out in (chunked, chunked / "fit", chunked.parent):
        with pytest.raises(InputError, match="overlaps the input"):
            fit(chunked, out=out, overwrite=True)
    assert contents() == before

    unsorted = sparse.csr_matrix(([1, 2, 3, 4], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    assert list(survey(named(unsorted)).genes.total_counts) == [2, 4, 4]
    assert list(unsorted.indices) == [2, 0, 2, 1]
