"""The real cells and genes on which the fit is compared with NUTS."""

from pathlib import Path

import numpy as np

SAVED = Path(__file__).with_name("nuts.json")
N_CELLS, N_GENES = 300, 100
ANCHOR_SIGMAS = {"default": None, "anchored": 0.3}


FAMILY_SAVED = SAVED.with_name("nuts_family.json")
FAMILY = {
    "zinb": {"zero_inflation": True},
    "bnb": {"overdispersion": "bnb"},
    "horseshoe phi": {"priors": {"odds_ratio": "horseshoe"}},
    "neg phi": {"priors": {"odds_ratio": "neg"}},
    "canonical": {"parameterization": "canonical"},
    "groups": {"group_key": "lineage"},
    "datasets": {"dataset_key": "half"},
    "scaled datasets": {
        "dataset_key": "half",
        "capture_scaling_prior": "gaussian",
        "priors": {"mean_expression": "horseshoe"},
    },
    "all at once": {
        "group_key": "lineage",
        "dataset_key": "half",
        "zero_inflation": True,
        "overdispersion": "bnb",
    },
}


def choose(pbmc, n_cells=N_CELLS, n_genes=N_GENES):
    """Mixed cells, genes from the most abundant to the rare, and those genes' share of the mRNA."""
    cells = pbmc[np.linspace(0, pbmc.n_obs - 1, n_cells).astype(int)]
    total_g = np.asarray(cells.X.sum(axis=0)).ravel()
    ranked = np.argsort(-total_g, kind="stable")[: np.sum(total_g >= 3)]
    ranks = np.arange(n_genes) + np.linspace(0, 1, n_genes) ** 4 * (len(ranked) - n_genes)
    case = cells[:, ranked[ranks.astype(int)]].copy()
    return case, round(200_000 * case.X.sum() / total_g.sum())


def choose_for_family(pbmc):
    """Fewer, with three groups and two datasets."""
    case, total_mrna = choose(pbmc, 100, 30)
    lineages = {"CD4+": "T", "CD8+": "T", "CD19": "B"}
    case.obs["lineage"] = [lineages.get(name[:4], "other") for name in case.obs["celltype"]]
    case.obs["half"] = np.arange(case.n_obs) % 2
    return case, total_mrna
