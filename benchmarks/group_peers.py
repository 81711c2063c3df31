"""Fit a negative binomial mean per group and gene with a peer, and print the seconds that took.

    uv run --no-project ARGUMENTS python benchmarks/group_peers.py PEER COUNTS.npz OUT.npy

ARGUMENTS is REQUIREMENTS[PEER]: the peers' pins conflict, so each runs in its own environment.
COUNTS.npz holds a CSR matrix of cells by genes, and each cell's `group` and `size` factor.
OUT.npy gets the log mean at size factor 1, groups by genes. Imports and loading are not timed.
"""

import sys
import time

import numpy as np
from scipy import sparse

REQUIREMENTS = {
    "pyglmgampoi": ["--python", "3.11", "--with", "pyglmgampoi==0.2.1"],
    "delnx": ["--python", "3.11", "--with", "delnx==0.3.0"],
}


def pyglmgampoi():
    import scipy.stats  # noqa: F401  (the peer would import it during the timed fit)
    from pyglmGamPoi import fit_glmGamPoi_offset

    def run(counts, group, size):
        # It fits an intercept and nothing else, so each group gets its own dispersions.
        members = (group == k for k in range(group.max() + 1))
        fits = (fit_glmGamPoi_offset(counts[cells].T, np.log10(size[cells])) for cells in members)
        return np.stack([fit["Intercept"].to_numpy() for fit in fits])

    return run


def delnx():
    from anndata import AnnData
    from delnx.tl import nb_fit

    def run(counts, group, size):
        design = np.eye(group.max() + 1)[group]
        data = AnnData(counts.tocsc())
        # A batch iterates until its slowest gene stops: on a CPU the default of 512 is slower.
        fit = nb_fit(data, design=design, size_factors=size, batch_size=4, verbose=False)
        return fit.beta.T

    return run


PEERS = {"pyglmgampoi": pyglmgampoi, "delnx": delnx}


def main(peer, source, out):
    run = PEERS[peer]()
    with np.load(source) as saved:
        counts = sparse.csr_matrix(
            (saved["data"], saved["indices"], saved["indptr"]), shape=tuple(saved["shape"])
        )
        group, size = saved["group"], saved["size"].astype(np.float64)
    start = time.perf_counter()
    log_mean = run(counts, group, size)
    print(time.perf_counter() - start)
    np.save(out, log_mean)


if __name__ == "__main__":
    main(*sys.argv[1:])
