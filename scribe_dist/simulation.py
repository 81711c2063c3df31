"""Stream a simulated atlas of any size to an AnnData Zarr store, with its true parameters."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata
import numba
import numpy as np
import pandas as pd
import zarr
from dask.system import CPU_COUNT
from scipy import sparse

from scribe_dist.anchors.organism import ORGANISMS
from scribe_dist.destination import KIND, check_destination, staged
from scribe_dist.errors import InputError, check_choice, check_flag, check_integer, check_number
from scribe_dist.progress import Progress

ENTRIES_PER_DRAW = 2**25
CHUNK = 2**19
MARKER_SHARE = 0.05


def simulate(
    path: str | os.PathLike[str],
    n_cells: int = 5_000,
    n_genes: int = 2_000,
    *,
    organism: str = "human",
    capture: float = 0.02,
    n_types: int = 1,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Draw counts from the anchored negative binomial model, and return the store's path.

    The truth is in `var["true_mu"]`, `var["true_phi"]` and `obs["true_capture"]`. `capture` is
    the median capture probability. With several `n_types` the cells are sorted by
    `obs["cell_type"]`, each type has its own markers and its means in `varm["true_mu"]`, and
    `var["true_mu"]` is their average.
    """
    check_choice("organism", organism, ORGANISMS)
    check_number("capture", capture, 1e-6, 0.9)
    target = _checked(path, seed, overwrite, n_cells=n_cells, n_genes=n_genes, n_types=n_types)

    rng = np.random.default_rng(seed)
    total_mrna = ORGANISMS[organism].total_mrna
    mu_tg = np.exp(rng.normal(0, 1.8, n_genes)) * np.ones((n_types, 1))
    phi_g = np.exp(rng.normal(-1.3, 1.0, n_genes))
    odds_n = capture / (1 - capture) * np.exp(rng.normal(0, 0.5, n_cells))
    capture_n = odds_n / (1 + odds_n)
    if n_types > 1:
        is_marker_tg = rng.random(mu_tg.shape) < MARKER_SHARE
        mu_tg *= np.exp(is_marker_tg * rng.normal(1.5, 1.0, mu_tg.shape))
    mu_tg *= total_mrna / mu_tg.sum(axis=1, keepdims=True)
    type_n = np.sort(rng.choice(n_types, n_cells, p=rng.dirichlet(np.full(n_types, 3.0))))

    types = pd.Categorical.from_codes(type_n, [f"type{t}" for t in range(n_types)])
    truth = anndata.AnnData(
        obs=pd.DataFrame({"true_capture": capture_n, "cell_type": types}, _names("cell", n_cells)),
        var=pd.DataFrame(
            {
                "true_mu": np.bincount(type_n, minlength=n_types) @ mu_tg / n_cells,
                "true_phi": phi_g,
            },
            _names("gene", n_genes),
        ),
        varm={"true_mu": mu_tg.T},
        uns={"organism": organism, "total_mrna": total_mrna},
    )

    def draw(stream: np.random.Generator, rows: slice) -> sparse.csr_array:
        parts = _draw_counts(stream, mu_tg, phi_g, type_n[rows], capture_n[rows])
        return sparse.csr_array(parts, shape=(len(type_n[rows]), n_genes))

    return _write(target, truth, draw, seed, overwrite, progress)


def simulate_programs(
    path: str | os.PathLike[str],
    n_cells: int = 5_000,
    n_genes: int = 2_000,
    n_programs: int = 10,
    *,
    priors: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Draw Poisson counts with the means theta @ beta, and return the store's path.

    `priors` has the (shape, rate) of the Gamma laws of `"theta"` and `"beta"`. By default both
    shapes are 0.3, and a cell has 2,000 counts on average. The truth is in `obsm["true_theta"]`
    and, genes by programs, in `varm["true_beta"]`.
    """
    target = _checked(
        path, seed, overwrite, n_cells=n_cells, n_genes=n_genes, n_programs=n_programs
    )
    laws = {"theta": (0.3, 0.3 * n_programs / 2_000), "beta": (0.3, 0.3 * n_genes)}
    for name, law in (priors or {}).items():
        check_choice("key of priors", name, laws)
        if np.shape(law) != (2,):
            raise InputError(f'priors["{name}"] must be (shape, rate), not {law!r}.')
        for value in law:
            check_number(f'Each of priors["{name}"]', value, 1e-9, 1e9)
        laws[name] = law
    rng = np.random.default_rng(seed)
    theta_nk, beta_gk = (
        rng.gamma(shape, 1 / rate, (size, n_programs)).astype(np.float32)
        for (shape, rate), size in zip(laws.values(), (n_cells, n_genes), strict=True)
    )
    truth = anndata.AnnData(
        obs=pd.DataFrame(index=_names("cell", n_cells)),
        var=pd.DataFrame(index=_names("gene", n_genes)),
        obsm={"true_theta": theta_nk},
        varm={"true_beta": beta_gk},
    )

    def draw(stream: np.random.Generator, rows: slice) -> sparse.csr_array:
        return sparse.csr_array(stream.poisson(theta_nk[rows] @ beta_gk.T))

    return _write(target, truth, draw, seed, overwrite, progress)


def _checked(path: str | os.PathLike[str], seed: int, overwrite: bool, **sizes: int) -> Path:
    for name, size in sizes.items():
        check_integer(name, size, 1)
    check_integer("seed", seed, 0)
    check_flag("overwrite", overwrite)
    return check_destination(path, overwrite)


def _write(
    target: Path,
    truth: anndata.AnnData,
    draw: Callable[[np.random.Generator, slice], sparse.csr_array],
    seed: int,
    overwrite: bool,
    progress: bool,
) -> Path:
    n_cells, n_genes = truth.shape
    step = max(1, ENTRIES_PER_DRAW // n_genes)

    def drawn(start: int) -> sparse.csr_array:
        return draw(np.random.default_rng([seed, 1, start]), slice(start, start + step))

    with (
        staged(target, overwrite) as draft,
        ThreadPoolExecutor(CPU_COUNT) as pool,
        Progress(progress) as meter,
    ):
        root = zarr.open_group(draft, mode="w", zarr_format=3)
        with anndata.settings.override(auto_shard_zarr_v3=False):
            anndata.io.write_elem(root, "/", truth)
        root.attrs[KIND] = "simulation"
        matrix = _empty_matrix(root, n_cells, n_genes)
        meter.begin("simulate", n_cells)
        starts = range(0, n_cells, step)
        for first in range(0, len(starts), 4 * CPU_COUNT):
            counts = sparse.vstack(list(pool.map(drawn, starts[first : first + 4 * CPU_COUNT])))
            _append(matrix, counts)
            meter.advance(counts.shape[0])
        _narrow_offsets(root.require_group("X"))
    return target


def _names(prefix: str, n: int) -> pd.Index:
    return pd.Index([f"{prefix}{i}" for i in range(n)], dtype=object)


def _empty_matrix(root: zarr.Group, n_cells: int, n_genes: int) -> dict[str, zarr.Array]:
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0"}
    group = root.create_group("X", overwrite=True)
    group.attrs.update({**attributes, "shape": [int(n_cells), int(n_genes)]})
    layout = {"data": (0, "float32"), "indices": (0, "int32"), "indptr": (1, "int64")}
    return {
        name: group.create_array(name, shape=(length,), dtype=dtype, chunks=(CHUNK,))
        for name, (length, dtype) in layout.items()
    }


def _narrow_offsets(matrix: zarr.Group) -> None:
    """scipy fails on int64 offsets beside int32 indices, and older anndata passes them on."""
    indptr = np.asarray(matrix["indptr"])
    if indptr[-1] < 2**31:
        matrix.create_array("indptr", data=indptr.astype(np.int32), chunks=(CHUNK,), overwrite=True)


def _append(matrix: dict[str, zarr.Array], counts: sparse.csr_array) -> None:
    matrix["indptr"].append(counts.indptr[1:].astype(np.int64) + matrix["data"].shape[0])
    for name in ("data", "indices"):
        matrix[name].append(getattr(counts, name).astype(matrix[name].dtype, copy=False))


@numba.njit(nogil=True, cache=True)
def _draw_counts(
    rng: np.random.Generator,
    mu_tg: np.ndarray,
    phi_g: np.ndarray,
    type_n: np.ndarray,
    capture_n: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Invert each count's distribution, so that a zero costs one uniform draw."""
    data = np.empty(len(type_n) * len(phi_g), np.float32)
    indices = np.empty(len(data), np.int32)
    indptr = np.zeros(len(type_n) + 1, np.int32)
    stored = 0
    for n, capture in enumerate(capture_n):
        for g, mu in enumerate(mu_tg[type_n[n]]):
            mean, left = capture * mu, rng.random()
            if left < 1 - mean:  # a lower bound on the chance of a zero
                continue
            r, count = mu * phi_g[g], 0
            if mean > 30:
                count = rng.poisson(rng.gamma(r, mean / r))
            else:
                p = mean / (mean + r)
                mass = math.exp(r * math.log1p(-p))
                while left > mass > 0:
                    left -= mass
                    mass *= p * (r + count) / (count + 1)
                    count += 1
            if count:
                data[stored], indices[stored] = count, g
                stored += 1
        indptr[n + 1] = stored
    return data[:stored].copy(), indices[:stored].copy(), indptr
