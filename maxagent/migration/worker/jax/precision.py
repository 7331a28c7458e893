"""The migrated model's runs in bfloat16, and at a TPU's simulated matmul precision."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.protocol.cases import Case, PrecisionRun
from maxagent.migration.protocol.labels import by_name
from maxagent.migration.protocol.precision_results import PrecisionResults
from maxagent.migration.worker.jax.arrays import dtype_name, is_float, load_inputs, to_numpy
from maxagent.migration.worker.jax.draws import shared_draws
from maxagent.migration.worker.jax.runs import JaxRunner
from maxagent.migration.worker.jax.state import PythonState
from maxagent.migration.worker.jax.tpu_rounding import rounded_operands
from maxagent.migration.worker.shared.project_errors import project_error

# By default XLA may keep float32 between operations, which would hide a lost upcast on one back end and not another.
_ROUND_AS_WRITTEN = {"xla_allow_excess_precision": False}
_LONGEST_ERROR = 200

NamedArrays = dict[str, Any]


class _Operands(NamedTuple):
    """The arrays of one run, as jit takes them."""

    state: Any  # The model's.
    inputs: list[jax.Array]


class PrecisionRunner:
    """Repeats a case's first trial below float32. It copies the model, so later trials do not change its start."""

    def __init__(self, case: Case, model: Any, runner: JaxRunner, recorded: Path, root: Path) -> None:
        self._case, self._runner, self._recorded, self._root = case, runner, recorded, root
        self._model, self._python_state = nnx.clone(model), PythonState(model)
        self._graphs: dict[PrecisionRun, Any] = {}

    def run(self) -> None:
        """Make each of the case's precision runs, and save its `PrecisionResults` in the working folder."""
        self._model.train(False)
        first_trial = self._case.trials[0]
        try:
            with shared_draws():
                self._run_all(load_inputs(self._recorded, self._case.inputs_file(first_trial), first_trial.dtypes))
        finally:
            self._python_state.restore()

    def _run_all(self, inputs: list[jax.Array]) -> None:
        """All runs share one compile. One that jit cannot trace is repeated eagerly, for its outputs or its error."""
        operands = {run: self._prepare(run, inputs) for run in self._case.precision_runs}
        jitted = {}
        with contextlib.suppress(Exception):
            compiled = jax.jit(self._traceable_outputs, compiler_options=_ROUND_AS_WRITTEN)
            jitted = jax.block_until_ready(compiled(operands))
        has_train_mode = any(trial.training for trial in self._case.trials)
        for run in self._case.precision_runs:
            try:
                outputs = jitted[run] if run in jitted else self._outputs(run, operands[run])
                results = PrecisionResults(dtypes=_dtypes(outputs))
                if run == "bfloat16" and has_train_mode:
                    self._note_train_mode(results, operands[run], inputs)
                results.save(Path(), self._case, run, {name: to_numpy(array) for name, array in outputs.items()})
            except Exception as error:
                PrecisionResults(error=self._described(error)).save(Path(), self._case, run)

    def _prepare(self, run: PrecisionRun, inputs: list[jax.Array]) -> _Operands:
        """Split the run's model into its graph, which is kept here, and its arrays."""
        model = self._model
        if run == "bfloat16":
            model = nnx.clone(model)
            for variable in (*model.parameters(), *model.buffers()):
                variable.set_value(_to_bfloat16(variable[...]))
            inputs = [_to_bfloat16(array) for array in inputs]
        self._graphs[run] = nnx.graphdef(model)
        return _Operands(nnx.state(model), inputs)

    def _traceable_outputs(self, operands: dict[PrecisionRun, _Operands]) -> dict[PrecisionRun, NamedArrays]:
        outputs = {}
        for run in operands:
            with contextlib.suppress(Exception):
                outputs[run] = self._outputs(run, operands[run])
        return outputs

    def _outputs(self, run: PrecisionRun, operands: _Operands) -> NamedArrays:
        with rounded_operands() if run == "drift" else contextlib.nullcontext():
            return self._call(nnx.merge(self._graphs[run], operands.state, copy=True), operands.inputs)

    def _call(self, model: Any, inputs: list[jax.Array]) -> NamedArrays:
        self._python_state.restore()
        attributes = self._runner.changed_attributes if model.training else self._case.trials[0].attributes
        return by_name(self._runner.outputs(model, inputs, attributes))

    def _note_train_mode(self, results: PrecisionResults, operands: _Operands, float32_inputs: list[jax.Array]) -> None:
        try:
            results.training_dtypes = self._dtypes_in_train_mode(self._graphs["bfloat16"], operands)
        except Exception as error:
            with contextlib.suppress(Exception):  # What cannot be traced in float32 either says nothing of bfloat16.
                graph, state = nnx.split(self._model)
                self._dtypes_in_train_mode(graph, _Operands(state, float32_inputs))
                results.training_error = self._described(error)

    def _dtypes_in_train_mode(self, graph: Any, operands: _Operands) -> dict[str, str]:
        """The backward pass is traced too, since a gradient of the wrong dtype raises there. Nothing is compiled."""
        dtypes = {}

        def loss(parameters: Any, other_state: Any, inputs: list[jax.Array]) -> jax.Array:
            model = nnx.merge(graph, parameters, other_state, copy=True)
            model.train(True)
            outputs = self._call(model, inputs)
            dtypes.update(_dtypes(outputs))
            sums = (jnp.sum(array, dtype=jnp.float32) for array in outputs.values() if is_float(array))
            return sum(sums, jnp.zeros(()))

        parameters, other_state = nnx.split_state(operands.state, nnx.Param, ...)
        jax.eval_shape(jax.grad(loss, argnums=(0, 2), allow_int=True), parameters, other_state, operands.inputs)
        return dtypes

    def _described(self, error: Exception) -> str:
        return str(project_error(error, self._root, _LONGEST_ERROR))


def _dtypes(arrays: NamedArrays) -> dict[str, str]:
    return {name: dtype_name(array) for name, array in arrays.items()}


def _to_bfloat16(array: jax.Array) -> jax.Array:
    """Cast floats, and leave other arrays. NumPy does it, since JAX would compile a cast for each shape."""
    return jax.device_put(np.asarray(array).astype(jnp.bfloat16)) if is_float(array) else array
