"""Types that a TPU lacks, altogether or for one kind of operation."""

from typing import Any

import jax
import jax.numpy as jnp

from maxagent.judge.cost_model.tpu.tiling import WORD_BITS
from maxagent.judge.worker.tpu.arrays import bits_of, is_numeric
from maxagent.judge.worker.tpu.rules import chip
from maxagent.judge.worker.tpu.rules.kernel_body import LOADS, Operation
from maxagent.judge.worker.tpu.rules.refusal import refusal

_ARITHMETIC = ("add", "sub", "mul")
_WITHOUT_INTEGER_MXU = 7  # From this generation on, the compiler converts a product's integers to floats.


def check(operation: Operation) -> None:
    """Raise `Rejected` if the chip cannot do the operation on values of its types."""
    for value in (*operation.operands, *operation.results):
        # A copy only moves bytes, so the type of a reference matters once it is loaded or stored.
        if not value.is_reference and is_numeric(value.dtype):
            _check_type(operation, value.dtype, value.is_array)
    if operation.name == "dot_general":
        _check_product_types(operation)
        _check_product_precision(operation)
    elif operation.name in _ARITHMETIC:
        _check_integer_arithmetic(operation)
    elif operation.name in LOADS:
        _check_scalar_load(operation)


def _check_type(operation: Operation, dtype: Any, is_array: bool) -> None:
    if dtype == jnp.float16:
        fix = "convert to bfloat16 or float32 outside the kernel"
    elif dtype.kind == "c":
        fix = "pass the real and imaginary parts as two float32 arrays"
    elif is_array and bits_of(dtype) > WORD_BITS:
        fix = "use a 32-bit type"
    else:
        return
    raise refusal("dtype", operation.line, f"a TPU kernel cannot compute with {dtype}", fix)


def _check_product_types(operation: Operation) -> None:
    left, right = (operand.dtype for operand in operation.operands)
    result, generation = operation.results[0].dtype, chip.generation()
    are_integers = jnp.issubdtype(left, jnp.integer) and jnp.issubdtype(right, jnp.integer)
    has_integer_mxu = generation is not None and generation < _WITHOUT_INTEGER_MXU
    if are_integers and max(map(bits_of, (left, right))) > 8:
        fix = "cast both to int8 or to float32"
    elif are_integers and has_integer_mxu and (left != right or result != jnp.int32):
        fix = "give both one type and set preferred_element_type=jnp.int32, or cast them to bfloat16"
    elif not are_integers and jnp.issubdtype(result, jnp.integer):
        fix = "set preferred_element_type=jnp.float32"
    elif jnp.float8_e4m3b11fnuz in (left, right) and generation == 7:
        fix = "use float8_e4m3fn or bfloat16"
    else:
        return
    raise refusal("dtype", operation.line, f"this TPU cannot multiply {left} by {right} matrices into {result}", fix)


def _check_product_precision(operation: Operation) -> None:
    left, right = operation.operands
    is_highest = jax.lax.Precision.HIGHEST in (operation.params["precision"] or ())
    uses_mxu = right.shape[:-1] != (1,)  # The lowering writes a product with one row as a sum.
    if is_highest and uses_mxu and left.dtype == right.dtype == jnp.bfloat16:
        problem = "Mosaic refuses a product of bfloat16 matrices at the highest precision"
        raise refusal("dtype", operation.line, problem, "leave `precision` out, since such products are exact anyway")


def _check_integer_arithmetic(operation: Operation) -> None:
    result = operation.results[0]
    if not result.is_array and operation.name != "add":  # The compiler widens the other scalar operations itself.
        return
    least_bits = 16 if result.is_array else WORD_BITS
    is_narrow_integer = jnp.issubdtype(result.dtype, jnp.integer) and bits_of(result.dtype) < least_bits
    if is_narrow_integer and not result.is_static:
        values = "arrays" if result.is_array else "scalars"
        problem = f"a TPU has no `{operation.name}` for {result.dtype} {values}"
        raise refusal("dtype", operation.line, problem, "cast to int32 first")


def _check_scalar_load(operation: Operation) -> None:
    reference, result = operation.operands[0], operation.results[0]
    is_narrow = is_numeric(result.dtype) and bits_of(result.dtype) < WORD_BITS
    if reference.space == "vmem" and not result.shape and is_narrow:
        problem = f"only 32-bit scalars can be read from VMEM, and this is {result.dtype}"
        raise refusal("dtype", operation.line, problem, "load a (1, 1) slice, or pass that operand in a 32-bit type")
