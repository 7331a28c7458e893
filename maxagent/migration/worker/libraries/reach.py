"""The child that runs the examples to see what they reach in the libraries, and writes the excerpts."""

import ast
import contextlib
import importlib
import inspect
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.worker.libraries import transformers_tables
from maxagent.migration.worker.libraries.excerpts import Excerpt, import_statements
from maxagent.migration.worker.libraries.index import IndexedFile, LibraryIndex, Referent
from maxagent.migration.worker.libraries.selection import CallTrace, Selection
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.stages import stage
from maxagent.migration.worker.torch.record import StrictGuard, surviving_examples
from maxagent.sandbox.child import describe_exception

_CALL_SECONDS = 600


def excerpt(
    root: str,
    package: str | None,
    sources: dict[str, str],
    examples: str | None,
    packages: list[str],
    fatal: dict[str, str],
) -> dict[str, Any]:
    """`sources` are the project's, with the examples among them. The stages in `fatal` ended earlier children."""
    warnings.simplefilter("ignore")
    libraries, trace = LibraryIndex(packages), CallTrace()
    guard = StrictGuard(fatal)

    def transform(path: str, source: str, tree: ast.Module) -> ast.Module:
        return guard.guard(tree) if path == EXAMPLES_FILE else tree

    importer = ProjectImporter(Path(root), package, transform, lambda path, error: True)
    with _tracing(libraries, trace):
        for name in packages:
            try:
                importlib.import_module(name)
            except Exception as error:
                return {"error": f"importing {name} raises {describe_exception(error, Path(root))}"}
        # Recording the examples reports what is wrong with them.
        for index, (model, (args, kwargs)) in enumerate(
            surviving_examples(importer, examples, fatal) if examples else ()
        ):
            trace.built |= {cls for cls in _classes_of(model) if libraries.holds(cls[0])}
            for training in (False, True):
                with contextlib.suppress(Exception), stage(f"calling example {index}", _CALL_SECONDS, fatal):
                    model.train(training)(*args, **kwargs)
    project = {path: IndexedFile(source) for path, source in sources.items()}
    selection = Selection(libraries, trace, project.values())
    relinked = {path: Excerpt(selection, file).of_project() for path, file in project.items()}
    unreached = {target for file in project.values() for target in selection.links[file].values()}
    files = _files(selection)
    return {
        "relinked": {path: text for path, text in relinked.items() if text != sources[path]},
        "sources": {_path_of(file): text for file, text in files.items()},
        "origins": {file.origin: _path_of(file) for file in files if _has_code(selection, file)},
        "unreached": sorted(f"{one.module}.{one.name}" for one in unreached if not selection.has(one)),
    }


@contextlib.contextmanager
def _tracing(libraries: LibraryIndex, trace: CallTrace) -> Iterator[None]:
    places: dict[CodeType, tuple[str, str] | None] = {}

    def place_of(frame: FrameType) -> tuple[str, str] | None:
        if (code := frame.f_code) not in places:
            module = frame.f_globals.get("__name__") or ""
            is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_qualname.startswith("<")
            name = code.co_qualname.partition(".<")[0]
            is_own = is_function and libraries.holds(module) and not code.co_filename.startswith("<")
            places[code] = (module, name) if is_own else None
        return places[code]

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if place := place_of(frame):
            trace.ran.add(place)
            if frame.f_back and (caller := place_of(frame.f_back)):
                trace.calls[caller].add(place)

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


def _classes_of(model: torch.nn.Module) -> set[tuple[str, str]]:
    configs = [vars(module).get("config") for module in model.modules()]
    return {(type(one).__module__, type(one).__name__) for one in (*model.modules(), *configs)}


def _path_of(file: IndexedFile) -> str:
    return plumbing.migrated_name(file.module).replace(".", "/") + ("/__init__.py" if file.is_package else ".py")


def _files(selection: Selection) -> dict[IndexedFile, str]:
    libraries = selection.libraries
    kept = sorted(one for one in selection.named if one.kind == "definition" and selection.has(one))
    modules = {one.module for one in (*kept, *selection.named) if one.kind == "module" or one in kept}
    modules |= {module.rsplit(".", depth)[0] for module in modules for depth in range(module.count(".") + 1)}
    for target in kept:  # As the library offers it, and so that whatever registers itself is loaded.
        package = target.module.partition(".")[0]
        if libraries.member(package, target.name) == target and not target.name.startswith("_"):
            selection.exports[package][target.name] = target
    for name in ("DynamicCache", "StaticCache") if "transformers" in modules else ():
        selection.exports["transformers"][name] = Referent("outside", plumbing.NAMESPACE, name)
    files = {}
    for module in sorted(modules | selection.exports.keys()):
        file = libraries.file(module)
        if transformers_tables.is_generated(module):
            names = [one.name for one in kept if one.module == module]
            files[file] = transformers_tables.auto_models(names, [one.name for one in kept])
            continue
        exports = {
            name: one for name, one in selection.exports[module].items() if one != Referent("definition", module, name)
        }
        # The rules take the plumbing's imports out, so what is offered of it is assigned.
        offered = {name: one.name for name, one in exports.items() if one.module == plumbing.NAMESPACE and one.name}
        ending = import_statements(selection, {name: one for name, one in exports.items() if name not in offered})
        ending += [f"import {plumbing.NAMESPACE}"] * bool(offered)
        ending += [f"{name} = {plumbing.NAMESPACE}.{own_name}" for name, own_name in offered.items()]
        if module in libraries.packages:
            ending += _loading_the_rest(module, kept, selection)
        code = [Excerpt(selection, file).of_library().rstrip("\n")] if _has_code(selection, file) else []
        files[file] = "".join(f"{part}\n" for part in (*code, *ending))
    return files


def _has_code(selection: Selection, file: IndexedFile) -> bool:
    return not selection.kept.isdisjoint(file.units) and not transformers_tables.is_generated(file.module)


def _loading_the_rest(package: str, kept: list[Referent], selection: Selection) -> list[str]:
    own = [target for target in kept if target.module.partition(".")[0] == package]
    registered = selection.registered & {target.module for target in own}
    registered -= {package, *(target.module for target in selection.exports[package].values())}
    lines = [f"import {plumbing.migrated_name(module)}" for module in sorted(registered)]
    values = [getattr(sys.modules.get(target.module), target.name, None) for target in own]
    classes = [value for value in values if isinstance(value, type)]
    return lines + (transformers_tables.checkpoint_conversions(classes) if package == "transformers" else [])
