"""Elementwise functions on vectors, since FlyDSL's own `tanh`, `erf`, `floor` and others need ROCm's libraries."""

import math
from typing import Any

import flydsl.expr as fx


def constant(number: Any) -> fx.Vector:
    return fx.Vector.filled(1, number, {bool: fx.Boolean, int: fx.Int32, float: fx.Float32}[type(number)])


def where(condition: fx.Vector, if_true: Any, if_false: Any) -> fx.Vector:
    count = max(len(value) for value in (condition, if_true, if_false) if isinstance(value, fx.Vector))
    return condition.broadcast_to((count,)).select(if_true, if_false)


def each(instruction: Any, x: fx.Vector) -> fx.Vector:
    return fx.Vector.from_elements([fx.Float32(instruction(fx.Float32.ir_type, value.ir_value())) for value in x])


def reciprocal(x: fx.Vector) -> fx.Vector:
    return each(fx.rocdl.rcp, x)


def exp2(x: fx.Vector) -> fx.Vector:
    return each(fx.rocdl.exp2, x)


def exp(x: fx.Vector) -> fx.Vector:
    return exp2(x * math.log2(math.e))


def log1p(x: fx.Vector) -> fx.Vector:
    """The quotient undoes the rounding of `1 + x`."""
    rounded = 1.0 + x
    corrected = fx.math.log(rounded) * where(x < 1.0, x * reciprocal(rounded - 1.0), 1.0)
    return where(rounded == 1.0, x, corrected)


def sigmoid(x: fx.Vector) -> fx.Vector:
    return reciprocal(1.0 + exp(-x))


def silu(x: fx.Vector) -> fx.Vector:
    return x * sigmoid(x)


def softplus(x: fx.Vector) -> fx.Vector:
    return fx.max(x, 0.0) + log1p(exp(-abs(x)))


def polynomial(x: fx.Vector, coefficients: list[float]) -> fx.Vector:
    """The constant term comes first."""
    total = fx.Vector.filled(len(x), coefficients[-1], fx.Float32)
    for coefficient in reversed(coefficients[:-1]):
        total = fx.math.fma(total, x, fx.Vector.filled(len(x), coefficient, fx.Float32))
    return total


def tanh(x: fx.Vector) -> fx.Vector:
    """Near zero, where the closed form cancels, it is the Taylor series."""
    series = x * polynomial(x * x, [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return where(abs(x) < 0.3, series, 1.0 - 2.0 * reciprocal(1.0 + exp(2.0 * x)))


def erfc(x: fx.Vector) -> fx.Vector:
    """The polynomial is a least-squares fit to `erfc(x) * exp(x * x) / t`."""
    t = reciprocal(1.0 + 0.5 * abs(x))
    fit = [0.282081718, 0.282465738, 0.242388003, 0.205740321, -0.0343376717]
    fit += [0.289932666, -0.498112776, 0.290085308, -0.0602433562]
    tail = t * polynomial(t, fit) * exp(-x * x)
    return where(x < 0.0, 2.0 - tail, tail)


def erf(x: fx.Vector) -> fx.Vector:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    return where(abs(x) < 0.5, x * polynomial(x * x, taylor), 1.0 - erfc(x))


def sine(x: fx.Vector, quarter_turns: int = 0) -> fx.Vector:
    """The sine of `x` plus so many quarter turns. It is accurate for angles up to about a million."""
    turns = fx.math.roundeven(x * (2 / math.pi))
    for part in (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15):  # They add up to pi / 2.
        x = fx.math.fma(turns, fx.Vector.filled(len(x), -part, fx.Float32), x)
    odd = x * polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])
    even = polynomial(x * x, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    quadrant = turns.to(fx.Int32) + quarter_turns
    value = where((quadrant & 1) == 0, odd, even)
    return where((quadrant & 2) == 0, value, -value)


def floor(x: fx.Vector) -> fx.Vector:
    whole = fx.math.trunc(x)
    return where(whole > x, whole - 1.0, whole)


def sign(x: fx.Vector) -> fx.Vector:
    return where(x > 0, 1, where(x < 0, -1, x))


def integer_power(x: fx.Vector, exponent: int) -> fx.Vector:
    if exponent < 0:
        return 1.0 / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else fx.Vector.filled(1, 1, x.dtype)
    root = integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(x: fx.Vector, y: fx.Vector) -> fx.Vector:
    y = y.to(fx.Float32)
    magnitude = where((y == 0.0) | (abs(x) == 1.0), 1.0, exp(y * fx.math.log(abs(x))))
    signed = where(fx.math.trunc(0.5 * y) == 0.5 * y, magnitude, -magnitude)
    return where(x < 0.0, where(fx.math.trunc(y) == y, signed, math.nan), magnitude)


def quotient(x: fx.Vector, y: fx.Vector) -> fx.Vector:
    """Of integers, rounded towards zero."""
    return (x - x % y) // y
