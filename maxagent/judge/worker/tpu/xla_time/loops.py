"""How often XLA runs the body of a `scan` or a `while`, and what the loop keeps from one iteration to the next."""

from dataclasses import dataclass

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.worker.analysis import loop_carry, work
from maxagent.judge.worker.analysis.scalars import Frame
from maxagent.judge.worker.jaxpr import jaxprs

_MOST_ITERATIONS = 2**16  # A `while` that is longer than this is not counted.


@dataclass(frozen=True)
class Loop:
    """A loop whose body takes `constants` inputs, and then `carried` ones whose next values are its first outputs."""

    body: Jaxpr
    constants: int
    carried: int
    iterations: int | None  # It is None if it depends on data.
    unroll_factor: int = 1


def read_loop(equation: JaxprEqn) -> Loop:
    """Describe a `scan` or a `while`."""
    params = equation.params
    if equation.primitive.name == "scan":
        constants, carried = jaxprs.scan_arity(equation)
        return Loop(jaxprs.opened(params["jaxpr"]), constants, carried, params["length"], work.unroll_factor(equation))
    body = jaxprs.opened(params["body_jaxpr"])
    return Loop(body, params["body_nconsts"], len(body.outvars), _trip_count(equation))


def _trip_count(loop: JaxprEqn) -> int | None:
    """How many iterations a `while` takes, if its test depends on constants alone."""
    params = loop.params
    test, body = jaxprs.opened(params["cond_jaxpr"]), jaxprs.opened(params["body_jaxpr"])
    # Its operands are the test's constants, then the body's, and then what it carries.
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    operands = Frame(body, (), lambda _: None).deferred(loop.invars)
    carry = loop_carry.Carry(body, operands[body_start:carry_start], operands[carry_start:], lambda _: None)
    with np.errstate(all="ignore"):
        counts = carry.trip_counts(test, operands[:body_start], np.ones(1, bool), _MOST_ITERATIONS)
    return None if counts is None else int(counts[0])
