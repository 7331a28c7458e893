"""Putting one migrated module through the trials that PyTorch's went through."""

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
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.worker.jax.arrays import dtype_name, load_inputs, to_numpy
from maxagent.migration.worker.jax.axis_names import infer_axes
from maxagent.migration.worker.jax.runs import JaxRunner, attribute_values, shared_draws
from maxagent.migration.worker.jax.state import PythonState
from maxagent.migration.worker.shared.project_errors import project_error
from maxagent.migration.worker.shared.results import LabelledArrays
from maxagent.migration.worker.shared.weight_statistics import as_first_seen, statistics_of

_LONGEST_WEIGHTS_ERROR = 400


class _HiddenWrite(Exception):
    """The model writes into a container that NNX does not follow, so that under jit it would do so only once."""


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
        for trial in self._case.trials:
            self._replay.trial = trial.index
            self._model.train(trial.training)
            with shared_draws():
                results = self._run_jitted_or_eagerly(trial)
            if results is not None:
                self._save(trial, results)

    def _save(self, trial: Trial, results: LabelledArrays) -> None:
        arrays = {label.name: to_numpy(array) for label, array in results.items()}
        save_arrays(Path(), self._case.results_file(trial), arrays)
        listed = [ActualResult(label=label, dtype=dtype_name(array)) for label, array in results.items()]
        self._replay.finished[trial.index] = listed

    def _run_jitted_or_eagerly(self, trial: Trial) -> LabelledArrays | None:
        """None if JAX cannot take the gradients that the trial asks for."""
        self._state = PythonState(self._model)
        model_pass = self._backward if trial.gradients else self._forward
        jit_error = None
        # An edge case has the shapes of the trial before it, so jit would fail in the same way.
        if not (trial.is_edge and model_pass.jit_has_failed):
            model_pass.jit_has_failed = False
            try:
                return self._run(trial, model_pass.jitted)
            except _HiddenWrite as error:
                jit_error = str(error)
            except Exception as error:
                jit_error = self._kind_and_place(error)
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
        if self._replay.jit_error is None:
            self._replay.jit_error = f"{trial.description}, {jit_error}"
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
        results = self._runner.forward(model, inputs)
        # NNX has copied the containers that it follows, so a write that shows in the original is one that it misses.
        if hidden := self._state.changed().intersection(self._runner.changed_attributes):
            raise _HiddenWrite(f"it writes into {min(hidden)}, which jit takes for a constant")
        return results

    def _kind_and_place(self, error: Exception) -> str:
        """JAX's errors from tracing run to pages, so their messages are left out."""
        raised = project_error(error, self._root)
        return raised.kind + raised.place
