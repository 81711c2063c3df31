"""Judging programs, with none of the package's own code."""

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

import scribe_dist


def factorize(source, n_programs, **options):
    return scribe_dist.factorize(source, n_programs, **{"progress": False, **options})


def paired(ours_kx, theirs_kx):
    """Each of our rows' partner among theirs, and their correlation."""
    size = len(ours_kx)
    correlation_kk = np.corrcoef(ours_kx, theirs_kx)[:size, size:]
    rows, partner_k = linear_sum_assignment(correlation_kk, maximize=True)
    return partner_k, correlation_kk[rows, partner_k]


def split(counts, seed=0):
    """Training and held-out UMIs."""
    counts = sparse.csr_array(counts)
    training = counts.copy()
    training.data = np.random.default_rng(seed).binomial(counts.data.astype(int), 0.8)
    held_out = (counts - training).tocoo()
    training.eliminate_zeros()
    return training, held_out


def held_out_score(training, held_out, theta_nk, beta_kg):
    baseline_g = training.sum(axis=0) + 0.5
    baseline = (baseline_g / baseline_g.sum())[held_out.col]
    theta_nk = theta_nk / (theta_nk @ beta_kg.sum(axis=1))[:, None]
    rate = np.einsum("ik,ik->i", theta_nk[held_out.row], beta_kg.T[held_out.col])
    return float(np.average(np.log(0.999 * rate / baseline + 0.001), weights=held_out.data))


def variance_explained(values_nk, label_n):
    """The share of the columns' summed variance that lies between the labels."""
    means_nk = np.empty_like(values_nk)
    for label in np.unique(label_n):
        means_nk[label_n == label] = values_nk[label_n == label].mean(axis=0)
    return float(means_nk.var(axis=0).sum() / values_nk.var(axis=0).sum())
