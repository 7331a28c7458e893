"""The rewriter's entry point: a project's PyTorch source in, its Flax NNX source out."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import libcst as cst

from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.rewrite.aliasing.alias_analysis import AliasAnalysis
from maxagent.migration.rewrite.aliasing.planner import WritePlanner
from maxagent.migration.rewrite.analysis.call_sites import CallSites
from maxagent.migration.rewrite.analysis.decoding_loops import DecodingLoops
from maxagent.migration.rewrite.analysis.inference import Inference
from maxagent.migration.rewrite.analysis.integers.regions import Int64Regions
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.randomness import Randomness
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.values import Values
from maxagent.migration.rewrite.engine.context import Context, Gap, Handler, ProjectAnalysis
from maxagent.migration.rewrite.handlers import (
    autocast,
    binary,
    blocks,
    decoding,
    definitions,
    references,
)
from maxagent.migration.rewrite.handlers.files import rewrite_file
from maxagent.migration.rewrite.tables import table

_RECURSION_LIMIT = 20_000  # libcst takes about ten frames for each level of nesting.

# Any other node keeps its form, and has its children rewritten. Statements are reached through their blocks.
_HANDLERS: dict[type, Handler] = {
    cst.Call: decoding.rewrite_call,
    cst.Name: references.rewrite_name,
    cst.Attribute: references.rewrite_attribute,
    cst.Subscript: decoding.rewrite_subscript,
    cst.BinaryOperation: binary.rewrite_binary,
    cst.UnaryOperation: binary.rewrite_unary,
    cst.Comparison: binary.rewrite_comparison,
    cst.ClassDef: definitions.rewrite_class,
    cst.FunctionDef: definitions.rewrite_function,
    cst.IndentedBlock: blocks.rewrite_indented,
    cst.SimpleStatementSuite: blocks.rewrite_suite,
}


@dataclass(frozen=True)
class ModuleClass:
    """A class of the project that derives from `nn.Module`.

    `first_lines` has the line of each method's first statement, by which the report tells whether the method ran.
    """

    file: str
    name: str
    first_lines: dict[str, int]


@dataclass
class Rewritten:
    """The result of rewriting a project. Files go by their paths."""

    sources: dict[str, str] = field(default_factory=dict)
    support_names: dict[str, set[str]] = field(default_factory=dict)  # What each file takes from the support library.
    gaps: list[Gap] = field(default_factory=list)
    classes: list[ModuleClass] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # The files that could not be rewritten at all, and why.


def rewrite_project(
    sources: Mapping[str, str], observations: Mapping[str, FileObservations], package: str | None = None
) -> Rewritten:
    """Rewrite a project's files, which are given by their paths from its root.

    `observations` has what running the original showed of each file. For code that never ran, kinds are inferred.
    `package` is the root's own name, if it can be imported as one.
    """
    result, files = Rewritten(), []
    with _deep_recursion():
        for path, source in sources.items():
            try:
                files.append(SourceFile(path, source, observations.get(path, FileObservations())))
            except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
                result.failures[path] = f"libcst cannot parse it: {str(error).splitlines()[0]}"
        analysis = _analyse(Project(files, package, table.is_known))
        for file in files:
            result.classes += map(_described, filter(analysis.project.is_module_class, file.scopes.values()))
            try:
                context = Context(analysis, file, _HANDLERS)
                rewritten = rewrite_file(context)
            except Exception as error:  # A fault in one rule must not cost the user the other files.
                result.failures[file.path] = f"a rule failed on it ({type(error).__name__}: {str(error)[:200]})"
                continue
            result.sources[file.path] = rewritten.source
            result.support_names[file.path] = rewritten.support_names
            result.gaps += dict.fromkeys(context.gaps)
    return result


def _analyse(project: Project) -> ProjectAnalysis:
    """Set up the analyses. They lie below the tables, so they are handed the functions that look rows up."""
    calls = CallSites(project)
    inference = Inference(project, calls, table.result_tag_of)
    values = {file: Values(project, file, inference) for file in project.files}
    randomness = Randomness(project, values, table.draws)
    writes = WritePlanner(AliasAnalysis(project, values, calls, table.result_tag_of))
    int64: dict[SourceFile, Int64Regions] = {}
    for file in project.files:
        int64[file] = Int64Regions(file, values[file], peers=int64.values())
    loops = DecodingLoops(project, values)
    return ProjectAnalysis(project, values, int64, randomness, writes, loops, autocast.devices_of(project))


def _described(cls: Scope) -> ModuleClass:
    """Return what the report needs to know of a module class."""
    if "use_experts_implementation" in cls.decorators:  # Both sides run the library's code in place of its methods.
        return ModuleClass(cls.file.path, cls.name, {})
    first_lines = {}
    for name in cls.bindings.keys() - {"__init__", "extra_repr", "__repr__"}:
        method = cls.method(name)
        if method and isinstance(method.node, cst.FunctionDef):
            statements = method.node.body.body
            if method.node.get_docstring() is not None:
                statements = statements[1:]
            if statements:
                first_lines[name] = cls.file.position(statements[0])[0]
    return ModuleClass(cls.file.path, cls.name, first_lines)


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    previous = sys.getrecursionlimit()
    sys.setrecursionlimit(max(previous, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(previous)
