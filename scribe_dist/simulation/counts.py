"""Draw counts from the negative binomial, with or without a gate and a beta prior."""

import math

import numba
import numpy as np


@numba.njit(nogil=True, cache=True)
def draw_counts(
    rng: np.random.Generator,
    mu_sg: np.ndarray,
    shapes_3g: np.ndarray,
    stratum_n: np.ndarray,
    capture_n: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """CSR arrays. `shapes` are φ, the gate and ω. A zero mostly costs one uniform draw."""
    data = np.empty(len(stratum_n) * mu_sg.shape[1], np.float32)
    indices = np.empty(len(data), np.int32)
    indptr = np.zeros(len(stratum_n) + 1, np.int32)
    stored = 0
    for n, capture in enumerate(capture_n):
        for g, mu in enumerate(mu_sg[stratum_n[n]]):
            mean, left = capture * mu, rng.random()
            if left < 1 - mean:  # a lower bound on the chance of a zero
                continue
            r, gate, omega = mu * shapes_3g[0, g], shapes_3g[1, g], shapes_3g[2, g]
            if gate and rng.random() < gate:
                continue
            if (
                count := _beta_count(rng, left, mean, r, omega)
                if omega
                else _count(rng, left, mean, r)
            ):
                data[stored], indices[stored] = count, g
                stored += 1
        indptr[n + 1] = stored
    return data[:stored].copy(), indices[:stored].copy(), indptr


@numba.njit(inline="always")
def _count(rng: np.random.Generator, left: float, mean: float, r: float) -> int:
    """By inverting the distribution at `left`, unless that would take long."""
    if mean > 30:
        return rng.poisson(rng.gamma(r, mean / r))
    p, count = mean / (mean + r), 0
    mass = math.exp(r * math.log1p(-p))
    while left > mass > 0:
        left -= mass
        mass *= p * (r + count) / (count + 1)
        count += 1
    return count


@numba.njit(inline="always")
def _beta_count(rng: np.random.Generator, left: float, mean: float, r: float, omega: float) -> int:
    kappa = 2 + (r + 1) / omega
    alpha = (kappa - 1) * mean / r
    if mean >= 1:  # then `left` has ruled nothing out
        return rng.poisson(rng.gamma(r, 1.0) * rng.gamma(alpha, 1.0) / rng.gamma(kappa, 1.0))
    log_rise = math.lgamma(r + kappa) - math.lgamma(kappa)
    mass = math.exp(log_rise + math.lgamma(alpha + kappa) - math.lgamma(alpha + r + kappa))
    count = 0
    while left > mass > 1e-12:
        left -= mass
        mass *= (r + count) * (alpha + count) / ((count + 1) * (alpha + r + kappa + count))
        count += 1
    return count
