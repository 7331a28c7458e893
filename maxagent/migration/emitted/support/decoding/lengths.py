"""A length that stays a symbol while a call is traced, and the conditions under which that trace holds."""

import ast
import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.decoding.snapshots import _is_own_code, _package_of

_ONE_TRACE_AT_A_TIME = threading.RLock()
_SIZE_OPERATORS: dict[Any, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{"floordiv": operator.floordiv, "mod": operator.mod},
}


@functools.lru_cache(1024)
def _formula(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


def _size_at(size: Any, length: Any) -> Any:
    """A symbolic size, or its text, at `length`. That is an integer, a NumPy array of them, or a traced one."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=number):
                return number
            case ast.UnaryOp(operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=operation, right=right):
                return _SIZE_OPERATORS[type(operation)](value(left), value(right))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=operands):
                return getattr(jnp if isinstance(length, jax.Array) else np, f"{name}imum")(*map(value, operands))
            case ast.Call(func=ast.Name(id=name), args=operands):
                return _SIZE_OPERATORS[name](*map(value, operands))
        return length

    return size if isinstance(size, int | np.integer) else value(_formula(str(size)))


def _attribute_of_size(size: Any, name: str) -> Any:
    """Makes `isinstance(size, int)` hold in the project's code, as it does in the plain call."""
    if name == "__class__":
        asker = sys._getframe(1).f_globals.get("__name__")
        if _is_own_code(asker) and _package_of(asker) != _package_of(__name__):
            return int
    return object.__getattribute__(size, name)


class _Length:
    """The symbol `n`. Where code compares it, it acts as `example`, and the answer becomes a condition.

    JAX alone raises for `n <= 1024`, and says that `n == 4` and `n % 2 == 0` are false.
    """

    def __init__(self, example: int) -> None:
        self.symbol: Any = jax.export.symbolic_shape("n")[0]
        self._example = example
        self._conditions: dict[tuple[Callable[[Any, int], Any], str], bool] = {}

    def allows(self, length: int) -> bool:
        """Whether every comparison has the same answer at this length."""
        answers = self._conditions.items()
        return length >= 1 and all(test(_size_at(text, length), 0) == answer for (test, text), answer in answers)

    @contextlib.contextmanager
    def comparable(self) -> Iterator[None]:
        """Inside, sizes that derive from the symbol can be compared. Those of other traces are as ever."""
        size_type = type(self.symbol)
        names = "__eq__ __ne__ __ge__ __gt__ __le__ __lt__ __bool__ __hash__ __str__ __repr__ min rmin max rmax".split()
        with _ONE_TRACE_AT_A_TIME:
            originals = {name: vars(size_type).get(name) for name in names}
            try:
                for name, original in originals.items():
                    setattr(size_type, name, self.method(name, original or (lambda size: True)))
                size_type.__getattribute__ = _attribute_of_size  # type: ignore[assignment]
                yield
            finally:
                if "__getattribute__" in vars(size_type):
                    del size_type.__getattribute__
                for name, original in originals.items():
                    setattr(size_type, name, original) if original else delattr(size_type, name)

    def method(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        """What takes the place of one method of JAX's sizes."""
        scope = self.symbol.scope

        def replacement(size: Any, *others: Any) -> Any:
            caller = sys._getframe(1)
            # JAX's own code is right for every length, and this class's asks only about the formula.
            is_aware = _package_of(caller.f_globals.get("__name__")) == "jax" or caller.f_code is _Length._test.__code__
            is_ordering = name.strip("_") in ("ge", "gt", "le", "lt", "min", "rmin", "max", "rmax")
            if size.scope is not scope or (is_aware and not is_ordering):
                return original(size, *others)
            if name in ("__hash__", "__str__", "__repr__"):
                raise TypeError("a length that changes is used as a key or as text")
            (other,) = others or (0,)
            if isinstance(other, jax.Array) and name.startswith("__"):
                return getattr(operator, name)(jnp.asarray(size), other)
            if isinstance(other, np.ndarray):
                return np.reshape([replacement(size, number) for number in other.ravel().tolist()], other.shape)
            if isinstance(other, float):
                raise TypeError("a length that changes is compared with a float")
            if not isinstance(other, int | np.integer | type(size)):
                return original(size, other)
            if name.startswith("__"):
                return self._test(getattr(operator, "__ne__" if name == "__bool__" else name), size - other)
            return size if self._test(operator.ge if "max" in name else operator.le, size - other) else other

        return replacement

    def _test(self, test: Callable[[Any, int], Any], difference: Any) -> bool:
        text = str(difference)
        return self._conditions.setdefault((test, text), bool(test(_size_at(text, self._example), 0)))
