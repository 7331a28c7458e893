"""The targets: each chip in the hardware table, present or absent, and whatever else JAX can drive here."""

import re

from maxagent.errors import InputError
from maxagent.judge.protocol.result import Basis
from maxagent.judge.targets import libtpu as libtpu
from maxagent.judge.targets.absent import CompiledTpu, LoweredGpu, LoweredTpu
from maxagent.judge.targets.amd import AbsentAmd, PresentAmd
from maxagent.judge.targets.base import Target
from maxagent.judge.targets.detection import is_present
from maxagent.judge.targets.device import Device
from maxagent.kernels.hardware import AmdChip, Chip, TpuChip, chips

_PLATFORMS = {"tpu": "tpu", "gpu": "cuda"}


def all_targets() -> dict[str, Target]:
    targets: dict[str, Target] = {"cpu": Device("cpu", "cpu")}
    for name, chip in chips().items():
        targets[name] = _present(name, chip) if is_present(chip) else without_the_chip(name, chip)
    return targets


def without_the_chip(name: str, chip: Chip, at_most: Basis = "compiled") -> Target:
    """A TPU's kernels are compiled if libtpu is installed, unless `at_most` is "lowered"."""
    if isinstance(chip, TpuChip):
        return CompiledTpu(name, chip) if at_most == "compiled" and libtpu.is_installed() else LoweredTpu(name, chip)
    return AbsentAmd(name, chip) if isinstance(chip, AmdChip) else LoweredGpu(name, chip)


def _present(name: str, chip: Chip) -> Target:
    return PresentAmd(name, chip) if isinstance(chip, AmdChip) else Device(name, _PLATFORMS[chip.backend], chip)


def find_target(name: str | None) -> Target:
    """By default the accelerator that is present, and else `cpu`."""
    targets = all_targets()
    if name is None:
        return [target for target in targets.values() if target.evidence == "measured"][-1]
    if plugin := re.fullmatch(r"(?i:pjrt):([A-Za-z0-9_]{1,40})", name.strip()):
        return Device(f"pjrt:{plugin[1]}", plugin[1])
    if (target := targets.get(name) or _spelled_otherwise(name, targets)) is None:
        options = ", ".join([*targets, "or pjrt:PLATFORM"])
        raise InputError(f"There is no target {name!r}. Give --target one of {options}.")
    if missing := target.missing():
        raise InputError(f"The target {target.name} cannot run here: {missing}.")
    return target


def _spelled_otherwise(spelling: str, targets: dict[str, Target]) -> Target | None:
    """By its name in the table, or else by what JAX, Ray or its maker calls the chip."""
    known = list(targets.items())
    for target in targets.values():
        if chip := target.platform.chip:
            known += [(name, target) for name in (chip.device_kind, *chip.aliases, chip.accelerator_type) if name]
    return next((target for name, target in known if _essence(name) == _essence(spelling)), None)


def _essence(name: str) -> str:
    """The same for `tpu-v6e`, `TPU v6e` and `v6e`, and for `h100` and `NVIDIA H100`."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return re.sub(r"^(google|nvidia|amd)?(instinct|tpu)?(v(?=\d))?", "", letters)
