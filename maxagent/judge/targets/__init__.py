"""One module per back end."""

from maxagent.errors import InputError
from maxagent.judge.targets.base import Target
from maxagent.judge.targets.cpu import CpuTarget
from maxagent.judge.targets.tpu import TpuTarget
from maxagent.kernels.hardware import tpu_chips

DEFAULT_TARGET = "cpu"


def all_targets() -> dict[str, Target]:
    targets: list[Target] = [CpuTarget(), *map(TpuTarget, tpu_chips().values())]
    return {target.name: target for target in targets}


def find_target(name: str | None) -> Target:
    targets = all_targets()
    target = targets.get(DEFAULT_TARGET if name is None else name)
    if target is None:
        raise InputError(f"There is no target {name!r}. Give --target one of {', '.join(targets)}.")
    if missing := target.missing():
        raise InputError(f"The target {name} cannot run here: {missing}.")
    return target
