"""A model's inputs made straight from a matrix, with no cluster."""

import numpy as np
from scipy import sparse

from scribe_dist.anchors.statistics import summarize
from scribe_dist.atlas.checks import Rows
from scribe_dist.atlas.intake import to_block
from scribe_dist.engine.devices import DeviceCells


def block_of(counts):
    counts = sparse.csr_array(counts)
    return to_block(Rows(0, counts.indptr, counts.indices, counts.data), np.arange(counts.shape[1]))


def statistics_of(counts):
    return summarize([block_of(counts)], counts.shape[1])


def cells_of(counts, index_n=None):
    zero_n = np.zeros(counts.shape[0], np.int32)
    index_n = np.arange(len(zero_n)) if index_n is None else index_n
    given = {
        "index": index_n,
        "size": np.ravel(counts.sum(axis=1)),
        "panel": zero_n,
        "stratum": zero_n,
        "exposure": np.float32(zero_n + 1),
    }
    return DeviceCells([block_of(counts)], counts.shape[1], given)
