"""Finding examples when the user gave none, and writing them as an examples file."""

import dataclasses
import functools
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration import entries
from maxagent.migration.examples.jobs import project_job, readable_root, split_variables
from maxagent.migration.examples.recording import Examples
from maxagent.migration.project.commands import prepare_command
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.calls import InferExamplesRequest, RecordCallsRequest
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.found_examples import FoundExample, Obstacles, read_found, read_obstacles

_SECONDS_PER_FILE = 120
_FILES_PER_CHILD = 8
_MOST_CHILDREN = 4
_COMMAND_SECONDS = 600
_HEADER = '''"""Examples that maxagent {how}. Edit them, and pass this file to --examples."""

from importlib import import_module as load

import torch
{imports}

def examples():
'''


def infer_examples(tree: SourceTree, scratch: Path) -> tuple[Examples | None, Obstacles]:
    """Guess examples from `get_inputs`, factories, calls in the source, defaults, annotations and shape errors."""
    paths = [path for path, source in tree.sources.items() if "class " in source]
    root = readable_root(tree, Path(tempfile.mkdtemp(dir=scratch)))
    children = min(sandbox.usable_cpus(), _MOST_CHILDREN, 1 + len(paths) // _FILES_PER_CHILD)
    request = InferExamplesRequest(root, tree.package, paths, [*tree.other_files, *tree.sources])
    shares = [dataclasses.replace(request, paths=paths[index::children]) for index in range(children)]
    search = functools.partial(_search_files, tree, scratch)
    with ThreadPoolExecutor(children) as threads:
        searches = list(threads.map(search, shares))
    found = sorted((example for examples, _ in searches for example in examples), key=lambda example: example.file)
    obstacles = {key: reason for _, reasons in searches for key, reason in reasons.items()}
    if found and (unreached := [(path, name) for path, name in obstacles if name]):
        files = sorted({path for path, _ in unreached})
        found = found + search(dataclasses.replace(request, paths=files, found=found, unreached=unreached))[0]
    return _as_examples(found, "inferred from the source") if found else None, obstacles


def _search_files(
    tree: SourceTree, scratch: Path, request: InferExamplesRequest
) -> tuple[list[FoundExample], Obstacles]:
    """If a file ends the child, another child goes on from the next file."""
    found: list[FoundExample] = []
    obstacles: Obstacles = {}
    paths = request.paths
    while paths:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        job = project_job(tree, folder, [request.root], sandbox.Limits(seconds=_SECONDS_PER_FILE * len(paths)))
        outcome = sandbox.run(entries.infer_examples, dataclasses.replace(request, paths=paths), job)
        found += read_found(folder)
        obstacles |= read_obstacles(folder)
        if outcome.status == "ok" or outcome.stage not in paths:
            break
        obstacles[outcome.stage, None] = f"PyTorch {outcome.problem} while its file was tried"
        paths = paths[paths.index(outcome.stage) + 1 :]
    return found, obstacles


def observe_command(tree: SourceTree, command: str, scratch: Path) -> Examples:
    """Take examples from the calls that `command` makes. It runs confined, in a copy of the source."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    prepared = prepare_command(tree, command, folder)
    variables, words = split_variables(prepared.words)
    included = list(tree.included.packages)
    request = RecordCallsRequest(prepared.root, tree.package, words, variables, Path(sys.executable), included)
    job = project_job(tree, folder, prepared.readable, sandbox.Limits(seconds=_COMMAND_SECONDS))
    outcome = sandbox.run(entries.record_calls, request, job)
    if found := read_found(folder):
        return _as_examples(found, "recorded from your command", included)
    printed_lines = outcome.printed.strip().splitlines() or ["it printed nothing"]
    clue = outcome.problem or printed_lines[-1]
    raise InputError(
        f"--observe {command!r} called no module of {tree.root} that could be written down ({clue[:300]}). "
        "It runs in a copy of SRC with no network. Fix the command, or pass --examples FILE.py."
    )


def with_examples(examples: Examples | None, more: Sequence[str], remark: str = "") -> Examples:
    """Append `more` under the comment `remark`. `examples` must be found ones, whose function ends their file."""
    start = examples.source if examples else _HEADER.format(how="found", imports="")
    comment = f"    # {remark}\n" if remark else ""
    return Examples(start + comment + _yield_lines(more), EXAMPLES_FILE, is_users=False)


def _as_examples(found: Sequence[FoundExample], how: str, libraries: Sequence[str] = ()) -> Examples:
    distinct = dict.fromkeys(example.code for example in found)
    body = _yield_lines(list(distinct))
    imports = "".join(f"import {name}\n" for name in libraries if f"{name}." in body)
    return Examples(_HEADER.format(how=how, imports=imports) + body, EXAMPLES_FILE, is_users=False)


def _yield_lines(examples: Sequence[str]) -> str:
    return "".join(f"    yield {example}\n" for example in examples)
