"""A count u as its rungs 0 < k < u, over which the likelihood's ratios of gamma functions are sums.

Each summand is smooth in log k, and is interpolated between nodes that no data choose. The first
are the small counts themselves, so that a rare gene needs few.
"""

import math

import numpy as np
from scipy import sparse

from scribe_dist.models.lattice import SPACING, STENCIL

WHOLE_NODES, EXACT_RUNGS = 4, 4096
NODES = np.r_[1:WHOLE_NODES, WHOLE_NODES * np.exp(SPACING * np.arange(48))]


def n_nodes(largest_count: np.ndarray) -> np.ndarray:
    """How many of the nodes a gene needs."""
    top = np.maximum(largest_count - 1, 0)
    return np.where(top <= WHOLE_NODES, top, _first_node(top) + STENCIL)


def weights(count_e: np.ndarray) -> sparse.csr_array:
    """For each count, the sum of its rungs' weights on the nodes."""
    counts, column = np.unique(count_e, return_inverse=True)
    # Past the first few thousand, rungs within 0.1% of each other are taken together.
    largest = counts.max(initial=1)
    exact = min(largest, EXACT_RUNGS)
    coarse = np.geomspace(exact, largest, 1 + int(1000 * np.log(largest / exact)))
    edges = np.union1d(np.r_[1:exact, coarse.round()], counts)
    middle = (edges[:-1] + edges[1:] - 1) / 2
    nodes_es = _first_node(middle)[:, None] + np.arange(STENCIL)
    steps_ei = np.zeros((len(edges), len(NODES)))
    lagrange_es = _lagrange(np.log(middle), np.log(NODES[nodes_es]))
    np.put_along_axis(steps_ei[1:], nodes_es, lagrange_es * np.diff(edges)[:, None], axis=1)
    return sparse.csr_array(steps_ei.cumsum(axis=0)[np.searchsorted(edges, counts)])[column]


def on_nodes(histogram_gk: sparse.csr_array) -> np.ndarray:
    """Each gene's rungs, on a multiple of `STENCIL` nodes so that few shapes are compiled."""
    counts, column = np.unique(histogram_gk.indices, return_inverse=True)
    needed = STENCIL * math.ceil(n_nodes(counts.max(initial=2)) / STENCIL)
    shape = (histogram_gk.shape[0], len(counts))
    compact = sparse.csr_array((histogram_gk.data, column, histogram_gk.indptr), shape=shape)
    return (compact @ weights(counts).toarray()[:, :needed]).T


def _first_node(rung: np.ndarray) -> np.ndarray:
    return np.maximum(np.searchsorted(NODES, rung, "right") - STENCIL // 2, 0)


def _lagrange(x_e: np.ndarray, nodes_es: np.ndarray) -> np.ndarray:
    is_own = np.eye(STENCIL, dtype=bool)
    from_x = np.where(is_own, 1, (x_e[:, None] - nodes_es)[:, None])
    return (from_x / np.where(is_own, 1, nodes_es[:, :, None] - nodes_es[:, None])).prod(axis=2)
