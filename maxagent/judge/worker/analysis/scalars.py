"""A kernel's scalar arithmetic in NumPy, for many grid steps at once. Only what is asked for is computed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr.jaxprs import CALLS, inner_jaxprs, is_integral

# A value per grid step, one value for all of them, a `Memory`, or None where it depends on data that we lack.
Value = Any
Deferred = Callable[[], Value]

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
    "shift_right_logical": lambda value, places: value.astype(np.uint32) >> places.astype(np.uint32),
    "clamp": lambda low, value, high: np.clip(value, low, high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    **dict.fromkeys(("convert_element_type", "multiple_of", "copy", "stop_gradient"), np.asarray),
}


@dataclass(eq=False)
class Memory:
    """A reference to integers, such as prefetched scalars. `name` is the same each time that a kernel is walked."""

    name: str
    values: np.ndarray | None
    is_volatile: bool  # The kernel writes to it, so reads must be made in their turn.
    was_read: bool = False
    is_set: np.ndarray | None = None  # Which of the values are known, if only some are.


def is_whole_scalar(variable: Any) -> bool:
    return getattr(variable.aval, "shape", None) == () and is_integral(variable)


def clamped(index: Any, length: int) -> Any:
    """`np.clip` takes several times as long, and a walk may do this a million times."""
    return np.minimum(np.maximum(index, 0), length - 1)


def constant(value: Value) -> Deferred:
    return lambda: value


@functools.lru_cache(maxsize=4096)
def _definitions(jaxpr: Jaxpr) -> dict[Any, JaxprEqn]:
    return {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}


class Frame:
    """One run of a jaxpr. `on_grid` answers `program_id` and its kin."""

    def __init__(self, jaxpr: Jaxpr, arguments: Sequence[Deferred], on_grid: Callable[[JaxprEqn], Value]) -> None:
        self.jaxpr, self._on_grid = jaxpr, on_grid
        parameters = [*jaxpr.constvars, *jaxpr.invars]
        self._deferred = dict(zip(parameters, arguments, strict=False))
        self._values: dict[Any, Value] = {}

    def deferred(self, variables: Sequence[Any]) -> list[Deferred]:
        return [functools.partial(self.value, variable) for variable in variables]

    def define(self, variables: Sequence[Any], results: Sequence[Deferred]) -> None:
        self._deferred.update(zip(variables, results, strict=False))

    def value(self, variable: Any) -> Value:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, variable.aval.dtype) if is_whole_scalar(variable) else None  # type: ignore[attr-defined]
        if variable not in self._values:
            given = self._deferred.get(variable)
            self._values[variable] = given() if given else self._compute(variable)
        return self._values[variable]

    def _compute(self, variable: Any) -> Value:
        equation = _definitions(self.jaxpr).get(variable)
        if equation is None or not is_whole_scalar(variable):
            return None
        name = equation.primitive.name
        if name in CALLS:
            inner = type(self)(inner_jaxprs(equation)[0], self.deferred(equation.invars), self._on_grid)
            return inner.value(inner.jaxpr.outvars[equation.outvars.index(variable)])
        if name == "cond":
            return self._chosen(equation, equation.outvars.index(variable))
        if name in ("program_id", "num_programs", "axis_index"):
            return self._on_grid(equation)
        if name == "get":
            return self.read(equation)
        operands = [self.value(operand) for operand in equation.invars] if name in OPERATIONS else [None]
        if any(operand is None for operand in operands):
            return None
        return np.asarray(OPERATIONS[name](*operands)).astype(variable.aval.dtype, copy=False)

    def _chosen(self, cond: JaxprEqn, output: int) -> Value:
        """The grid walk defines a branch's results as it takes it. Anywhere else they are unknown."""
        return None

    def read(self, equation: JaxprEqn) -> Value:
        """What a `get` or a `swap` finds."""
        memory = self.value(equation.invars[0])
        if not isinstance(memory, Memory):
            return None
        memory.was_read = True
        if memory.values is None or (index := self.index(equation, memory.values.shape)) is None:
            return None
        return np.array(memory.values[index]) if memory.is_set is None or memory.is_set[index].all() else None

    def index(self, equation: JaxprEqn, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
        """The one element that a `get`, `swap` or `addupdate` names, if it names one."""
        leaves = equation.invars[1 if equation.primitive.name == "get" else 2 :]
        values = [self.value(leaf) for leaf in leaves]
        transforms = equation.params["tree"].unflatten(values)
        parts = getattr(transforms[0], "indices", ()) if len(transforms) == 1 else ()
        if len(parts) != len(shape) or not all(isinstance(part, int | np.ndarray) for part in parts):
            return None
        # Steps that do not take this branch may hold any index.
        return tuple(clamped(part, length) for part, length in zip(parts, shape, strict=True))


class BranchingFrame(Frame):
    """It takes branches itself, for code that the grid walk does not go through in order."""

    def _chosen(self, cond: JaxprEqn, output: int) -> Value:
        which, branches = self.value(cond.invars[0]), inner_jaxprs(cond)
        if which is None:
            return None
        which = clamped(which, len(branches))
        taken, operands = np.unique(which), self.deferred(cond.invars[1:])
        frames = [BranchingFrame(branches[number], operands, self._on_grid) for number in taken]
        values = [frame.value(frame.jaxpr.outvars[output]) for frame in frames]
        if any(value is None for value in values):
            return None
        return np.select([which == number for number in taken], values, values[0])
