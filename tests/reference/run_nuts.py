"""Sample the dense model with NUTS, and save the quantiles that test_nuts.py compares with.

uv run --group reference python -m tests.reference.run_nuts
"""

import json
from functools import partial

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.util import potential_energy, unconstrain_fn

from tests.helpers import read_real
from tests.reference.case import ANCHOR_SIGMAS, SAVED, choose
from tests.reference.dense_model import dense_model

CHAINS, WARMUP, DRAWS = 4, 300, 2000


def mean_curvature(model, draws):
    """As a mass matrix: under a diagonal one, the chains crawl along the common scale."""

    @jax.jit
    def hessian(draw):
        point, unravel = ravel_pytree(unconstrain_fn(model, (), {}, draw))
        return jax.hessian(lambda x: potential_energy(model, (), {}, unravel(x)))(point)

    each = [{name: values[i] for name, values in draws.items()} for i in range(len(draws["eta"]))]
    return np.mean([hessian(draw) for draw in each], axis=0)


def sample(counts_ng, total_mrna, anchor_sigma):
    model = partial(dense_model, counts_ng, total_mrna, anchor_sigma=anchor_sigma)
    pilot = MCMC(NUTS(model, init_strategy=init_to_median), num_warmup=150, num_samples=50)
    pilot.run(jax.random.key(0))
    kernel = NUTS(
        model,
        inverse_mass_matrix=np.linalg.inv(mean_curvature(model, pilot.get_samples())),
        dense_mass=True,
        adapt_mass_matrix=False,
        target_accept_prob=0.9,
        init_strategy=init_to_median,
    )
    chains = MCMC(
        kernel, num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS, chain_method="sequential"
    )
    chains.run(jax.random.key(1))
    draws = chains.get_samples(group_by_chain=True)
    logs = {"mu": draws["log_mu"], "phi": draws["log_phi"], "capture": -draws["eta"]}
    diagnostics = summary(logs).values()
    return {
        "divergences": int(chains.get_extra_fields()["diverging"].sum()),
        "largest_r_hat": round(float(max(each["r_hat"].max() for each in diagnostics)), 3),
        "least_effective_draws": int(min(each["n_eff"].min() for each in diagnostics)),
        **{
            name: {
                "log_quantiles": np.quantile(log, [0.025, 0.5, 0.975], (0, 1)).round(4).tolist(),
                "log_sd": np.std(np.asarray(log), (0, 1)).round(4).tolist(),
            }
            for name, log in logs.items()
        },
    }


if __name__ == "__main__":
    numpyro.enable_x64()
    case, total_mrna = choose(read_real("pbmc_facs"))
    runs = {
        name: sample(case.X.toarray(), total_mrna, sigma) for name, sigma in ANCHOR_SIGMAS.items()
    }
    SAVED.write_text(json.dumps({"numpyro": numpyro.__version__, **runs}) + "\n")
