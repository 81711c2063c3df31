import os

import anndata
import dask
import pytest
from hypothesis import settings

import scribe_dist
from scribe_dist.engine.jax_scope import jax_scope
from tests.helpers import HUMAN, ROOT, fit, read_real, write_store
from tests.programs import factorize

# Compiled code is cached beside the tests, not among the user's files.
os.environ["XDG_CACHE_HOME"] = str(ROOT / ".pytest_cache" / "compiled")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """A small simulated atlas. Tests must not change it."""
    path = tmp_path_factory.mktemp("simulated") / "atlas.zarr"
    return scribe_dist.simulate(path, 1_200, 400, capture=0.01, n_types=3, progress=False)


@pytest.fixture
def adata(store):
    return anndata.read_zarr(store)


@pytest.fixture(scope="session")
def fitted(store):
    return fit(store, priors=HUMAN)


@pytest.fixture(scope="session")
def pbmc():
    return read_real("pbmc_facs")


@pytest.fixture(scope="session")
def pbmc_store(pbmc, tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("real") / "pbmc_facs.zarr", pbmc)


@pytest.fixture(scope="session")
def pbmc_fit(pbmc_store):
    return fit(pbmc_store)


@pytest.fixture
def small_blocks():
    with dask.config.set({"scribe-dist.block-nonzeros": 150}):
        yield


@pytest.fixture
def float64():
    with jax_scope():
        yield


@pytest.fixture(scope="session")
def planted_store(tmp_path_factory):
    """Counts of four planted programs. Tests must not change it."""
    path = tmp_path_factory.mktemp("planted") / "atlas.zarr"
    return scribe_dist.simulate_programs(path, 900, 400, 4, progress=False)


@pytest.fixture
def planted(planted_store):
    return anndata.read_zarr(planted_store)


@pytest.fixture(scope="session")
def programs(planted_store):
    return factorize(planted_store, 4)
