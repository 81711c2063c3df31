"""Groups and datasets of real counts, read from ../shared/data/real."""

import numpy as np
import pytest
from scipy import stats

from tests.family import fit_human
from tests.helpers import log_sd, read_real

MARKERS = {
    "CD79A": "CD19+ B",
    "MS4A1": "CD19+ B",
    "LYZ": "CD14+ Monocyte",
    "CD14": "CD14+ Monocyte",
    "GNLY": "CD56+ NK",
    "NKG7": "CD56+ NK",
    "CD34": "CD34+",
    "CD8B": "CD8+",
    "FOXP3": "CD4+/CD25 T Reg",
}


def test_markers_land_in_their_sorted_types(pbmc):
    genes = fit_human(pbmc, group_key="celltype").genes
    genes = genes.isel(gene=genes.symbol.isin(list(MARKERS)).values).swap_dims(gene="symbol")
    for symbol, cell_type in MARKERS.items():
        gene = genes.sel(symbol=symbol)
        assert gene.mu.idxmax().item().startswith(cell_type), symbol
        assert gene.mu_lower.max() > 3 * gene.mu.median(), symbol


@pytest.mark.parametrize("key", ["group_key", "dataset_key"])
def test_a_half_at_a_quarter_of_the_depth_keeps_its_means(pbmc, key):
    thinned, rng = pbmc.copy(), np.random.default_rng(0)
    thinned.obs["is_thin"] = is_thin_n = rng.random(pbmc.n_obs) < 0.5
    is_thin_e = np.repeat(is_thin_n, np.diff(thinned.X.indptr))
    thinned.X.data[is_thin_e] = rng.binomial(thinned.X.data[is_thin_e], 0.25)
    total_g, name = np.ravel(thinned.X.sum(axis=0)), "mu" if key == "group_key" else "mu_dataset"
    genes = fit_human(thinned, **{key: "is_thin"}).genes.isel(gene=total_g >= 200)
    difference_g = np.diff(np.log(genes[name].values), axis=0)[0]
    terciles = np.array_split(np.argsort(total_g[total_g >= 200]), 3)
    ratios = [np.exp(np.median(difference_g[each])) for each in terciles]
    inside = np.mean(np.abs(difference_g) < 1.96 * np.hypot(*log_sd(genes, name).values))
    print(key, np.round(ratios, 3), f"{inside:.1%} of {len(difference_g)} inside their interval")
    np.testing.assert_allclose(ratios, 1, atol=0.03)
    assert inside > 0.85


def test_three_chemistries_agree_in_their_means():
    adata = read_real("pbmc_3chem")
    result = fit_human(adata, dataset_key="chemistry")
    log_mu_dg = np.log(result.genes.mu_dataset[:, result.genes.total_counts >= 200].values)
    capture_d = result.cells.capture.groupby(result.cells.dataset).median().values
    print(result.genes.dataset.values, "median capture", capture_d.round(4))
    for first, second in [(0, 1), (0, 2), (1, 2)]:
        difference_g = log_mu_dg[second] - log_mu_dg[first]
        correlation = stats.pearsonr(log_mu_dg[first], log_mu_dg[second]).statistic
        print(
            first,
            second,
            np.round(
                [
                    correlation,
                    np.exp(np.median(difference_g)),
                    np.exp(np.median(np.abs(difference_g))),
                ],
                2,
            ),
        )
        assert correlation > 0.8
    np.testing.assert_allclose(result.genes.mu_dataset.sum("gene"), 200_000, rtol=0.25)
