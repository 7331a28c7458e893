"""Walking a jaxpr as a compiler sees it, with its calls inlined."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from maxagent.judge.worker.jaxpr import jaxprs

Value = TypeVar("Value")


@dataclass(frozen=True)
class Site:
    """An equation, with its index among those that are visited in its jaxpr."""

    equation: JaxprEqn
    index: int


class Inliner(ABC, Generic[Value]):
    """Visits a jaxpr's operations in order and enters its calls. A subclass says what stands for each value."""

    @abstractmethod
    def equations_in(self, jaxpr: Jaxpr) -> Sequence[JaxprEqn]:
        """The equations to visit. Compilers differ in what they drop as dead code."""

    @abstractmethod
    def literal(self, literal: Literal) -> Value:
        """The value for a literal. It is asked for at each use."""

    @abstractmethod
    def free_variable(self, variable: Var) -> Value:
        """The value for a variable that is neither bound nor computed, such as an array that is built into a jaxpr."""

    @abstractmethod
    def apply(self, equation: JaxprEqn, operands: list[Value], path: tuple[Site, ...]) -> Sequence[Value]:
        """The results of an operation that is not inlined. `path` has the calls around it, and then itself."""

    def is_inlined(self, equation: JaxprEqn) -> bool:
        return equation.primitive.name in jaxprs.CALLS

    def inline(self, jaxpr: Jaxpr, bound: Mapping[Var, Value], callers: tuple[Site, ...] = ()) -> list[Value]:
        """Visit the jaxpr with these values for its variables, and return the values of its outputs."""
        values = {variable: self.free_variable(variable) for variable in jaxpr.constvars if variable not in bound}
        values.update(bound)

        def value_of(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return self.literal(atom)
            if atom not in values:
                values[atom] = self.free_variable(atom)
            return values[atom]

        for index, equation in enumerate(self.equations_in(jaxpr)):
            operands = [value_of(atom) for atom in equation.invars]
            path = (*callers, Site(equation, index))
            if self.is_inlined(equation):
                results: Sequence[Value] = self._enter(equation, operands, path)
            else:
                results = self.apply(equation, operands, path)
            values.update(zip(equation.outvars, results, strict=False))
        return [value_of(atom) for atom in jaxpr.outvars]

    def _enter(self, call: JaxprEqn, operands: list[Value], path: tuple[Site, ...]) -> list[Value]:
        callee = jaxprs.inner_jaxprs(call)[0]
        # A call brings its constants along. A scope such as `run_scoped` takes them as its operands.
        is_call = call.primitive.name in jaxprs.CALLS
        parameters = callee.invars if is_call else [*callee.constvars, *callee.invars]
        return self.inline(callee, dict(zip(parameters, operands, strict=False)), path)
