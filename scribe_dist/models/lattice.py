"""Local polynomial interpolation between evenly spaced nodes, which turns sums over cells into
sums over a few nodes. The nodes are multiples of `SPACING`, whatever the data."""

import math

import numpy as np

SPACING = 0.5
STENCIL = 8
REACH = SPACING * (STENCIL - 1) / 2
"""From the middle of a stencil to its last node."""
TO_POWERS = np.linalg.inv(np.vander(np.linspace(-REACH, REACH, STENCIL), increasing=True))
"""Takes a stencil's values to the coefficients of their polynomial, about the stencil's middle.
Its transpose takes the powers of a point, or their means, to the weights of the nodes."""


def nodes_covering(low: float, high: float) -> np.ndarray:
    """Nodes from `low` or below to `high` or above; a multiple of `STENCIL`, for few shapes."""
    last = math.ceil(high / SPACING)
    n_nodes = STENCIL * math.ceil((last - math.floor(low / SPACING) + 1) / STENCIL)
    return SPACING * np.arange(last - n_nodes + 1, last + 1)


def first_node(x_n: np.ndarray, nodes_j: np.ndarray, width: int, before: int) -> np.ndarray:
    """The start of the `width` nodes that have `before` of them at or below each x."""
    below_n = np.floor((x_n - nodes_j[0]) / SPACING).astype(np.int32)
    return (below_n + 1 - before).clip(0, len(nodes_j) - width)


def stencil(x_n: np.ndarray, nodes_j: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of the nodes nearest to each x, and their weights."""
    first_n = first_node(x_n, nodes_j, STENCIL, STENCIL // 2)
    return first_n, np.vander(x_n - nodes_j[first_n] - REACH, STENCIL, increasing=True) @ TO_POWERS
