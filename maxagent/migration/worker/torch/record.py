"""The child that runs the original: it observes the source, and records what each example gives."""

import ast
import contextlib
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.example_guard import PassedOver
from maxagent.migration.protocol.calls import RecordReply, RecordRequest
from maxagent.migration.protocol.cases import EXAMPLES_FILE, Case, ClassKey, WeightStatistics
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.stages import OUT_OF_MEMORY, StageLost, exhausts_memory
from maxagent.migration.worker.shared.submodule_calls import SubmoduleCall, watching
from maxagent.migration.worker.shared.weight_statistics import as_first_seen
from maxagent.migration.worker.torch.building import StrictGuard, build, building_stage, yielded_examples
from maxagent.migration.worker.torch.construction import ConstructionLog
from maxagent.migration.worker.torch.functions import FunctionModule
from maxagent.migration.worker.torch.observer import TrialObserver
from maxagent.migration.worker.torch.one_rank import run_as_one_rank
from maxagent.migration.worker.torch.runs import CallArguments, TorchRunner
from maxagent.migration.worker.torch.tensors import Tensors, is_tensor
from maxagent.migration.worker.torch.trials import TrialRecorder
from maxagent.migration.worker.torch.weights import weight_statistics

_TRANSLATED_BY_RULES = {"torch", "einops"}


def record_examples(request: RecordRequest) -> RecordReply:
    """Record a case for each example, or with a focus for each of the submodules that it lists."""
    warnings.simplefilter("ignore")
    run_as_one_rank()
    return _ExampleRecorder(request).record_all()


@dataclass(frozen=True)
class _CalledModule:
    """An example's model, or its submodule at `path`, with the arguments to call it with."""

    path: str
    module: torch.nn.Module
    arguments: CallArguments


class _ExampleRecorder:
    """Steps through the examples file, and turns each example that it yields into cases."""

    def __init__(self, request: RecordRequest) -> None:
        self._request = request
        included = {path.partition("_jax")[0] for path in request.library_files.values()}
        self._observer, self._guard = TrialObserver(included), StrictGuard(request.fatal)
        self._importer = ProjectImporter(
            request.root, request.package, self._transform, library_files=request.library_files
        )
        self._unbuilt = request.focus.unbuilt if request.focus else []
        self._constructions = ConstructionLog() if self._unbuilt else None
        self._cases: list[Case] = []
        self._layer_packages: set[str] = set()  # Those of the layers that are not the project's.

    def record_all(self) -> RecordReply:
        focus = self._request.focus
        try:
            for index, yielded in enumerate(yielded_examples(self._importer, self._request.examples)):
                lost_to, self._guard.lost_to = self._guard.lost_to, None
                if lost_to:
                    self._add_lost_case(index, lost_to)
                elif focus is None or index in focus.paths:
                    self._record_example(index, yielded)
        except (Exception, SystemExit) as error:
            if not self._guard.lost_to and not exhausts_memory(error):
                return RecordReply(self._importer.skipped, error=self._placed(error))
            next_index = self._cases[-1].example + 1 if self._cases else 0
            self._add_lost_case(next_index, f"{self._guard.lost_to or OUT_OF_MEMORY}, which ended examples()")
        libraries = sorted(filter(_is_installed, self._layer_packages - _TRANSLATED_BY_RULES))
        return RecordReply(self._importer.skipped, self._cases, self._observer.observations(), libraries)

    def _transform(self, path: str, source: str, tree: ast.Module) -> ast.Module:
        tree = self._observer.instrument(path, source, tree)
        return self._guard.guard(tree) if path == EXAMPLES_FILE else tree

    def _record_example(self, index: int, yielded: Any) -> None:
        focus = self._request.focus
        try:
            with building_stage(index, self._request.fatal):
                model, arguments = build(yielded)
                whole = _CalledModule("", model, arguments)
                if focus and isinstance(model, FunctionModule):
                    model.prepare_files(self._request.root)
                subjects = _called_submodules(whole, focus.paths[index]) if focus else [whole]
                if focus and index in focus.sound:
                    outer = tuple(f"{subject.path}." for subject in subjects)
                    subjects = [subject for subject in subjects if not subject.path.startswith(outer)]
                # These are all taken before any trial, which perturbs weights that the subjects share.
                fresh_statistics = [_fresh_statistics(subject.module) for subject in subjects]
        except (StageLost, PassedOver) as problem:
            self._add_lost_case(index, str(problem))
            return
        self._note_layer_packages(model)
        for subject, statistics in zip(subjects, fresh_statistics, strict=True):
            case = self._record_case(index, subject, statistics)
            if isinstance(model, FunctionModule) and subject.path:
                case.held_at = model.plan.modules[subject.path.partition(".")[0]][0]
            self._cases.append(case)

    def _record_case(self, index: int, subject: _CalledModule, statistics: dict[str, WeightStatistics]) -> Case:
        module, root = subject.module, self._request.root
        case = Case(
            number=len(self._cases),
            example=index,
            path=subject.path,
            name=type(module).__name__,
            classes=self._project_classes(module),
            fresh_statistics=statistics,
        )
        objects = list(module.modules())
        if isinstance(module, FunctionModule):
            case.name, case.function, case.fresh_statistics = module.qualified_name, module.plan, {}
            case.function.file = next(filter(None, map(self._importer.path_of, module.definitions)), EXAMPLES_FILE)
            objects += module.objects
        with self._observer.in_case(objects) as lines:
            try:
                if self._constructions and index in self._unbuilt:
                    case.construction = self._constructions.save(module, case)
                runner = TorchRunner(module, subject.arguments, root)
                TrialRecorder(case, runner, root, self._observer, self._request.fatal).record()
            except StageLost as problem:
                case.error, case.is_lost = str(problem), True
            except (Exception, SystemExit) as error:
                case.error = str(self._placed(error))
        for path, line in sorted(lines):
            case.lines.setdefault(path, []).append(line)
        return case

    def _add_lost_case(self, index: int, problem: str) -> None:
        """Stand in for an example that could not even be built."""
        number = len(self._cases)
        self._cases.append(
            Case(number=number, example=index, path="", name="", classes={}, error=problem, is_lost=True)
        )

    def _project_classes(self, model: torch.nn.Module) -> dict[str, list[ClassKey]]:
        """By the path of each part, those of its class and its bases that the project defines."""
        classes = {}
        for path, module in model.named_modules():
            lineage = [(file, cls.__name__) for cls in type(module).__mro__ if (file := self._importer.path_of(cls))]
            if lineage:
                classes[path] = lineage
        return classes

    def _note_layer_packages(self, model: torch.nn.Module) -> None:
        for cls in {cls for module in model.modules() for cls in type(module).__mro__}:
            if issubclass(cls, torch.nn.Module) and cls is not FunctionModule and not self._importer.path_of(cls):
                self._layer_packages.add(cls.__module__.partition(".")[0])

    def _placed(self, error: BaseException) -> RaisedError:
        """The error at a line of the project, or else at one of the examples file, which is in the working folder."""
        in_project = RaisedError.of(error, self._request.root)
        return in_project if in_project.file else RaisedError.of(error, Path.cwd())


def _called_submodules(whole: _CalledModule, paths: list[str]) -> list[_CalledModule]:
    """The submodules at `paths`, each with the arguments of its first call, if those can be written down."""
    first_arguments = {}

    def keep_arguments(call: SubmoduleCall) -> None:
        if call.path not in paths or call.number > 1:
            return
        tensors: Tensors = []
        tree = trees.encode((call.args, call.kwargs), is_tensor, tensors)
        if trees.is_portable(tree):
            # Weights that are still unset memory give NaNs. Infinities are masks, and stay.
            with torch.inference_mode(False):  # The caller may have entered it, and its tensors take no gradients.
                copies = [tensor.detach().clone().nan_to_num(0.1, torch.inf, -torch.inf) for tensor in tensors]
            first_arguments[call.path] = trees.decode(tree, copies, None)

    model, (args, kwargs) = whole.module, whole.arguments
    model.eval()
    with watching(model, "forward", keep_arguments), contextlib.suppress(Exception):
        model(*args, **kwargs)
    modules = dict(model.named_modules())
    return [_CalledModule(path, modules[path], arguments) for path, arguments in first_arguments.items()]


def _fresh_statistics(module: torch.nn.Module) -> dict[str, WeightStatistics]:
    try:
        return as_first_seen(module, weight_statistics(module))
    except (RuntimeError, TypeError, ValueError):  # Its first trial will say what is wrong with its weights.
        return {}


def _is_installed(package: str) -> bool:
    has_spec = getattr(sys.modules.get(package), "__spec__", None) is not None
    return has_spec and package not in sys.stdlib_module_names
