"""Print the tables of docs/benchmarks.md. Every figure is of a whole process."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import anndata
import zarr

import scribe_dist
from benchmarks.measure import median_runs, print_table, run

ROOT = Path(__file__).resolve().parent.parent
PBMC = ROOT.parent / "shared" / "data" / "real" / "pbmc_facs.h5ad"
N_GENES, N_TYPES = 30_000, 10
CAPTURE_FOR_NONZEROS = {700: 0.0045, 2000: 0.0165}


def simulated(data, n_cells, nonzeros):
    path = data / f"sim{n_cells}_{nonzeros}.zarr"
    if not path.exists():
        capture = CAPTURE_FOR_NONZEROS[nonzeros]
        scribe_dist.simulate(path, n_cells, N_GENES, capture=capture, n_types=N_TYPES)
    return path


def fit(store, out, **variables):
    flags = "--organism", "human", "--no-progress", "--overwrite", "--out", out
    return run("-m", "scribe_dist", "fit", store, *flags, **variables)


def timed_inside(module, *arguments):
    done = run("-m", f"benchmarks.{module}", *arguments)
    return done._replace(seconds=float(done.output))


def against_a_read(data, out, n_cells, nonzeros, repeats):
    store = simulated(data, n_cells, nonzeros)
    runs = median_runs(
        repeats,
        read=partial(timed_inside, "plain_read", store),
        imports=partial(run, "-c", "import scribe_dist; scribe_dist.fit"),
        fit=partial(fit, store, out),
    )
    read, imports, whole = (each.seconds for each in runs.values())
    stored = zarr.open_array(store, path="X/data", mode="r").shape[0]
    return {
        "Cells": f"{n_cells:,}",
        "Nonzeros per cell": f"{stored / n_cells:,.0f}",
        "Plain read": f"{read:.1f} s",
        "Fit": f"{whole:.1f} s",
        "Of which imports": f"{imports:.1f} s",
        "Fit / read, imports aside": f"{(whole - imports) / read:.1f}",
        "Passes": scribe_dist.load(out).attrs["passes"],
        "Peak memory": f"{runs['fit'].peak_gb:.2f} GB",
    }


def against_dense_svi(scratch, out, repeats):
    store = scratch / "pbmc_facs.zarr"
    anndata.read_h5ad(PBMC).write_zarr(store)
    empty = str(scratch / "caches")
    runs = {
        "`scribe-dist fit`, first run, compiling": fit(
            store, out, XDG_CACHE_HOME=empty, NUMBA_CACHE_DIR=empty
        ),
        "`scribe-dist fit`": median_runs(repeats, fit=partial(fit, store, out))["fit"],
        "10 steps of dense NumPyro SVI, the steps alone": timed_inside("dense_svi", store),
    }
    return [
        {"Work": name, "Time": f"{each.seconds:.1f} s", "Peak memory": f"{each.peak_gb:.2f} GB"}
        for name, each in runs.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000, help="of the largest atlas")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=ROOT / "benchmarks" / "data", help="is kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "fit.zarr")
        rows = [
            against_a_read(options.data, out, n_cells, nonzeros, options.repeats)
            for nonzeros in CAPTURE_FOR_NONZEROS
            for n_cells in (options.cells // 10, options.cells)
        ]
        print_table("A fit against a plain read", rows)
        if PBMC.exists():
            rows = against_dense_svi(Path(folder), out, options.repeats)
            print_table("A real sample against dense SVI", rows)
        else:
            print("\nSkipped the real sample: pbmc_facs is not in ../shared/data/real.")


if __name__ == "__main__":
    main()
