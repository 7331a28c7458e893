"""Numbers that follow the inputs' sizes. The reference is traced at several shapes, and a formula is fitted to each."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

_ROUNDING = 2**-7  # A scale such as `width**-0.5` may have been rounded to bfloat16.


@dataclass(frozen=True)
class Size:
    """A number's value in each trace, the full shape's first. One that never changes has a single value."""

    values: tuple[Any, ...]

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Size":
        listed = tuple(values)
        return cls(listed[:1] if len(set(map(repr, listed))) == 1 else listed)

    @classmethod
    def product(cls, sizes: Iterable["Size"]) -> "Size":
        arrays = (np.array(size.values) for size in sizes)
        return cls.of(np.atleast_1d(math.prod(arrays)).tolist())

    @property
    def full(self) -> Any:
        return self.values[0]

    @property
    def is_fixed(self) -> bool:
        return len(self.values) == 1


ONE = Size((1,))


class Unexplained(Exception):
    """No formula covers the traces numbered `traces`. A draft must do without them, and so refuses their shapes."""

    def __init__(self, values: Iterable[Any]) -> None:
        first, *others = values
        self.traces = {number for number, value in enumerate(others, 1) if value != first}


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "jnp.inf", "-inf": "-jnp.inf", "nan": "jnp.nan"}[repr(value)]
    return repr(value)


def formula(size: Size, names: Mapping[Size, str]) -> str:
    """Python for `size`, in terms of the sizes that have `names`."""
    if size.is_fixed:
        return literal(size.full)
    wanted, terms = np.array(size.values, float), list(_terms(names))
    if (wanted == wanted.round()).all():
        for fit in (_same, _multiple, _shifted):
            for text, values in terms:
                if found := fit(wanted, text, values):
                    return found
    for (text, values), power in itertools.product(terms if isinstance(size.full, float) else (), (1, -1, -0.5, 0.5)):
        factors = wanted / values**power
        if np.allclose(factors, factors[0], rtol=_ROUNDING, atol=0):
            factor = "" if abs(factors[0] - 1) < _ROUNDING else f"{factors[0]:.7g} * "
            return f"{factor}({text})" + f" ** {power}" * (power != 1)
    raise Unexplained(size.values)


def _terms(names: Mapping[Size, str]) -> Iterator[tuple[str, np.ndarray]]:
    """Simplest first."""
    known = [(name, np.array(size.values, float)) for size, name in names.items() if not size.is_fixed]
    yield from known
    for (left, first), (right, second) in itertools.permutations(known, 2):
        if not (first % second).any():
            yield f"{left} // {right}", first / second
        if left < right:
            yield f"{left} * {right}", first * second
            yield f"({left} + {right})", first + second
        if (first > second).all():
            yield f"({left} - {right})", first - second
    yield from ((f"{name} * {name}", values * values) for name, values in known)
    for group in itertools.combinations(known[:12], 3):
        yield " * ".join(name for name, _ in group), group[0][1] * group[1][1] * group[2][1]


def _same(wanted: np.ndarray, text: str, values: np.ndarray) -> str | None:
    return text if (wanted == values).all() else None


def _multiple(wanted: np.ndarray, text: str, values: np.ndarray) -> str | None:
    ratio = Fraction(int(wanted[0]), int(values[0]))
    if (wanted * ratio.denominator != values * ratio.numerator).any():
        return None
    return (
        text + f" * {ratio.numerator}" * (ratio.numerator != 1) + f" // {ratio.denominator}" * (ratio.denominator != 1)
    )


def _shifted(wanted: np.ndarray, text: str, values: np.ndarray) -> str | None:
    """Such as the length of a convolution's output."""
    options = [(text, values), *((f"{text} * {n}", values * n) for n in (2, 3, 4))]
    options += [(f"{text} // {n}", values // n) for n in (2, 3, 4)]
    for scaled_text, scaled in options:
        if len(shifts := set(wanted - scaled)) == 1:
            shift = int(shifts.pop())
            return f"{scaled_text} {'-' if shift < 0 else '+'} {abs(shift)}"
    return None
