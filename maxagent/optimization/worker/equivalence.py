"""Running a hot spot's workload beside another trace of its region, to see whether one can stand in for the other."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from maxagent.judge.worker.public import all_equations, compiling_quickly, summarise
from maxagent.optimization.emitted.batches import BatchAxes, in_pieces
from maxagent.optimization.worker.comparison import gradient_error, gradient_of, relative_error, tolerance_for

_MOST_FLOPS = 2e11  # A few seconds on a CPU.
_MOST_FLOPS_WITH_GRADIENTS = 2e10  # A backward pass holds every step in memory.
_NOT_IN_A_WORKLOAD = {"stop_gradient", "custom_jvp_call"}


class Equivalence:
    """Compares traces with the workload in `source`. `source_of` writes a trace as a workload, for its inputs."""

    def __init__(self, source: str, source_of: Callable[[Any], str]) -> None:
        self._workload = _function_in(source, "workload")
        self._source_of = source_of
        self._verdicts: dict[tuple[Any, int], bool] = {}

    def holds(self, jaxpr: Any, axes: BatchAxes | None, pieces: int) -> bool:
        """Whether the workload gives the jaxpr's results, when it takes the batch in so many pieces."""
        if (jaxpr, pieces) not in self._verdicts:
            try:
                with compiling_quickly():
                    self._verdicts[jaxpr, pieces] = self._compare(jaxpr, axes, pieces)
            except Exception:  # The workload may refuse these shapes in any way.
                self._verdicts[jaxpr, pieces] = False
        return self._verdicts[jaxpr, pieces]

    def changes_gradient(self, jaxpr: Any) -> bool:
        """Whether the jaxpr's gradient is known to differ from the workload's, which has only its values."""
        closed = ClosedJaxpr(jaxpr, [])
        has_own_rules = any(equation.primitive.name in _NOT_IN_A_WORKLOAD for equation in all_equations(jaxpr))
        if not has_own_rules or summarise(closed).flops > _MOST_FLOPS_WITH_GRADIENTS:
            return False
        with compiling_quickly():
            drawn = self._inputs_for(jaxpr)
            actual, expected = (jax.jit(gradient_of(code, drawn)) for code in (self._results, jaxpr_as_fun(closed)))
            try:
                error = gradient_error(actual(*drawn), expected(*drawn))
            except (ValueError, NotImplementedError):  # The rule stood in for an operation that has no gradient.
                return True
        return error > tolerance_for(drawn, runs_on_a_chip=False)

    def _results(self, *arrays: Any) -> list[Any]:
        return jax.tree.leaves(self._workload(*arrays))

    def _inputs_for(self, jaxpr: Any) -> list[Any]:
        return list(jax.jit(_function_in(self._source_of(jaxpr), "create_inputs"))())

    def _compare(self, jaxpr: Any, axes: BatchAxes | None, pieces: int) -> bool:
        closed = ClosedJaxpr(jaxpr, [])
        if summarise(closed).flops > _MOST_FLOPS:
            return False
        workload = jax.jit(in_pieces(self._results, axes, pieces) if axes else self._results)
        region = jax.jit(jaxpr_as_fun(closed))
        drawn = self._inputs_for(jaxpr)
        cases = [drawn]
        if axes:
            # Samples that are alike would hide a statistic of the batch, and unlike ones a capacity that they share.
            cases += [list(map(change, drawn, axes.inputs)) for change in (_with_uneven_samples, _with_equal_rows)]
        tolerance = tolerance_for(drawn, runs_on_a_chip=False)
        return all(relative_error(workload(*arrays), region(*arrays)) <= tolerance for arrays in cases)


def _function_in(source: str, name: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace[name]


def _with_uneven_samples(array: Any, axis: int | None) -> Any:
    if axis is None or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    share = jax.lax.broadcasted_iota(jnp.float32, array.shape, axis) / array.shape[axis]
    return (array * (0.25 + 2 * share) + share).astype(array.dtype)


def _with_equal_rows(array: Any, axis: int | None) -> Any:
    if axis is None:
        return array
    first_row = array.reshape(math.prod(array.shape[: max(axis + 1, array.ndim - 1)]), -1)[0]
    return jnp.broadcast_to(first_row.reshape(array.shape[max(axis + 1, array.ndim - 1) :]), array.shape)
