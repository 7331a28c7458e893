"""What single operations ask of a TPU core, in a kernel and in XLA's own code alike."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from maxagent.judge.worker.tpu.units import LANES, SUBLANES, Work, bits_of
from maxagent.kernels.hardware import TpuChip

# Vector and transcendental instructions for one register. These are counted from how each function is usually
# expanded, and not measured. Any other elementwise operation is one vector instruction.
_EXPANSIONS = {
    "exp2": (0, 1),
    "exp": (1, 1),
    "log": (1, 1),
    "tanh": (0, 1),
    "erf": (0, 1),
    "rsqrt": (0, 1),
    "reciprocal": (0, 1),
    "div": (1, 1),
    "logistic": (2, 2),
    "sqrt": (5, 1),
    "log1p": (8, 1),
    "expm1": (8, 2),
    "clamp": (2, 0),
    "sign": (3, 0),
    "round": (3, 0),
    "rem": (10, 1),
    "reduce_precision": (4, 0),
    **dict.fromkeys(("pow", "cbrt", "erfc", "sinh", "cosh", "asinh", "acosh", "atanh"), (20, 2)),
    **dict.fromkeys(("erf_inv", "atan", "atan2", "asin", "acos", "lgamma", "digamma"), (40, 2)),
    **dict.fromkeys(("sin", "cos", "tan"), (80, 0)),
    **dict.fromkeys(("threefry2x32", "random_bits"), (110, 0)),  # Twenty rounds of five instructions, and the keys.
}
_INTEGER_DIVISION, _DIVISION_BY_SCALAR = 30, 3  # A scalar is most often a constant, which takes a few shifts.
_PASSES: dict[Any, int] = {
    jax.lax.Precision.HIGH: 3,
    jax.lax.Precision.HIGHEST: 6,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3: 3,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6: 6,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X9: 9,
    jax.lax.DotAlgorithmPreset.F32_F32_F32: 6,
}


def elementwise(equation: JaxprEqn, count: float, chip: TpuChip) -> Work:
    """Over elements that fill `count` registers at 32 bits."""
    name = equation.primitive.name
    result: Any = equation.outvars[0].aval
    operand: Any = equation.invars[-1].aval if equation.invars else result
    if name == "convert_element_type":
        return Work(vector=count * min(1, bits_of(result.dtype) / 32) if result.dtype != operand.dtype else 0)
    vector, transcendental = _EXPANSIONS.get(name, (1, 0))
    if name == "integer_pow":
        power = equation.params["y"]
        vector, transcendental = abs(power).bit_length() + abs(power).bit_count() - 2, int(power < 0)
    elif name in ("div", "rem") and jnp.issubdtype(result.dtype, jnp.integer):
        vector, transcendental = _INTEGER_DIVISION if operand.shape else _DIVISION_BY_SCALAR, 0
    elif name == "div" and math.prod(operand.shape) < math.prod(result.shape):
        transcendental = 0  # The divisor's reciprocal is taken before it is broadcast.
    if jnp.issubdtype(operand.dtype, jnp.complexfloating):
        count *= 6 if name in ("mul", "div") else 2
    elif operand.dtype == jnp.bfloat16 and chip.units.computes_in_bfloat16:
        count /= 2
    return Work(vector=count * max(vector, 0), transcendental=count * transcendental)


@dataclass(frozen=True)
class Product:
    """`batch` products of `rows` × `depth` by `depth` × `columns`."""

    batch: int
    rows: int
    depth: int
    columns: int
    dtypes: tuple[Any, Any]
    passes: int = 1

    @classmethod
    def of_dot(cls, equation: JaxprEqn) -> "Product":
        left, right = (operand.aval for operand in equation.invars[:2])
        (contracted, _), (batched, _) = equation.params["dimension_numbers"]
        batch, depth = (math.prod(left.shape[axis] for axis in axes) for axes in (batched, contracted))  # type: ignore[attr-defined]
        rows, columns = (math.prod(side.shape) // max(batch * depth, 1) for side in (left, right))  # type: ignore[attr-defined]
        return cls.of(equation, batch, rows, depth, columns)

    @classmethod
    def of(cls, equation: JaxprEqn, batch: int, rows: int, depth: int, columns: int) -> "Product":
        """With the types and the precision of the equation's first two operands."""
        left, right = (operand.aval.dtype for operand in equation.invars[:2])  # type: ignore[attr-defined]
        precision = equation.params.get("precision")
        asked = max(_PASSES.get(part, 1) for part in (precision if isinstance(precision, tuple) else [precision]))
        # Each pass multiplies two bfloat16 parts, and a narrow operand has only one.
        wide = sum(dtype in (jnp.float32, jnp.complex64) for dtype in (left, right))
        passes = (1, math.ceil(asked / 2), asked)[wide]
        is_complex = jnp.issubdtype(left, jnp.complexfloating)
        return cls(batch, rows, depth, columns, (left, right), 3 * passes if is_complex else passes)

    def swapped(self) -> "Product":
        return Product(self.batch, self.columns, self.depth, self.rows, self.dtypes[::-1], self.passes)

    def work(self, chip: TpuChip, *, transposes_right: bool = False) -> Work:
        """A unit holds a square tile of the right operand, and the left one's rows pass through it."""
        side = chip.units.matrix_side
        depth_tiles = math.ceil(self.depth / side)
        tiles = self.batch * depth_tiles * math.ceil(self.columns / side) * self.passes
        rows = SUBLANES * math.ceil(self.rows / SUBLANES)
        # The next tile is loaded meanwhile: four of its rows in the time of one of these, or two if it is transposed.
        turns = max(rows, min(side, self.depth) / (2 if transposes_right else 4))
        peak = min(chip.ceilings(str(dtype)).flops_per_second for dtype in self.dtypes) / chip.devices / chip.cores
        cycles = tiles * turns * 2 * side**2 / peak * chip.clock_ghz * 1e9
        results = self.batch * rows / SUBLANES * math.ceil(self.columns / LANES)
        return Work(matrix=cycles, vector=results * max(depth_tiles * self.passes - 1, 0))
