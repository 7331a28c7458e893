"""Putting one PyTorch module through its trials, and writing down what JAX must reproduce.

Each trial is also rerun with numbers that are off by a rounding. How far its results move then is their noise,
for which the comparison makes allowance.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from maxagent.migration.protocol.arrays import save_arrays
from maxagent.migration.protocol.cases import Case, ExpectedResult, PrecisionRun, Trial
from maxagent.migration.protocol.differences import finite_difference, mask_weights
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.file_bytes import byte_difference
from maxagent.migration.protocol.labels import ResultLabel, by_name
from maxagent.migration.protocol.precision_results import PRECISION_SECONDS, PrecisionResults
from maxagent.migration.protocol.stages import FatalStages
from maxagent.migration.worker.shared.draws import drew_from_python
from maxagent.migration.worker.shared.stages import StageLost, stage
from maxagent.migration.worker.torch.edge_cases import EDGE_CASES, EdgeCaseFinder
from maxagent.migration.worker.torch.function_checks import why_incomparable
from maxagent.migration.worker.torch.functions import FunctionModule
from maxagent.migration.worker.torch.modes import CoarsestProduct, WorkCounter
from maxagent.migration.worker.torch.observer import TrialObserver
from maxagent.migration.worker.torch.precision import run_in_bfloat16, to_bfloat16
from maxagent.migration.worker.torch.rounding import RoundingNoise
from maxagent.migration.worker.torch.runs import CallResults, TorchRunner
from maxagent.migration.worker.torch.state import StateCopy
from maxagent.migration.worker.torch.tensors import Tensors, dtype_in_jax, save_inputs, to_numpy
from maxagent.migration.worker.torch.variations import jittered, redrawn, with_larger_batch
from maxagent.migration.worker.torch.weights import perturb, redraw_large_weights, weights_of

_EXAMPLE_SECONDS = 300
_LEAST_SECONDS, _TIMES_THE_FIRST = 30, 60  # What a later trial may take.
# Normalising over a few values magnifies noise, and by very different amounts from run to run.
_RERUNS_WITH_BATCH_STATISTICS = 4
_MOST_SEPARATE_LOSSES = 4
# In elements that a call makes, summed over the edge cases. Each costs as much as all the ordinary trials together.
_WORK_FOR_EDGE_CASES = 2**27
_WORK_FOR_NEW_SHAPES = 2**19  # A function runs without jit, where each operation is compiled for each shape.
_LONGEST_ERROR = 200
_OUTSIDE_THE_DOMAIN = "these inputs are outside the module's domain"

Result = TypeVar("Result")


class TrialRecorder:
    """Runs the trials of one case, and saves their weights, inputs and results in the working folder."""

    def __init__(
        self, case: Case, runner: TorchRunner, root: Path, observer: TrialObserver, fatal: FatalStages
    ) -> None:
        self._case, self._runner, self._model, self._root = case, runner, runner.model, root
        self._observer, self._fatal, self._folder = observer, fatal, Path.cwd()
        self._trials: list[Trial] = []
        self._notes: set[str] = set()
        self._inherited_noise: dict[ResultLabel, float] = {}  # What the last call left in buffers and attributes.
        self._unrepeatable: set[ResultLabel] = set()  # Attributes such as the time of day.
        self._seconds_per_trial: float = _EXAMPLE_SECONDS
        self._product_epsilon = 0.0
        self._work_per_call = 0

    def record(self) -> None:
        """Fill the case in. Raises whatever the example as given raises, or `StageLost`.

        Any further trial that PyTorch refuses is left out.
        """
        case, runner = self._case, self._runner
        if isinstance(self._model, FunctionModule):
            with StateCopy(self._model).in_use():  # Other examples may use the same objects.
                self._record_function(self._model)
        else:
            self._record_module()
        case.trials, case.notes, case.argument_tree = self._trials, sorted(self._notes), runner.argument_tree
        case.call_sites = runner.call_sites
        case.draws_in_eval, case.changes_inputs = runner.draws_in_eval, runner.changes_inputs

    def _record_module(self) -> None:
        with self._stage("as given", _EXAMPLE_SECONDS):
            started = time.monotonic()
            self._case.seeded_weights = redraw_large_weights(self._model)
            self._perturb_weights()
            self._save_weights()
            # It is used last, so that nothing which it leaves in the project's globals can reach the trials.
            bfloat16_state = StateCopy(self._model, to_bfloat16, to_bfloat16) if self._is_float32() else None
            first = self._record_first_call("in eval mode", started)
        # These two start from the state that the next call starts from, so that under jit they share its program.
        has_gradients = self._try_gradients()
        self._try_edge_cases(has_gradients)
        self._try_further_calls(first)
        self._case.precision_runs = self._try_bfloat16(bfloat16_state, first) if bfloat16_state else []

    def _record_function(self, function: FunctionModule) -> None:
        given = self._runner.inputs
        with self._stage("as given", _EXAMPLE_SECONDS):
            started = time.monotonic()
            self._case.seeded_weights = redraw_large_weights(function)
            perturb(function.eval(), constants=False)
            save_arrays(self._folder, self._case.given_files_file, function.prepare_files(self._root))
            self._case.incomparable = why_incomparable(function, self._runner)
            if self._case.incomparable:
                return
            self._perturb_weights()
            self._save_weights()
            first = self._record_first_call("as given", started)
        function.plan.only_returns = function.only_returns and not first.attributes
        is_differentiable = any(label.kind == "output" for label in first.differentiable) and not function.wrote_files
        self._try_edge_cases(is_differentiable and self._try_gradients())
        fresh = [redrawn(tensor) for tensor in given]
        self._optional(Trial(description="on a second call"), self._record_call, fresh)
        if self._work_per_call <= _WORK_FOR_NEW_SHAPES and (larger := with_larger_batch(given)):
            self._optional(Trial(description="with another batch size"), self._record_call, larger)
        if is_differentiable and function.plan.modules:
            self._optional(Trial(description="in train mode", training=True), self._record_call, given)

    def _record_first_call(self, description: str, started: float) -> CallResults:
        first = self._record_call(Trial(description=description), self._runner.inputs)
        seconds = time.monotonic() - started
        self._seconds_per_trial = min(_EXAMPLE_SECONDS, _LEAST_SECONDS + _TIMES_THE_FIRST * seconds)
        return first

    # Before the first trial

    def _perturb_weights(self) -> None:
        """Vary the weights that are constant, unless the model then fails. That first call also measures it."""
        perturb(self._model, constants=False)
        with_constants = {key: weight.clone() for key, weight in weights_of(self._model).items()}
        perturb(self._model, constants=True)
        self._model.eval()
        products, counter = CoarsestProduct(), WorkCounter()
        try:
            with products, counter:
                self._probe(self._runner.inputs)
        except Exception:  # Some constant was an exponent or a size.
            self._model.load_state_dict(with_constants, strict=False)
        self._product_epsilon, self._work_per_call = products.epsilon, counter.work

    def _save_weights(self) -> None:
        weights = {key: to_numpy(weight) for key, weight in weights_of(self._model).items()}
        save_arrays(self._folder, self._case.weights_file, weights)

    def _is_float32(self) -> bool:
        tensors = *self._model.parameters(), *self._runner.inputs
        return all(tensor.dtype == torch.float32 for tensor in tensors if tensor.is_floating_point())

    def _probe(self, inputs: Tensors) -> None:
        """Raise unless the model accepts the inputs. This leaves no trace in the model or in the observations."""
        with StateCopy(self._model).in_use(), self._observer.paused():
            if self._runner.outputs(inputs).has_nan("output"):
                raise ValueError(_OUTSIDE_THE_DOMAIN)

    # Which trials there are

    def _try_gradients(self) -> bool:
        """Returns whether PyTorch can take them."""
        gradients = self._optional(Trial(description="in the backward pass", gradients=True), self._record_backward)
        if gradients is None:
            return False
        for label in _separate_losses(gradients.differentiable):
            trial = Trial(description=f"in the backward pass from {label.name}", gradients=True)
            self._optional(trial, self._record_backward, [label])
        return True

    def _try_edge_cases(self, has_gradients: bool) -> None:
        finder = EdgeCaseFinder(self._runner.inputs, self._probe, self._work_per_call)
        affordable = max(1, _WORK_FOR_EDGE_CASES // self._work_per_call)
        for description in EDGE_CASES:
            trial = Trial(description=description, is_edge=True)
            inputs = self._optional(trial, lambda trial: finder.inputs(trial.description))
            if not inputs:
                continue
            if not affordable:
                self._notes.add("an example is so large that not every edge was tried on it")
                break
            affordable -= 1
            gradients_are_specified = self._optional(trial, self._record_edge_case, inputs)
            if has_gradients and gradients_are_specified:
                trial = Trial(description=f"in the backward pass {description}", gradients=True, is_edge=True)
                self._optional(trial, self._record_edge_case, inputs)

    def _try_further_calls(self, first: CallResults) -> None:
        """These run one after another on the model itself, so that its state carries over."""
        given = self._runner.inputs
        fresh = [redrawn(tensor) for tensor in given]
        self._optional(Trial(description="in eval mode, on fresh inputs"), self._record_call, fresh)
        if larger := with_larger_batch(given):
            self._optional(Trial(description="with another batch size"), self._record_call, larger)
        trained = self._optional(Trial(description="in train mode", training=True), self._record_call, given)
        if trained:
            training_losses = [label for label in trained.differentiable if label not in first.differentiable]
            if training_losses:
                trial = Trial(description="in the backward pass in train mode", training=True, gradients=True)
                self._optional(trial, self._record_backward, training_losses)
        self._optional(Trial(description="in train mode, on a second call", training=True), self._record_call, fresh)

    def _try_bfloat16(self, bfloat16_state: StateCopy, first: CallResults) -> list[PrecisionRun]:
        """Returns the precision runs on which JAX can be compared."""
        training_attributes = next((trial.attributes for trial in self._trials if trial.training), None)
        try:
            with self._stage("in bfloat16", PRECISION_SECONDS), self._observer.tentatively(), bfloat16_state.in_use():
                self._model.eval()
                with torch.random.fork_rng(devices=[]):
                    results, arrays = run_in_bfloat16(self._runner, first, training_attributes)
        except StageLost as problem:
            self._notes.add(f"it was not compared in bfloat16, where PyTorch {problem}")
            PrecisionResults(finished=False, error=str(problem)).save(self._folder, self._case, "bfloat16")
            return ["drift"]
        except (Exception, SystemExit) as error:
            refusal = RaisedError.of(error, self._root, _LONGEST_ERROR)
            PrecisionResults(error=str(refusal)).save(self._folder, self._case, "bfloat16")
            return ["drift"]
        results.save(self._folder, self._case, "bfloat16", arrays)
        return ["bfloat16", "drift"]

    def _optional(self, trial: Trial, attempt: Callable[..., Result], *args: Any) -> Result | None:
        """Call `attempt(trial, *args)` as a stage. None if PyTorch refuses the trial, or does not survive it."""
        try:
            with self._stage(trial.description, self._seconds_per_trial), self._observer.tentatively():
                return attempt(trial, *args)
        except StageLost as problem:
            self._notes.add(f"it was not compared {trial.description}, where PyTorch {problem}")
        except (Exception, SystemExit):
            pass
        return None

    def _stage(self, name: str, seconds: float) -> contextlib.AbstractContextManager[None]:
        return stage(f"case {self._case.example} {self._case.path} {name}", seconds, self._fatal)

    # How each kind of trial is recorded

    def _record_call(self, trial: Trial, inputs: Tensors) -> CallResults:
        self._model.train(trial.training)
        # These go first, so that a trial which PyTorch refuses leaves the model's state as it was.
        reruns = self._jittered_runs(trial, self._runner.forward, inputs)
        is_as_given = not self._trials
        if not is_as_given and reruns[0].has_nan("output"):
            raise ValueError(_OUTSIDE_THE_DOMAIN)
        self._find_unrepeatable_attributes(inputs, reruns[0])
        results = self._runner.forward(inputs)
        expected = self._save(trial, inputs, results, reruns)
        state = [result for result in expected if result.label.kind in ("buffer", "attribute")]
        self._inherited_noise = {result.label: result.largest_noise for result in state} if trial.training else {}
        return results

    def _record_backward(self, trial: Trial, only: Sequence[ResultLabel] | None = None) -> CallResults:
        inputs = self._runner.inputs
        with StateCopy(self._model).in_use():
            results = self._runner.backward(inputs, only=only)
        run = functools.partial(self._runner.backward, attributes=results.attributes, only=only)
        self._save(trial, inputs, results, self._jittered_runs(trial, run, inputs))
        return results

    def _record_edge_case(self, trial: Trial, inputs: Tensors) -> bool:
        """Returns whether PyTorch specifies the gradients on these inputs."""
        run = self._runner.backward if trial.gradients else self._runner.forward
        attributes = self._trials[0].attributes if trial.gradients else None
        with StateCopy(self._model).in_use():
            results = run(inputs, attributes)
        if results.has_nan("output", "submodule"):
            raise ValueError(_OUTSIDE_THE_DOMAIN)
        if self._runner.last_call_drew_unshared:  # A draw that the example all but forces is a toss-up at a tie.
            raise ValueError("its draws cannot be replayed")
        # Jittering the inputs would undo the ties and zeros, so here each operation's result is moved.
        reruns, modes = [], [RoundingNoise(seed=0, sign=1), RoundingNoise(seed=0, sign=-1)]
        for mode in modes:
            with StateCopy(self._model).in_use(), self._observer.paused(), mode:
                reruns.append(run(inputs, results.attributes))
        self._save(trial, inputs, results, reruns)
        return not any(mode.wrote_a_place_twice for mode in modes)

    def _jittered_runs(self, trial: Trial, run: Callable[[Tensors], CallResults], inputs: Tensors) -> list[CallResults]:
        """Run the trial on weights, buffers and inputs that are off by a rounding."""
        has_batch_statistics = trial.training and any(key.endswith("running_var") for key in weights_of(self._model))
        reruns = []
        for _ in range(_RERUNS_WITH_BATCH_STATISTICS if has_batch_statistics else 1):
            with StateCopy(self._model, jittered, jittered).in_use(), self._observer.paused():
                reruns.append(run([jittered(tensor) for tensor in inputs]))
        return reruns

    def _find_unrepeatable_attributes(self, inputs: Tensors, rerun: CallResults) -> None:
        """A Python float that two identical calls leave with different values, such as a time, cannot be compared."""
        python_floats = [
            label
            for label, array in rerun.arrays.items()
            if label.kind == "attribute" and label not in rerun.dtypes and array.dtype == float and array.size
        ]
        if not python_floats:
            return
        with StateCopy(self._model).in_use():
            first = self._runner.outputs(inputs, rerun.attributes).arrays
        with StateCopy(self._model).in_use():
            second = self._runner.outputs(inputs, rerun.attributes).arrays
        for label in python_floats:
            if not np.array_equal(first.get(label, 0), second.get(label, 0)):
                self._unrepeatable.add(label)

    def _save(
        self, trial: Trial, inputs: Tensors, results: CallResults, reruns: list[CallResults]
    ) -> list[ExpectedResult]:
        """Fill the trial in, write its arrays and add it to the case."""
        if drew_from_python():
            self._runner.draws_in_eval |= not trial.training
            self._notes.add("it draws from Python's or NumPy's global generator, and under jit those draws are frozen")
        floats = [tensor for tensor in (*inputs, *self._model.parameters()) if tensor.is_floating_point()]
        trial.index = len(self._trials)
        trial.dtypes = [dtype_in_jax(tensor) for tensor in self._runner.inputs]
        trial.shapes = [list(tensor.shape) for tensor in inputs]
        trial.epsilon = max([self._product_epsilon, *(torch.finfo(tensor.dtype).eps for tensor in floats)])
        trial.attributes, trial.cotangents = results.attributes, by_name(results.cotangents)
        trial.expected = [self._with_its_noise(label, results, reruns) for label in results.arrays]
        save_inputs(self._case.inputs_file(trial), inputs)
        save_arrays(self._folder, self._case.results_file(trial), by_name(results.arrays))
        self._trials.append(trial)
        return trial.expected

    def _with_its_noise(self, label: ResultLabel, results: CallResults, reruns: list[CallResults]) -> ExpectedResult:
        array, dtype = results.arrays[label], results.dtypes.get(label)
        if any(label not in rerun.arrays or rerun.arrays[label].shape != array.shape for rerun in reruns):
            return ExpectedResult(label=label, dtype=dtype, largest_noise=math.inf, total_noise=math.inf)
        if label.kind == "bytes":  # Its noise is the number of bytes that a rounding changes, as when it quantises.
            changed = max(len(byte_difference(array, rerun.arrays[label]).offsets) for rerun in reruns)
            return ExpectedResult(label=label, largest_noise=changed, total_noise=changed)
        movements = np.max([finite_difference(array, rerun.arrays[label]) for rerun in reruns], axis=0)
        movements = np.where(np.isfinite(array), movements, 0)
        inherited = math.inf if label in self._unrepeatable else self._inherited_noise.get(label, 0)
        largest = float(np.max(movements * mask_weights(array), initial=0)) + inherited
        total = float(np.linalg.norm(movements.reshape(-1)))
        return ExpectedResult(label=label, dtype=dtype, largest_noise=largest, total_noise=total)


def _separate_losses(sizes: Mapping[ResultLabel, int]) -> list[ResultLabel]:
    """The results that get a backward pass of their own. Beside a large output, a scalar's gradient would be lost."""
    if len(sizes) <= 1:
        return []
    small = [label for label, size in sizes.items() if size == 1 or label.kind == "attribute"]
    return sorted(small, key=lambda label: sizes[label])[:_MOST_SEPARATE_LOSSES]
