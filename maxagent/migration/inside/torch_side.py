"""The child that runs the original: it observes the source, and records what each example gives."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from maxagent.migration.cases import EXAMPLES_FILE, Case
from maxagent.migration.inside import recording
from maxagent.migration.inside.importer import ProjectImporter, TookTooLong, time_limit
from maxagent.migration.inside.observer import Observer
from maxagent.migration.inside.torch_trials import Examiner, is_tensor
from maxagent.migration.parity_kit import trees
from maxagent.sandbox.child import announce, describe_exception

_EXAMPLE_SECONDS = 300
_SHAPE_OF_AN_EXAMPLE = "examples() must yield (module, args, kwargs), as in `yield model, (x,), {}`"


def record(
    root: str, package: str | None, examples: str, focus: dict[str, list[str]] | None, libraries: dict[str, str]
) -> dict[str, Any]:
    """With a `focus`, which lists submodules by example, those are examined on their own in place of the whole."""
    warnings.simplefilter("ignore")
    observer = Observer({path.partition("_jax")[0] for path in libraries.values()})
    importer = ProjectImporter(Path(root), package, observer.instrument, lambda path, error: True)
    importer.libraries = libraries
    cases: list[Case] = []
    outside: set[str] = set()
    try:
        for index, (model, arguments) in enumerate(yielded_examples(importer, examples)):
            announce(f"example {index + 1}")
            classes = {cls for module in model.modules() for cls in type(module).__mro__}
            layers = (cls for cls in classes if issubclass(cls, torch.nn.Module) and not importer.path_of(cls))
            outside |= {cls.__module__.partition(".")[0] for cls in layers}
            subjects = (
                [("", model, arguments)] if focus is None else _parts(model, arguments, focus.get(str(index), []))
            )
            examiners = {}
            for path, module, given in subjects:  # All before any is examined, which perturbs weights that they share.
                with contextlib.suppress(Exception):
                    examiners[path] = Examiner(module, given, importer.root, Path.cwd())
            for path, module, given in subjects:
                case = Case(number=len(cases), example=index, path=path, **_classes_in(module, importer))
                try:
                    with time_limit(_EXAMPLE_SECONDS):
                        examiner = examiners.get(path) or Examiner(module, given, importer.root, Path.cwd())
                        cases.append(examiner.examine(case))
                except (Exception, TookTooLong) as error:
                    cases.append(case.model_copy(update={"error": _described(error, importer)}))
    except (Exception, SystemExit) as error:
        return {"error": _described(error, importer), "skipped": importer.skipped}
    return {
        "cases": [case.model_dump() for case in cases],
        "observations": observer.report(),
        "skipped": importer.skipped,
        "libraries": sorted(name for name in outside - {"torch", "einops"} if _is_installed(name)),
    }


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


def yielded_examples(importer: ProjectImporter, source: str) -> Iterator[tuple[torch.nn.Module, tuple[Any, Any]]]:
    torch.manual_seed(0)
    function = getattr(importer.run_file(EXAMPLES_FILE, source), "examples", None)
    if not callable(function):
        raise TypeError(f"it has no function examples(). {_SHAPE_OF_AN_EXAMPLE}")
    with _unset_memory_as_nan():
        remaining = iter(function())
    while True:
        with _unset_memory_as_nan():
            example = next(remaining, StopIteration)
        match example:
            case (torch.nn.Module() as model, tuple() | list() as args, dict() as kwargs):
                yield model, (tuple(args), kwargs)
            case _ if example is StopIteration:
                return
            case _:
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
