"""Ten steps of mean-field SVI on the dense matrix; prints their seconds, compilation aside."""

import sys
import time

import anndata
import jax
import jax.numpy as jnp
import numpyro
from numpyro.infer import SVI, Trace_ELBO, init_to_median
from numpyro.infer.autoguide import AutoNormal

from tests.reference.dense_model import dense_model

counts = jnp.asarray(anndata.read_zarr(sys.argv[1]).X.toarray(), jnp.float32)
guide = AutoNormal(dense_model, init_loc_fn=init_to_median)
svi = SVI(dense_model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(), total_mrna=200_000)
step = jax.jit(svi.update)
state, _ = jax.block_until_ready(step(svi.init(jax.random.key(0), counts), counts))
began = time.perf_counter()
for _ in range(10):
    state, loss = jax.block_until_ready(step(state, counts))
assert jnp.isfinite(loss)
print(time.perf_counter() - began)
