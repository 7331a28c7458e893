"""Adding excerpts of installed libraries to a source tree."""

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration.examples.recording import Examples, run_past_fatal_stages, staged, torch_job
from maxagent.migration.libraries.licences import notices_of
from maxagent.migration.project.tree import Included, SourceTree
from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.source_files import parse_source

_SECONDS = 1800


def with_libraries(tree: SourceTree, packages: Sequence[str]) -> SourceTree:
    """Nothing of them is imported in this process."""
    for name in packages:
        if not name.isidentifier():
            raise InputError(f"--include {name!r} is no package's name. Give the name that is imported, as in timm.")
        if name == "torch":
            raise InputError("PyTorch itself is translated by rules. Leave out --include torch.")
        if any(path.split("/")[0].removesuffix(".py") in (name, plumbing.migrated_name(name)) for path in tree.sources):
            raise InputError(
                f"{tree.root} has a {name} or {name}_jax of its own. Leave out --include {name}, or rename it."
            )
        if importlib.util.find_spec(name) is None:
            raise InputError(f"--include {name}: it is not installed. Install it where maxagent is, with pip.")
    checkpoints = _checkpoints_named(tree.sources.values(), tree.root) if packages else {}
    return dataclasses.replace(tree, included=Included(tuple(dict.fromkeys(packages)), checkpoints))


def _checkpoints_named(sources: Iterable[str], root: Path) -> dict[str, Path]:
    found = {}
    for node in (node for source in sources for node in ast.walk(parse_source(source))):
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str) and re.fullmatch(r".{1,250}", text):
            for folder in (root / text, Path(text)):
                with contextlib.suppress(OSError, ValueError):
                    if (folder / "config.json").is_file() and any(folder.glob("*.safetensors")):
                        found[text] = folder.resolve()
    return found


def with_excerpts(tree: SourceTree, examples: Examples | None, scratch: Path) -> SourceTree:
    folder, packages = Path(tempfile.mkdtemp(dir=scratch)) / "child", tree.included.packages
    root = staged(tree, Path(tempfile.mkdtemp(dir=scratch)))
    sources = {**tree.sources, **({EXAMPLES_FILE: examples.source} if examples else {})}
    checkpoints = _checkpoints_named(sources.values(), tree.root)
    tree = dataclasses.replace(tree, included=dataclasses.replace(tree.included, checkpoints=checkpoints))
    arguments: dict[str, Any] = {"root": str(root), "package": tree.package, "sources": sources, "packages": packages}
    arguments |= {"examples": examples and examples.source, "fatal": {}}
    entry = "maxagent.migration.worker.libraries.reach:excerpt"
    job = functools.partial(torch_job, tree, entry, arguments, folder, (root,), sandbox.Limits(seconds=_SECONDS))
    outcome = run_past_fatal_stages(job, folder, arguments["fatal"])
    if problem := outcome.problem if outcome.status != "ok" else outcome.result.get("error"):
        raise InputError(f"Cannot follow the examples into {', '.join(packages)}: {problem}. Fix that first.")
    homes = tuple(map(plumbing.migrated_name, packages))
    if not all(path.startswith(homes) and ".." not in path for path in outcome.result["sources"]):
        raise InputError("The examples changed where the libraries lie. Use examples that only build models.")
    used = [name for name in packages if any(path.startswith(f"{name}_jax") for path in outcome.result["sources"])]
    notices = {path: content for name in used for path, content in notices_of(name).items()}
    return dataclasses.replace(tree, included=dataclasses.replace(tree.included, **outcome.result, notices=notices))
