"""Files as other tools write them, and which of a file's matrices is taken for the counts."""

import json

import anndata
import numpy as np
import pytest
from scipy import sparse

from scribe_dist import InputError
from scribe_dist.atlas.layouts import contract
from tests.helpers import SHARED, assert_same_fit, fit, named, survey, write_h5ad, write_store

FORMATS = SHARED / "formats"
MANIFEST = FORMATS / "manifest.json"
ENTRIES = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else []
needs_formats = pytest.mark.skipif(not ENTRIES, reason="../shared/data/formats is absent")

# What each refusal must mention; the ambiguous MuData whose RNA is named is read, and says so.
MENTIONS = {
    "anndata_0.7": "'X'.*'raw/X'.*layer",
    "no_x": "holds no matrix",
    "mudata_0.3": "mod1.*mod2.*layer",
    "multiple_genomes": "another_genome.*hg19_chr21.*layer",
    "probes": "probes.*layer",
}


def assert_sums(path, expected, layer=None):
    result = survey(path, layer=layer, cells=np.ones(expected["n_cells"], bool), min_counts=1)
    genes, cells = result.genes, result.cells
    assert (cells.sizes["cell"], genes.sizes["gene"]) == (expected["n_cells"], expected["n_genes"])
    spikes = np.zeros(0)
    if (is_spike := (genes.excluded == "spike-in").values).any():
        spikes = anndata.read_h5ad(path).X[:, is_spike].toarray().astype(np.int64)
    n_cells = int((cells.excluded == "").sum())
    squares = genes.variance * (n_cells - 1) + genes["mean"] ** 2 * n_cells
    assert cells.library_size.sum() == genes.total_counts.sum() == expected["total"] - spikes.sum()
    assert cells.n_genes.sum() == genes.n_cells.sum() == expected["nnz"] - np.sum(spikes > 0)
    assert round(float(squares.sum())) == expected["sum_of_squares"] - np.sum(spikes**2)
    return result.attrs["layer"]


@needs_formats
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["path"])
def test_every_file_behaves_as_the_manifest_says(entry):
    path, places = FORMATS / entry["path"], [entry["counts_at"], *entry.get("same_counts_at", [])]
    if entry["expect"] == "reads" or entry["counts_at"] == "mod/rna/X":
        assert assert_sums(path, entry) in places
    else:
        mention = next((text for name, text in MENTIONS.items() if name in path.name), "raw counts")
        with pytest.raises(InputError, match=mention):
            survey(path)
    for layer in filter(None, places):
        assert_sums(path, entry, layer)
    for other in entry.get("other_counts", []):
        assert_sums(path, other, other["counts_at"])


@needs_formats
def test_the_same_counts_give_the_same_fit_in_every_format():
    first, *others = (fit(FORMATS / e["path"]) for e in ENTRIES if e["total"] == 41_549)
    assert len(others) == 16
    for other in others:
        assert_same_fit(first, other, rtol=1e-9)


@needs_formats
def test_a_cellxgene_file_loses_its_repeat_its_strays_and_its_spike_in():
    result = fit(FORMATS / "h5ad" / "cellxgene_organism_obs.h5ad")
    assert result.attrs["organism"] == "human"
    assert set(result.cells.excluded.values) == {"", "repeat", "other organism"}
    assert result.genes.excluded.sel(gene="ERCC-00002") == "spike-in"


COUNTS = np.random.default_rng(0).poisson(2, (30, 12)).astype(np.float32)
OTHER, LOGS = COUNTS + np.eye(30, 12, dtype=np.float32), np.log1p(COUNTS)


def with_raw(raw, matrix, genes=slice(None), **fields):
    adata = named(sparse.csr_matrix(matrix), **fields)
    adata.raw = named(sparse.csc_matrix(raw))
    return adata[:, genes].copy()


CASES = {
    "a layer of any name": (named(LOGS, layers={"soup": COUNTS}), "layers/soup"),
    "a layer misnamed counts": (named(COUNTS, layers={"counts": LOGS}), "X"),
    "integers that are no counts": (named(-COUNTS.astype(int), layers={"a": COUNTS}), "layers/a"),
    "velocity's parts": (named(COUNTS, layers={"spliced": OTHER, "unspliced": OTHER}), "X"),
    "a mask": (named(COUNTS, layers={"detected": COUNTS > 0}), "X"),
    "counts among layers": (named(LOGS, layers={"sct": OTHER, "counts": COUNTS}), "layers/counts"),
    "normalized raw": (with_raw(LOGS, COUNTS), "X"),
    "X cut from raw": (with_raw(COUNTS, COUNTS, [7, 2, 3]), "raw/X"),
    "cellxgene": (
        with_raw(COUNTS, OTHER, obs={"assay_ontology_term_id": ["EFO:0009922"] * 30}),
        "raw/X",
    ),
}
WRITERS = [lambda _, adata: adata, write_store, write_h5ad]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("case", CASES)
def test_the_counts_are_found_by_their_values(tmp_path, case, write):
    adata, layer = CASES[case]
    result = survey(write(tmp_path / "a", adata))
    assert f"{layer} in " in repr(result)
    np.testing.assert_array_equal(result.genes.total_counts, COUNTS.sum(axis=0))


@pytest.mark.parametrize(
    ("adata", "message"),
    [
        (named(COUNTS, layers={"counts": OTHER}), "'X'.*'counts'.*`layer`"),
        (with_raw(COUNTS, OTHER), "'X'.*'raw/X'.*`layer`"),
        (named(LOGS, layers={"a": COUNTS, "b": OTHER}), "'a'.*'b'.*`layer`"),
        (named(LOGS, layers={"X_binned": COUNTS}), "'X_binned'.*`layer`"),
        (named(LOGS, layers={"spliced": COUNTS}), "'spliced'.*`layer`"),
        (named(COUNTS + 1e-3, layers={"counts": LOGS}), "no raw counts: in X.*not a whole number"),
    ],
)
def test_a_doubt_lists_the_candidates(adata, message):
    with pytest.raises(InputError, match=message):
        survey(adata)


def test_matrices_that_differ_only_in_later_cells_are_not_taken_as_one(monkeypatch):
    monkeypatch.setattr(contract, "CORNER_ENTRIES", 50)
    cleaned = COUNTS * ((np.arange(30) < 20)[:, None] | (COUNTS > 1))
    with pytest.raises(InputError, match="not evident"):
        survey(named(sparse.csr_matrix(cleaned), layers={"counts": sparse.csr_matrix(COUNTS)}))
