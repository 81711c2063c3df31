"""Print the tables of docs/benchmarks.md."""

import argparse
import tempfile
from functools import partial
from itertools import chain, product
from pathlib import Path

import anndata
import zarr

import scribe_dist
from benchmarks import family, programs
from benchmarks.atlases import CAPTURE_FOR_NONZEROS, in_every_layout, simulated, tiny
from benchmarks.measure import fit, median_runs, print_table, timed_inside

ROOT = Path(__file__).resolve().parent.parent
PBMC = ROOT.parent / "shared" / "data" / "real" / "pbmc_facs.h5ad"
TABLES = ["fit", "real", "survey", "peers", "programs", "options", "groups"]


def against_a_read(data, out, n_cells, nonzeros, repeats):
    store = simulated(data, n_cells, nonzeros)
    runs = median_runs(
        repeats,
        read=partial(timed_inside, "readers", "plain", store),
        start_up=partial(fit, tiny(data), out),
        fit=partial(fit, store, out),
    )
    read, start_up, whole = (each.seconds for each in runs.values())
    stored = zarr.open_array(store, path="X/data", mode="r").shape[0]
    return {
        "Cells": f"{n_cells:,}",
        "Nonzeros per cell": f"{stored / n_cells:,.0f}",
        "Plain read": f"{read:.1f} s",
        "Fit": f"{whole:.1f} s",
        "Of which start-up": f"{start_up:.1f} s",
        "Fit / read, start-up aside": f"{(whole - start_up) / read:.1f}",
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


def surveys(data, n_cells, repeats):
    small, large = (simulated(data, n, 2000) for n in (n_cells // 10, n_cells))
    for name, path in [("Zarr v3", large), ("Zarr v3", small), *in_every_layout(small)]:
        readers = ["plain", "survey", *["scanpy", "annbatch"] * name.startswith("Zarr v")]
        runs = median_runs(
            repeats, **{r: partial(timed_inside, "readers", r, path) for r in readers}
        )
        read, survey, *peers = (each.seconds for each in runs.values())
        yield {
            "Layout": name,
            "Cells": f"{scribe_dist.survey(path, progress=False).cells.sizes['cell']:,}",
            "Plain read": f"{read:.1f} s",
            "Survey": f"{survey:.1f} s",
            "Survey / read": f"{survey / read:.1f}",
            "scanpy": f"{peers[0]:.1f} s" if peers else "",
            "annbatch": f"{peers[1]:.1f} s" if peers else "",
            "Faster peer / survey": f"{min(peers) / survey:.1f}" if peers else "",
            "Peak memory": f"{runs['survey'].peak_gb:.2f} GB",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000, help="of the largest atlas")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=ROOT / "benchmarks" / "data", help="is kept")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "fit.zarr")
        atlases = list(product(CAPTURE_FOR_NONZEROS, (options.cells // 10, options.cells)))
        for table, what, measure in [
            ("fit", "A fit", against_a_read),
            ("programs", "32 programs", programs.against_a_read),
        ]:
            if table in options.tables:
                rows = (
                    measure(options.data, out, n, nonzeros, options.repeats)
                    for nonzeros, n in atlases
                )
                print_table(f"{what} against a plain read", rows)
        if "options" in options.tables:
            rows = family.options(options.data, out, options.cells, options.repeats)
            print_table("Each option against the plain fit", rows)
        if "groups" in options.tables:
            rows = family.against_peers(options.data, Path(folder), options.repeats)
            print_table("Ten groups against their peers", rows)
        if not PBMC.exists():
            print("\nNo table of real counts: they are not in ../shared/data/real.")
        if "real" in options.tables and PBMC.exists():
            rows = against_dense_svi(Path(folder), out, options.repeats)
            print_table("A real sample against dense SVI", rows)
        if "peers" in options.tables and PBMC.exists():
            curves = (
                programs.curves(Path(folder), name, options.repeats) for name in programs.REAL_SETS
            )
            print_table("Programs against their peers", chain.from_iterable(curves))
    if "survey" in options.tables:
        print_table(
            "The survey of each layout", surveys(options.data, options.cells, options.repeats)
        )


if __name__ == "__main__":
    main()
