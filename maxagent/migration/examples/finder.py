"""Turning what the children found into an examples file."""

import json
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration.examples.recording import Examples, staged, torch_job
from maxagent.migration.project.commands import prepare_command
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.found_examples import FOUND_FILE

_SECONDS_PER_FILE = 120
_COMMAND_SECONDS = 600
_HEADER = '''"""Examples that maxagent {how}. Edit them, and pass this file to --examples."""

from importlib import import_module as load

import torch
{imports}

def examples():
'''


def _as_examples(found: Sequence[str], how: str, libraries: Sequence[str] = ()) -> Examples:
    lines = "".join(f"    yield {example}\n" for example in dict.fromkeys(found))
    imports = "".join(f"import {name}\n" for name in libraries if f"{name}." in lines)
    return Examples(_HEADER.format(how=how, imports=imports) + lines, EXAMPLES_FILE, is_users=False)


def with_examples(examples: Examples | None, more: Sequence[str], remark: str = "") -> Examples:
    """`examples` are found ones, whose function ends their file."""
    start = examples.source if examples else _HEADER.format(how="found", imports="")
    lines = [f"# {remark}"] * bool(remark) + [f"yield {example}" for example in more]
    return Examples(start + "".join(f"    {line}\n" for line in lines), EXAMPLES_FILE, is_users=False)


def _read_found(folder: Path) -> list[dict[str, str]]:
    file = folder / FOUND_FILE
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()] if file.exists() else []


def infer_examples(tree: SourceTree, scratch: Path) -> Examples | None:
    """From `get_inputs`, factories, calls in the source, defaults, annotations and shape errors."""
    paths = [path for path, source in tree.sources.items() if "class " in source]
    root = staged(tree, Path(tempfile.mkdtemp(dir=scratch)))

    def search(share: list[str]) -> list[dict[str, str]]:
        found = []
        while share:  # A file that kills the child is passed over.
            folder = Path(tempfile.mkdtemp(dir=scratch))
            arguments = {"root": str(root), "package": tree.package, "paths": share}
            limits = sandbox.Limits(seconds=_SECONDS_PER_FILE * len(share))
            entry = "maxagent.migration.worker.discovery.inference:search"
            outcome = sandbox.run_named(torch_job(tree, entry, arguments, folder, (root,), limits))
            found += _read_found(folder)
            share = share[share.index(outcome.stage) + 1 :] if outcome.status != "ok" and outcome.stage in share else []
        return found

    children = min(sandbox.usable_cpus(), 4, 1 + len(paths) // 8)
    with ThreadPoolExecutor(children) as threads:
        shares = threads.map(search, [paths[index::children] for index in range(children)])
        found = sorted((one for share in shares for one in share), key=lambda one: one["file"])
    return _as_examples([one["example"] for one in found], "inferred from the source") if found else None


def observe_command(tree: SourceTree, command: str, scratch: Path) -> Examples:
    """The command runs confined, in a copy of the source, so that it may write there."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    place = prepare_command(tree, command, folder)
    arguments = {"words": place.words, "root": str(place.root), "package": tree.package, "python": sys.executable}
    arguments |= {"included": list(tree.included.packages)}
    entry = "maxagent.migration.worker.discovery.call_recorder:run_command"
    limits = sandbox.Limits(seconds=_COMMAND_SECONDS)
    outcome = sandbox.run_named(torch_job(tree, entry, arguments, folder, place.readable, limits))
    if found := _read_found(folder):
        return _as_examples([one["example"] for one in found], "recorded from your command", tree.included.packages)
    last_words = outcome.problem or next(iter(reversed(outcome.printed.strip().splitlines())), "it printed nothing")
    raise InputError(
        f"--observe {command!r} called no module of {tree.root} that could be written down ({last_words[:300]}). "
        "It runs in a copy of SRC with no network. Fix the command, or pass --examples FILE.py."
    )
