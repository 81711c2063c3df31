"""Sample each of the model's options with NUTS, and save what test_nuts.py compares with.

uv run --group reference python -m tests.reference.run_family [RUN ...]
"""

import json
import sys

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS, init_to_uniform

from tests.helpers import read_real
from tests.reference.case import FAMILY, FAMILY_SAVED, choose_for_family
from tests.reference.dense_family import dense_family

CHAINS, WARMUP, DRAWS = 2, 400, 1000
LONGER = {"neg phi": 3, "all at once": 3}
REPORTED = "mu", "phi", "gate", "omega", "mu_dataset", "total_mrna", "capture"


def sample(longer, *inputs):
    kernel = NUTS(
        lambda: dense_family(*inputs), init_strategy=init_to_uniform(radius=0.2), max_tree_depth=6
    )
    chains = MCMC(
        kernel,
        num_warmup=WARMUP * longer,
        num_samples=DRAWS * longer,
        num_chains=CHAINS,
        chain_method="sequential",
        progress_bar=False,
    )
    chains.run(jax.random.key(0))
    draws = {name: each for name, each in chains.get_samples(True).items() if name in REPORTED}
    return {
        "divergences": int(chains.get_extra_fields()["diverging"].sum()),
        "largest_r_hat": round(
            max(float(each["r_hat"].max()) for each in summary(draws).values()), 3
        ),
        "quantiles": {
            name: np.quantile(each, [0.025, 0.5, 0.975], (0, 1)).reshape(3, -1).round(3).tolist()
            for name, each in draws.items()
        },
    }


if __name__ == "__main__":
    numpyro.enable_x64()
    case, total_mrna = choose_for_family(read_real("pbmc_facs"))
    labels = [np.unique(case.obs[key], return_inverse=True)[1] for key in ("lineage", "half")]
    runs = json.loads(FAMILY_SAVED.read_text()) | {"numpyro": numpyro.__version__}
    for name in sys.argv[1:] or FAMILY:
        runs[name] = sample(
            LONGER.get(name, 1), case.X.toarray().astype(float), total_mrna, *labels, FAMILY[name]
        )
        print(name, runs[name]["divergences"], runs[name]["largest_r_hat"], flush=True)
        FAMILY_SAVED.write_text(json.dumps(runs) + "\n")
