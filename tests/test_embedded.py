"""The default cluster, inside a user's script or notebook."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat

from tests.helpers import HUMAN, assert_same_fit, fit

UNGUARDED_SCRIPT = """
import copy, gc, logging, os, signal, sys, threading, warnings
import dask, distributed, jax, numpy, psutil, scipy.linalg, threadpoolctl, zarr
from scribe_dist import fit_zarr

def listening():
    return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}

def settings():
    return {
        "jax": dict(jax.config.values),
        "dask": copy.deepcopy(dask.config.config),
        "zarr": copy.deepcopy(zarr.config.config),
        "numpy": numpy.geterr(),
        "threads": {pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "gc": (gc.get_threshold(), list(gc.callbacks)),
        "logging": [
            (log.level, [handler.level for handler in log.handlers])
            for log in map(logging.getLogger, ["", "distributed"])
        ],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "path": list(sys.path),
        "ports": listening(),
        "processes": psutil.Process().children(),
        "scratch": os.listdir(os.environ["TMPDIR"]),
    }

def watch():
    while not done.wait(0.05):
        seen.update(listening())

done, seen, before = threading.Event(), set(), settings()
threading.Thread(target=watch, daemon=True).start()
assert fit_zarr(sys.argv[1], progress=False).attrs["converged"]
done.set()
for name, value in settings().items():
    assert value == before[name], (name, before[name], value)
assert seen <= {"127.0.0.1"}, seen
"""


def test_an_unguarded_script_is_silent_and_left_as_it_was(tmp_path, store):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    (tmp_path / "scratch").mkdir()
    done = subprocess.run(
        [sys.executable, "script.py", store],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path / "scratch")},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["scratch", "script.py"]


def test_an_interrupted_command_leaves_nothing(tmp_path, store):
    command = [sys.executable, "-m", "scribe_dist", "fit", store, "--out", tmp_path / "fit.zarr"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("survey")
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_a_notebook_shows_a_bar_and_a_table(store):
    cell = nbformat.v4.new_code_cell(f"import scribe_dist\nscribe_dist.fit_zarr({str(store)!r})")
    notebook = nbformat.v4.new_notebook(cells=[cell])
    (cell,) = nbclient.execute(notebook, kernel_name="python3", timeout=300).cells
    assert any("elapsed" in output.get("text", "") for output in cell.outputs)
    assert "converged after" in cell.outputs[-1].data["text/html"]


def test_two_threads_each_get_their_own_cluster(store, fitted):
    with ThreadPoolExecutor() as pool:
        for result in pool.map(lambda _: fit(store, priors=HUMAN), range(2)):
            assert_same_fit(result, fitted, rtol=1e-9)
