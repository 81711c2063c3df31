"""Each option of the model against the plain fit, and groups against their peers."""

import subprocess
from functools import partial

import anndata
import numpy as np
import pandas as pd

import scribe_dist
from benchmarks import group_peers
from benchmarks.atlases import N_GENES, simulated, with_mixed_labels
from benchmarks.measure import fit, median_runs
from dev import uv

OPTIONS = [
    "",
    "--group-key mixed10",
    "--dataset-key mixed10",
    "--dataset-key mixed10 --mean-expression horseshoe --capture-scaling-prior horseshoe",
    "--odds-ratio horseshoe --parameterization canonical",
    "--zero-inflation",
    "--overdispersion bnb",
    "--group-key mixed200",
]
PEER_CELLS, PEER_GENES, LEAST_EXPECTED_COUNTS = 50_000, 120, 20


def options(data, out, n_cells, repeats):
    store, plain = with_mixed_labels(simulated(data, n_cells, 2000)), None
    fit(store, out)  # warms the caches, so that the plain fit has no handicap
    for flags in OPTIONS:
        done = sorted(fit(store, out, *flags.split()) for _ in range(repeats))[repeats // 2]
        plain = plain or done.seconds
        yield {
            "Options": f"`{flags}`" if flags else "none",
            "Fit": f"{done.seconds:.0f} s",
            "Over the plain fit": f"{done.seconds / plain:.1f}",
            "Passes": scribe_dist.load(out).attrs["passes"],
            "Peak memory": f"{done.peak_gb:.1f} GB",
        }


def against_peers(data, scratch, repeats):
    """The peers would take hours, so they get a random few of the genes."""
    store, out = simulated(data, PEER_CELLS, 2000), scratch / "groups.zarr"
    truth, genes = (
        anndata.read_zarr(store),
        np.random.default_rng(0).choice(N_GENES, PEER_GENES, False),
    )
    size_n, group_n = np.ravel(truth.X.sum(axis=1)), truth.obs["cell_type"].cat.codes.to_numpy()
    counts, true_kg = truth.X[:, genes], truth.varm["true_mu"][genes].T
    arrays = {name: getattr(counts, name) for name in ("data", "indices", "indptr", "shape")}
    np.savez(scratch / "counts.npz", **arrays, group=group_n, size=size_n / size_n.mean())
    exposure_k = pd.Series(truth.obs["true_capture"].to_numpy()).groupby(group_n).sum().to_numpy()
    is_scored_kg = exposure_k[:, None] * true_kg >= LEAST_EXPECTED_COUNTS

    ours = median_runs(repeats, fit=partial(fit, store, out, "--group-key", "cell_type"))["fit"]

    def row(tool, n_genes, seconds, log_mu_kg):
        error, whole = (log_mu_kg - np.log(true_kg))[is_scored_kg], seconds * N_GENES / n_genes
        return {
            "Tool": tool,
            "Genes": f"{n_genes:,}",
            "Time": f"{seconds:.0f} s",
            f"Scaled to {N_GENES:,} genes, over ours": f"{whole / ours.seconds:,.0f}",
            "RMS error of log μ": f"{np.sqrt(np.mean(error**2)):.3f}",
        }

    yield row(
        "scribe-dist",
        N_GENES,
        ours.seconds,
        np.log(scribe_dist.load(out).genes.mu.values[:, genes]),
    )
    for peer, needs in group_peers.REQUIREMENTS.items():
        files = scratch / "counts.npz", scratch / "means.npy"
        command = [
            uv(),
            "run",
            "-q",
            "--no-project",
            *needs,
            "python",
            group_peers.__file__,
            peer,
            *files,
        ]
        seconds = float(subprocess.check_output(command))
        yield row(
            peer,
            PEER_GENES,
            seconds,
            np.load(files[1]) + np.log(truth.uns["total_mrna"] / size_n.mean()),
        )
