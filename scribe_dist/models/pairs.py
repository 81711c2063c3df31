"""A 2 x 2 matrix for each gene, with the genes on the last axis so that the algebra vectorizes."""

import jax.numpy as jnp
from jax import Array


def symmetric(first_g: Array, cross_g: Array, second_g: Array) -> Array:
    return jnp.array([[first_g, cross_g], [cross_g, second_g]])


def diagonal(vector_2g: Array) -> Array:
    return jnp.eye(2)[:, :, None] * vector_2g


def determinant(matrix_22g: Array) -> Array:
    return matrix_22g[0, 0] * matrix_22g[1, 1] - matrix_22g[0, 1] * matrix_22g[1, 0]


def inverse(matrix_22g: Array) -> Array:
    (a, b), (c, d) = matrix_22g
    return jnp.array([[d, -b], [-c, a]]) / determinant(matrix_22g)


def product(left_22g: Array, right_22g: Array) -> Array:
    return left_22g[:, :1] * right_22g[:1] + left_22g[:, 1:] * right_22g[1:]


def apply(matrix_22g: Array, vector_2g: Array) -> Array:
    return matrix_22g[:, 0] * vector_2g[0] + matrix_22g[:, 1] * vector_2g[1]
