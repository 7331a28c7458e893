"""The child that runs the examples to see what they reach in the libraries, and cuts that out."""

import ast
import contextlib
import importlib
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from maxagent.migration.protocol.calls import ExcerptReply, ExcerptRequest
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.stages import FatalStages
from maxagent.migration.worker.libraries import package_files
from maxagent.migration.worker.libraries.excerpts import Excerpt
from maxagent.migration.worker.libraries.index import IndexedFile, LibraryIndex
from maxagent.migration.worker.libraries.selection import CallTrace, Selection
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.stages import stage
from maxagent.migration.worker.torch.building import StrictGuard, surviving_examples

_CALL_SECONDS = 600

QualifiedName = tuple[str, str]  # A module's name, and that of a class or a function in it.


def excerpt_libraries(request: ExcerptRequest) -> ExcerptReply:
    """Trace the libraries' imports and the examples, and return what must be kept of the libraries."""
    warnings.simplefilter("ignore")
    libraries, trace, guard = LibraryIndex(request.packages), CallTrace(), StrictGuard(request.fatal)

    def guard_examples(path: str, source: str, tree: ast.Module) -> ast.Module:
        return guard.guard(tree) if path == EXAMPLES_FILE else tree

    importer = ProjectImporter(request.root, request.package, guard_examples)
    with _tracing(libraries, trace):
        for name in request.packages:
            try:
                importlib.import_module(name)
            except Exception as error:
                return ExcerptReply(problem=f"importing {name} raises {RaisedError.of(error, request.root)}")
        if request.examples:
            built = _run_examples(importer, request.examples, request.fatal)
            trace.built |= {(module, name) for module, name in built if libraries.holds(module)}
    return _excerpts(request.sources, libraries, trace)


def _run_examples(importer: ProjectImporter, source: str, fatal: FatalStages) -> set[QualifiedName]:
    """Call each example in eval mode and in train mode. Returns the classes of their modules and configurations."""
    classes = set()
    for index, (model, (args, kwargs)) in enumerate(surviving_examples(importer, source, fatal)):
        classes |= _classes_of(model)
        for training in (False, True):
            # What is wrong with an example is reported later, when it is recorded.
            with contextlib.suppress(Exception), stage(f"calling example {index}", _CALL_SECONDS, fatal):
                model.train(training)(*args, **kwargs)
    return classes


def _classes_of(model: torch.nn.Module) -> set[QualifiedName]:
    configs = [vars(module).get("config") for module in model.modules()]
    return {(cls.__module__, cls.__name__) for cls in map(type, (*model.modules(), *configs))}


@contextlib.contextmanager
def _tracing(libraries: LibraryIndex, trace: CallTrace) -> Iterator[None]:
    """Inside, note in `trace` each function of the libraries that runs, and which of them called it."""
    names: dict[CodeType, QualifiedName | None] = {}

    def function_of(frame: FrameType) -> QualifiedName | None:
        if frame.f_code not in names:
            names[frame.f_code] = _library_function(frame, libraries)
        return names[frame.f_code]

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if function := function_of(frame):
            trace.ran.add(function)
            if frame.f_back and (caller := function_of(frame.f_back)):
                trace.calls[caller].add(function)

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


def _library_function(frame: FrameType, libraries: LibraryIndex) -> QualifiedName | None:
    """The libraries' function or method that the frame runs, if any. An inner function counts as its outer one."""
    code, module = frame.f_code, frame.f_globals.get("__name__") or ""
    is_function = bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_qualname.startswith("<")
    is_generated = code.co_filename.startswith("<")
    if is_function and not is_generated and libraries.holds(module):
        return module, code.co_qualname.partition(".<")[0]
    return None


def _excerpts(project_sources: dict[str, str], libraries: LibraryIndex, trace: CallTrace) -> ExcerptReply:
    project = {path: IndexedFile(source) for path, source in project_sources.items()}
    selection = Selection(libraries, trace, project.values())
    relinked = {path: Excerpt(selection, file).of_project() for path, file in project.items()}
    imported = {referent for file in project.values() for referent in selection.links[file].values()}
    files = package_files.sources_of(selection)
    return ExcerptReply(
        sources={package_files.path_in_out(file): source for file, source in files.items()},
        origins={
            file.origin: package_files.path_in_out(file) for file in files if package_files.has_code(selection, file)
        },
        relinked={path: source for path, source in relinked.items() if source != project_sources[path]},
        unreached=sorted(f"{referent.module}.{referent.name}" for referent in imported if not selection.has(referent)),
    )
