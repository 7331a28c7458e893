"""Finding what is to be profiled: a model with one of its examples, or a workload."""

import os
from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge import Target, language_of, require_jax_reference
from maxagent.kernels.workload import load_workload
from maxagent.migration import read_examples, read_migrated_model
from maxagent.optimization.protocol.requests import ModelSubject, Subject, WorkloadSubject


def require_one_xla_device(target: Target) -> None:
    """Refuse a target for which no whole model can be profiled."""
    target.require_xla()
    if target.platform.devices > 1:
        raise InputError(f"A profile is of one device, and {target.name} has several. Give --target one chip.")


def find_subject(
    name: str | Path,
    target: Target,
    examples: str | Path | None,
    example: int,
    shape: str | None,
    dtype: str | None,
    train: bool,
) -> Subject:
    """A folder is a model, and anything else a workload. Each has options that the other refuses."""
    if os.path.isdir(name):  # noqa: PTH112 - `Path` raises for a function's long text.
        if shape or dtype:
            raise InputError("--shape and --dtype are for workloads. Give a model its sizes with --examples.")
        return find_model(name, examples, example, train)
    if examples and not os.path.lexists(name):
        raise InputError(f"There is no folder {name}. Give the one that holds the model's code.")
    if examples or train:
        option = "--examples" if examples else "--train"
        raise InputError(f"{option} is for a model. Give its folder, or leave the option out.")
    workload = load_workload(name, target.backend, shape, dtype)
    require_jax_reference(workload)
    return WorkloadSubject(workload.name, workload, target.default_dtype)


def find_model(folder: str | Path, examples: str | Path | None, example: int, train: bool = False) -> ModelSubject:
    """The model that one example builds. A migration has examples in PyTorch, and any other folder in JAX."""
    if example < 1:
        raise InputError(f"--example is {example}. They count from 1.")
    if model := read_migrated_model(folder, examples):
        root, package, name = model.root, model.package, model.examples_name
        return ModelSubject(str(folder), root, package, model.examples, model.support, name, example, train)
    if not examples:
        raise InputError(
            f"{folder} holds no migration. If its code is in JAX, give --examples FILE.py, whose examples() yields "
            "(model, args, kwargs)."
        )
    root, source = Path(folder).resolve(), read_examples(Path(examples)).source
    if language_of(source) == "PyTorch":
        raise InputError(f"{examples} is in PyTorch, and {folder} holds no migration. Run `maxagent migrate` first.")
    if (root / "__init__.py").exists():
        raise InputError(f"{folder} is a package. Give the folder that holds it, where a patch can add its own.")
    return ModelSubject(str(folder), root, None, source, None, str(examples), example, train)
