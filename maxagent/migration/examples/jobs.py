"""Setting up the children that run a user's code: what they may read, and what to do when one dies."""

import os
import shutil
import ssl
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from maxagent import sandbox
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.parallelism import ONE_RANK_VARIABLE, names_a_wrapper
from maxagent.migration.protocol.stages import HANG_FILE, FatalStages
from maxagent.migration.protocol.torch_environment import TORCH_ENVIRONMENT

Reply = TypeVar("Reply")


def project_job(
    tree: SourceTree,
    scratch: Path,
    readable: Sequence[Path],
    limits: sandbox.Limits,
    environment: Mapping[str, str] = TORCH_ENVIRONMENT,
) -> sandbox.Job:
    """A job for a child that runs the project's code.

    With a library included, the child may also read the pretrained models on this machine.
    """
    if any(map(names_a_wrapper, tree.sources.values())):
        environment = {**environment, ONE_RANK_VARIABLE: "1"}
    if not tree.included.packages:
        return sandbox.Job(scratch, tuple(readable), environment, limits)
    _link_checkpoints(tree, scratch)
    shared, offline = hub_cache_access()
    models = [*shared, *tree.included.checkpoints.values()]
    return sandbox.Job(scratch, (*readable, *models), {**environment, **offline}, limits)


def hub_cache_access() -> tuple[list[Path], dict[str, str]]:
    """The paths and variables with which a child loads models from the Hugging Face cache, without its token."""
    cache = _hub_cache()
    # The Hub's client loads the system's public certificates even when it is offline.
    certificates = ssl.get_default_verify_paths()
    shared = [cache, Path(certificates.openssl_cafile).resolve(), Path(certificates.openssl_capath).resolve()]
    return list(filter(Path.exists, shared)), {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def _hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser().resolve()


def _link_checkpoints(tree: SourceTree, scratch: Path) -> None:
    """Make the relative paths by which the project names its checkpoints work from `scratch`."""
    for written_path, checkpoint in tree.included.checkpoints.items():
        link = scratch / written_path
        if not link.exists() and ".." not in link.parts:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(checkpoint)


def readable_root(tree: SourceTree, folder: Path) -> Path:
    """The folder from which a child imports the project. A lone file may lie in the user's home, so it is copied."""
    if not tree.is_one_file:
        return tree.root
    for path in tree.sources:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(tree.root / path, folder / path)
    return folder


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Split a command such as `SEED=1 python train.py` into the variables that it sets and its other words."""
    variables, remaining = {}, list(words)
    while len(remaining) > 1 and "=" in remaining[0]:
        name, _, value = remaining.pop(0).partition("=")
        variables[name] = value
    return variables, remaining


def run_past_fatal_stages(
    run_child: Callable[[FatalStages], sandbox.Outcome[Reply]], scratch: Path, known: FatalStages
) -> tuple[sandbox.Outcome[Reply], FatalStages]:
    """Run children until one survives. Each starts in an empty `scratch`, and skips the stages that ended others.

    Returns the last child's outcome, and all the fatal stages, including those that were `known` before.
    """
    fatal = dict(known)
    while True:
        scratch.mkdir()
        outcome = run_child(fatal)
        has_died = outcome.status in ("memory", "crashed")
        if not has_died or not outcome.stage or outcome.stage in fatal:
            return outcome, fatal
        fatal[outcome.stage] = how_it_ended(outcome, scratch)
        shutil.rmtree(scratch)


def how_it_ended(outcome: sandbox.Outcome[Reply], scratch: Path) -> str:
    """A phrase for what befell a child, such as "hung" or "ran out of memory"."""
    traceback = scratch / HANG_FILE
    has_hung = traceback.is_file() and traceback.stat().st_size > 0
    return "hung" if has_hung else outcome.problem
