"""Adding excerpts of installed libraries to a source tree."""

import ast
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration.examples.recording import Examples, run_past_fatal_stages, staged, torch_job
from maxagent.migration.project.tree import Included, SourceTree
from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.torch_names import short_torch_name
from maxagent.source_files import parse_source

_SECONDS = 1800
_LICENCE_FILE = re.compile(r"(LICEN[CS]E|COPYING|NOTICE)", re.IGNORECASE)
_MODEL_LIBRARIES = ("transformers", "timm", "torchvision")
_NOTICE = """\
The files in this folder are derived from {name} {version}, and remain under its licence{licence}.
maxagent changed them: it kept the parts that one project uses, and rewrote them from PyTorch to JAX.
"""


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
    notices = dict(pair for name in used for pair in _notices(name))
    return dataclasses.replace(tree, included=dataclasses.replace(tree.included, **outcome.result, notices=notices))


def _notices(package: str) -> Iterator[tuple[str, bytes]]:
    names = importlib.metadata.packages_distributions().get(package)
    distribution = importlib.metadata.distribution(names[0]) if names else None
    files = [one for one in (distribution and distribution.files) or () if _LICENCE_FILE.match(one.name)]
    found = {file.name: Path(file.locate()) for file in files if file.parts[0].endswith("-info")}
    if not found:  # Installed from a checkout, or not installed by pip at all.
        spec = importlib.util.find_spec(package)
        home = Path(spec.origin or "").parent if spec else Path()
        beside = [*home.iterdir(), *(home.parent.iterdir() if home.parent.name != "site-packages" else ())]
        found = {file.name: file for file in beside if _LICENCE_FILE.match(file.name) and file.is_file()}
    folder = plumbing.migrated_name(package)
    yield from ((f"{folder}/{name}", file.read_bytes()) for name, file in found.items() if file.is_file())
    licence = f", in {', '.join(sorted(found))}" if found else ". No licence file came with it, so ask its authors"
    version = distribution.version if distribution else "(of no known version)"
    yield f"{folder}/ORIGIN.txt", _NOTICE.format(name=package, version=version, licence=licence).encode()


def libraries_to_include(tree: SourceTree, built_from: Sequence[str]) -> list[str]:
    """Libraries of models that the project imports or is `built_from`, and that were not included."""
    imported = set()
    for source in tree.sources.values():
        for node in ast.walk(parse_source(source)) if re.search("|".join(_MODEL_LIBRARIES), source) else ():
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                imported |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
    used = {name.partition(".")[0] for name in imported if _may_hold_layers(name)}
    return sorted({*used.intersection(_MODEL_LIBRARIES), *built_from} - {*tree.included.packages, tree.package})


def _may_hold_layers(dotted: str) -> bool:
    if dotted.startswith("torchvision"):
        return (short_torch_name(dotted) or "").startswith(("torchvision.models", "torchvision.ops"))
    return not re.search(
        r"Tokenizer|Processor|Trainer|TrainingArguments", dotted
    ) and not plumbing.stays_in_the_library(dotted)
