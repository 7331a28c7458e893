"""Adding excerpts of installed libraries to a source tree."""

import ast
import contextlib
import dataclasses
import importlib.util
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration import entries
from maxagent.migration.examples.jobs import project_job, readable_root, run_past_fatal_stages
from maxagent.migration.examples.recording import Examples
from maxagent.migration.libraries.licences import notices_of
from maxagent.migration.project.tree import Included, SourceTree
from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.calls import ExcerptReply, ExcerptRequest
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.stages import FatalStages
from maxagent.source_files import parse_source

_SECONDS = 1800
_MAY_BE_A_PATH = re.compile(r".{1,250}")


def with_libraries(tree: SourceTree, packages: Sequence[str]) -> SourceTree:
    """Note in a tree which packages it includes, and refuse those that it cannot. None is imported in this process."""
    for name in packages:
        _require_includable(name, tree)
    checkpoints = _checkpoints_named(tree.sources.values(), tree.root) if packages else {}
    return dataclasses.replace(tree, included=Included(tuple(dict.fromkeys(packages)), checkpoints))


def with_excerpts(tree: SourceTree, examples: Examples | None, scratch: Path) -> SourceTree:
    """The tree, with what its examples reach in the libraries that it includes."""
    sources = dict(tree.sources)
    if examples:
        sources[EXAMPLES_FILE] = examples.source
    included = dataclasses.replace(tree.included, checkpoints=_checkpoints_named(sources.values(), tree.root))
    excerpts = _cut_excerpts(dataclasses.replace(tree, included=included), sources, examples, scratch)
    # The child ran the user's code, so the paths that it gives are checked before anything is written to them.
    excerpt_folders = tuple(map(plumbing.migrated_name, included.packages))
    if not all(path.startswith(excerpt_folders) and ".." not in path for path in excerpts.sources):
        raise InputError("The examples changed where the libraries lie. Use examples that only build models.")
    used = [name for name in included.packages if any(path.startswith(f"{name}_jax") for path in excerpts.sources)]
    included = dataclasses.replace(
        included,
        sources=excerpts.sources,
        origins=excerpts.origins,
        relinked=excerpts.relinked,
        unreached=excerpts.unreached,
        notices={path: content for name in used for path, content in notices_of(name).items()},
    )
    return dataclasses.replace(tree, included=included)


def _cut_excerpts(tree: SourceTree, sources: dict[str, str], examples: Examples | None, scratch: Path) -> ExcerptReply:
    folder, packages = Path(tempfile.mkdtemp(dir=scratch)) / "child", list(tree.included.packages)
    root = readable_root(tree, Path(tempfile.mkdtemp(dir=scratch)))

    def run_child(fatal: FatalStages) -> sandbox.Outcome[ExcerptReply]:
        request = ExcerptRequest(root, tree.package, sources, examples.source if examples else None, packages, fatal)
        job = project_job(tree, folder, [root], sandbox.Limits(seconds=_SECONDS))
        return sandbox.run(entries.excerpt_libraries, request, job)

    outcome, _ = run_past_fatal_stages(run_child, folder, {})
    problem = outcome.reply.problem if outcome.status == "ok" else outcome.problem
    if problem:
        raise InputError(f"Cannot follow the examples into {', '.join(packages)}: {problem}. Fix that first.")
    return outcome.reply


def _require_includable(name: str, tree: SourceTree) -> None:
    if not name.isidentifier():
        raise InputError(f"--include {name!r} is no package's name. Give the name that is imported, as in timm.")
    if name == "torch":
        raise InputError("PyTorch itself is translated by rules. Leave out --include torch.")
    top_level_names = {path.split("/")[0].removesuffix(".py") for path in tree.sources}
    if top_level_names & {name, plumbing.migrated_name(name)}:
        raise InputError(
            f"{tree.root} has a {name} or {name}_jax of its own. Leave out --include {name}, or rename it."
        )
    if importlib.util.find_spec(name) is None:
        raise InputError(f"--include {name}: it is not installed. Install it where maxagent is, with pip.")


def _checkpoints_named(sources: Iterable[str], root: Path) -> dict[str, Path]:
    """The folders of saved models that strings in the sources name, as in `from_pretrained("../bert")`."""
    nodes = (node for source in sources for node in ast.walk(parse_source(source)))
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    checkpoints = {}
    for text in filter(_MAY_BE_A_PATH.fullmatch, strings):
        for folder in (root / text, Path(text)):
            with contextlib.suppress(OSError, ValueError):  # Not every string is a legal path.
                if (folder / "config.json").is_file() and any(folder.glob("*.safetensors")):
                    checkpoints[text] = folder.resolve()
    return checkpoints
