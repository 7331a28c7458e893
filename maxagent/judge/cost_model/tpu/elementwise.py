"""The instructions that an elementwise operation takes for each register, in a kernel and in XLA's code alike.

They are counted from how each function is usually expanded, and are not measured.
"""

from typing import NamedTuple

from maxagent.judge.cost_model.tpu.units import Work


class Instructions(NamedTuple):
    """The vector and transcendental instructions for one register."""

    vector: int
    transcendental: int = 0

    def work(self, registers: float) -> Work:
        return Work(vector=registers * self.vector, transcendental=registers * self.transcendental)


INTEGER_DIVISION = Instructions(30)
INTEGER_DIVISION_BY_SCALAR = Instructions(3)  # A scalar is most often a constant, which takes a few shifts.

# The keys are the names of JAX's primitives.
_EXPANSIONS = {
    "exp2": Instructions(0, 1),
    "exp": Instructions(1, 1),
    "log2": Instructions(0, 1),
    "log": Instructions(1, 1),
    "tanh": Instructions(0, 1),
    "erf": Instructions(0, 1),
    "rsqrt": Instructions(0, 1),
    "reciprocal": Instructions(0, 1),
    "div": Instructions(1, 1),
    "logistic": Instructions(2, 2),
    "sqrt": Instructions(5, 1),
    "log1p": Instructions(8, 1),
    "expm1": Instructions(8, 2),
    "clamp": Instructions(2),
    "one_minus_square": Instructions(3),
    "sign": Instructions(3),
    "round": Instructions(3),
    "rem": Instructions(10, 1),
    "reduce_precision": Instructions(4),
    **dict.fromkeys(("pow", "cbrt", "erfc", "sinh", "cosh", "asinh", "acosh", "atanh"), Instructions(20, 2)),
    **dict.fromkeys(("erf_inv", "atan", "atan2", "asin", "acos", "lgamma", "digamma"), Instructions(40, 2)),
    **dict.fromkeys(("sin", "cos", "tan"), Instructions(80)),
    # Threefry takes twenty rounds of five instructions, and mixes in its keys.
    **dict.fromkeys(("threefry2x32", "random_bits"), Instructions(110)),
}


def instructions_for(primitive: str) -> Instructions:
    """A primitive that has no row in the table is one vector instruction."""
    return _EXPANSIONS.get(primitive, Instructions(1))


def integer_power(exponent: int) -> Instructions:
    """A power is computed by repeated squaring, and a negative one ends with a reciprocal."""
    multiplications = abs(exponent).bit_length() + abs(exponent).bit_count() - 2
    return Instructions(max(multiplications, 0), 1 if exponent < 0 else 0)
