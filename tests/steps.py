"""A model's inputs made straight from a matrix, with no cluster."""

import numpy as np
from scipy import sparse

from scribe_dist.anchors.statistics import summarize
from scribe_dist.atlas.checks import Rows
from scribe_dist.atlas.intake import to_block
from scribe_dist.engine.board import Board, unpacked
from scribe_dist.engine.devices import DeviceCells
from scribe_dist.engine.rounds import to_wire


def block_of(counts):
    counts = sparse.csr_array(counts)
    return to_block(Rows(0, counts.indptr, counts.indices, counts.data), np.arange(counts.shape[1]))


def statistics_of(counts, n_strata=1):
    """Cells take the strata in turn."""
    strata = tuple(statistics_of(counts[s::n_strata]) for s in range(n_strata) if n_strata > 1)
    return summarize([block_of(counts)], counts.shape[1])._replace(strata=strata)


def added(*summaries):
    """As the scheduler adds them."""
    board = Board()
    board.open("job", "owner")
    board.publish("job", 0, b"", b"")
    for part, summary in enumerate(summaries):
        board.add("job", 0, part, to_wire(summary))
    return {name: unpacked(each) for name, each in board.collect("job", 0)[1].items()}


def cells_of(counts, index_n=None, n_strata=1):
    zero_n = np.zeros(counts.shape[0], np.int32)
    index_n = np.arange(len(zero_n)) if index_n is None else index_n
    given = {
        "index": index_n,
        "size": np.ravel(counts.sum(axis=1)),
        "panel": zero_n,
        "stratum": np.int32(index_n % n_strata),
        "exposure": np.float32(zero_n + 1),
    }
    return DeviceCells([block_of(counts)], counts.shape[1], given)
