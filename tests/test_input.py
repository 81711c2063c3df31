"""Every layout gives numpy's numbers, and every damaged one a message with its place."""

import shutil
import zipfile
from itertools import chain, repeat

import anndata
import dask
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from scipy import sparse

from scribe_dist import InputError
from scribe_dist.atlas.layouts import compressed, market
from scribe_dist.atlas.layouts import dense as dense_layout
from scribe_dist.atlas.storage import zstd_chunks
from scribe_dist.atlas.storage.zarr_arrays import ZarrArray
from scribe_dist.engine.cache import ArrayCache
from tests.helpers import (
    assert_same_fit,
    fit,
    named,
    survey,
    write_cellranger_h5,
    write_h5ad,
    write_mtx,
    write_store,
    write_zip,
)

DENSE = np.random.default_rng(0).negative_binomial(0.6, 0.3, (90, 40))


def csr(dense=DENSE, dtype=np.float32):
    return sparse.csr_matrix(dense.astype(dtype))


def backed(path, matrix):
    return anndata.read_h5ad(write_h5ad(path, named(matrix)), backed="r")


def without_x():
    adata = named(csr(), layers={"counts": csr()})
    adata.X = None
    return adata


def linked_mtx(path):
    """The matrix is a link to a download, beside which lie another sample's names."""
    download = write_mtx(path.with_suffix(".download"), named(DENSE))
    (download / "barcodes.tsv").write_text("".join(f"other{n}\n" for n in range(90)))
    (write_mtx(path, named(DENSE)) / "matrix.mtx.gz").unlink()
    (path / "matrix.mtx.gz").symlink_to(download / "matrix.mtx.gz")
    return path


def with_user_block(path):
    """As MuData writes its files."""
    with h5py.File(path, "w", userblock_size=512) as file:
        settings = {"compression": "gzip", "chunks": (64,)}
        anndata.io.write_elem(file, "mod", {"rna": named(csr()), "adt": named(csr(DENSE + 1))})
        anndata.io.write_elem(file["mod/rna"], "X", csr(), dataset_kwargs=settings)
    return path


def as_spatialdata(path):
    tables = zarr.open_group(path, mode="w").create_group("tables")
    anndata.io.write_elem(tables, "spots", named(csr()))
    return path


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
    "dense big-endian": lambda path: write_store(path, named(DENSE.astype(">f4")), 2),
    "csc v2": lambda path: write_store(path, named(csr().tocsc()), 2, chunks=(100,)),
    "zip": lambda path: write_zip(path, named(csr()), chunks=(32,), shards=(256,)),
    "deflated zip": lambda path: write_zip(
        path, named(csr()), zipfile.ZIP_DEFLATED, "a.zarr", chunks=(32,), shards=(256,)
    ),
    "h5ad": lambda path: write_h5ad(path, named(csr())),
    "h5ad gzip": lambda path: write_h5ad(path, named(csr(dtype=np.int64)), compression="gzip"),
    "h5ad lzf csc": lambda path: write_h5ad(path, named(csr().tocsc()), compression="lzf"),
    "h5ad zstd": lambda path: write_h5ad(
        path, named(csr()), compression=hdf5plugin.FILTERS["zstd"]
    ),
    "h5ad dense": lambda path: write_h5ad(path, named(DENSE.astype(">i4")), compression="gzip"),
    "h5mu": with_user_block,
    "spatialdata": as_spatialdata,
    "cell ranger h5": lambda path: write_cellranger_h5(path, named(DENSE)),
    "mtx": lambda path: write_mtx(path, named(DENSE)),
    "mtx from GEO": lambda path: write_mtx(path, named(DENSE), "GSM1_") / "GSM1_matrix.mtx.gz",
    "backed": lambda path: backed(path, csr()),
    "backed, with no X": lambda path: anndata.read_h5ad(write_h5ad(path, without_x()), backed="r"),
    "linked mtx": linked_mtx,
    "backed dense": lambda path: backed(path, DENSE),
    "view of backed csc": lambda path: backed(path, csr(np.vstack([DENSE, DENSE])).tocsc())[:90],
}


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(compressed, "SLAB_ENTRIES", 300)
    monkeypatch.setattr(compressed, "GLIMPSE_ENTRIES", 50)
    monkeypatch.setattr(zstd_chunks, "LEAST_CHUNK", 16)
    monkeypatch.setattr(market, "SLAB_BYTES", 2_000)
    monkeypatch.setattr(dense_layout, "LARGEST_BAND", 1_000)
    monkeypatch.setattr(dense_layout, "STRIP_ENTRIES", 500)


@pytest.mark.usefixtures("small_blocks", "small_slabs")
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
    first, *others = (fit(write(tmp_path / name)) for name, write in LAYOUTS.items())
    for other in others:
        assert_same_fit(first, other, rtol=0)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("layout", ["memory", "backed", "backed csc"])
def test_a_view_gives_what_its_copy_gives(tmp_path, layout):
    matrix = csr().tocsc() if "csc" in layout else csr()
    whole = named(matrix) if layout == "memory" else backed(tmp_path / "a.h5ad", matrix)
    rows, columns = np.array([80, 3, 41, 4, 89, 5, 60]), np.array([30, 2, 7, 8, 19])
    chosen = np.array([True, False, True, True, True, True, True])
    result = survey(whole[rows, columns], cells=chosen)
    assert list(result.cells.cell.values) == [f"c{n}" for n in rows]
    assert list(result.genes.gene.values) == [f"g{g}" for g in columns]
    assert result.cells.excluded.values[1] == "not chosen"
    expected = DENSE[np.ix_(rows[chosen], columns)]
    np.testing.assert_array_equal(result.cells.library_size[chosen], expected.sum(axis=1))
    np.testing.assert_array_equal(result.genes.total_counts, expected.sum(axis=0))


@pytest.mark.usefixtures("small_blocks", "small_slabs")
def test_csc_is_decoded_once_however_many_blocks_there_are(tmp_path, monkeypatch):
    decoded, decode = [], ZarrArray.decode

    def counting(array, *selection, **options):
        values = decode(array, *selection, **options)
        decoded.append(len(values) * array.key.endswith("data"))
        return values

    monkeypatch.setattr(ZarrArray, "decode", counting)
    monkeypatch.setattr(compressed, "GLIMPSES", 1)
    fit(LAYOUTS["csc v2"](tmp_path / "a.zarr"))
    assert csr().nnz <= sum(decoded) <= csr().nnz + 200  # and a glimpse, to size the blocks


@pytest.mark.usefixtures("small_blocks", "small_slabs")
@pytest.mark.parametrize("layout", ["csr v3", "csc v2", "mtx", "dense v3"])
@pytest.mark.parametrize("room", [0, 3])
def test_a_full_scratch_disk_changes_no_result(tmp_path, monkeypatch, layout, room):
    source = LAYOUTS[layout](tmp_path / "a.zarr")
    expected, usage = fit(source), shutil.disk_usage(tmp_path)
    free = chain([usage.free] * room, repeat(0))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=next(free)))
    monkeypatch.setattr(ArrayCache, "_claim_memory", lambda *_: False)
    assert_same_fit(fit(source), expected, rtol=1e-9)


@pytest.mark.parametrize(
    "matrix",
    [
        np.full((3, 5), 255, np.uint8),
        np.full((4, 3), 2**24 - 1, np.float32),
        np.full((2, 6), 2**30, np.int32),
        np.eye(3, dtype=bool),
    ],
    ids=["uint8 at its top", "totals above 2^24", "totals above 2^32", "bool"],
)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_sums_outgrow_the_stored_type(tmp_path, matrix, layout):
    result = survey(write_store(tmp_path / "a.zarr", named(layout(matrix))))
    np.testing.assert_array_equal(result.cells.library_size, matrix.astype(np.int64).sum(axis=1))
    np.testing.assert_array_equal(result.genes.total_counts, matrix.astype(np.int64).sum(axis=0))


@pytest.mark.parametrize("write", [write_store, write_h5ad, write_mtx])
def test_names_keep_their_letters(tmp_path, write):
    names = ["α-tubulin", "NA", "1e5", "Su(var)3-9"]
    assert (
        list(survey(write(tmp_path / "a", named(DENSE[:, :4], names))).genes.gene.values) == names
    )


def test_repeated_uint8_entries_add_up_past_their_top():
    repeated = sparse.csr_matrix((np.full(3, 200, np.uint8), [1, 1, 0], [0, 3]), shape=(1, 2))
    assert list(survey(named(repeated)).genes.total_counts) == [200, 400]


def hollow_store(path, indptr, n_genes, tail=None):
    """Only the last entries are stored, so reading any other is an error."""
    root = zarr.open_group(write_store(path, named(csr(np.ones((len(indptr) - 1, 40))))), mode="r+")
    root["X"].attrs["shape"] = [len(indptr) - 1, n_genes]
    root["X"].create_array("indptr", data=np.asarray(indptr, np.int64), overwrite=True)
    for name in ("data", "indices"):
        array = root["X"].create_array(
            name, shape=(int(indptr[-1]),), dtype="i4", chunks=(2**16,), overwrite=True
        )
        if tail is not None:
            array[-tail.nnz :] = getattr(tail, name)
    return path


def test_offsets_above_2_to_the_31_and_blocks_with_nothing_chosen(tmp_path):
    indptr = np.r_[np.arange(2049) * 2**20, 2049 * 2**20 + csr().indptr.astype(np.int64)]
    path = hollow_store(tmp_path / "a.zarr", indptr, 40, csr())
    with dask.config.set({"scribe-dist.block-nonzeros": 2**19}):
        cells = survey(path, cells=np.arange(2049 + 90) >= 2049).cells
    np.testing.assert_array_equal(
        cells.library_size, np.r_[np.full(2049, np.nan), DENSE.sum(axis=1)]
    )


@pytest.mark.parametrize(
    ("indptr", "n_genes", "message"),
    [
        ([0, 1, 2], 10**12, "genes, above the limit"),
        ([0, 5, 10**10], 40, "Row 1 .* above the limit"),
    ],
)
def test_a_limit_is_refused_from_the_metadata(tmp_path, indptr, n_genes, message):
    with pytest.raises(InputError, match=message):
        survey(hollow_store(tmp_path / "a.zarr", indptr, n_genes))


@pytest.mark.parametrize("layout", ["h5ad gzip", "zip", "cell ranger h5", "mtx from GEO"])
def test_a_half_copied_file_is_named(tmp_path, layout):
    path = LAYOUTS[layout](tmp_path / "half")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"Cannot read .*half.*Copy it again"):
        survey(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2 2 7\n", "2 2 7.5\n", "cell 'b'.*gene 'B'.*7.5 is not a whole number"),
        ("2 2 7\n", "", "declares 2 entries and has 1"),
        ("2 2 7\n", "2 9 7\n", "Cannot read.*out of bounds"),
        ("general", "symmetric", "must begin with"),
        ("a\nb\n", "barcode\na\nb\n", "3 cell names.*no header"),
        ("\n", "\r\n", None),
        ("2 2 7\n", "2 2 7e+00\n\n", None),
        ("a\nb\n", '\ufeffa \n"b"\n\n', None),
    ],
)
def test_a_matrix_folder_as_people_save_it(tmp_path, old, new, message):
    for name, text in [
        ("matrix.mtx", "%%MatrixMarket matrix coordinate integer general\n2 2 2\n1 1 3\n2 2 7\n"),
        ("barcodes.tsv", "a\nb\n"),
        ("genes.tsv", "1\tNA\n2\tB\n"),
    ]:
        (tmp_path / name).write_bytes(text.replace(old, new).encode())
    if message:
        with pytest.raises(InputError, match=message):
            survey(tmp_path)
    else:
        result = survey(tmp_path)
        assert result.genes.total_counts.to_series().to_dict() == {"NA": 3, "B": 7}
        assert result.cells.library_size.to_series().to_dict() == {"a": 3, "b": 7}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("layout", ["memory", "csr", "csc", "dense"])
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
    adata = named(
        dense if layout == "dense" else csr(dense).asformat(layout.replace("memory", "csr")),
        layers={"counts": csr()},
    )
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


@pytest.mark.usefixtures("small_slabs")
@pytest.mark.parametrize("shards", [None, (256,)])
def test_zstd_chunks_are_inflated_directly_and_damage_is_still_named(tmp_path, shards):
    path = write_store(tmp_path / "a.zarr", named(csr()), chunks=(32,), shards=shards)
    array, out = zarr.open_array(path / "X" / "data"), np.zeros(640, np.float32)
    assert zstd_chunks.is_plain_zstd(array)
    assert zstd_chunks.inflate(array, path / "X" / "data", 96, out) == 640
    np.testing.assert_array_equal(out, csr().data[96:736])

    chunk = path / "X" / "data" / "c" / "2"
    whole, too_short = chunk.read_bytes(), numcodecs.Zstd().encode(np.ones(8, np.float32))
    for damaged in (whole[:-7], whole[9:], too_short):
        chunk.write_bytes(damaged)
        with pytest.raises(InputError, match=r"Cannot decode .*X/data"):
            survey(path)
    chunk.unlink()
    with pytest.raises(InputError, match=r"Chunk c/2 of .*X/data is missing"):
        survey(path)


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


def test_a_backed_file_is_not_mistaken_for_its_namesake_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adata = backed("a.h5ad", csr())
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    write_h5ad("a.h5ad", named(2 * csr()))
    with pytest.raises(InputError, match="no longer there"):
        survey(adata)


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
