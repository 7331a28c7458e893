"""Forward dataflow analysis of a jaxpr, which follows values into its calls, loops and branches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs

Fact = TypeVar("Fact")


class Dataflow(ABC, Generic[Fact]):
    """An analysis that gives each value of a jaxpr a `Fact`. A subclass says how facts arise and combine.

    It seeks no fixed point. A loop's body is visited once, and once more if the facts of its carry have changed.
    """

    @abstractmethod
    def of_constant(self, variable: Any) -> Fact:
        """Return the fact for a literal, or for an array that is built into the program."""

    @abstractmethod
    def of_result(self, equation: JaxprEqn, operands: list[Fact]) -> Fact:
        """Return the fact for all results of an equation that is not entered."""

    @abstractmethod
    def merged(self, facts: Sequence[Fact]) -> Fact:
        """Return the fact for a value that may be any of several."""

    def enters(self, equation: JaxprEqn) -> bool:
        """Whether to follow values into the equation's jaxprs, instead of calling `of_result`."""
        return equation.primitive.name in (*jaxprs.CALLS, "scan", "while", "cond")

    def run(self, jaxpr: Jaxpr, arguments: Sequence[Fact]) -> list[Fact]:
        """Return the facts of the jaxpr's outputs, given those of its arguments."""
        facts: dict[Any, Fact] = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> Fact:
            is_constant = isinstance(variable, Literal) or variable not in facts
            return self.of_constant(variable) if is_constant else facts[variable]

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if self.enters(equation):
                facts.update(zip(equation.outvars, self._enter(equation, operands), strict=True))
            else:
                facts.update(dict.fromkeys(equation.outvars, self.of_result(equation, operands)))
        return list(map(read, jaxpr.outvars))

    def _enter(self, equation: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        bodies = jaxprs.inner_jaxprs(equation)
        match equation.primitive.name:
            case "cond":
                branches = [self.run(body, operands[1:]) for body in bodies]
                return [self.merged(options) for options in zip(*branches, strict=True)]
            case "scan":
                scan = jaxprs.split_scan(equation, operands)
                return self._loop(lambda carry: self.run(bodies[0], [*scan.consts, *carry, *scan.scanned]), scan.carry)
            case "while":
                return self._while(equation, jaxprs.split_while(equation, operands))
            case _:
                return self.run(bodies[0], operands)

    def _while(self, equation: JaxprEqn, operands: jaxprs.WhileOperands[Fact]) -> list[Fact]:
        def iterate(carry: list[Fact]) -> list[Fact]:
            self.run(jaxprs.opened(equation.params["cond_jaxpr"]), [*operands.cond_consts, *carry])
            return self.run(jaxprs.opened(equation.params["body_jaxpr"]), [*operands.body_consts, *carry])

        return self._loop(iterate, operands.carry)

    def _loop(self, iterate: Callable[[list[Fact]], list[Fact]], initial: list[Fact]) -> list[Fact]:
        """Return the facts of a loop's results. `iterate` maps a carry to the next, followed by any other results."""
        first_carry = [self.merged([fact]) for fact in initial]
        results = iterate(first_carry)
        later_carry = [self.merged(pair) for pair in zip(first_carry, results, strict=False)]
        if later_carry != first_carry:
            results = iterate(later_carry)
        final_carry = [self.merged(pair) for pair in zip(later_carry, results, strict=False)]
        return final_carry + results[len(initial) :]
