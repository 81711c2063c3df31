import re
import subprocess
import sys

import pytest

import scribe_dist
from scribe_dist.cli import main
from tests.helpers import assert_same_fit, fit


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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("fit absent.zarr", "does not exist"),
        ("fit a.zarr --organsim human", "Did you mean '--organism'"),
        ("survey a.zarr --min-counts many", "invalid int"),
        ("simulate a.zarr --n-cells 0", "at least 1"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
