"""`maxagent recipe` as a function."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.atomic_files import Changes, NewFile, update_folder
from maxagent.errors import InputError
from maxagent.migration import MigratedModel, hub_cache_access, read_migrated_model
from maxagent.recipes import entries
from maxagent.recipes.builders import builders_of
from maxagent.recipes.files import BUILDER_FILE, POLICY_FILE, REQUIREMENTS_FILE, recipe_files, script_of
from maxagent.recipes.protocol import CausalModel, NoCausalModel, OldSupport, ProbeRequest

METHODS = ("sft", "dpo", "grpo")
_SECONDS = 600
_FIX = "Give --examples FILE.py, whose examples() has a line such as `yield MyModel(config), (tokens,), {}`."


@dataclass(frozen=True)
class RecipeResult:
    """`script` post-trains the class `model`. `kept` are files of the recipe that were there, and differ from ours."""

    script: Path
    requirements: Path
    builder: Path | None  # The file that holds the model's sizes, unless they come from the checkpoint.
    model: str
    samples_with_cache: bool
    kept: list[str]

    def to_json(self) -> dict[str, Any]:
        return {name: str(value) if isinstance(value, Path) else value for name, value in vars(self).items()}


def recipe(
    out: str | Path,
    method: str,
    *,
    examples: str | Path | None = None,
    example: int | None = None,
    force: bool = False,
) -> RecipeResult:
    """Write a Tunix script for `method`, one of "sft", "dpo" and "grpo", into the migrated folder `out`.

    The model is that of `yield` number `example` in the examples, or else the first that is a causal language model.
    Files that the user edited are kept, unless `force` is set. Bad input raises `InputError`.
    """
    if method not in METHODS:
        raise InputError(f"There is no recipe {method!r}. Choose one of {', '.join(METHODS)}.")
    migrated = read_migrated_model(out, examples)
    if migrated is None:
        raise InputError(f"{out} holds no migration. Give the folder that `maxagent migrate` wrote.")
    builders = builders_of(migrated.examples)
    if not builders:
        raise InputError(f"There is no `yield` in {migrated.examples_name}. {_FIX}")
    if example is not None:
        if not 1 <= example <= len(builders):
            raise InputError(f"--example is {example}. Give 1 to {len(builders)}, for a yield of the examples.")
        builders = [builders[example - 1]]

    model = _find_causal_model(migrated, builders, first_number=example or 1)
    sources = recipe_files(method, model, builders[model.index], migrated)
    files = {path: NewFile(source.encode()) for path, source in sources.items()}
    root = migrated.root
    kept: list[str] = []

    def plan() -> Changes:
        kept[:] = [] if force else [path for path, new in files.items() if _holds_other(root / path, new.content)]
        if (examples or example) and (own := [path for path in (POLICY_FILE, BUILDER_FILE) if path in kept]):
            raise InputError(f"{root / own[0]} is edited, or for another model. Pass --force to replace it.")
        return {path: new for path, new in files.items() if path not in kept}

    update_folder(root, plan)
    return RecipeResult(
        script=root / script_of(method),
        requirements=root / REQUIREMENTS_FILE,
        builder=root / BUILDER_FILE if BUILDER_FILE in files else None,
        model=model.name,
        samples_with_cache=model.has_cache,
        kept=kept,
    )


def _holds_other(file: Path, content: bytes) -> bool:
    return os.path.lexists(file) and not (file.is_file() and file.read_bytes() == content)


def _find_causal_model(migrated: MigratedModel, builders: list[str], first_number: int) -> CausalModel:
    readable, environment = hub_cache_access()
    with sandbox.scratch_folder() as scratch:
        limits = sandbox.Limits(seconds=_SECONDS)
        job = sandbox.Job(scratch, (migrated.root, *readable), {**environment, "JAX_PLATFORMS": "cpu"}, limits)
        outcome = sandbox.run(entries.find_causal_model, ProbeRequest(migrated.root, migrated.package, builders), job)
    if outcome.status != "ok":
        raise InputError(f"Trying the model stopped: {outcome.problem.rstrip('.')}. Give a small one with --examples.")
    match outcome.reply:
        case OldSupport(missing):
            raise InputError(f"{migrated.root}/nnx_support lacks {', '.join(missing)}. Run `maxagent migrate` again.")
        case NoCausalModel(reasons):
            lines = "".join(f"  {number}: {reason}.\n" for number, reason in enumerate(reasons, first_number))
            raise InputError(f"No example is a causal language model.\n{lines}{_FIX}")
        case model:
            return model
