"""What the compiler can prove of an index that is computed in a kernel.

Like Mosaic, it looks at the arithmetic that made the index, and not at the values that the index takes.
"""

import math

from maxagent.judge.worker.tpu.rules.kernel_body import Value

_ANY_FACTOR = 0  # Every number divides zero.
_KEEP_COMMON_FACTORS = frozenset({"add", "sub", "rem", "min", "max", "neg", "clamp", "convert_element_type"})
_MOST_DEPTH = 64


def is_multiple(index: Value | int, divisor: int) -> bool:
    """Whether the index is provably a multiple. A constant that we have not worked out is assumed to be one."""
    factor = _factor(index, {}, 0) if isinstance(index, Value) else int(index)
    return factor % divisor == 0


def _factor(index: Value, known: dict[Value, int], depth: int) -> int:
    """The largest number of which the index is surely a multiple. `known` caches the answers."""
    if index not in known:
        known[index] = _derived_factor(index, known, depth)
    return known[index]


def _derived_factor(index: Value, known: dict[Value, int], depth: int) -> int:
    if index.literal is not None:
        return abs(int(index.literal))
    if index.is_static or depth > _MOST_DEPTH:
        return _ANY_FACTOR
    if (operation := index.producer) is None:
        return 1

    def factors(first: int = 0) -> list[int]:
        return [_factor(operand, known, depth + 1) for operand in operation.operands[first:]]

    right_literal = operation.operands[-1].literal if operation.operands else None
    match operation.name:
        case "multiple_of":
            return math.lcm(*operation.params["values"], *factors())
        case "mul":
            return math.prod(factors())
        case "select_n":
            return math.gcd(*factors(first=1))
        case "shift_left":
            return factors()[0] << int(right_literal or 0)
        case "div" if right_literal:
            quotient, remainder = divmod(factors()[0], abs(int(right_literal)))
            return 1 if remainder else quotient
        case "and":
            return math.lcm(*(factor & -factor for factor in factors()))  # It keeps each one's trailing zero bits.
        case name if name in _KEEP_COMMON_FACTORS:
            return math.gcd(*factors())
    return 1
