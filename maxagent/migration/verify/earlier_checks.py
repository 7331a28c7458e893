"""The examples that an earlier migration verified, which need no second comparison while nothing in them changes."""

import ast
import functools
import hashlib
import importlib.metadata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from maxagent.migration import notebooks
from maxagent.migration.examples.recording import Recording
from maxagent.migration.project import checked_code
from maxagent.migration.protocol.axes import ParameterAxes
from maxagent.migration.protocol.cases import EXAMPLES_FILE, GIVEN_FOLDER, RESULTS_FOLDER, Case
from maxagent.migration.protocol.import_paths import SOURCE_FOLDER
from maxagent.migration.support_library import is_support_file
from maxagent.migration.verify.comparison import Parity
from maxagent.migration.verify.verification import CaseResult, Verifier

Checks = dict[str, Any]  # Each `_Check` as JSON, by the digest of all that it depends on.


@dataclass(frozen=True)
class _Check:
    parity: Parity
    axes: ParameterAxes


_CHECK = TypeAdapter(_Check)


def still_valid(checks: Checks, verifier: Verifier, recording: Recording) -> list[CaseResult]:
    """The results of those cases that were verified just as they are now."""
    results = []
    for case in recording.cases if checks else ():
        if not case.error and (stored := checks.get(_digest(case, verifier, recording))):
            check = _CHECK.validate_python(stored)
            results.append(CaseResult(case, check.parity, dict(recording.skipped), axes=check.axes))
    return results


def to_keep(results: Sequence[CaseResult], verifier: Verifier, recording: Recording) -> Checks:
    """The checks of the whole examples that verified, and in which only what failed under PyTorch was passed over."""
    return {
        _digest(result.case, verifier, recording): _CHECK.dump_python(_Check(result.parity, result.axes), mode="json")
        for result in results
        if result.parity.status == "verified"
        and not (result.case.path or result.fatal_statements)
        and result.skipped.keys() == recording.skipped.keys()
    }


def _digest(case: Case, verifier: Verifier, recording: Recording) -> str:
    """Of the tools, the migrated code that the case may run, and all that PyTorch was given and gave."""
    digest = hashlib.sha256(_tools_digest() + case.model_dump_json(exclude={"number", "example"}).encode())
    for content in (*_code_of(case, verifier), *_arrays_of(case, recording)):
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


@functools.cache
def _tools_digest() -> bytes:
    """The support library is cut from maxagent's own code, so this covers it."""
    versions = sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions())
    digest = hashlib.sha256(repr(versions).encode())
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.digest()


def _code_of(case: Case, verifier: Verifier) -> Iterator[bytes]:
    example = _code_of_example(verifier.jax_examples, case.example)
    files = case.files - {EXAMPLES_FILE}
    files |= set(_files_named_in(example, verifier))
    code = checked_code.read(verifier.out, files) | {EXAMPLES_FILE: example}
    code = checked_code.with_imported(verifier.out, code, lambda path, text: not is_support_file(path))
    for path, text in sorted(code.items()):
        yield from (path.encode(), text.encode())
    for path, edit in sorted(verifier.edits.changed.items()):
        if is_support_file(path) or not path.endswith((".py", notebooks.SUFFIX)):  # Any model may use these.
            yield from (path.encode(), edit.edited)


def _code_of_example(examples: str, number: int) -> str:
    """The examples file without its other examples, if it can be told which statements those are."""
    tree = ast.parse(examples)
    every_yield = [node for node in ast.walk(tree) if isinstance(node, ast.Yield | ast.YieldFrom)]
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and function.name == "examples":
            yields = [
                node for node in function.body if isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield)
            ]
            if number < len(yields) == len(every_yield):
                function.body = [node for node in function.body if node not in yields or node is yields[number]]
                return ast.unparse(tree)
    return f"{examples}\n# {number}\n"


def _files_named_in(example: str, verifier: Verifier) -> Iterator[str]:
    """Those that an example imports by a string, as found ones do, or through the name of the project's package."""
    names = []
    for node in ast.walk(ast.parse(example)):
        match node:
            case ast.Constant(str(name)) | ast.alias(name):
                names.append(name)
            case ast.ImportFrom(module=str(module)):
                names += [f"{module}.{alias.name}" for alias in node.names]
    for name in names:
        parts = name.split(".")
        parts = parts[1:] if parts[0] == verifier.tree.package else parts
        stems = ["/".join(parts[:length]) for length in range(len(parts) + 1)]
        stems += [f"{SOURCE_FOLDER}/{stem}" for stem in stems]
        paths = ((stem + end).lstrip("/") for stem in stems for end in (".py", "/__init__.py", notebooks.SUFFIX))
        yield from (path for path in paths if path in verifier.tree.sources)


def _arrays_of(case: Case, recording: Recording) -> Iterator[bytes]:
    for folder in (GIVEN_FOLDER, RESULTS_FOLDER):
        yield from (file.read_bytes() for file in sorted((recording.folder / folder).glob(f"{case.number}-*")))
