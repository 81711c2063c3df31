"""Every option of docs/model.md in NumPyro on the dense matrix.

It shares no code with the package.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp
from scipy import stats


def around(name, prior, start, shape=()):
    """Sampled as its distance from `start`, which takes the common scale out of the chain's way."""
    flat = dist.ImproperUniform(dist.constraints.real, (), shape)
    value = start + numpyro.sample(f"{name}_distance", flat)
    numpyro.factor(f"{name}_prior", prior.log_prob(value).sum())
    return value


def scales(name, family, shape, centre):
    """A row of local scales for each set of hyperparameters."""
    row = (*shape[:-1], 1)
    if family == "gaussian":
        return jax.nn.softplus(numpyro.sample(f"{name}_s", dist.Normal(centre, 0.5).expand(row)))
    tau = numpyro.sample(f"{name}_tau", dist.HalfCauchy(1).expand(row))
    local = numpyro.sample(f"{name}_lambda", dist.HalfCauchy(1).expand(shape))
    slab = numpyro.sample(f"{name}_slab", dist.InverseGamma(2, 8).expand(row))
    return tau * local * jnp.sqrt(slab / (slab + (tau * local) ** 2))


def log_density(name, family, value, centre):
    """Of a row of values for each set of hyperparameters. They are too well known for a chain to
    move with their local scales, so those are summed over, on a grid. It leaves out the
    narrowest 2%, a spike on which a chain would stick."""
    log_local, row = np.linspace(-3.5, 9, 51), (len(value), 1, 1)
    if family == "horseshoe":
        tau = numpyro.sample(f"{name}_tau", dist.HalfCauchy(1).expand(row))
        slab = numpyro.sample(f"{name}_slab", dist.InverseGamma(2, 8).expand(row))
        scale = tau * np.exp(log_local) * jnp.sqrt(slab / (slab + (tau * np.exp(log_local)) ** 2))
        weight = stats.halfcauchy.logpdf(np.exp(log_local)) + log_local
    elif family == "neg":
        scale = np.exp(log_local)
        weight = stats.lomax.logpdf(scale**2, 1) + 2 * log_local
    else:
        scale, weight = scales(name, family, value.shape, centre)[..., None], 0
    return logsumexp(dist.Normal(0, scale).log_prob(value[..., None]) + weight, axis=-1).sum()


def deviations(name, family, shape, centre, copies=()):
    unit = numpyro.sample(f"{name}_unit", dist.Normal().expand((*copies, *shape)))
    return scales(name, family, shape, centre) * unit


def near_zero(name, family, shape):
    location = numpyro.sample(f"{name}_m", dist.Normal(-5, 1).expand((shape[0], 1)))
    return numpyro.deterministic(name, location + deviations(name, family, shape, -2))


def log_rise(counts, r, stratum_n, more=0):
    """lnΓ(u + r + more) − lnΓ(r), taken once for each count of each stratum's gene, for speed."""
    keys = (stratum_n[:, None] * counts.shape[1] + np.arange(counts.shape[1])) * 2**20 + counts
    _, first, where = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    top, r = (counts + r + more).ravel()[first], r.ravel()[first]
    return (gammaln(top) - gammaln(r))[where].reshape(counts.shape)


def log_pmf(counts, mean, r, gate, omega, stratum_n):
    """Less lnΓ(u + 1)."""
    log_p = log_rise(counts, r, stratum_n)
    if omega is None:
        log_p += counts * jnp.log(mean / r) - (counts + r) * jnp.log1p(mean / r)
    else:
        kappa = 2 + (r + 1) / omega
        alpha = (kappa - 1) * mean / r
        log_p += (
            gammaln(counts + alpha) - gammaln(alpha) + log_rise(0 * counts, kappa, stratum_n, r)
        )
        log_p += gammaln(alpha + kappa) - gammaln(counts + alpha + r + kappa)
    if gate is None:
        return log_p
    return jnp.logaddexp(jnp.log1p(-gate) + log_p, jnp.where(counts == 0, jnp.log(gate), -1e30))


def dense_family(counts_ng, total_mrna, group_n, dataset_n, options):
    priors, library_size_n = options.get("priors", {}), counts_ng.sum(axis=1)
    group_n = group_n * ("group_key" in options)
    member_kn = np.eye(group_n.max() + 1)[:, group_n]
    shape, n_datasets = (len(member_kn), counts_ng.shape[1]), dataset_n.max() + 1

    log_total_d = np.full(n_datasets, np.log(total_mrna))
    if family := options.get("capture_scaling_prior"):
        log_total_d += deviations("total", family, (n_datasets,), -2)
        numpyro.deterministic("total_mrna", log_total_d)
    centre_n = log_total_d[dataset_n] - np.log(library_size_n)
    eta_n = around("eta", dist.Normal(centre_n, 0.5), centre_n, centre_n.shape)
    assert (np.log(total_mrna / library_size_n) > 1.5).all()  # so the bound at 0 has no mass
    numpyro.deterministic("capture", -eta_n)
    mean_eta_k1 = (member_kn @ eta_n / member_kn.sum(axis=1))[:, None]

    m = around("phi_mm", dist.Normal(0, 3), -mean_eta_k1.mean()) if "group_key" in options else 0
    m += np.log(total_mrna) - log_total_d.mean()
    m_k1 = around("phi_m", dist.Normal(m, 1), -mean_eta_k1, mean_eta_k1.shape)
    log_phi_kg = around("log_phi", dist.Uniform(-200, 200), -mean_eta_k1, shape)
    family = priors.get("odds_ratio", "gaussian")
    numpyro.factor("phi_prior", log_density("phi", family, log_phi_kg - m_k1, 0))
    numpyro.deterministic("phi", log_phi_kg)

    is_canonical = options.get("parameterization") == "canonical"
    location_k1 = around("mu_m", dist.Normal(0, 10), mean_eta_k1, mean_eta_k1.shape)
    spread = numpyro.sample("mu_s", dist.HalfNormal(5))
    prior = dist.Normal(location_k1, spread)
    if "group_key" in options:
        centre_g = around(
            "centre", dist.Normal(0, spread), -location_k1.mean() + mean_eta_k1.mean(), shape[1:]
        )
        log_tie = numpyro.sample("tie", dist.TruncatedNormal(np.log(0.5), 1, low=np.log(0.25)))
        prior = dist.StudentT(4, location_k1 + centre_g, jnp.exp(log_tie))
    start_kg = mean_eta_k1 + np.log(counts_ng.mean(axis=0))
    log_mu_kg = around("level", prior, start_kg + is_canonical * log_phi_kg, shape)
    log_mu_kg = numpyro.deterministic("mu", log_mu_kg - is_canonical * log_phi_kg)

    log_mu_ng = log_mu_kg[group_n]
    if "dataset_key" in options:
        family = priors.get("mean_expression", "gaussian")
        delta_kdg = deviations("delta", family, shape[1:], 0, (shape[0], n_datasets))
        log_mu_kdg = numpyro.deterministic("mu_dataset", log_mu_kg[:, None] + delta_kdg)
        log_mu_ng = log_mu_kdg[group_n, dataset_n]
    gate_ng = omega_ng = None
    if options.get("zero_inflation"):
        family = priors.get("zero_inflation", "gaussian")
        gate_ng = jax.nn.sigmoid(near_zero("gate", family, shape))[group_n]
    if options.get("overdispersion") == "bnb":
        family = priors.get("overdispersion", "horseshoe")
        omega_ng = jnp.exp(near_zero("omega", family, shape).clip(-14, 14))[group_n]
    mean_ng, r_ng = (
        jnp.exp(log_mu_ng - eta_n[:, None]),
        jnp.exp(log_mu_ng + log_phi_kg[group_n].clip(max=10)),
    )
    stratum_n = group_n * n_datasets + dataset_n * ("dataset_key" in options)
    numpyro.factor("counts", log_pmf(counts_ng, mean_ng, r_ng, gate_ng, omega_ng, stratum_n).sum())
