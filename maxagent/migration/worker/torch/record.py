"""The child that runs the original: it observes the source, and records what each example gives."""

import ast
import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.example_guard import Example, Failed, PassedOver
from maxagent.migration.protocol.cases import EXAMPLES_FILE, Case
from maxagent.migration.worker.shared import recording
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.stages import AnnouncingGuard, Lost, ending_a_hang, exhausts_memory, stage
from maxagent.migration.worker.torch.construction import ConstructionLog
from maxagent.migration.worker.torch.runs import Runner, is_tensor
from maxagent.migration.worker.torch.trials import Examiner, TrialObserver, weight_statistics
from maxagent.sandbox.child import describe_exception

_BUILDING_SECONDS = 900
_SHAPE_OF_AN_EXAMPLE = "examples() must yield (module, args, kwargs), as in `yield model, (x,), {}`"

Arguments = tuple[Any, Any]


class StrictGuard(AnnouncingGuard):
    """Only a statement that cannot be survived fails on its own. Any other error is for the user to fix."""

    loss: str | None = None  # What befell the example that is being built.

    def failed(self, error: Exception) -> Failed:
        if isinstance(error, NameError) and self._last_error:  # A star import that was passed over left no names.
            error = self._last_error
        if isinstance(error, PassedOver) or exhausts_memory(error):
            self.loss = str(error) if isinstance(error, PassedOver) else "ran out of memory"
        if self.loss is None:
            raise error
        return super().failed(PassedOver(self.loss))


def record(
    root: str,
    package: str | None,
    examples: str,
    focus: dict[str, list[str]] | None,
    unbuilt: list[int],
    libraries: dict[str, str],
    fatal: dict[str, str],
) -> dict[str, Any]:
    """With a `focus`, which lists submodules by example, those are examined on their own in place of the whole.

    JAX could not build the examples in `unbuilt`. The stages in `fatal` ended earlier children, and are left out.
    """
    warnings.simplefilter("ignore")
    observer, guard = TrialObserver({path.partition("_jax")[0] for path in libraries.values()}), StrictGuard(fatal)

    def transform(path: str, source: str, tree: ast.Module) -> ast.Module:
        tree = observer.instrument(path, source, tree)
        return guard.guard(tree) if path == EXAMPLES_FILE else tree

    importer = ProjectImporter(Path(root), package, transform, lambda path, error: True)
    importer.libraries = libraries
    recorder = _Recorder(importer, observer, fatal, ConstructionLog() if unbuilt else None)
    try:
        for index, yielded in enumerate(_yielded(importer, examples)):
            loss, guard.loss = guard.loss, None
            if loss:
                recorder.lose(index, loss)
            elif focus is None or str(index) in focus:
                recorder.record(index, yielded, None if focus is None else focus[str(index)], index in unbuilt)
    except (Exception, SystemExit) as error:
        if not (guard.loss or exhausts_memory(error)):
            return {"error": _described(error, importer), "skipped": importer.skipped}
        problem = guard.loss or "ran out of memory"
        recorder.lose(recorder.cases[-1].example + 1 if recorder.cases else 0, f"{problem}, which ended examples()")
    return {
        "cases": [case.model_dump() for case in recorder.cases],
        "observations": observer.report(),
        "skipped": importer.skipped,
        "libraries": sorted(name for name in recorder.outside - {"torch", "einops"} if _is_installed(name)),
    }


class _Recorder:
    def __init__(
        self, importer: ProjectImporter, observer: TrialObserver, fatal: Mapping[str, str], log: ConstructionLog | None
    ) -> None:
        self._importer, self._observer, self._fatal, self._log = importer, observer, fatal, log
        self.cases: list[Case] = []
        self.outside: set[str] = set()  # The packages of the layers that are not the project's.

    def lose(self, index: int, problem: str) -> None:
        """For an example that could not even be built."""
        case = Case(number=len(self.cases), example=index, path="", name="", classes={}, error=problem, is_lost=True)
        self.cases.append(case)

    def record(self, index: int, yielded: Any, parts: list[str] | None, is_unbuilt: bool) -> None:
        try:
            with stage(f"building example {index}", _BUILDING_SECONDS, self._fatal):
                model, arguments = _built(yielded)
                subjects = [("", model, arguments)] if parts is None else _parts(model, arguments, parts)
                # All before any is examined, which perturbs weights that they share.
                fresh = {path: _fresh_statistics(module) for path, module, _ in subjects}
        except (Lost, PassedOver) as problem:
            self.lose(index, str(problem))
            return
        classes = {cls for module in model.modules() for cls in type(module).__mro__}
        layers = (cls for cls in classes if issubclass(cls, torch.nn.Module) and not self._importer.path_of(cls))
        self.outside |= {cls.__module__.partition(".")[0] for cls in layers}
        root = self._importer.root
        for path, module, given in subjects:
            case = Case(number=len(self.cases), example=index, path=path, **_classes_in(module, self._importer))
            case.fresh_statistics = fresh[path]
            try:
                if is_unbuilt and self._log:
                    case.construction = self._log.construction_of(module, case)
                case = Examiner(case, Runner(module, given, root), root, self._observer, self._fatal).examine()
            except Lost as problem:
                case.error, case.is_lost = str(problem), True
            except Exception as error:
                case.error = _described(error, self._importer)
            self.cases.append(case)


def _fresh_statistics(module: torch.nn.Module) -> dict[str, list[float]]:
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # Examining it says what is wrong with its weights.
        return recording.as_first_seen(module, weight_statistics(module))
    return {}


def _is_installed(package: str) -> bool:
    return bool(getattr(sys.modules.get(package), "__spec__", None)) and package not in sys.stdlib_module_names


def _described(error: BaseException, importer: ProjectImporter) -> str:
    in_project = describe_exception(error, importer.root)
    return (
        in_project
        if in_project != describe_exception(error, Path("/nowhere"))
        else describe_exception(error, Path.cwd())
    )


@contextlib.contextmanager
def _unset_memory_as_nan() -> Iterator[None]:
    """So that weights which a constructor never fills can be told from those that it does."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def surviving_examples(
    importer: ProjectImporter, source: str, fatal: Mapping[str, str]
) -> Iterator[tuple[torch.nn.Module, Arguments]]:
    """Those that can be built, where the importer guards the examples file."""
    with contextlib.suppress(Exception, SystemExit):
        for index, yielded in enumerate(_yielded(importer, source)):
            try:
                with stage(f"building example {index}", _BUILDING_SECONDS, fatal):
                    example = _built(yielded)
            except (Lost, PassedOver):
                continue
            yield example


def _yielded(importer: ProjectImporter, source: str) -> Iterator[Any]:
    torch.manual_seed(0)
    function = getattr(importer.run_file(EXAMPLES_FILE, source), "examples", None)
    if not callable(function):
        raise TypeError(f"it has no function examples(). {_SHAPE_OF_AN_EXAMPLE}")
    with _unset_memory_as_nan():
        remaining = iter(function())
    while True:
        with _unset_memory_as_nan(), ending_a_hang(_BUILDING_SECONDS):
            example = next(remaining, StopIteration)
        if example is StopIteration:
            return
        yield example


def _built(example: Any) -> tuple[torch.nn.Module, Arguments]:
    if isinstance(example, Example):
        with _unset_memory_as_nan():
            example = example.model(), *example.arguments()
    match example:
        case (model, tuple() | list() as args, dict() as kwargs):
            for value in (model, *args, *kwargs.values()):
                if isinstance(value, Failed):
                    value()  # Raises what befell the statement that should have made it.
            if isinstance(model, torch.nn.Module):
                return model, (tuple(args), kwargs)
    raise TypeError(_SHAPE_OF_AN_EXAMPLE)


def _classes_in(model: torch.nn.Module, importer: ProjectImporter) -> dict[str, Any]:
    """The project's classes behind each submodule, its own first."""
    lineages = {
        path: [(file, cls.__name__) for cls in type(module).__mro__ if (file := importer.path_of(cls))]
        for path, module in model.named_modules()
    }
    return {"name": type(model).__name__, "classes": {path: found for path, found in lineages.items() if found}}


def _parts(model: torch.nn.Module, arguments: tuple[Any, Any], paths: list[str]) -> list[tuple[str, Any, Any]]:
    """Submodules with the arguments that they were first called with."""
    given = {}

    def on_call(path: str, count: int, args: Any, kwargs: Any, frame: Any) -> Callable[[Any], None]:
        tensors: list[torch.Tensor] = []
        if path in paths and count == 1 and trees.is_portable(tree := trees.encode((args, kwargs), is_tensor, tensors)):
            given[path] = trees.decode(
                tree, [tensor.detach().clone().nan_to_num(0.1, torch.inf, -torch.inf) for tensor in tensors], None
            )
        return lambda output: None

    if paths:
        model.eval()
        with recording.watching(model, "forward", on_call), contextlib.suppress(Exception):
            model(*arguments[0], **arguments[1])
    modules = dict(model.named_modules())
    return [(path, modules[path], called_with) for path, called_with in given.items()]
