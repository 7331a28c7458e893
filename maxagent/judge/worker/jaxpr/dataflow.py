"""Carrying facts forward through a jaxpr, into its calls, loops and branches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from maxagent.judge.worker.jaxpr import jaxprs

Fact = TypeVar("Fact")


class Dataflow(ABC, Generic[Fact]):
    """A loop's body is visited once, and again if what it hands to the next turn has changed."""

    @abstractmethod
    def of_constant(self, variable: Any) -> Fact:
        """`variable` is a literal, or an array that is built into the program."""

    @abstractmethod
    def of_result(self, equation: JaxprEqn, operands: list[Fact]) -> Fact:
        """For the results of an operation that is not entered."""

    @abstractmethod
    def merged(self, facts: Sequence[Fact]) -> Fact:
        """For a value that may be any of these."""

    def enters(self, equation: JaxprEqn) -> bool:
        return equation.primitive.name in (*jaxprs.CALLS, "scan", "while", "cond")

    def run(self, jaxpr: Jaxpr, arguments: Sequence[Fact]) -> list[Fact]:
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
        name, params, bodies = equation.primitive.name, equation.params, jaxprs.inner_jaxprs(equation)
        if name == "cond":
            branches = [self.run(body, operands[1:]) for body in bodies]
            return [self.merged(options) for options in zip(*branches, strict=True)]
        if name == "scan":
            fixed, count = jaxprs.scan_arity(equation)
            return self._loop(
                lambda carry: self.run(bodies[0], [*operands[:fixed], *carry, *operands[fixed + count :]]),
                operands[fixed : fixed + count],
            )
        if name == "while":
            tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

            def turn(carry: list[Fact]) -> list[Fact]:
                self.run(jaxprs.opened(params["cond_jaxpr"]), [*operands[:tested], *carry])
                return self.run(jaxprs.opened(params["body_jaxpr"]), [*operands[tested:fixed], *carry])

            return self._loop(turn, operands[fixed:])
        return self.run(bodies[0], operands)

    def _loop(self, turn: Callable[[list[Fact]], list[Fact]], initial: list[Fact]) -> list[Fact]:
        """`turn` takes what is carried, and returns that followed by the loop's other results."""
        first = [self.merged([fact]) for fact in initial]
        results = turn(first)
        carry = [self.merged(pair) for pair in zip(first, results, strict=False)]
        if carry != first:
            results = turn(carry)
        return [*(self.merged(pair) for pair in zip(carry, results, strict=False)), *results[len(carry) :]]
