"""Numbers that follow the inputs' sizes. The reference is traced at several shapes, and a formula is fitted to each."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

_ROUNDING = 2**-7  # A scale such as `width**-0.5` may have been rounded to bfloat16.
_POWERS = 1, -1, -0.5, 0.5  # Those of a size that a float may be proportional to.
_MAX_NAMES_IN_TRIPLES = 12


@dataclass(frozen=True)
class Size:
    """A number's value in each trace, the full shape's first. One that never changes has a single value."""

    values: tuple[Any, ...]

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Size":
        listed = tuple(values)
        is_fixed = len(set(map(repr, listed))) == 1  # By `repr`, since NaN does not equal itself.
        return cls(listed[:1] if is_fixed else listed)

    @classmethod
    def product(cls, sizes: Iterable["Size"]) -> "Size":
        arrays = (np.array(size.values) for size in sizes)
        return cls.of(np.atleast_1d(math.prod(arrays)).tolist())

    @classmethod
    def sum(cls, sizes: Iterable["Size"]) -> "Size":
        return cls.of(np.atleast_1d(sum(np.array(size.values) for size in sizes)).tolist())

    @property
    def full(self) -> Any:
        """Its value at the full shape."""
        return self.values[0]

    @property
    def is_fixed(self) -> bool:
        return len(self.values) == 1


ONE = Size((1,))


class Unexplained(Exception):
    """Something differs between the traces, and no formula says how. `values` has its value in each.

    `traces` numbers those that differ from the first. A draft must do without them, and so refuses their shapes.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        first, *others = values
        self.traces = {number for number, value in enumerate(others, 1) if value != first}


def literal(value: Any) -> str:
    """Write a Python value as source."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "jnp.inf", "-inf": "-jnp.inf", "nan": "jnp.nan"}[repr(value)]
    return repr(value)


class _Term(NamedTuple):
    """An expression in the named sizes, with its value in each trace."""

    text: str
    values: np.ndarray


def formula(size: Size, names: Mapping[Size, str]) -> str:
    """Write an expression for `size` in terms of the sizes that have `names`, or raise `Unexplained`."""
    if size.is_fixed:
        return literal(size.full)
    wanted = np.array(size.values, float)
    terms = list(_terms(names))
    fits = []
    if (wanted == wanted.round()).all():
        fits += [_fit_equal, _fit_multiple, _fit_shifted]
    if isinstance(size.full, float):
        fits.append(_fit_power)
    for fit in fits:
        for term in terms:
            if text := fit(wanted, term):
                return text
    raise Unexplained(size.values)


def _terms(names: Mapping[Size, str]) -> Iterator[_Term]:
    """Yield the expressions that a formula may be built on, the simplest first."""
    named = [_Term(name, np.array(size.values, float)) for size, name in names.items() if not size.is_fixed]
    yield from named
    for left, right in itertools.permutations(named, 2):
        if not (left.values % right.values).any():
            yield _Term(f"{left.text} // {right.text}", left.values / right.values)
        if left.text < right.text:  # These commute, so one order is enough.
            yield _Term(f"{left.text} * {right.text}", left.values * right.values)
            yield _Term(f"({left.text} + {right.text})", left.values + right.values)
        if (left.values > right.values).all():
            yield _Term(f"({left.text} - {right.text})", left.values - right.values)
    for term in named:
        yield _Term(f"{term.text} * {term.text}", term.values * term.values)
    for first, second, third in itertools.combinations_with_replacement(named[:_MAX_NAMES_IN_TRIPLES], 3):
        yield _Term(f"{first.text} * {second.text} * {third.text}", first.values * second.values * third.values)


def _fit_equal(wanted: np.ndarray, term: _Term) -> str | None:
    return term.text if (wanted == term.values).all() else None


def _fit_multiple(wanted: np.ndarray, term: _Term) -> str | None:
    """Fit a rational multiple of the term, such as `n * 3 // 4`."""
    ratio = Fraction(int(wanted[0]), int(term.values[0]))
    if (wanted * ratio.denominator != term.values * ratio.numerator).any():
        return None
    text = term.text
    if ratio.numerator != 1:
        text += f" * {ratio.numerator}"
    if ratio.denominator != 1:
        text += f" // {ratio.denominator}"
    return text


def _fit_shifted(wanted: np.ndarray, term: _Term) -> str | None:
    """Fit a small multiple or quotient plus a constant, such as `n // 2 - 1` for the output of a convolution."""
    multiples = [_Term(f"{term.text} * {factor}", term.values * factor) for factor in (2, 3, 4)]
    quotients = [_Term(f"{term.text} // {divisor}", term.values // divisor) for divisor in (2, 3, 4)]
    for scaled in (term, *multiples, *quotients):
        shifts = set(wanted - scaled.values)
        if len(shifts) == 1:
            shift = int(shifts.pop())
            return f"{scaled.text} - {-shift}" if shift < 0 else f"{scaled.text} + {shift}"
    return None


def _fit_power(wanted: np.ndarray, term: _Term) -> str | None:
    """Fit a float that is proportional to a power of the term, such as a mean's or a scale's factor."""
    for power in _POWERS:
        factors = wanted / term.values**power
        if np.allclose(factors, factors[0], rtol=_ROUNDING, atol=0):
            text = f"({term.text})" if power == 1 else f"({term.text}) ** {power}"
            return text if abs(factors[0] - 1) < _ROUNDING else f"{factors[0]:.7g} * {text}"
    return None
