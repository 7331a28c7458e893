"""Running a hot spot's workload beside another trace of its region, to see whether one can stand in for the other."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.worker.public import summarise
from maxagent.optimization.emitted.batches import BatchAxes, in_pieces
from maxagent.optimization.worker.comparison import relative_error, tolerance_for

_MOST_FLOPS = 2e11  # A few seconds on a CPU.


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
                self._verdicts[jaxpr, pieces] = self._compare(jaxpr, axes, pieces)
            except Exception:  # The workload may refuse these shapes in any way.
                self._verdicts[jaxpr, pieces] = False
        return self._verdicts[jaxpr, pieces]

    def _compare(self, jaxpr: Any, axes: BatchAxes | None, pieces: int) -> bool:
        closed = ClosedJaxpr(jaxpr, [])
        if summarise(closed).flops > _MOST_FLOPS:
            return False

        def whole(*arrays: Any) -> list[Any]:
            return jax.tree.leaves(self._workload(*arrays))

        workload = jax.jit(in_pieces(whole, axes, pieces) if axes else whole, compiler_options=QUICK_COMPILE)
        region = jax.jit(jaxpr_as_fun(closed), compiler_options=QUICK_COMPILE)
        drawn = list(jax.jit(_function_in(self._source_of(jaxpr), "create_inputs"), compiler_options=QUICK_COMPILE)())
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
