"""The anchored model as docs/model.md states it, in NumPyro on the dense matrix.

It shares no code with the package.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def dense_model(counts_ng, total_mrna, sigma=0.5, anchor_sigma=None):
    library_size_n, total_g = counts_ng.sum(axis=1), counts_ng.sum(axis=0)
    centre_n = jnp.log(total_mrna / library_size_n)
    eta_n = numpyro.sample("eta", dist.TruncatedNormal(centre_n, sigma, low=0))

    location_g = numpyro.sample("mu_location", dist.Normal(0, 10)) * np.ones(len(total_g))
    scale_g = numpyro.sample("mu_scale", dist.HalfNormal(5))
    if anchor_sigma:
        mean_capture = jnp.minimum(1, library_size_n / total_mrna).mean()
        anchor_g = (total_g + 0.5) / len(library_size_n) / mean_capture
        location_g = jnp.where(total_g >= 10, jnp.log(anchor_g), location_g)
        scale_g = jnp.where(total_g >= 10, anchor_sigma, scale_g)
    log_mu_g = numpyro.sample("log_mu", dist.Normal(location_g, scale_g))

    phi_location = numpyro.sample("phi_location", dist.Normal(0, 1))
    phi_scale = jax.nn.softplus(numpyro.sample("phi_scale", dist.Normal(0, 0.5)))
    log_phi_g = numpyro.sample(
        "log_phi", dist.Normal(phi_location, phi_scale).expand(total_g.shape)
    )

    r_g, logit_ng = jnp.exp(log_mu_g + log_phi_g), -eta_n[:, None] - log_phi_g
    numpyro.sample("counts", dist.NegativeBinomialLogits(r_g, logit_ng), obs=counts_ng)
