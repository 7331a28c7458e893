"""The child that runs the migrated code. It cannot import torch, and never sees what PyTorch computed."""

import ast
import contextlib
import importlib.util
import json
import math
import sys
import warnings
from pathlib import Path
from types import MethodType
from typing import Any

import jax
import psutil
from flax import nnx

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.example_guard import Example, as_example
from maxagent.migration.emitted.parity_kit.routes import follow
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.protocol.calls import ReplayRequest
from maxagent.migration.protocol.cases import EXAMPLES_FILE, Case, CaseReplay, Construction, FunctionPlan
from maxagent.migration.protocol.precision_results import PRECISION_SECONDS
from maxagent.migration.support_library import is_support_file
from maxagent.migration.worker.jax.arrays import load_inputs
from maxagent.migration.worker.jax.functions import function_module, why_no_fault
from maxagent.migration.worker.jax.lenient_building import LenientBuilding
from maxagent.migration.worker.jax.precision import PrecisionRunner
from maxagent.migration.worker.jax.runs import JaxRunner
from maxagent.migration.worker.jax.state import PythonState
from maxagent.migration.worker.jax.trials import TrialReplayer
from maxagent.migration.worker.shared.draws import seed_python
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.project_errors import project_error
from maxagent.migration.worker.shared.stages import AnnouncingGuard, stage
from maxagent.migration.worker.shared.time_limits import TookTooLong, hard_time_limit
from maxagent.sandbox.child import announce

_CASE_SECONDS = 600
_AXES_SECONDS = 60
_MOST_CACHED_BYTES = 2 * 2**30
_LONGEST_ERROR = 300


def replay_cases(request: ReplayRequest) -> None:
    """Replay each case, and write its `CaseReplay` and its results in the working folder before the next begins."""
    warnings.simplefilter("ignore")
    jax.config.update("jax_default_matmul_precision", "highest")
    if request.mesh:
        jax.config.update("jax_num_cpu_devices", math.prod(request.mesh.values()))
    _hide_torch()
    _CaseReplayer(request).replay_all()


class _NoTorch:
    """An import hook that refuses torch."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch":
            raise ModuleNotFoundError("it needs a library that is built on torch", name=name)


def _hide_torch() -> None:
    """Code that still needs PyTorch must not pass as migrated."""
    sys.meta_path.insert(0, _NoTorch())
    # A library that only looks for torch, as transformers does for its tokenizers, must find none and go on.
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, package=None: None if name == "torch" else find_spec(name, package)


class _CaseReplayer:
    """Steps through the migrated examples file, and replays the cases of each example that it yields."""

    def __init__(self, request: ReplayRequest) -> None:
        self._request = request
        # The examples that JAX could not build as a whole, and whose parts are now to be tried alone.
        self._unbuilt = {case.example for case in request.cases if case.construction}
        self._guard, self._building = AnnouncingGuard(request.fatal), LenientBuilding()
        self._importer = ProjectImporter(request.root, request.package, self._transform, self._tolerates)

    def replay_all(self) -> None:
        pending = list(self._request.cases)
        try:
            seed_python()
            with self._building.active(bool(self._unbuilt)):
                examples = iter(self._importer.run_file(EXAMPLES_FILE, self._request.examples).examples())
            for index in range(pending[-1].example + 1):
                with self._building.active(index in self._unbuilt):
                    yielded = next(examples, None)
                if yielded is None:
                    raise ValueError("the migrated examples ended early")
                while pending and pending[0].example == index:
                    self._replay_case(pending.pop(0), as_example(yielded))
                seed_python()
        except (Exception, SystemExit) as error:
            failed = CaseReplay(error=project_error(error, self._request.root, _LONGEST_ERROR))
            for case in pending:
                _save(case, failed)

    def _transform(self, path: str, source: str, tree: ast.Module) -> ast.Module:
        if self._unbuilt and not is_support_file(path):
            tree = self._building.transform(tree)
        return self._guard.guard(tree) if path == EXAMPLES_FILE else tree

    def _tolerates(self, path: str, error: BaseException) -> bool:
        """A file may go on past untranslated code or a long job, and past anything after a failure on either side."""
        has_failed_before = path in self._request.lenient or path in self._importer.skipped
        return has_failed_before or isinstance(error, NotImplementedError | TookTooLong)

    def _replay_case(self, case: Case, example: Example) -> None:
        replay, replayer, precision_runner = CaseReplay(), None, None
        announce(case.stage)
        try:
            with hard_time_limit(_CASE_SECONDS):
                replayer, precision_runner = self._run_trials(case, example, replay)
        except (Exception, TookTooLong) as error:
            replay.error = project_error(error, self._request.root, _LONGEST_ERROR)
            replay.incomparable = why_no_fault(error) if case.function else None
        replay.skipped = self._importer.skipped
        _save(case, replay)
        # These come once the replay is saved, so that a crash in them costs nothing else.
        if precision_runner:
            with contextlib.suppress(Exception), stage(case.precision_stage, PRECISION_SECONDS, {}):
                precision_runner.run()
        if replayer and not self._request.mesh:
            with contextlib.suppress(Exception), stage(case.axes_stage, _AXES_SECONDS, {}):
                Path(case.axes_file).write_text(json.dumps(replayer.logical_axes()))
        if psutil.Process().memory_info().rss > _MOST_CACHED_BYTES:
            jax.clear_caches()

    def _run_trials(
        self, case: Case, example: Example, replay: CaseReplay
    ) -> tuple[TrialReplayer | None, PrecisionRunner | None]:
        """Build the case's model and fill `replay` in. Returns what ran its trials, and its precision runs."""
        if case.function:
            self._run_function(case, case.function, example, replay)
            return None, None
        construction = case.construction
        model = self._built_alone(case, construction, example) if construction else _submodule(case, example)
        own_arguments = None if trees.is_portable(case.argument_tree) else example.arguments()
        runner, recorded, root = JaxRunner(case, own_arguments), self._request.recorded, self._request.root
        replayer = TrialReplayer(case, model, runner, recorded, root, replay)
        replayer.note_initialisation()
        if not replayer.load_weights():
            return None, None
        if self._request.mesh:
            replayer.shard(self._request.mesh)
        precision_runner = PrecisionRunner(case, model, runner, recorded, root) if case.precision_runs else None
        replayer.run_trials()
        return replayer, precision_runner

    def _run_function(self, case: Case, plan: FunctionPlan, example: Example, replay: CaseReplay) -> None:
        recorded, root = self._request.recorded, self._request.root
        if case.draws_in_eval:
            jax.clear_caches()  # A program of an earlier case may hold that case's draws.
        given_files = load_arrays(recorded, case.given_files_file)
        model, own_arguments = function_module(plan, example, given_files)
        state = PythonState(model)
        try:
            replayer = TrialReplayer(case, nnx.clone(model), JaxRunner(case, own_arguments), recorded, root, replay)
            if replayer.load_weights():
                replayer.run_trials()
        finally:
            state.restore()

    def _built_alone(self, case: Case, construction: Construction, example: Example) -> Any:
        """Build a part of a model that cannot be built as a whole.

        First its parents' constructors go on past their failures. If that spoils the part itself, it is built from
        the arguments that it had under PyTorch.
        """
        try:
            with self._building.active(True):
                part = _submodule(case, example)
            failure = self._building.failure_in(part)
        except Exception as error:
            failure = error
        if failure is None:
            return part
        file, class_name = case.classes[""][0]
        cls = getattr(self._importer.modules.get(file), class_name, None)
        if cls is None or construction.argument_tree is None:
            raise failure
        arrays = load_inputs(self._request.recorded, case.construction_file, construction.dtypes)
        args, kwargs = trees.decode(construction.argument_tree, arrays, None)
        return cls(*args, **kwargs)


def _submodule(case: Case, example: Example) -> Any:
    model, path = example.model(), case.path
    if case.held_at:
        model, path = follow([model, *example.arguments()], case.held_at), path.partition(".")[2]
    elif isinstance(model, MethodType):  # The example yields `model.forward`.
        model = model.__self__
    return dict(model.named_modules())[path]


def _save(case: Case, replay: CaseReplay) -> None:
    Path(case.replay_file).write_text(replay.model_dump_json())
