"""The organism and the scale are read from the data, and never guessed."""

import numpy as np
import pytest
from scipy import sparse

from tests.helpers import named, survey

COUNTS = sparse.csr_matrix(np.random.default_rng(0).poisson(0.1, (20, 9000)))
SIZES = np.asarray(COUNTS.sum(axis=1)).ravel()
PLAIN = [f"g{g}" for g in range(9000)]
HUMAN_IDS = [f"ENSG{g:011}" for g in range(9000)]


@pytest.mark.parametrize(
    ("fields", "organism", "total"),
    [
        ({"genes": HUMAN_IDS}, "human", 200_000),
        ({"var": {"gene_ids": [f"ENSMUSG{g:011}.2" for g in range(9000)]}}, "mouse", 200_000),
        (
            {"genes": [f"Y{'ABCDEFGHI'[g // 1000]}L{g % 1000:03}W" for g in range(9000)]},
            "yeast",
            6e4,
        ),
        ({"genes": [f"b{g:04}" for g in range(9000)]}, "ecoli", 3_000),
        ({"genes": ["HLA-A", "HLA-B", "HLA-DRA", *PLAIN[3:]]}, "human", 200_000),
        ({"genes": ["H2-K1", "H2-D1", "1110008P14Rik", *PLAIN[3:]]}, "mouse", 200_000),
        ({"obs": {"organism": ["Homo sapiens"] * 20}}, "human", 200_000),
        ({"uns": {"organism_ontology_term_id": "NCBITaxon:10090"}}, "mouse", 200_000),
    ],
)
def test_an_evident_organism_gives_molecules(fields, organism, total):
    result = survey(named(COUNTS, **fields))
    assert (result.attrs["organism"], result.attrs["total_mrna"]) == (organism, total)
    assert result.genes.anchor.attrs["units"] == "molecules per cell"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"genes": ["ACTB", "GAPDH", "CD3E", *PLAIN[3:]]},
        {"genes": [f"ENSDARG{g:011}" for g in range(9000)]},
        {"genes": HUMAN_IDS[:4500] + [f"ENSMUSG{g:011}" for g in range(4500)]},
        {"genes": HUMAN_IDS, "uns": {"organism": "Macaca mulatta"}},
        {"genes": HUMAN_IDS, "obs": {"suspension_type": ["nucleus"] * 20}},
        {"genes": HUMAN_IDS, "var": {"highly_variable": [True] * 9000}},
    ],
    ids=["no names", "common symbols", "fish", "two", "declared", "nuclei", "variable genes"],
)
def test_doubt_gives_a_relative_scale_unless_the_user_names_an_organism(fields):
    adata = named(COUNTS, **fields)
    assert survey(adata).attrs["units"] == "relative"
    assert survey(adata, priors={"organism": "Homo sapiens"}).attrs["units"] == "molecules per cell"


def test_the_relative_total_is_twice_a_very_deep_cell():
    assert survey(named(COUNTS)).attrs["total_mrna"] == 200_000
    assert survey(named(COUNTS * 1000)).attrs["total_mrna"] == 2000 * SIZES.max()


@pytest.mark.parametrize(
    ("totals", "pooled"),
    [(3 * SIZES, True), (SIZES + 5, False), (np.full(20, 10_000), False), (3.3 * SIZES, False)],
    ids=["clear excess", "a few filtered genes", "normalized", "fractional"],
)
def test_only_true_totals_that_clearly_exceed_the_rows_are_pooled(totals, pooled):
    result = survey(named(COUNTS, HUMAN_IDS, obs={"nCount_RNA": totals}))
    capture = (totals if pooled else SIZES).mean() / 200_000
    np.testing.assert_allclose(result.genes.anchor, (result.genes["mean"] + 0.5 / 20) / capture)
    np.testing.assert_array_equal(result.cells.library_size, SIZES)


@pytest.mark.parametrize(("mu", "r", "cv"), [(10, 1, 0.045), (100, 5, 0.017), (1000, 10, 0.0105)])
def test_the_anchors_cv(mu, r, cv):
    counts = np.random.default_rng(0).negative_binomial(r, r / (r + 0.1 * mu), (1000, 50))
    assert float(survey(named(counts)).genes.anchor_cv.mean()) == pytest.approx(cv, rel=0.03)


def test_ambient_barcodes_are_excluded_and_shallow_cells_are_not():
    rng = np.random.default_rng(0)
    cells, ambient = rng.lognormal(8.5, 0.5, 300), rng.lognormal(2, 1, 20_000)
    raw = survey(named(np.r_[cells, ambient].astype(int)[:, None])).cells.excluded.values
    assert set(raw[:300]) == {""}
    assert np.mean(raw[300:] == "") < 1e-3
    wide = survey(named(rng.lognormal(7, 1.3, (5000, 1)).astype(int)))
    assert set(wide.cells.excluded.values) == {""}
