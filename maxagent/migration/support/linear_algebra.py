"""Linear algebra whose defaults or edge cases are not those of `jnp.linalg`."""

from typing import Any

import jax
import jax.numpy as jnp

from maxagent.migration.support.elementwise import _cast
from maxagent.migration.support.reductions import _for_accumulating
from maxagent.migration.support.widening import _widened


def add_matmul(array: jax.Array, first: jax.Array, second: jax.Array, beta: Any = 1, alpha: Any = 1) -> jax.Array:
    """With a `beta` of zero, `array` is not read, so it may hold anything."""
    product = first @ second
    beta, alpha = _cast(beta, product.dtype), _cast(alpha, product.dtype)
    return beta * jnp.where(beta == 0, jnp.zeros_like(array), array) + alpha * product


def einsum_of_one(equation: str, operand: Any) -> jax.Array:
    """With a single operand, what is summed is widened as by `reduce_sum`."""
    (array,) = operand if isinstance(operand, list | tuple) else [operand]
    labels, arrow, kept = equation.replace(" ", "").replace("...", ".").partition("->")
    is_summed = not set(labels) <= set(kept) if arrow else len(set(labels)) < len(labels)
    return jnp.einsum(equation, _for_accumulating(array, None) if is_summed else array)


def cross(first: jax.Array, second: jax.Array, axis: int | None = None) -> jax.Array:
    """By default along the first axis of size 3."""
    return jnp.cross(first, second, axis=first.shape.index(3) if axis is None else axis)


def logdet(matrix: jax.Array) -> jax.Array:
    """Through logarithms, since the determinant itself soon overflows."""
    phase, magnitude = jnp.linalg.slogdet(matrix)
    return magnitude + jnp.log(phase)


def matrix_exp(matrix: jax.Array) -> jax.Array:
    return jax.scipy.linalg.expm(_widened(matrix)).astype(matrix.dtype)


def pinv(matrix: jax.Array) -> jax.Array:
    """JAX's default drops singular values that are ten times as large."""
    return jnp.linalg.pinv(matrix, rtol=max(matrix.shape[-2:]) * jnp.finfo(matrix.dtype).eps)


def _from_lower_triangle(matrix: jax.Array) -> jax.Array:
    """The Hermitian matrix that the lower triangle stands for. Its gradient is spread over both triangles."""
    lower = jnp.tril(matrix, -1)
    diagonal = jnp.tril(jnp.triu(matrix)).real
    return jax.lax.stop_gradient(lower + diagonal + lower.mT.conj()) + (matrix - jax.lax.stop_gradient(matrix))


def cholesky(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.cholesky(_from_lower_triangle(matrix))


def eigh(matrix: jax.Array) -> Any:
    return jnp.linalg.eigh(_from_lower_triangle(matrix))
