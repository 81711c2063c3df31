"""Factorize a store's counts with one tool, and print the seconds that took. Imports are not timed.

    python -m benchmarks.peers TOOL STORE N_PROGRAMS STEPS OUT.npz

STEPS caps the tool's passes; 0 leaves it at what its users would run.
"""

import sys
import time
import warnings

import anndata
import numpy as np


def scribe_dist(n_programs, steps):
    from scribe_dist import factorize

    def run(store, _):
        found = factorize(
            store, n_programs, progress=False, **{"max_passes": steps} if steps else {}
        )
        return found.cells.intensity.values, found.genes.rate.values

    return run


def nmf(n_programs, steps):
    from sklearn.decomposition import NMF

    settings = {"init": "nndsvda", "solver": "mu", "beta_loss": "kullback-leibler", "tol": 0}
    model = NMF(n_programs, max_iter=steps or 100, random_state=0, **settings)
    return lambda _, counts: (model.fit_transform(counts), model.components_)


def lda(n_programs, steps):
    from sklearn.decomposition import LatentDirichletAllocation

    model = LatentDirichletAllocation(n_programs, max_iter=steps or 10, n_jobs=-1, random_state=0)

    def run(_, counts):
        theta_nk = model.fit_transform(counts)
        return theta_nk, model.components_ / model.components_.sum(axis=1, keepdims=True)

    return run


def hpfrec(n_programs, steps):
    from hpfrec import HPF

    quiet = {"verbose": False, "reindex": False, "keep_data": False, "check_every": None}
    model = HPF(n_programs, maxiter=steps or 100, random_seed=1, **quiet)

    def run(_, counts):
        model.fit(counts.tocoo())
        return model.Theta, model.Beta.T

    return run


if __name__ == "__main__":
    tool, store, n_programs, steps, out = sys.argv[1:]
    warnings.simplefilter("ignore")  # a capped run has not converged
    run = globals()[tool](int(n_programs), int(steps))
    counts = None if tool == "scribe_dist" else anndata.read_zarr(store).X.astype(np.float32)
    began = time.perf_counter()
    theta_nk, beta_kg = run(store, counts)
    print(time.perf_counter() - began)
    np.savez(out, theta_nk=theta_nk, beta_kg=beta_kg)
