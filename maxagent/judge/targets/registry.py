"""Finding a target: each chip in the hardware table, present or absent, and whatever else JAX can drive here."""

import re
from typing import assert_never

from maxagent.errors import InputError
from maxagent.judge.targets.amd import AbsentAmd, PresentAmd
from maxagent.judge.targets.base import Target
from maxagent.judge.targets.cpu import Cpu
from maxagent.judge.targets.detection import is_present
from maxagent.judge.targets.nvidia import LoweredNvidia, PresentNvidia
from maxagent.judge.targets.pjrt import PjrtPlugin
from maxagent.judge.targets.tpu import PresentTpu, absent_tpu
from maxagent.kernels.hardware import AmdChip, Chip, GpuChip, TpuChip, chips

_PJRT_NAME = re.compile(r"(?i:pjrt):([A-Za-z0-9_]{1,40})")


def all_targets() -> dict[str, Target]:
    """The CPU and each chip in the hardware table, by name."""
    return {"cpu": Cpu("cpu"), **{name: _target_for(name, chip) for name, chip in chips().items()}}


def _target_for(name: str, chip: Chip) -> Target:
    match chip:
        case TpuChip():
            return PresentTpu(name, chip) if is_present(chip) else absent_tpu(name, chip)
        case GpuChip():
            return PresentNvidia(name, chip) if is_present(chip) else LoweredNvidia(name, chip)
        case AmdChip():
            return PresentAmd(name, chip) if is_present(chip) else AbsentAmd(name, chip)
    assert_never(chip)


def find_target(name: str | None) -> Target:
    """The target that a user has named. Without a name, it is the accelerator that is present, or else the CPU."""
    targets = all_targets()
    if name is None:
        return [target for target in targets.values() if target.has_device][-1]
    if plugin := _PJRT_NAME.fullmatch(name.strip()):
        platform_name = plugin[1]
        return Cpu("pjrt:cpu") if platform_name == "cpu" else PjrtPlugin(platform_name)
    target = targets.get(name) or _find_by_other_spelling(name, targets)
    if target is None:
        options = ", ".join([*targets, "or pjrt:PLATFORM"])
        raise InputError(f"There is no target {name!r}. Give --target one of {options}.")
    if missing := target.missing():
        raise InputError(f"The target {target.name} cannot run here: {missing}.")
    return target


def _find_by_other_spelling(spelling: str, targets: dict[str, Target]) -> Target | None:
    """Find a target by its name in the table, or else by what JAX, Ray or its maker calls the chip."""
    known = list(targets.items())
    for target in targets.values():
        if chip := target.platform.chip:
            known += [(name, target) for name in (chip.device_kind, *chip.aliases, chip.accelerator_type) if name]
    return next((target for name, target in known if _normalise(name) == _normalise(spelling)), None)


def _normalise(name: str) -> str:
    """A form that is the same for `tpu-v6e`, `TPU v6e` and `v6e`, and for `h100` and `NVIDIA H100`."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return re.sub(r"^(google|nvidia|amd)?(instinct|tpu)?(v(?=\d))?", "", letters)


def stored_target(name: str) -> Target:
    """The target of an earlier run. Its compiler need not be installed."""
    return all_targets().get(name) or find_target(name)
