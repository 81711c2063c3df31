"""Coordinate ascent for Poisson factorization as a textbook has it: dense, and in float64."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.special import digamma, gammaln, logsumexp, softmax


class Gamma(NamedTuple):
    shape: np.ndarray
    rate: np.ndarray

    @property
    def mean(self):
        return self.shape / self.rate

    @property
    def log(self):
        return digamma(self.shape) - np.log(self.rate)

    def minus_divergence(self, shape, rate, log_rate):
        """From a Gamma prior whose rate has that mean and that mean log."""
        prior = shape * log_rate - gammaln(shape) + (shape - 1) * self.log - rate * self.mean
        return np.sum(prior + stats.gamma.entropy(self.shape, scale=1 / self.rate))


class Factor(NamedTuple):
    q: Gamma
    prior_rate: np.ndarray

    def minus_divergence(self, prior):
        if not prior.varies:
            return self.q.minus_divergence(prior.shape, prior.rate, np.log(prior.rate))
        shape = 1 + self.q.shape.shape[1] * prior.shape
        rates = Gamma(shape, shape / self.prior_rate)
        of_rates = rates.minus_divergence(1, prior.rate, np.log(prior.rate))
        return self.q.minus_divergence(prior.shape, rates.mean, rates.log) + of_rates


def update(counts, usage, prior):
    """The factor and its rows' prior rates in turn, until neither moves."""
    rate = np.full((len(counts), 1), prior.rate)
    for _ in range(300 if prior.varies else 0):
        total = ((prior.shape + counts) / (usage + rate)).sum(axis=1, keepdims=True)
        rate = (1 + counts.shape[1] * prior.shape) / (prior.rate + total)
    return Factor(Gamma(prior.shape + counts, usage + rate), rate)


def allocation_ngk(counts_ng, theta, beta):
    return counts_ng[:, :, None] * softmax(theta.q.log[:, None] + beta.q.log, axis=2)


def elbo(counts_ng, reach_ng, theta, beta, theta_prior, beta_prior):
    """Less Σ count × log(exposure) - log(count!), which holds no parameter."""
    log_rate_ng = logsumexp(theta.q.log[:, None] + beta.q.log, axis=2)
    likelihood = np.sum(counts_ng * log_rate_ng - reach_ng * (theta.q.mean @ beta.q.mean.T))
    return likelihood + theta.minus_divergence(theta_prior) + beta.minus_divergence(beta_prior)


def best_scales(theta, beta, theta_prior, beta_prior):
    """For each program the c that makes (θ c, β / c) most probable, by search."""

    def loss(log_c, k):
        total = 0
        for factor, prior, sign in [(theta, theta_prior, 1), (beta, beta_prior, -1)]:
            q = Gamma(factor.q.shape[:, [k]], factor.q.rate[:, [k]] / np.exp(sign * log_c))
            total -= q.minus_divergence(prior.shape, factor.prior_rate, np.log(factor.prior_rate))
        return total

    programs = range(theta.q.shape.shape[1])
    return np.exp([optimize.minimize_scalar(loss, args=(k,)).x for k in programs])
