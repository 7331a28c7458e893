"""A lazy NumPy interpreter for a kernel's integer scalars, which computes them for many grid steps at once."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.analysis.grid import GRID_QUERIES
from maxagent.judge.worker.jaxpr.jaxprs import CALLS, inner_jaxprs, is_integral

# An array with a value per grid step, one value for all of them, an `IntegerBuffer`, or None if the value is unknown.
Value = Any
# A value that is computed only if it is asked for.
Deferred = Callable[[], Value]
# It answers `program_id` and the other `GRID_QUERIES`.
GridQuery = Callable[[JaxprEqn], Value]

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda left, right: (left - np.fmod(left, right)) // right,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda value, bits: value.astype(np.uint32) >> bits.astype(np.uint32),
    "clamp": lambda low, value, high: np.clip(value, low, high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    **dict.fromkeys(("convert_element_type", "multiple_of", "copy", "stop_gradient"), np.asarray),
}


@dataclass(eq=False)
class IntegerBuffer:
    """What a reference to integers holds, such as a kernel's prefetched scalars."""

    name: str  # It is the same each time that a kernel is walked.
    values: np.ndarray | None
    is_volatile: bool  # The kernel writes to it, so its reads and writes must be followed in order.
    was_read: bool = False
    is_known: np.ndarray | None = None  # Which of the values are known, if only some are.


def is_integral_scalar(variable: Any) -> bool:
    return getattr(variable.aval, "shape", None) == () and is_integral(variable)


def any_unknown(values: Sequence[Value]) -> bool:
    """Whether any value is None. `None in values` would compare arrays element by element."""
    return any(value is None for value in values)


def clamped(index: Any, length: int) -> Any:
    """Move an index into `range(length)`. `np.clip` is several times slower, and a walk may call this very often."""
    return np.minimum(np.maximum(index, 0), length - 1)


def constant(value: Value) -> Deferred:
    return lambda: value


UNKNOWN = constant(None)


@functools.lru_cache(maxsize=4096)
def _defining_equations(jaxpr: Jaxpr) -> dict[Any, JaxprEqn]:
    return {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}


class Frame:
    """The variables of one run of a jaxpr. Each is computed when it is first asked for.

    Arguments that are left out are unknown. So are the results of loops and branches, until `define` supplies them.
    """

    def __init__(self, jaxpr: Jaxpr, arguments: Sequence[Deferred], query_grid: GridQuery) -> None:
        self.jaxpr = jaxpr
        self._query_grid = query_grid
        self._deferred = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=False))
        self._values: dict[Any, Value] = {}

    def deferred(self, variables: Sequence[Any]) -> list[Deferred]:
        return [functools.partial(self.value, variable) for variable in variables]

    def define(self, variables: Sequence[Any], results: Sequence[Deferred]) -> None:
        """Supply the results of an equation that the caller has followed itself."""
        self._deferred.update(zip(variables, results, strict=False))

    def value(self, variable: Any) -> Value:
        if isinstance(variable, Literal):
            aval: Any = variable.aval
            return np.asarray(variable.val, aval.dtype) if is_integral_scalar(variable) else None
        if variable not in self._values:
            supplied = self._deferred.get(variable)
            self._values[variable] = supplied() if supplied else self._compute(variable)
        return self._values[variable]

    def _compute(self, variable: Any) -> Value:
        equation = _defining_equations(self.jaxpr).get(variable)
        if equation is None or not is_integral_scalar(variable):
            return None
        name = equation.primitive.name
        if name in CALLS:
            inner = type(self)(inner_jaxprs(equation)[0], self.deferred(equation.invars), self._query_grid)
            return inner.value(inner.jaxpr.outvars[equation.outvars.index(variable)])
        if name == "cond":
            return self._branch_result(equation, equation.outvars.index(variable))
        if name in GRID_QUERIES:
            return self._query_grid(equation)
        if name == "get":
            return self.read(equation)
        if name not in OPERATIONS:
            return None
        operands = [self.value(operand) for operand in equation.invars]
        if any_unknown(operands):
            return None
        return np.asarray(OPERATIONS[name](*operands)).astype(variable.aval.dtype, copy=False)

    def _branch_result(self, cond: JaxprEqn, output: int) -> Value:
        """Give up on a `cond`. The grid walk takes branches itself, and defines their results as it goes."""
        return None

    def read(self, load: JaxprEqn) -> Value:
        """Return what a `get` finds in its buffer."""
        buffer = self.value(load.invars[0])
        if not isinstance(buffer, IntegerBuffer):
            return None
        buffer.was_read = True
        if buffer.values is None:
            return None
        index = self.element_index(load, buffer.values.shape)
        if index is None:
            return None
        is_known = buffer.is_known is None or buffer.is_known[index].all()
        return np.array(buffer.values[index]) if is_known else None

    def element_index(self, access: JaxprEqn, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
        """Return the index that a `get`, `swap` or `addupdate` uses, if it is known and names a single element."""
        first_leaf = 1 if access.primitive.name == "get" else 2  # A write's second operand is the new value.
        transforms = access.params["tree"].unflatten([self.value(leaf) for leaf in access.invars[first_leaf:]])
        indices = getattr(transforms[0], "indices", ()) if len(transforms) == 1 else ()
        if len(indices) != len(shape) or not all(isinstance(index, int | np.ndarray) for index in indices):
            return None
        # Steps that do not take this branch may hold any index.
        return tuple(clamped(index, length) for index, length in zip(indices, shape, strict=True))


class BranchingFrame(Frame):
    """A frame that takes branches itself, for code that the grid walk does not go through in order."""

    def _branch_result(self, cond: JaxprEqn, output: int) -> Value:
        selector = self.value(cond.invars[0])
        if selector is None:
            return None
        branches = inner_jaxprs(cond)
        selector = clamped(selector, len(branches))
        taken = np.unique(selector)
        operands = self.deferred(cond.invars[1:])
        frames = [BranchingFrame(branches[number], operands, self._query_grid) for number in taken]
        values = [frame.value(frame.jaxpr.outvars[output]) for frame in frames]
        if any_unknown(values):
            return None
        return np.select([selector == number for number in taken], values, values[0])
