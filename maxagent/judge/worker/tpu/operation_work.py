"""Reading elementwise operations and matrix products from a jaxpr for the cost model, in a kernel or outside one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from maxagent.judge.cost_model.tpu import elementwise
from maxagent.judge.cost_model.tpu.matmul import Matmul
from maxagent.judge.cost_model.tpu.tiling import WORD_BITS
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.judge.worker.tpu.arrays import bits_of, dtype_of, shape_of
from maxagent.kernels.hardware import TpuChip

# How many products of bfloat16 parts each precision takes for two float32 operands. Any other takes one.
_PASSES: dict[Any, int] = {
    jax.lax.Precision.HIGH: 3,
    jax.lax.Precision.HIGHEST: 6,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3: 3,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6: 6,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X9: 9,
    jax.lax.DotAlgorithmPreset.F32_F32_F32: 6,
}


def elementwise_work(equation: JaxprEqn, registers: float, chip: TpuChip) -> Work:
    """The work of an elementwise operation on as many elements as fill `registers` at 32 bits."""
    name, result = equation.primitive.name, equation.outvars[0]
    operand = equation.invars[-1] if equation.invars else result
    if name == "convert_element_type":
        if dtype_of(result) == dtype_of(operand):
            return Work()
        return Work(vector=registers * min(1, bits_of(dtype_of(result)) / WORD_BITS))

    if jnp.issubdtype(dtype_of(operand), jnp.complexfloating):
        registers *= 6 if name in ("mul", "div") else 2  # These are the real operations in a complex one.
    elif dtype_of(operand) == jnp.bfloat16 and chip.units.computes_in_bfloat16:
        registers /= 2
    return _instructions(equation).work(registers)


def _instructions(equation: JaxprEqn) -> elementwise.Instructions:
    name, result = equation.primitive.name, equation.outvars[0]
    usual = elementwise.instructions_for(name)
    if name == "integer_pow":
        return elementwise.integer_power(equation.params["y"])
    if name not in ("div", "rem"):
        return usual
    divisor_shape = shape_of(equation.invars[-1])
    if jnp.issubdtype(dtype_of(result), jnp.integer):
        return elementwise.INTEGER_DIVISION if divisor_shape else elementwise.INTEGER_DIVISION_BY_SCALAR
    if name == "div" and math.prod(divisor_shape) < math.prod(shape_of(result)):
        return usual._replace(transcendental=0)  # The divisor's reciprocal is taken before it is broadcast.
    return usual


def matmul_of_dot(equation: JaxprEqn) -> Matmul:
    """The matrix product that a `dot_general` is."""
    left, right = (shape_of(operand) for operand in equation.invars[:2])
    (contracted_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    batch = math.prod(left[axis] for axis in batch_axes)
    depth = math.prod(left[axis] for axis in contracted_axes)
    shared = max(batch * depth, 1)
    return matmul_like(
        equation, batch=batch, rows=math.prod(left) // shared, depth=depth, columns=math.prod(right) // shared
    )


def matmul_like(equation: JaxprEqn, *, batch: int, rows: int, depth: int, columns: int) -> Matmul:
    """A matrix product of these sizes, with the equation's precision and the types of its first two operands."""
    left, right = (dtype_of(operand) for operand in equation.invars[:2])
    passes = _passes(equation.params.get("precision"), left, right)
    if jnp.issubdtype(left, jnp.complexfloating):
        passes *= 3  # A complex product takes three real ones.
    return Matmul(batch, rows, depth, columns, (str(left), str(right)), passes)


def _passes(precision: Any, left: Any, right: Any) -> int:
    """Each pass multiplies a bfloat16 part of each operand, and a narrow operand has only one part."""
    precisions = precision if isinstance(precision, tuple) else [precision]
    requested = max(_PASSES.get(each, 1) for each in precisions)
    is_wide = [dtype in (jnp.float32, jnp.complex64) for dtype in (left, right)]
    if all(is_wide):
        return requested
    return math.ceil(requested / 2) if any(is_wide) else 1
