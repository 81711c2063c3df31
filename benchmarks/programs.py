"""The factorization against its peers on real counts, and against a plain read of an atlas."""

from functools import partial

import anndata
import numpy as np
from scipy import sparse

import scribe_dist
from benchmarks.atlases import simulated
from benchmarks.measure import median_runs, run, timed_inside
from tests.helpers import SHARED
from tests.programs import held_out_score, split

REAL_SETS = {"pbmc_facs": 12, "kang_ifnb_2k": 12, "pbmc_3chem": 20}
PEERS = {"nmf": ("scikit-learn NMF", 20), "lda": ("scikit-learn LDA", 3), "hpfrec": ("hpfrec", 20)}
"""Each with the passes of an early point on its curve."""
OUR_PASSES = 1, 2, 3, 5, 10, 20, 0


def curves(scratch, name, repeats):
    """Rows of score against time. Each point is a process of its own."""
    real = anndata.read_h5ad(SHARED / "real" / f"{name}.h5ad")
    training, held_out = split(real.X)
    store, out = scratch / f"{name}.zarr", scratch / "factors.npz"
    anndata.AnnData(sparse.csr_matrix(training), real.obs, real.var).write_zarr(store)

    def point(tool, steps):
        done = run("-m", "benchmarks.peers", tool, store, REAL_SETS[name], steps, out)
        return float(done.output), done.seconds, held_out_score(training, held_out, **np.load(out))

    jobs = {str(passes): partial(point, "scribe_dist", passes) for passes in OUR_PASSES}
    ours = list(median_runs(repeats, **jobs).values())

    def row(label, found, sooner=""):
        inside, whole, score = found
        times = {"Time": f"{inside:.1f} s", "Whole process": f"{whole:.1f} s"}
        return {
            "Counts": name,
            "Tool": label,
            "Score": f"{score:.4f}",
            **times,
            "We reach it sooner by": sooner,
        }

    for passes, found in zip(OUR_PASSES, ours, strict=True):
        yield row(
            f"scribe-dist, {passes} pass{'es' * (passes > 1)}" if passes else "scribe-dist", found
        )
    for tool, (label, early) in PEERS.items():
        yield row(f"{label}, {early} passes", point(tool, early))
        inside, whole, score = final = point(tool, 0)
        first = next((each for each in ours if each[2] >= score), None)
        yield row(
            label, final, f"{inside / first[0]:.0f} ({whole / first[1]:.0f})" if first else "never"
        )


def against_a_read(data, out, n_cells, nonzeros, repeats):
    store = simulated(data, n_cells, nonzeros)
    flags = "--n-programs", 32, "--no-progress", "--overwrite", "--out", out
    read, whole = median_runs(
        repeats,
        read=partial(timed_inside, "readers", "plain", store),
        factorize=partial(run, "-m", "scribe_dist", "factorize", store, *flags),
    ).values()
    return {
        "Cells": f"{n_cells:,}",
        "Nonzeros per cell": f"about {nonzeros:,}",
        "Plain read": f"{read.seconds:.1f} s",
        "Factorization": f"{whole.seconds:.1f} s",
        "Factorization / read": f"{whole.seconds / read.seconds:.1f}",
        "Passes": scribe_dist.load(out).attrs["passes"],
        "Peak memory": f"{whole.peak_gb:.2f} GB",
    }
