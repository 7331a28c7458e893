"""Finding what is to be profiled: a migrated model with one of its examples, or a workload."""

from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge import Target, require_jax_reference
from maxagent.kernels.workload import load_workload
from maxagent.migration import read_migrated_model
from maxagent.optimization.protocol.requests import ModelSubject, Subject, WorkloadSubject


def require_one_xla_device(target: Target) -> None:
    """Refuse a target for which no whole model can be profiled."""
    target.require_xla()
    if target.platform.devices > 1:
        raise InputError(f"A profile is of one device, and {target.name} has several. Give --target one chip.")


def find_subject(
    name: str | Path, target: Target, examples: str | Path | None, example: int, shape: str | None, dtype: str | None
) -> Subject:
    """A folder is a migrated model, and anything else a workload. Each has options that the other refuses."""
    if Path(name).is_dir():
        if shape or dtype:
            raise InputError("--shape and --dtype are for workloads. Give a model its sizes with --examples.")
        return find_model(name, examples, example)
    if examples and not Path(name).exists():
        raise InputError(f"There is no folder {name}. Give the one that `maxagent migrate` wrote.")
    if examples:
        raise InputError("--examples is for a migrated model. Give its folder, or leave the option out.")
    workload = load_workload(name, target.backend, shape, dtype)
    require_jax_reference(workload)
    return WorkloadSubject(workload.name, workload, target.default_dtype)


def find_model(folder: str | Path, examples: str | Path | None, example: int) -> ModelSubject:
    """The model that one example builds. Without a file of `examples`, it is one of the migration's own."""
    if example < 1:
        raise InputError(f"--example is {example}. They count from 1.")
    model = read_migrated_model(folder, examples)
    if model is None:
        raise InputError(f"{folder} holds no migration. Give the folder that `maxagent migrate` wrote, or a workload.")
    return ModelSubject(
        str(folder), model.root, model.package, model.examples, model.support, model.examples_name, number=example
    )
