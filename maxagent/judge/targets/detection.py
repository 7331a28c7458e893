"""Which accelerators this machine has, found without starting a runtime, which would take hold of the device."""

import contextlib
import functools
import importlib.metadata
import os
import shutil
import subprocess
from pathlib import Path
from typing import assert_never

from maxagent.judge.targets import libtpu
from maxagent.kernels.hardware import AmdChip, Chip, GpuChip, TpuChip

_GOOGLE, _AMD = "0x1ae0", "0x1002"  # Their PCI vendor ids.
PCI_DEVICES = Path("/sys/bus/pci/devices")


def is_present(chip: Chip) -> bool:
    """Whether the chip is here, along with the JAX plugin that drives it."""
    match chip:
        case TpuChip():
            return bool(_devices_of(_GOOGLE).intersection(chip.pci_device)) and libtpu.is_installed()
        case AmdChip():
            return bool(_devices_of(_AMD).intersection(chip.pci_device)) and _has_plugin("rocm")
        case GpuChip():
            return _has_plugin("cuda") and _first_nvidia_gpu(os.environ.get("CUDA_VISIBLE_DEVICES")) == chip.device_kind
    assert_never(chip)


def _has_plugin(platform: str) -> bool:
    return any(platform in name for name in plugins())


def plugins() -> list[str]:
    """The names of the JAX plugins that are installed."""
    return sorted(entry.name for entry in importlib.metadata.entry_points(group="jax_plugins"))


def _devices_of(maker: str) -> set[str]:
    """The ids of a maker's devices on the PCI bus."""
    devices = set()
    for vendor in PCI_DEVICES.glob("*/vendor"):
        with contextlib.suppress(OSError):
            if vendor.read_text().strip() == maker:
                devices.add(vendor.with_name("device").read_text().strip())
    return devices


@functools.cache
def _first_nvidia_gpu(visible: str | None) -> str | None:
    """The name of the GPU that JAX would use. nvidia-smi itself pays no heed to CUDA_VISIBLE_DEVICES."""
    first = None if visible is None else visible.partition(",")[0].strip()
    if first in ("", "-1") or not (program := shutil.which("nvidia-smi")):
        return None
    selection = [f"--id={first}"] if first and not first.startswith("MIG-") else []
    try:
        command = [program, "--query-gpu=name", "--format=csv,noheader", *selection]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return listing.partition("\n")[0].strip()
