"""The migrated model's runs in bfloat16, and at a TPU's simulated matmul precision."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.protocol.cases import Case, Outputs, PrecisionRun
from maxagent.migration.worker.jax.tpu_rounding import rounded_operands

# A model and its input arrays in, and its outputs by name out.
Call = Callable[[Any, list[Any]], dict[str, Any]]

# By default XLA may keep float32 between operations, which would hide a lost upcast on one back end and not another.
_ROUND_AS_WRITTEN = {"xla_allow_excess_precision": False}


def record_runs(
    case: Case, model: Any, inputs: list[jax.Array], call: Call, describe: Callable[[BaseException], str]
) -> None:
    """All runs share one compile. One that jit cannot trace is repeated eagerly, to get its outputs or its error."""
    subjects = {
        run: _in_bfloat16(model, inputs) if run == "bfloat16" else (model, inputs) for run in case.precision_runs
    }
    graphs = {run: nnx.graphdef(subject) for run, (subject, _) in subjects.items()}
    arrays = {run: (nnx.state(subject), given) for run, (subject, given) in subjects.items()}

    def outputs_of(run: PrecisionRun, state: Any, given: list[Any]) -> dict[str, Any]:
        with rounded_operands() if run == "drift" else contextlib.nullcontext():
            return call(nnx.merge(graphs[run], state, copy=True), given)

    def traceable(arrays: dict[PrecisionRun, Any]) -> dict[PrecisionRun, dict[str, Any]]:
        found = {}
        for run, operands in arrays.items():
            with contextlib.suppress(Exception):
                found[run] = outputs_of(run, *operands)
        return found

    jitted = {}
    with contextlib.suppress(Exception):
        jitted = jax.block_until_ready(jax.jit(traceable, compiler_options=_ROUND_AS_WRITTEN)(arrays))
    for run in case.precision_runs:
        try:
            found = jitted[run] if run in jitted else outputs_of(run, *arrays[run])
            outputs = Outputs(dtypes={name: dtype_name(array) for name, array in found.items()})
            if run == "bfloat16" and any(trial.training for trial in case.trials):
                try:
                    outputs.training_dtypes = _dtypes_in_training(graphs[run], *arrays[run], call)
                except Exception as error:
                    with contextlib.suppress(Exception):  # What cannot be traced in float32 says nothing of bfloat16.
                        _dtypes_in_training(*nnx.split(model), inputs, call)
                        outputs.training_error = describe(error)
            outputs.save(Path(), case, run, {name: portable(array) for name, array in found.items()})
        except Exception as error:
            Outputs(error=describe(error)).save(Path(), case, run)


def _dtypes_in_training(graph: Any, state: Any, inputs: list[jax.Array], call: Call) -> dict[str, str]:
    """The backward pass is traced too, since a gradient of the wrong dtype raises there. Nothing is compiled."""
    dtypes = {}

    def loss(parameters: Any, rest: Any, inputs: list[jax.Array]) -> jax.Array:
        model = nnx.merge(graph, parameters, rest, copy=True)
        model.train(True)
        results = call(model, inputs)
        dtypes.update({name: dtype_name(array) for name, array in results.items()})
        floats = (array for array in results.values() if jnp.issubdtype(array.dtype, jnp.floating))
        return sum((jnp.sum(array, dtype=jnp.float32) for array in floats), jnp.zeros(()))

    jax.eval_shape(jax.grad(loss, argnums=(0, 2), allow_int=True), *nnx.split_state(state, nnx.Param, ...), inputs)
    return dtypes


def _in_bfloat16(model: Any, inputs: Sequence[jax.Array]) -> tuple[Any, list[jax.Array]]:
    clone = nnx.clone(model)
    for variable in (*clone.parameters(), *clone.buffers()):
        variable.set_value(_narrowed(variable[...]))
    return clone, [_narrowed(array) for array in inputs]


def _narrowed(array: jax.Array) -> jax.Array:
    """In NumPy, since JAX would compile a cast for each shape."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return jax.device_put(np.asarray(array).astype(jnp.bfloat16)) if is_float else array


def dtype_name(array: Any) -> str:
    """A Python number or a NumPy array has the dtype that jit would return it in."""
    return str(array.dtype if isinstance(array, jax.Array) else jax.dtypes.canonicalize_dtype(array.dtype))


def portable(array: Any) -> np.ndarray:
    """NumPy's files cannot hold bfloat16 or float8."""
    values = np.asarray(array)
    is_foreign = jnp.issubdtype(values.dtype, jnp.floating) and not np.issubdtype(values.dtype, np.floating)
    return values.astype(np.float32) if is_foreign else values
