import re
import subprocess
import sys

import numpy as np
import pytest

import scribe_dist
from scribe_dist.cli import main
from tests.helpers import assert_same_fit, fit
from tests.programs import factorize


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "scribe_dist", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--expression-anchor" in done.stdout
    assert not re.search(r"\b(numpy|jax|dask|zarr)\b", done.stderr)


def test_the_demo_recovers_the_truth(capsys):
    assert main(["demo"]) == 0
    out, err = capsys.readouterr()
    assert "converged after" in out
    assert re.search(r"pass 1: 100% of 5,000 cells, .* left", err)
    for name in ("mu", "phi", "capture"):
        assert re.search(rf"^{name} +[01]\.\d+ +\S+% +9\d\.\d%$", out, re.MULTILINE), out


def test_the_options_reach_the_fit(tmp_path, store, capsys):
    flags = (
        "--eta-capture 12 0.4 --odds-ratio shared --expression-anchor --min-counts 900 "
        "--expression-anchor-sigma 0.2 --layer X --seed 3 --no-progress"
    )
    assert main(["fit", str(store), *flags.split(), "--out", str(tmp_path / "fit.zarr")]) == 0
    expected = fit(
        store,
        priors={"eta_capture": (12, 0.4), "odds_ratio": "shared"},
        expression_anchor=True,
        expression_anchor_sigma=0.2,
        min_counts=900,
        seed=3,
    )
    saved = scribe_dist.load(tmp_path / "fit.zarr")
    assert_same_fit(saved, expected, rtol=1e-9)
    assert saved.attrs["options"] == expected.attrs["options"]
    assert capsys.readouterr().err == ""


def test_the_options_reach_the_factorization(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert (
        main(["simulate", "a.zarr", "--n-programs", "4", "--n-cells", "300", "--n-genes", "400"])
        == 0
    )
    flags = (
        "--n-programs 3 4 --restarts 2 --exposure library_size --theta-prior 0.4 "
        "--beta-prior 1 400 --tolerance 1e-4 --max-passes 99 --seed 2 "
        "--plot sweep.png --out programs.zarr"
    )
    assert main(["factorize", "a.zarr", *flags.split()]) == 0
    assert re.search(
        r"K = 4 +held-out score 0\.\d+, stability 1.00 \(the best\)", capsys.readouterr().out
    )
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    options = {
        "restarts": 2,
        "exposure": "library_size",
        "tolerance": 1e-4,
        "max_passes": 99,
        "seed": 2,
    }
    expected = factorize("a.zarr", [3, 4], priors={"theta": 0.4, "beta": (1, 400)}, **options)
    saved = scribe_dist.load("programs.zarr")
    np.testing.assert_array_equal(saved.cells.intensity, expected.cells.intensity)
    assert saved.attrs["options"] == expected.attrs["options"]
    assert main(["factorize", "a.zarr", *flags.split()[:-2]]) == 2
    assert "sweep.png exists" in capsys.readouterr().err


def test_files_cells_and_genes_on_the_command_line(tmp_path, adata, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    adata.obs["kept"] = np.arange(adata.n_obs) % 2 == 0
    adata[:600].copy().write_h5ad("a.h5ad")
    adata[600:, 5:].copy().write_h5ad("b.h5ad")
    (tmp_path / "genes.csv").write_bytes('\ufeffgene7,\r\n\r\n "gene9" \r\n'.encode())
    flags = "--cells cell_type=type0 type2 kept=true --genes gene1 @genes.csv --missing-genes zero"
    assert main(["survey", "a.h5ad", "b.h5ad", *flags.split(), "--out", "s.zarr"]) == 0
    result = scribe_dist.load("s.zarr")
    chosen = (adata.obs["kept"] & (adata.obs["cell_type"] != "type1")).to_numpy()
    np.testing.assert_array_equal(result.cells.excluded == "", chosen)
    assert list(result.genes.gene.values[result.genes.excluded == ""]) == [
        "gene1",
        "gene7",
        "gene9",
    ]
    printed = " ".join(capsys.readouterr().out.split())
    for fact in [
        "X in 2 files",
        f"(excluded: {np.sum(~chosen):,} not chosen)",
        "human: the file declares human",
        f"median {np.median(result.cells.library_size[chosen]):,.0f} counts",
        "GB of memory",
        "missing genes are zeros",
    ]:
        assert fact in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("fit absent.zarr", "does not exist"),
        ("fit a.zarr --organsim human", "Did you mean '--organism'"),
        ("survey a.zarr --min-counts many", "invalid int"),
        ("survey a.zarr --genes @absent.txt", "Cannot read absent.txt"),
        ("survey a.zarr --storage-options anon", "NAME=VALUE"),
        ("factorize a.zarr", "required: --n-programs"),
        ("factorize a.zarr --n-programs 4 --plot a.png", "shows a sweep"),
        ("simulate a.zarr --n-programs 4 --n-types 2", "another model"),
        ("simulate a.zarr --n-cells 0", "at least 1"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_the_models_options_reach_a_simulation_and_a_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = (
        "--zero-inflation --overdispersion bnb --overdispersion-prior neg --zero-inflation-prior "
        "horseshoe --mean-expression neg --capture-scaling-prior gaussian "
        "--parameterization canonical"
    )
    for command in [
        "simulate a.zarr --n-cells 600 --n-genes 400 --n-types 2 --n-datasets 2",
        "fit a.zarr --group-key cell_type --dataset-key dataset --out b.zarr",
    ]:
        assert main(f"{command} {flags}".split()) == 0
    result = scribe_dist.load("b.zarr")
    assert result.attrs["converged"]
    assert dict(result.genes.mu_dataset.sizes) == {"group": 2, "dataset": 2, "gene": 400}
    assert (
        "horseshoe gate, neg omega, neg dataset means, gaussian capture scaling, canonical"
        in " ".join(repr(result).split())
    )
