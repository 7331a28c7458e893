"""Putting one PyTorch module through its trials, and writing down what JAX must reproduce."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from maxagent.migration.protocol.arrays import save_arrays
from maxagent.migration.protocol.cases import PRECISION_SECONDS, Case, Expected, Outputs, PrecisionRun, Trial
from maxagent.migration.worker.shared import recording
from maxagent.migration.worker.shared.stages import Lost, stage
from maxagent.migration.worker.torch.edges import EDGES, EdgeFinder
from maxagent.migration.worker.torch.modes import CoarsestProduct, Workload
from maxagent.migration.worker.torch.observer import Observer
from maxagent.migration.worker.torch.precision import narrowed, run_in_bfloat16
from maxagent.migration.worker.torch.rounding import Rounding
from maxagent.migration.worker.torch.runs import Results, Runner, Tensors, dtype_in_jax, is_tensor, to_numpy
from maxagent.migration.worker.torch.state import StateCopy
from maxagent.migration.worker.torch.weights import perturb, redraw_large_weights
from maxagent.sandbox.child import describe_exception

_EXAMPLE_SECONDS = 300
_LEAST_SECONDS, _TIMES_THE_FIRST = 30, 60  # What a later trial may take.
_JITTER = 2.0**-22  # A few roundings of float32.
_NOISY_RUNS = 4  # Normalising over a few values magnifies noise, and by very different amounts from run to run.
_MOST_SEPARATE_LOSSES = 4
# In elements that a call makes, summed over the edges. Each edge costs as much as all the ordinary trials together.
_WORK_FOR_EDGES = 2**27

T = TypeVar("T")


class TrialObserver(Observer):
    """A line counts as run only if it ran in a call that JAX is compared on."""

    _held: set[tuple[str, int]] | None = None
    _counts = True

    def value(self, site: int, value: Any) -> Any:
        return super().value(site, value) if self._counts else value  # Looking is most of a small model's time.

    def ran(self, path: str, line: int) -> None:
        if self._held is None:
            super().ran(path, line)
        else:
            self._held.add((path, line))

    @contextlib.contextmanager
    def holding(self, *, counts: bool) -> Iterator[None]:
        """The lines that run inside are dropped if it raises, or unless it `counts`."""
        outer, held = (self._held, self._counts), set[tuple[str, int]]()
        self._held, self._counts = held, counts
        try:
            yield
        finally:
            self._held, self._counts = outer
        for path, line in held if counts else ():
            self.ran(path, line)


def weight_statistics(model: torch.nn.Module) -> dict[str, list[float]]:
    return {key: recording.statistics(to_numpy(value)) for key, value in _state(model).items()}


def _state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {key: value for key, value in model.state_dict().items() if is_tensor(value)}


def _jittered(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.is_sparse or torch.equal(tensor, tensor.round()):
        return tensor
    return tensor * (1 + _JITTER * torch.randn_like(tensor))


def _signed_like(tensor: torch.Tensor) -> torch.Tensor:
    """Fresh values of both signs. Indices, masks and counts stay as they are."""
    if not tensor.is_floating_point() or tensor.is_sparse or torch.equal(tensor, tensor.round()):
        return tensor
    return torch.randn_like(tensor) * tensor.nan_to_num(0, 0, 0).square().mean().sqrt()


def _with_one_more(batch: torch.Tensor) -> torch.Tensor:
    return batch if batch.is_sparse else torch.cat([batch, batch[:1]])


class Examiner:
    """Arrays are saved in the working folder. `fatal` has the stages that ended earlier children."""

    def __init__(
        self, case: Case, runner: Runner, root: Path, observer: TrialObserver, fatal: Mapping[str, str]
    ) -> None:
        self._case, self._runner, self._model, self._root = case, runner, runner.model, root
        self._observer, self._fatal, self._folder = observer, fatal, Path.cwd()
        self._trials: list[Trial] = []
        self._notes: set[str] = set()
        self._state_noise: dict[str, float] = {}
        self._clocks: set[str] = set()
        self._seconds: float = _EXAMPLE_SECONDS
        self._epsilon, self._work = 0.0, 0

    def examine(self) -> Case:
        """Raises whatever the example as given raises, or `Lost`. Further trials that PyTorch refuses are left out."""
        runner, given = self._runner, self._runner.inputs
        with self._stage("as given", _EXAMPLE_SECONDS):
            started = time.monotonic()
            seeded = redraw_large_weights(self._model)
            self._prepare_weights()
            weights = {key: to_numpy(value) for key, value in _state(self._model).items()}
            save_arrays(self._folder, self._case.weights_file, weights)
            del weights
            # It is used last, so that nothing which it leaves in the project's globals can reach the trials.
            narrow = StateCopy(self._model, narrowed, narrowed) if self._is_float32() else None
            first = self._try_call(Trial(description="in eval mode"), given)
            self._seconds = min(_EXAMPLE_SECONDS, _LEAST_SECONDS + _TIMES_THE_FIRST * (time.monotonic() - started))
        self._try_isolated()
        self._try_in_turn(first)
        precision_runs = self._try_bfloat16(narrow, first) if narrow else []
        return self._case.model_copy(
            update={
                "argument_tree": runner.tree,
                "trials": self._trials,
                "call_sites": runner.call_sites,
                "seeded_weights": seeded,
                "draws_in_eval": runner.draws_in_eval,
                "changes_inputs": runner.changes_inputs,
                "notes": sorted(self._notes),
                "precision_runs": precision_runs,
            }
        )

    def _try_isolated(self) -> None:
        """They start from the state that the next call starts from, so that under jit they share its program."""
        trial = Trial(description="in the backward pass", gradients=True)
        gradients = self._optional(trial, self._try_backward)
        for name in _easily_drowned(gradients.differentiable) if gradients else ():
            trial = Trial(description=f"in the backward pass from {name}", gradients=True)
            self._optional(trial, self._try_backward, [name])
        finder = EdgeFinder(self._runner.inputs, self._probe, self._work)
        affordable = max(1, _WORK_FOR_EDGES // self._work)
        for edge in EDGES:
            trial = Trial(description=edge, is_edge=True)
            inputs = self._optional(trial, lambda trial: finder.inputs(trial.description))
            if not inputs:
                continue
            if not affordable:
                self._notes.add("an example is so large that not every edge was tried on it")
                break
            affordable -= 1
            if self._optional(trial, self._try_edge, inputs) and gradients:
                trial = Trial(description=f"in the backward pass {edge}", gradients=True, is_edge=True)
                self._optional(trial, self._try_edge, inputs)

    def _try_in_turn(self, first: Results) -> None:
        given = self._runner.inputs
        signed = [_signed_like(tensor) for tensor in given]
        self._optional(Trial(description="in eval mode, on fresh inputs"), self._try_call, signed)
        if batch := next((len(tensor) for tensor in given if tensor.ndim), None):
            longer = [_with_one_more(tensor) if tensor.ndim and len(tensor) == batch else tensor for tensor in given]
            self._optional(Trial(description="with another batch size"), self._try_call, longer)
        trained = self._optional(Trial(description="in train mode", training=True), self._try_call, given)
        if trained and (losses := [name for name in trained.differentiable if name not in first.differentiable]):
            trial = Trial(description="in the backward pass in train mode", training=True, gradients=True)
            self._optional(trial, self._try_backward, losses)
        self._optional(Trial(description="in train mode, on a second call", training=True), self._try_call, signed)

    def _stage(self, name: str, seconds: float) -> contextlib.AbstractContextManager[None]:
        return stage(f"case {self._case.example} {self._case.path} {name}", seconds, self._fatal)

    def _optional(self, trial: Trial, attempt: Callable[..., T], *args: Any) -> T | None:
        """None if PyTorch refuses the trial, or does not survive it."""
        try:
            with self._stage(trial.description, self._seconds), self._observer.holding(counts=True):
                return attempt(trial, *args)
        except Lost as problem:
            self._notes.add(f"it was not compared {trial.description}, where PyTorch {problem}")
        except (Exception, SystemExit):
            pass
        return None

    def _is_float32(self) -> bool:
        tensors = *self._model.parameters(), *self._runner.inputs
        return all(tensor.dtype == torch.float32 for tensor in tensors if tensor.is_floating_point())

    def _try_bfloat16(self, narrow: StateCopy, first: Results) -> list[PrecisionRun]:
        """Returns the runs that JAX can be judged on."""
        trained = next((trial.attributes for trial in self._trials if trial.training), None)
        try:
            with self._stage("in bfloat16", PRECISION_SECONDS), self._observer.holding(counts=True), narrow.in_use():
                self._model.eval()
                with torch.random.fork_rng(devices=[]):
                    outputs, arrays = run_in_bfloat16(self._runner, first, trained)
        except Lost as problem:
            self._notes.add(f"it was not compared in bfloat16, where PyTorch {problem}")
            Outputs(finished=False, error=str(problem)).save(self._folder, self._case, "bfloat16")
            return ["drift"]
        except (Exception, SystemExit) as error:
            Outputs(error=describe_exception(error, self._root, 200)).save(self._folder, self._case, "bfloat16")
            return ["drift"]
        outputs.save(self._folder, self._case, "bfloat16", arrays)
        return ["bfloat16", "drift"]

    def _prepare_weights(self) -> None:
        perturb(self._model, constants=False)
        original = {key: value.clone() for key, value in _state(self._model).items()}
        perturb(self._model, constants=True)
        self._model.eval()
        with contextlib.suppress(Exception), CoarsestProduct() as products, Workload() as workload:
            try:
                self._probe(self._runner.inputs)
                return
            finally:
                self._epsilon, self._work = products.epsilon, workload.done
        self._model.load_state_dict(original, strict=False)  # Some constant was an exponent or a size.

    def _probe(self, inputs: Tensors) -> None:
        with StateCopy(self._model).in_use(), self._observer.holding(counts=False):
            if self._runner.outputs(inputs).has_nan("output"):
                raise ValueError("these inputs are outside the module's domain")

    def _jittered_runs(self, trial: Trial, run: Callable[[Tensors], Results], inputs: Tensors) -> list[Results]:
        """Runs whose numbers are off by a rounding show how much of a difference is only noise."""
        has_statistics = trial.training and any(name.endswith("running_var") for name in _state(self._model))
        twins = []
        for _ in range(_NOISY_RUNS if has_statistics else 1):
            with StateCopy(self._model, _jittered).in_use(), self._observer.holding(counts=False):
                twins.append(run([_jittered(tensor) for tensor in inputs]))
        return twins

    def _try_call(self, trial: Trial, inputs: Tensors) -> Results:
        self._model.train(trial.training)
        # These go first, so that a trial which PyTorch refuses leaves the model's state as it was.
        twins = self._jittered_runs(trial, self._runner.forward, inputs)
        if self._trials and twins[0].has_nan("output"):
            raise ValueError("these inputs are outside the module's domain")
        self._find_clocks(inputs, twins[0])
        results = self._runner.forward(inputs)
        expected = self._keep(trial, inputs, results, twins)
        state = (item for item in expected if item.name.startswith(("buffer", "attribute")))
        self._state_noise = {item.name: item.largest_noise for item in state} if trial.training else {}
        return results

    def _find_clocks(self, inputs: Tensors, twin: Results) -> None:
        """A Python float that two identical calls leave with different values cannot be compared."""
        floats = [name for name, array in twin.arrays.items() if array.dtype == float and name not in twin.dtypes]
        if names := [name for name in floats if name.startswith("attribute") and twin.arrays[name].size]:
            runs = []
            for _ in range(2):
                with StateCopy(self._model).in_use():
                    runs.append(self._runner.outputs(inputs, twin.attributes).arrays)
            self._clocks |= {name for name in names if not np.array_equal(runs[0].get(name, 0), runs[1].get(name, 0))}

    def _try_backward(self, trial: Trial, only: Sequence[str] | None = None) -> Results:
        inputs = self._runner.inputs
        with StateCopy(self._model).in_use():
            results = self._runner.backward(inputs, only=only)
        run = functools.partial(self._runner.backward, attributes=results.attributes, only=only)
        self._keep(trial, inputs, results, self._jittered_runs(trial, run, inputs))
        return results

    def _try_edge(self, trial: Trial, inputs: Tensors) -> bool:
        """Returns whether PyTorch specifies the gradients there."""
        run = self._runner.backward if trial.gradients else self._runner.forward
        with StateCopy(self._model).in_use():
            results = run(inputs, self._trials[0].attributes if trial.gradients else None)
        if results.has_nan(("output", "submodule")):
            raise ValueError("these inputs are outside the module's domain")
        if self._runner.drew_alone:  # A draw that the example all but forces is a toss-up at a tie.
            raise ValueError("its draws cannot be replayed")
        twins, modes = [], [Rounding(0, sign) for sign in (1, -1)]
        for mode in modes:
            with StateCopy(self._model).in_use(), self._observer.holding(counts=False), mode:
                twins.append(run(inputs, results.attributes))
        self._keep(trial, inputs, results, twins)
        return not any(mode.overwrote for mode in modes)

    def _keep(self, trial: Trial, inputs: Tensors, results: Results, twins: list[Results]) -> list[Expected]:
        if recording.drew_from_python():
            self._runner.draws_in_eval |= not trial.training
            self._notes.add("it draws from Python's or NumPy's global generator, and under jit those draws are frozen")
        floats = [tensor.dtype for tensor in (*inputs, *self._model.parameters()) if tensor.is_floating_point()]
        expected = [
            Expected.of(
                name,
                results.dtypes.get(name),
                array,
                [twin.arrays.get(name) for twin in twins],
                math.inf if name in self._clocks else self._state_noise.get(name, 0),
            )
            for name, array in results.arrays.items()
        ]
        found = {
            "index": len(self._trials),
            "dtypes": [dtype_in_jax(tensor) for tensor in self._runner.inputs],
            "shapes": [list(tensor.shape) for tensor in inputs],
            "epsilon": max([self._epsilon, *(torch.finfo(dtype).eps for dtype in floats)]),
            "attributes": results.attributes,
            "cotangents": results.cotangents,
            "expected": expected,
        }
        trial = trial.model_copy(update=found)
        numbered = {str(index): to_numpy(tensor) for index, tensor in enumerate(inputs)}
        save_arrays(self._folder, self._case.inputs_file(trial), numbered)
        save_arrays(self._folder, self._case.results_file(trial), results.arrays)
        self._trials.append(trial)
        return expected


def _easily_drowned(sizes: Mapping[str, int]) -> list[str]:
    """Beside a large output, the gradient of a scalar loss is too small a share of the whole to be checked."""
    names = [name for name, size in sizes.items() if size == 1 or name.startswith("attribute")]
    return sorted(names, key=sizes.__getitem__)[:_MOST_SEPARATE_LOSSES] if len(sizes) > 1 else []
