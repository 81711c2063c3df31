"""The reported variables: each parameter's median and central 95% interval."""

import numpy as np
from scipy.special import expit

from scribe_dist.models.contract import Arrays
from scribe_dist.models.nb.genes import Optimum
from scribe_dist.models.quantiles import widened


def gene_variables(optimum: Optimum, log_phi_3g: np.ndarray) -> Arrays:
    """`log_phi` lacks the uncertainty of what the genes share, which is added here."""
    (mu_variance_g, cross_g), (_, phi_variance_g) = np.asarray(optimum.marginal_covariance_22g)
    log_mu_g = np.asarray(optimum.q.mean_2g[0])
    log_mu_3g = widened(np.tile(log_mu_g, (3, 1)), mu_variance_g)
    log_phi_3g = widened(log_phi_3g, phi_variance_g - optimum.q.covariance_22g[1, 1])
    # log r is a line in log φ, plus the part of log μ that log φ does not explain.
    slope_g = cross_g / phi_variance_g
    line_3g = log_mu_g + log_phi_3g[1] + np.abs(1 + slope_g) * (log_phi_3g - log_phi_3g[1])
    log_r_3g = widened(line_3g, np.maximum(mu_variance_g - slope_g * cross_g, 0))
    return {
        **_with_interval("mu", np.exp(log_mu_3g)),
        **_with_interval("phi", np.exp(log_phi_3g)),
        **_with_interval("r", np.exp(log_r_3g)),
        **_with_interval("p", expit(-log_phi_3g[::-1])),
    }


def cell_variables(log_capture_n3: np.ndarray, shift: float, shift_variance: float) -> Arrays:
    """In float32, since they are the one thing that grows with the cells."""
    eta_3n = -np.ascontiguousarray(log_capture_n3.T[::-1], np.float32)
    is_free_n = (eta_3n[0] < eta_3n[2]).astype(np.float32)
    eta_3n = widened(eta_3n + is_free_n * shift, is_free_n * shift_variance).clip(0)
    return {
        **_with_interval("capture", np.exp(-eta_3n[::-1])),
        **_with_interval("eta", eta_3n),
        **_with_interval("capture_odds", np.expm1(eta_3n)),
    }


def _with_interval(name: str, quantiles_3: np.ndarray) -> Arrays:
    return {name: quantiles_3[1], f"{name}_lower": quantiles_3[0], f"{name}_upper": quantiles_3[2]}
