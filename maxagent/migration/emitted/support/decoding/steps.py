"""A jaxpr as one flat list of the operations that its outputs need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core as jax_core

_INNER_JAXPRS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"), "call_jaxpr"),
}


@dataclass(eq=False)
class _Slot:
    """One array of a program. Its shape may be symbolic."""

    shape: tuple[Any, ...]
    dtype: Any

    @property
    def growing_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if _is_symbolic(size)]


class _Operation(NamedTuple):
    """One primitive of JAX, with its operands and results."""

    primitive: Any
    params: dict[str, Any]
    inputs: list[_Slot]
    outputs: list[_Slot]

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def depends_on_length(self) -> bool:
        has_growing_axes = any(slot.growing_axes for slot in (*self.inputs, *self.outputs))
        return has_growing_axes or _is_symbolic(tuple(self.params.values()))

    def bind(self, operands: Sequence[Any], **changed: Any) -> Any:
        return self.primitive.bind(*operands, **{**self.params, **changed})


def _is_symbolic(value: Any) -> bool:
    """Whether `value` is a size that depends on the length, or a tuple that holds one."""
    return any(map(_is_symbolic, value)) if isinstance(value, tuple | list) else jax.export.is_symbolic_dim(value)


class _Steps:
    """The steps of a closed jaxpr, with the functions that it calls inlined."""

    def __init__(self, closed: Any) -> None:
        self.literals: dict[_Slot, Any] = {}
        self.constants: dict[_Slot, Any] = {}  # Arrays that the code holds. They are passed in, like the inputs.
        self.inputs = [_Slot(aval.shape, aval.dtype) for aval in closed.in_avals]
        self.steps: list[_Operation] = []
        self.outputs = self._inline(closed, self.inputs)
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        self.steps = kept[::-1]

    def failed_checks(self) -> dict[_Slot, bool]:
        """Each flag that turns a whole array into NaN, with the value at which it does. A plain call raises there."""
        nans = {slot for slot, value in self.literals.items() if slot.dtype.kind == "f" and np.isnan(value).all()}
        flags = {}
        for step in self.steps:
            if step.name in ("convert_element_type", "broadcast_in_dim") and step.inputs[0] in nans:
                nans.update(step.outputs)
            elif step.name == "select_n" and not step.inputs[0].shape and nans.intersection(step.inputs):
                flags[step.inputs[0]] = step.inputs[-1] in nans
        return flags

    def _inline(self, closed: Any, inputs: Sequence[_Slot]) -> list[_Slot]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, inputs, strict=True))

        def new(variable: Any) -> _Slot:
            return _Slot(variable.aval.shape, variable.aval.dtype)

        def read(variable: Any) -> _Slot:
            if not isinstance(variable, jax_core.Literal):
                return slots[variable]
            self.literals[slot := new(variable)] = variable.val
            return slot

        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[variable] = new(variable)
            self.constants[slots[variable]] = value
        for equation in jaxpr.eqns:
            operands = [read(variable) for variable in equation.invars]
            if inner := _INNER_JAXPRS.get(equation.primitive.name):
                results = self._inline(equation.params[inner], operands)
            else:
                results = [new(variable) for variable in equation.outvars]
                self.steps.append(_Operation(equation.primitive, equation.params, operands, results))
            slots.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]
