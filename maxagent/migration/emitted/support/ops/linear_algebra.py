"""Linear algebra whose defaults or edge cases are not those of `jnp.linalg`."""

from typing import Any

import jax
import jax.numpy as jnp

from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.ops.elementwise import _cast, _with_gradient_of
from maxagent.migration.emitted.support.ops.reductions import _for_accumulating


def add_matmul(array: jax.Array, first: jax.Array, second: jax.Array, beta: Any = 1, alpha: Any = 1) -> jax.Array:
    """`beta * array + alpha * first @ second`. With a `beta` of zero, `array` may hold anything."""
    product = first @ second
    beta, alpha = _cast(beta, product.dtype), _cast(alpha, product.dtype)
    return beta * jnp.where(beta == 0, jnp.zeros_like(array), array) + alpha * product


def einsum_of_one(equation: str, operand: Any) -> jax.Array:
    """`jnp.einsum` of a single operand, whose narrow integers are widened before a sum as by `reduce_sum`."""
    (array,) = operand if isinstance(operand, list | tuple) else [operand]
    labels, arrow, kept = equation.replace(" ", "").replace("...", ".").partition("->")
    is_summed = not set(labels) <= set(kept) if arrow else len(set(labels)) < len(labels)
    return jnp.einsum(equation, _for_accumulating(array, None) if is_summed else array)


def tensordot(first: jax.Array, second: jax.Array, axes: Any = 2) -> jax.Array:
    """Like `jnp.tensordot`, except that a contracted axis of size one is broadcast."""
    if not isinstance(axes, list | tuple):
        axes = range(-int(axes), 0), range(int(axes))
    for left, right in zip(*axes, strict=True):
        if first.shape[left] == 1:
            second = second.sum(right, second.dtype, keepdims=True)
        elif second.shape[right] == 1:
            first = first.sum(left, first.dtype, keepdims=True)
    return jnp.tensordot(first, second, [list(side) for side in axes])


def kron(first: jax.Array, second: jax.Array) -> jax.Array:
    """The Kronecker product. It takes bools, and sums the gradients of 16-bit arrays in float32."""
    dtype = jnp.promote_types(first.dtype, second.dtype)
    wide = jnp.promote_types(dtype, jnp.float32 if jnp.issubdtype(dtype, jnp.inexact) else jnp.int8)
    return jnp.kron(first.astype(wide), second.astype(wide)).astype(dtype)


def cross(first: jax.Array, second: jax.Array, axis: int | None = None) -> jax.Array:
    """The cross product, by default along the first axis of size 3."""
    return jnp.cross(first, second, axis=first.shape.index(3) if axis is None else axis)


def det(matrix: jax.Array) -> jax.Array:
    """The determinant of `[..., n, n]`. Unlike `jnp.linalg.det`, it has a gradient when n is zero."""
    return jnp.linalg.det(matrix) if matrix.shape[-1] else jnp.ones(matrix.shape[:-2], matrix.dtype)


def solve(matrix: jax.Array, targets: jax.Array) -> jax.Array:
    """Solve `matrix @ x = targets`. Targets `[..., n]` for matrices `[..., n, n]` are a batch of vectors."""
    if targets.shape == matrix.shape[:-1]:
        return jnp.linalg.solve(matrix, targets[..., None])[..., 0]
    return jnp.linalg.solve(matrix, targets)


def svd(matrix: jax.Array, full_matrices: bool = True) -> Any:
    """The singular value decomposition. As in PyTorch, the vectors that `full_matrices` adds get no gradient."""
    reduced: Any = jnp.linalg.svd(matrix, full_matrices=False)
    if not full_matrices:
        return reduced
    full: Any = jnp.linalg.svd(jax.lax.stop_gradient(matrix))
    rank = reduced.S.shape[-1]
    return reduced._replace(U=full.U.at[..., :rank].set(reduced.U), Vh=full.Vh.at[..., :rank, :].set(reduced.Vh))


def fft_over(function: Any, array: jax.Array, axes: Any, sizes: Any = None, norm: str | None = None) -> jax.Array:
    """One of `jnp.fft`'s n-dimensional transforms, over one axis or several. A size of -1 is the axis's own."""
    axes = [axes] if isinstance(axes, int) else axes
    if sizes is not None and axes is not None:
        sizes = [sizes] if isinstance(sizes, int) else sizes
        sizes = [array.shape[axis] if size == -1 else size for axis, size in zip(axes, sizes, strict=True)]
    return function(array, sizes, axes, norm)


def logdet(matrix: jax.Array) -> jax.Array:
    """The logarithm of the determinant, computed without the determinant itself, which soon overflows."""
    phase, magnitude = jnp.linalg.slogdet(matrix)
    return magnitude + jnp.log(phase)


def matrix_exp(matrix: jax.Array) -> jax.Array:
    return jax.scipy.linalg.expm(_widened(matrix)).astype(matrix.dtype)


def pinv(matrix: jax.Array) -> jax.Array:
    """The pseudo-inverse with PyTorch's cut-off. JAX's drops singular values that are ten times as large."""
    return jnp.linalg.pinv(matrix, rtol=max(matrix.shape[-2:]) * jnp.finfo(matrix.dtype).eps)


def _from_lower_triangle(matrix: jax.Array) -> jax.Array:
    """The Hermitian matrix that the lower triangle stands for. Its gradient is spread over both triangles."""
    lower = jnp.tril(matrix, -1)
    diagonal = jnp.tril(jnp.triu(matrix)).real
    return _with_gradient_of(lower + diagonal + lower.mT.conj(), matrix)


def cholesky(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.cholesky(_from_lower_triangle(matrix))


def eigh(matrix: jax.Array) -> Any:
    return jnp.linalg.eigh(_from_lower_triangle(matrix))
