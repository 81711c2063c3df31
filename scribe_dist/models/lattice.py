"""Local polynomial interpolation between evenly spaced nodes, which turns sums over cells into
sums over a few nodes. The nodes are multiples of `SPACING`, whatever the data."""

import math
from typing import Any

import numpy as np

SPACING = 0.5
STENCIL = 8


def nodes_covering(low: float, high: float) -> np.ndarray:
    """Nodes from `low` or below to `high` or above; a multiple of `STENCIL`, for few shapes."""
    last = math.ceil(high / SPACING)
    n_nodes = STENCIL * math.ceil((last - math.floor(low / SPACING) + 1) / STENCIL)
    return SPACING * np.arange(last - n_nodes + 1, last + 1)


def stencil(x: Any, nodes_j: Any) -> tuple[Any, list[Any]]:
    """The first of the nodes nearest to each x, and their Lagrange weights; numpy or JAX."""
    position = (x - nodes_j[0]) / SPACING
    first = (position.astype(np.int32) - (STENCIL // 2 - 1)).clip(0, len(nodes_j) - STENCIL)
    distances = [position - first - node for node in range(STENCIL)]
    before, after = [1.0], [1.0]
    for near, far in zip(distances[:-1], distances[:0:-1], strict=True):
        before.append(before[-1] * near)
        after.append(after[-1] * far)
    return first, [
        before[node] * after[-1 - node] / math.prod(node - i for i in range(STENCIL) if i != node)
        for node in range(STENCIL)
    ]
