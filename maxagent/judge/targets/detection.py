"""Which accelerators this machine has, found without starting a runtime, which would take hold of the device."""

import contextlib
import functools
import importlib.metadata
import shutil
import subprocess
from pathlib import Path

from maxagent.judge.libtpu import settings as libtpu
from maxagent.kernels.hardware import AmdChip, Chip, TpuChip

_GOOGLE, _AMD = "0x1ae0", "0x1002"
PCI_DEVICES = Path("/sys/bus/pci/devices")


def is_present(chip: Chip) -> bool:
    """Whether the chip is here, along with the JAX plugin that drives it."""
    if isinstance(chip, TpuChip):
        return chip.pci_device in _devices_of(_GOOGLE) and libtpu.is_installed()
    if isinstance(chip, AmdChip):
        return chip.pci_device in _devices_of(_AMD) and any("rocm" in name for name in plugins())
    return any("cuda" in name for name in plugins()) and _first_nvidia_gpu() == chip.device_kind


def plugins() -> list[str]:
    return sorted(entry.name for entry in importlib.metadata.entry_points(group="jax_plugins"))


def _devices_of(maker: str) -> set[str]:
    devices = set()
    for vendor in PCI_DEVICES.glob("*/vendor"):
        with contextlib.suppress(OSError):
            if vendor.read_text().strip() == maker:
                devices.add(vendor.with_name("device").read_text().strip())
    return devices


@functools.cache
def _first_nvidia_gpu() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    try:
        command = [program, "--query-gpu=name", "--format=csv,noheader"]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return listing.partition("\n")[0].strip()
