"""Sample the dense model with NUTS, and save the quantiles that test_nuts.py compares with.

uv run --group reference python -m tests.reference.run_nuts
"""

import json

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS, init_to_median

from tests.helpers import read_real
from tests.reference.case import ANCHOR_SIGMAS, SAVED, choose
from tests.reference.dense_model import dense_model

CHAINS, WARMUP, DRAWS = 2, 400, 1000


def sample(counts_ng, total_mrna, anchor_sigma):
    kernel = NUTS(dense_model, init_strategy=init_to_median, max_tree_depth=8)
    chains = MCMC(
        kernel, num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS, chain_method="sequential"
    )
    chains.run(jax.random.key(0), counts_ng, total_mrna, anchor_sigma=anchor_sigma)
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
