"""Elementwise functions whose dtype, or whose value or gradient at a zero or a tie, is not that of `jnp`'s."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.dtypes.wide import float64
from maxagent.migration.emitted.support.dtypes.widening import _at_width_of, _widened


def _dtype_category(dtype: Any) -> int:
    """The rank of a dtype's kind among bool, integer, floating and complex."""
    categories = (jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(place for place, category in enumerate(categories) if jnp.issubdtype(dtype, category))


def _promoted_dtype(*operands: Any) -> Any:
    """The dtype in which PyTorch combines these operands.

    Arrays with axes decide. 0-d arrays, and after them numbers, count only if they are of a higher category.
    """
    with_axes: list[Any] = []
    without_axes: list[Any] = []
    numbers: list[Any] = []
    for operand in operands:
        if np.isscalar(operand) or getattr(operand, "weak_type", False):
            default = (bool, int, jnp.float32, jnp.complex64)[_dtype_category(jnp.result_type(operand))]
            (with_axes if np.ndim(operand) else numbers).append(jax.dtypes.canonicalize_dtype(default))
        else:
            (with_axes if operand.ndim else without_axes).append(operand.dtype)
    dtype, *others = (functools.reduce(jnp.promote_types, tier) for tier in (with_axes, without_axes, numbers) if tier)
    for other in others:
        if _dtype_category(other) > _dtype_category(dtype):
            dtype = jnp.promote_types(dtype, other)
        elif dtype == jnp.int32 and other == jnp.int64:  # In PyTorch both were int64.
            dtype = other
    return dtype


def promoted(*operands: Any) -> list[jax.Array]:
    """The operands as arrays of the one dtype in which PyTorch combines them."""
    dtype = _promoted_dtype(*operands)
    return [_cast(operand, dtype) for operand in operands]


def _cast(value: Any, dtype: Any) -> jax.Array:
    """`value` as an array of `dtype`. A number that does not fit wraps around, where JAX would raise."""
    return jnp.asarray(np.asarray(value).astype(dtype) if np.isscalar(value) else value, dtype)


def _are_numeric(*operands: Any) -> bool:
    """Whether all are numbers or arrays, and one is an array. Code that never ran may combine lists or text."""
    has_array = any(isinstance(operand, jax.Array) for operand in operands)
    return has_array and all(isinstance(operand, jax.Array | np.number | int | float | complex) for operand in operands)


def _values_of(*operands: Any) -> list[Any]:
    """The operands, with each variable replaced by its array."""
    return [operand[...] if isinstance(operand, nnx.Variable) else operand for operand in operands]


def _promoted_if_arrays(left: Any, right: Any) -> list[Any]:
    operands = _values_of(left, right)
    return promoted(*operands) if _are_numeric(*operands) else operands


def add(left: Any, right: Any) -> Any:
    """`left + right`, in which a 0-d array leaves the dtype to an array with axes."""
    return operator.add(*_promoted_if_arrays(left, right))


def subtract(left: Any, right: Any) -> Any:
    """`left - right`, in which a 0-d array leaves the dtype to an array with axes."""
    return operator.sub(*_promoted_if_arrays(left, right))


def multiply(left: Any, right: Any) -> Any:
    """`left * right`, in which a 0-d array leaves the dtype to an array with axes."""
    return operator.mul(*_promoted_if_arrays(left, right))


def bitwise_and(left: Any, right: Any) -> Any:
    """`left & right`, with PyTorch's type promotion."""
    return operator.and_(*_promoted_if_arrays(left, right))


def bitwise_or(left: Any, right: Any) -> Any:
    """`left | right`, with PyTorch's type promotion."""
    return operator.or_(*_promoted_if_arrays(left, right))


def bitwise_xor(left: Any, right: Any) -> Any:
    """`left ^ right`, with PyTorch's type promotion."""
    return operator.xor(*_promoted_if_arrays(left, right))


def in_own_dtype(function: Callable[..., jax.Array], array: jax.Array, *others: Any) -> jax.Array:
    """What the in-place form of `function` leaves in `array`."""
    return function(*promoted(array, *others)).astype(array.dtype)


def _inexact(array: jax.Array) -> jax.Array:
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(jnp.float32)


def _with_gradient_of(value: jax.Array, source: jax.Array) -> jax.Array:
    """`value`, which changes as `source` does."""
    function = jax.custom_jvp(lambda value, source: value)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[1]))
    return function(value, source)


def absolute(array: jax.Array) -> jax.Array:
    """The absolute value. Its gradient at zero is zero, where that of `jnp.abs` is one."""
    return jnp.where(array == 0, 0, jnp.abs(array))


def sign(array: jax.Array) -> jax.Array:
    """The sign of each element. That of NaN is zero, and that of a complex number has a gradient."""
    if jnp.iscomplexobj(array):
        return jnp.where(array == 0, 0, array / jnp.abs(jnp.where(array == 0, 1, array)))
    return (jnp.int8(array > 0) - jnp.int8(array < 0)).astype(array.dtype)


def copysign(array: Any, other: Any) -> jax.Array:
    array, other = map(_inexact, promoted(array, other))
    return jnp.where(jnp.signbit(other), -absolute(array), absolute(array))


def fraction(array: jax.Array) -> jax.Array:
    return array - jnp.trunc(array)


def rsqrt(array: jax.Array) -> jax.Array:
    """The reciprocal of the square root. Unlike `jax.lax.rsqrt`, it takes integers."""
    return jax.lax.rsqrt(_inexact(array))


def clamp(array: jax.Array, min: Any = None, max: Any = None) -> jax.Array:
    """`array` limited to the bounds. On a bound the gradient is one, where that of `jnp.clip` is a half."""
    dtype = _promoted_dtype(array, *(bound for bound in (min, max) if bound is not None))
    array = array.astype(dtype)
    if min is not None:
        min = _cast(min, dtype)
        if max is not None:  # Between equal bounds, the lower one gets no gradient.
            min = jnp.where(min == _cast(max, dtype), jax.lax.stop_gradient(min), min)
        array = jnp.where((array < min) | jnp.isnan(min), min, array)
    if max is not None:
        max = _cast(max, dtype)
        array = jnp.where((array > max) | jnp.isnan(max), max, array)
    return array


def fmax(array: jax.Array, other: jax.Array) -> jax.Array:
    """The larger of each pair, passing over NaN. At a tie the gradient goes to the first."""
    array, other = promoted(array, other)
    return jnp.where((array >= other) | jnp.isnan(other), array, other)


def fmin(array: jax.Array, other: jax.Array) -> jax.Array:
    """The smaller of each pair, passing over NaN. At a tie the gradient goes to the first."""
    array, other = promoted(array, other)
    return jnp.where((array <= other) | jnp.isnan(other), array, other)


def heaviside(array: jax.Array, at_zero: jax.Array) -> jax.Array:
    return jnp.where(array == 0, at_zero, array > 0).astype(array.dtype)


def add_scaled(array: Any, other: Any, scale: Any) -> jax.Array:
    """`array + scale * other`, with PyTorch's type promotion."""
    array, other = promoted(array, other)
    return array + _cast(scale, other.dtype) * other


def add_product(array: jax.Array, first: jax.Array, second: jax.Array, scale: Any = 1) -> jax.Array:
    """`array + scale * first * second`, with PyTorch's type promotion."""
    array, first, second = promoted(array, first, second)
    return array + _cast(scale, array.dtype) * first * second


def add_quotient(array: jax.Array, dividend: jax.Array, divisor: jax.Array, scale: Any = 1) -> jax.Array:
    """`array + scale * dividend / divisor`, with PyTorch's type promotion."""
    array, dividend, divisor = promoted(array, dividend, divisor)
    return array + _cast(scale, array.dtype) * dividend / divisor


def lerp(start: jax.Array, end: jax.Array, weight: Any) -> jax.Array:
    """Linear interpolation, measured from the nearer end so that a weight of one gives `end` exactly."""
    start, end, weight = promoted(start, end, weight)
    return jnp.where(jnp.abs(weight) < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start))


def divide(dividend: Any, divisor: Any, rounding: str | None = None) -> jax.Array:
    """The quotient, with `rounding` None, "floor" or "trunc".

    Integers are divided exactly, and a float divided by zero is infinite.
    """
    dividend, divisor = _values_of(dividend, divisor)
    if rounding != "trunc" and not _are_numeric(dividend, divisor):
        return dividend // divisor if rounding else dividend / divisor
    has_bools = jnp.result_type(dividend) == jnp.bool
    dtype = _promoted_dtype(dividend, divisor)
    if rounding is None and not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.float32  # Before the cast, in which 256 would wrap around in a byte.
    dividend, divisor = jnp.broadcast_arrays(_cast(dividend, dtype), _cast(divisor, dtype))
    if rounding is None:
        # The compiler would turn the quotient of a converted bool into a choice, by which 0 / 0 is 0.
        dividend = jax.lax.optimization_barrier(dividend) if has_bools else dividend
        # In float16, the gradient for a small divisor would overflow.
        return (_widened(dividend) / _widened(divisor)).astype(dividend.dtype)
    is_integer = jnp.issubdtype(dividend.dtype, jnp.integer)
    # Or the compiler multiplies by the reciprocal, and 0.7 / 0.7 is rounded down to 0.
    divisor = jax.lax.optimization_barrier(divisor)
    if rounding == "trunc":
        return jax.lax.div(dividend, divisor) if is_integer else jnp.trunc(dividend / divisor)
    if rounding != "floor":
        raise ValueError(f"rounding is {rounding!r}, but must be None, 'floor' or 'trunc'")
    if is_integer:
        return dividend // divisor
    quotient = jnp.where(divisor == 0, dividend / divisor, _widened(dividend) // _widened(divisor))
    return jax.lax.stop_gradient(quotient).astype(dividend.dtype)


def floor_divide(dividend: Any, divisor: Any) -> jax.Array:
    return divide(dividend, divisor, "floor")


def remainder(dividend: Any, divisor: Any, rounding: str = "floor") -> jax.Array:
    """What `divide` leaves. At a multiple of the divisor, JAX's gradient for the divisor may be off by one."""
    dividend, divisor = _values_of(dividend, divisor)
    if rounding == "floor" and not _are_numeric(dividend, divisor):
        return dividend % divisor
    dividend, divisor = promoted(dividend, divisor)
    result = dividend % divisor if rounding == "floor" else jnp.fmod(dividend, divisor)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    return _with_gradient_of(result, dividend - divisor * jax.lax.stop_gradient(divide(dividend, divisor, rounding)))


def power(base: Any, exponent: Any) -> jax.Array:
    """`base ** exponent` for arrays. `0 ** 0` has a gradient of zero, and integers may have negative powers."""
    base, exponent = promoted(base, exponent)
    if jnp.issubdtype(base.dtype, jnp.inexact):
        is_constant = (base == 0) & (exponent == 0)
        result = jnp.where(is_constant, 1, jnp.where(is_constant, 1, base) ** exponent)
        return jnp.where((base == 0) & (exponent.real > 0), 0, result) if jnp.iscomplexobj(base) else result
    # Squaring once for each bit, since `jnp.power` reads only six of them.
    result, square = jnp.ones_like(base), base
    for bit in range(8 * exponent.dtype.itemsize):
        result, square = jnp.where((exponent >> bit) & 1, result * square, result), square * square
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, result)


def float_power(base: Any, exponent: Any) -> jax.Array:
    """`base ** exponent` in float64, or in complex64 if either is complex."""
    dtype = jnp.complex64 if jnp.iscomplexobj(base) or jnp.iscomplexobj(exponent) else float64
    return power(_cast(base, dtype), _cast(exponent, dtype))


def atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    """The angle of each point (x, y). At the origin the gradient is zero, and not NaN."""
    y, x = map(_inexact, promoted(y, x))
    at_origin = (y == 0) & (x == 0)
    parts = (jnp.where(at_origin, jax.lax.stop_gradient(part), part) for part in (y, x))
    return jnp.atan2(*map(_widened, parts)).astype(y.dtype)


def hypot(x: jax.Array, y: jax.Array) -> jax.Array:
    """`sqrt(x² + y²)`, in float32 at least: in float16 the gradient of `jnp.hypot` overflows near zero."""
    x, y = promoted(x, y)
    return jnp.hypot(_widened(x), _widened(y)).astype(x.dtype)


def angle(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        return atan2(array.imag, array.real)
    array = _inexact(array)
    return jnp.where(jnp.isnan(array), array, jnp.pi * (array < 0).astype(array.dtype))


def polar(magnitude: jax.Array, phase: jax.Array) -> jax.Array:
    """Complex numbers from polar form. As in PyTorch, the magnitude's gradient is that of its absolute value."""
    magnitude = _with_gradient_of(magnitude, absolute(magnitude))
    return jax.lax.complex(magnitude * jnp.cos(phase), magnitude * jnp.sin(phase))


def logaddexp(array: jax.Array, other: jax.Array) -> jax.Array:
    """`log(exp(array) + exp(other))`. A complex result's phase follows the larger term, and is not wrapped."""
    array, other = promoted(array, other)
    if not jnp.iscomplexobj(array):
        return jnp.logaddexp(array, other)
    is_smaller = array.real < other.real
    larger, smaller = jnp.where(is_smaller, other, array), jnp.where(is_smaller, array, other)
    return larger + jnp.log1p(jnp.exp(smaller - larger))


def xlogy(x: Any, y: Any) -> jax.Array:
    """`x * log(y)`. Where both are zero, so are the result and the gradient for `x`."""
    x, y = map(_inexact, promoted(x, y))
    return jax.scipy.special.xlogy(jnp.where((x == 0) & (y <= 0), 0, x), y)


def bessel_i0(array: jax.Array) -> jax.Array:
    array = _inexact(array)
    return jax.scipy.special.i0(absolute(_widened(array))).astype(array.dtype)


def digamma(array: jax.Array) -> jax.Array:
    """The derivative of `log_gamma`. Negative numbers are reflected, since JAX's gradient for them is wrong."""
    array = _inexact(array)
    wide = _widened(array)
    is_negative = wide < 0
    remainder = jnp.where(is_negative, wide - jnp.round(wide), 0.25)
    with _at_width_of(wide):
        reflection = jnp.where(remainder == 0, jnp.nan, jnp.pi / jnp.tan(jnp.pi * remainder))
    result = jax.scipy.special.digamma(jnp.where(is_negative, 1 - wide, wide)) - jnp.where(is_negative, reflection, 0)
    return jnp.where(wide == 0, -1 / jnp.where(wide == 0, wide, 1), result).astype(array.dtype)


def log_gamma(array: jax.Array) -> jax.Array:
    """The logarithm of the gamma function. At zero the gradient is infinite, and not NaN."""
    function = jax.custom_jvp(lambda array: jax.scipy.special.gammaln(array))
    function.defjvps(lambda tangent, result, array: tangent * digamma(array))
    return function(_inexact(array))
