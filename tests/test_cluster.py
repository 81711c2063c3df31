"""Real Dask processes, started by the recipe in cluster/."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import dask
import numpy as np
import psutil
import pytest
from distributed import Client

from scribe_dist import InputError
from scribe_dist.engine import scan
from scribe_dist.engine.job import Job
from scribe_dist.engine.rounds import Rounds
from tests.helpers import (
    HUMAN,
    ROOT,
    assert_same_fit,
    distance_in_sd,
    fit,
    named,
    with_our_programs,
    write_h5ad,
    write_mtx,
    write_store,
    write_zip,
)
from tests.programs import factorize, paired

BLOCKS = {"scribe-dist.block-nonzeros": 20_000}


def use_kernels(kernels):
    dask.config.set({"scribe-dist.kernels": kernels})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Three worker processes with two devices each."""
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as stack:

        def start(role, *options, **variables):
            command = [ROOT / "cluster" / "start.sh", role, folder / "scheduler.json", *options]
            process = subprocess.Popen(command, env=with_our_programs(**variables))
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)
            return process

        processes = [start("scheduler")]
        for _ in range(3):
            options = "--nthreads", "2", "--local-directory", folder / "scratch"
            devices = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
            processes += [start("worker", *options, **devices)]
        client = Client(scheduler_file=folder / "scheduler.json", set_as_default=False)
        stack.enter_context(client).wait_for_workers(3, timeout=120)
        yield client, processes, folder / "scratch"


@pytest.fixture
def client(cluster):
    client, _, scratch = cluster
    yield client
    board = client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.plugins["scribe-dist"].owners
    )
    assert not board
    assert not list(scratch.rglob("scribe-dist-*"))


@pytest.mark.parametrize("sampled", [False, True])
def test_three_workers_with_two_devices_agree_with_one(client, store, monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(scan, "LEAST_SAMPLED_NONZEROS", 0)
        monkeypatch.setattr(scan, "LEAST_SAMPLE_CELLS", 0)
    with dask.config.set(BLOCKS):
        alone, together = fit(store, priors=HUMAN), fit(store, priors=HUMAN, client=client)
    assert_same_fit(alone, together, rtol=1e-4)
    assert (together.history.n_cells[0] < 1200) == sampled
    assert set(alone.history.n_workers.values) == {1}
    assert together.history.n_workers[-1] == 3
    assert set(client.run(lambda: sys.modules["jax"].local_device_count()).values()) == {2}


def test_groups_datasets_and_extras_agree_on_any_cluster(client, adata):
    adata.obs["half"] = np.arange(adata.n_obs) % 2
    options = {
        "group_key": "cell_type",
        "dataset_key": "half",
        "zero_inflation": True,
        "overdispersion": "bnb",
    }
    with dask.config.set({"scribe-dist.block-nonzeros": 60_000}):
        alone, together = fit(adata, **options), fit(adata, **options, client=client)
    assert together.history.n_workers[-1] > 1
    assert_same_fit(alone, together, rtol=1e-4)


def test_the_accelerators_kernels_agree_over_two_devices(client, store, fitted):
    client.run(use_kernels, "xla")
    try:
        result = fit(store, priors=HUMAN, client=client)
    finally:
        client.run(use_kernels, "numba")
    np.testing.assert_allclose(result.genes.mu, fitted.genes.mu, rtol=1e-4)
    np.testing.assert_allclose(result.cells.capture, fitted.cells.capture, rtol=1e-4)
    assert distance_in_sd(result.genes, fitted.genes, "phi").max() < 0.01


def test_one_seed_gives_the_same_programs_on_three_workers_even_as_tasks_move(
    client, planted_store, monkeypatch
):
    workers, submit = cycle(client.nthreads()), Job._submit
    with dask.config.set(BLOCKS):
        alone = factorize(planted_store, 4, restarts=2)
        monkeypatch.setattr(Job, "_submit", lambda *call: submit(*call[:4], next(workers)))
        together = factorize(planted_store, 4, restarts=2, client=client)
    assert together.history.n_workers[-1] == 3
    np.testing.assert_allclose(together.sweep.score, alone.sweep.score, rtol=1e-6)
    np.testing.assert_allclose(together.genes.rate, alone.genes.rate, rtol=1e-4)
    np.testing.assert_allclose(together.cells.proportion, alone.cells.proportion, atol=1e-5)


def test_the_accelerators_kernels_find_the_same_programs(client, planted_store, programs):
    client.run(use_kernels, "xla")
    try:
        found = factorize(planted_store, 4, client=client)
    finally:
        client.run(use_kernels, "numba")
    assert paired(found.genes.rate.values, programs.genes.rate.values)[1].min() > 0.9999


def test_two_fits_share_a_cluster(client, store, adata):
    fewer = adata[:500].copy()
    with ThreadPoolExecutor() as pool, dask.config.set(BLOCKS):
        first = pool.submit(fit, store, priors=HUMAN, client=client)
        second = pool.submit(fit, fewer, client=client.scheduler.address)
        assert_same_fit(first.result(), fit(store, priors=HUMAN), rtol=1e-4)
        assert_same_fit(second.result(), fit(fewer), rtol=1e-4)


def test_the_current_client_is_used_and_left_open(client, store):
    with client.as_current(), dask.config.set(BLOCKS):
        assert fit(store).history.n_workers.max() > 1
    assert client.submit(abs, -1).result() == 1


def test_bad_counts_on_a_worker_are_named_to_the_client(client):
    with pytest.raises(InputError, match=r"cell 'c1'.*is negative"):
        fit(named(np.array([[1, 2], [-3, 4]])), client=client)


def test_a_worker_that_cannot_see_the_store_says_so(client, tmp_path, monkeypatch):
    path, distribute = write_store(tmp_path / "a.zarr", named(np.eye(3))), Job.distribute

    def after_the_client_has_opened_it(job, parts):
        path.rename(tmp_path / "elsewhere.zarr")
        return distribute(job, parts)

    monkeypatch.setattr(Job, "distribute", after_the_client_has_opened_it)
    with pytest.raises(InputError, match=r"On the worker tcp://127.*a.zarr.*from every worker"):
        fit(path, client=client)


def test_files_of_several_formats_and_panels_give_one_answer_on_any_cluster(
    client, adata, tmp_path
):
    by_gene = adata[:400].copy()
    by_gene.X = by_gene.X.tocsc()
    sources = [
        write_h5ad(tmp_path / "a.h5ad", by_gene, compression="gzip"),
        write_zip(tmp_path / "b.zip", adata[400:700, 40:].copy()),
        write_mtx(tmp_path / "c", adata[700:1000]),
        adata[1000:, ::-1],
    ]
    with dask.config.set(BLOCKS):
        assert_same_fit(
            fit(sources, priors=HUMAN), fit(sources, priors=HUMAN, client=client), rtol=1e-4
        )


def test_the_scheduler_runs_no_model_code(client, adata):
    fit(adata, client=client)
    loaded = client.run_on_scheduler(lambda: list(sys.modules))
    assert not {"jax", "numba", "anndata", "zarr"} & set(loaded)


def test_the_programs_outlive_a_worker_that_is_killed(client, planted_store, programs, monkeypatch):
    pids, one_round, done = client.run(os.getpid), Rounds._round, []

    def with_a_death(*call, **settings):
        done.append(one_round(*call, **settings))
        if len(done) == 3:
            os.kill(next(iter(pids.values())), signal.SIGKILL)
        return done[-1]

    monkeypatch.setattr(Rounds, "_round", with_a_death)
    with dask.config.set(BLOCKS):
        found = factorize(planted_store, 4, client=client)
    assert found.attrs["converged"]
    # Its successor may join before the next round ends, so the count of workers shows nothing.
    assert done[2].n_workers == 3
    assert len(done) > 3
    assert next(iter(pids)) not in client.nthreads()
    assert paired(found.genes.rate.values, programs.genes.rate.values)[1].min() > 0.999
    assert (
        paired(found.cells.proportion.values.T, programs.cells.proportion.values.T)[1].min() > 0.999
    )
    client.wait_for_workers(3, timeout=120)  # its successor clears its scratch folder


def test_the_recipe_listens_on_loopback_only(cluster):
    parents = [psutil.Process(process.pid) for process in cluster[1]]
    addresses = {
        connection.laddr.ip
        for parent in parents
        for process in [parent, *parent.children(recursive=True)]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses == {"127.0.0.1"}
