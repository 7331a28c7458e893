"""Putting one migrated module through the trials that PyTorch's went through."""

import contextlib
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from maxagent.migration.protocol.arrays import load_arrays, save_arrays
from maxagent.migration.protocol.axes import MeshSizes, ParameterAxes
from maxagent.migration.protocol.cases import ActualResult, Case, CaseReplay, Trial
from maxagent.migration.protocol.labels import ResultLabel
from maxagent.migration.protocol.slow_lines import SlowLine
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.worker.jax.arrays import dtype_name, load_inputs, to_numpy
from maxagent.migration.worker.jax.axis_names import infer_axes
from maxagent.migration.worker.jax.draws import shared_draws
from maxagent.migration.worker.jax.recompiling import RecompileWatch, changing_attribute_lines, line_that_changes
from maxagent.migration.worker.jax.runs import JaxRunner, attribute_values
from maxagent.migration.worker.jax.state import PythonState
from maxagent.migration.worker.shared.draws import TrialDraws
from maxagent.migration.worker.shared.project_errors import project_error
from maxagent.migration.worker.shared.results import LabelledArrays
from maxagent.migration.worker.shared.time_limits import TookTooLong, time_limit
from maxagent.migration.worker.shared.weight_statistics import as_first_seen, statistics_of

_LONGEST_WEIGHTS_ERROR = 400
_TRACING_SECONDS = 20  # Tracing unrolls a function's loops.
_CALLS_TO_SETTLE = 2  # The first may fill a cache, which is one more shape for jit.


class _HiddenWrite(Exception):
    """The model writes into a container that NNX does not follow, so that under jit it would do so only once."""

    def __init__(self, attribute: str) -> None:
        super().__init__(f"it writes into {attribute}, which jit takes for a constant")
        self.attribute = attribute


@dataclass
class _Pass:
    """The forward or the backward pass, in both of the ways in which it can run."""

    jitted: Callable[..., LabelledArrays]
    eager: Callable[..., LabelledArrays]
    jit_has_failed: bool = False  # In its last trial.


class TrialReplayer:
    """Replays the trials of one case on `model`, and saves their results in the working folder.

    It fills `replay` in as it goes, so that what finished before an exception is kept.
    """

    def __init__(
        self, case: Case, model: Any, runner: JaxRunner, recorded: Path, root: Path, replay: CaseReplay
    ) -> None:
        self._case, self._model, self._runner = case, model, runner
        self._recorded, self._root, self._replay = recorded, root, replay
        self._forward = _Pass(nnx.jit(self._traced_forward), runner.forward)
        self._backward = _Pass(nnx.jit(runner.backward), runner.backward)
        self._state = PythonState(model)  # As it was at the start of the trial.
        self._mesh: jax.sharding.Mesh | None = None
        self._traces = 0  # Of the forward pass.

    def note_initialisation(self) -> None:
        """Describe the model's own weights and random streams, before PyTorch's weights replace them."""
        statistics = {key: statistics_of(np.asarray(weight[...])) for key, weight in self._model.state_dict().items()}
        self._replay.fresh_statistics = as_first_seen(self._model, statistics)
        streams = (node for _, node in nnx.iter_graph(self._model) if isinstance(node, nnx.RngKey))
        keys = [jax.random.key_data(stream[...]).tobytes() for stream in streams]
        self._replay.streams_differ = len(set(keys)) == len(keys)

    def load_weights(self) -> bool:
        """Give the model PyTorch's weights, and say whether they fit."""
        weights = load_arrays(self._recorded, self._case.weights_file)
        try:
            importlib.import_module(SUPPORT_MODULE).load_state_dict(self._model, weights)
        except ValueError as error:
            self._replay.weights_error = " ".join(str(error).split())[:_LONGEST_WEIGHTS_ERROR]
            return False
        return True

    def shard(self, sizes: MeshSizes) -> None:
        """Shard the model, and from now on its inputs, with the project's own support library and tables."""
        support = importlib.import_module(SUPPORT_MODULE)
        self._mesh = support.make_mesh(**sizes)
        arrays = [parameter[...] for parameter in support.shard(self._model, self._mesh).parameters()]
        if total := sum(array.nbytes for array in arrays):
            held = sum(array.addressable_shards[0].data.nbytes for array in arrays)
            self._replay.share = held / total * math.prod(size for name, size in sizes.items() if name != "data")

    def logical_axes(self) -> ParameterAxes:
        """Infer them from the first trial, whose trace jit still has."""
        self._model.train(False)
        self._state = PythonState(self._model)
        try:
            with shared_draws():
                return infer_axes(self._model, self._forward.jitted, self._inputs(self._case.trials[0]))
        finally:
            self._state.restore()  # A later example may yield the same model.

    def run_trials(self) -> None:
        """Raises whatever the model raises when it runs eagerly."""
        is_function = self._case.function is not None
        for trial in self._case.trials:
            self._replay.trial = trial.index
            self._model.train(trial.training)
            if is_function and not trial.gradients:
                self._save(trial, self._run_function(trial))
                if trial.index == 0:
                    self._note_slow_lines_of_function(trial)
                continue
            with shared_draws(TrialDraws(of_function=is_function)):
                results = self._run_jitted_or_eagerly(trial)
            if results is not None:
                self._save(trial, results)
        if not (is_function or self._mesh or self._replay.jit_error) and self._case.trials[0].attributes:
            with contextlib.suppress(Exception):
                self._note_retracing(self._case.trials[0])

    def _run_function(self, trial: Trial) -> LabelledArrays:
        """A function is called as the migrated code calls it, which is without jit."""
        self._state = PythonState(self._model)
        draws = TrialDraws(of_function=True, counts=not trial.training)
        with shared_draws(draws), RecompileWatch(self._root) as watch:
            results = self._run(trial, self._forward.eager)
        if trial.index == 0:
            self._replay.slow_lines += watch.slow_lines()
        return draws.probabilities | results

    def _note_slow_lines_of_function(self, trial: Trial) -> None:
        """Find the first line that jit cannot trace."""
        self._state = PythonState(self._model)
        draws = TrialDraws(of_function=True, counts=True)
        try:
            with shared_draws(draws), time_limit(_TRACING_SECONDS):
                nnx.eval_shape(self._only_traced, nnx.clone(self._model), self._inputs(trial))
        except TookTooLong:
            pass
        except Exception as error:
            self._replay.jit_error = self._kind_and_place(error)
            # One that writes files, or gives only Python's values, has to leave JAX.
            if any(result.dtype and result.label.text.startswith("output") for result in trial.expected):
                self._note_eager_line(error)
        finally:
            self._state.restore()

    def _only_traced(self, model: Any, inputs: list[jax.Array]) -> None:
        self._runner.outputs(model, inputs)

    def _note_retracing(self, trial: Trial) -> None:
        """Find the attributes for which jit traces and compiles the model again on every call."""
        model, inputs = nnx.clone(self._model).eval(), self._inputs(trial)
        self._state = PythonState(self._model)
        try:
            with shared_draws():
                for _ in range(_CALLS_TO_SETTLE):
                    self._forward.jitted(model, inputs)
                traces, before = self._traces, nnx.clone(model)
                self._forward.jitted(model, inputs)
            if self._traces > traces:
                self._replay.slow_lines += changing_attribute_lines(before, model, trial.attributes, self._root)
        finally:
            self._state.restore()

    def _note_eager_line(self, error: Exception) -> None:
        if isinstance(error, _HiddenWrite):
            file, line = line_that_changes(self._model, error.attribute, self._root)
            cause = str(error)
        else:
            raised = project_error(error, self._root)
            file, line = raised.file, raised.line
            needs_values = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
            cause = f"it needs an array's values ({raised.kind})" if needs_values else f"jit raises {raised.kind}"
        if file and line:
            self._replay.slow_lines.append(SlowLine(file, line, "eager", cause))

    def _save(self, trial: Trial, results: LabelledArrays) -> None:
        arrays = {label.name: to_numpy(array) for label, array in results.items()}
        save_arrays(Path(), self._case.results_file(trial), arrays)
        listed = [ActualResult(label=label, dtype=dtype_name(array)) for label, array in results.items()]
        self._replay.finished[trial.index] = listed

    def _run_jitted_or_eagerly(self, trial: Trial) -> LabelledArrays | None:
        """None if JAX cannot take the gradients that the trial asks for."""
        self._state = PythonState(self._model)
        model_pass = self._backward if trial.gradients else self._forward
        jit_error: Exception | None = None
        # An edge case has the shapes of the trial before it, so jit would fail in the same way.
        if not (trial.is_edge and model_pass.jit_has_failed):
            model_pass.jit_has_failed = False
            try:
                return self._run(trial, model_pass.jitted)
            except Exception as error:
                jit_error = error
            model_pass.jit_has_failed = True
            self._state.restore()
        try:
            results = self._run(trial, model_pass.eager)
        except jax.errors.JAXTypeError as error:
            # A model that leaves JAX for Python or NumPy can be neither jitted nor differentiated.
            if not (trial.gradients and self._replay.jit_error):
                raise
            self._replay.gradient_error = self._kind_and_place(error)
            self._state.restore()
            return None
        if jit_error and self._replay.jit_error is None:
            cause = str(jit_error) if isinstance(jit_error, _HiddenWrite) else self._kind_and_place(jit_error)
            self._replay.jit_error = f"{trial.description}, {cause}"
            self._note_eager_line(jit_error)
        return results

    def _inputs(self, trial: Trial) -> list[jax.Array]:
        inputs = load_inputs(self._recorded, self._case.inputs_file(trial), trial.dtypes)
        return importlib.import_module(SUPPORT_MODULE).shard_batch(inputs, self._mesh) if self._mesh else inputs

    def _run(self, trial: Trial, run_pass: Callable[..., LabelledArrays]) -> LabelledArrays:
        inputs = self._inputs(trial)
        if trial.gradients:
            cotangents = jax.tree.map(np.float32, trial.cotangents)
            gradients = run_pass(self._model, inputs, cotangents)
            self._state.restore()
            return gradients
        model = nnx.clone(self._model) if trial.is_edge else self._model
        results = dict(run_pass(model, inputs))
        # These are read from outside the call, as a training loop would read them.
        results |= attribute_values(model, trial.attributes)
        results |= {ResultLabel.of_buffer(path): buffer[...] for path, buffer in model.named_buffers()}
        if trial.is_edge:
            self._state.restore()
        return results

    def _traced_forward(self, model: Any, inputs: list[jax.Array]) -> LabelledArrays:
        self._traces += 1
        results = self._runner.forward(model, inputs)
        # NNX has copied the containers that it follows, so a write that shows in the original is one that it misses.
        if hidden := self._state.changed().intersection(self._runner.changed_attributes):
            raise _HiddenWrite(min(hidden))
        return results

    def _kind_and_place(self, error: Exception) -> str:
        """JAX's errors from tracing run to pages, so their messages are left out."""
        raised = project_error(error, self._root)
        return raised.kind + raised.place
