"""The environment of a child that drives a device: the user's choice of devices, and on a TPU, this host alone."""

import os

from maxagent.judge.protocol.task import Platform
from maxagent.kernels.hardware import TpuChip

# What tells a runtime which devices are the user's, and where its libraries are.
_PREFIXES = (
    *("CUDA_", "NVIDIA_", "JAX_CUDA_"),
    *("TPU_", "LIBTPU_", "CLOUD_TPU_", "ALLOW_MULTIPLE_LIBTPU_LOAD"),
    *("ROCM_", "ROCR_", "HIP_", "HSA_", "GPU_DEVICE_ORDINAL", "JAX_ROCM_"),
    *("PJRT_", "JAX_PJRT_", "XLA_", "ONEAPI_", "ZE_", "NEURON_"),
)
_SECRET_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")

_BOUNDS_OF_CHIPS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
# Otherwise libtpu takes the slice's layout from the metadata server or from GKE, and waits for every host in it.
_ONE_HOST = {
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "CLOUD_TPU_TASK_ID": "0",
}
_OF_THE_WHOLE_SLICE = ("TPU_PROCESS_ADDRESSES", "TPU_TOPOLOGY", "TPU_TOPOLOGY_WRAP", "TPU_TOPOLOGY_ALT")


def runtime_settings(platform: Platform) -> dict[str, str]:
    """The variables that a child needs to drive the platform's device, without the user's secrets."""
    settings = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_PREFIXES) and not name.endswith(_SECRET_SUFFIXES)
    }
    if platform.name == "tpu":
        settings = {name: value for name, value in settings.items() if name not in _OF_THE_WHOLE_SLICE}
        settings.setdefault("TPU_SKIP_MDS_QUERY", "0")  # A TPU that is really there learns its kind from that server.
        settings |= _ONE_HOST | _chips_to_use(settings, platform)
    return settings | {"JAX_PLATFORMS": platform.name}


def _chips_to_use(settings: dict[str, str], platform: Platform) -> dict[str, str]:
    """Choose the chips that the user or the container was given, and else as many as the target has."""
    visible = settings.get("TPU_VISIBLE_CHIPS") or settings.get("TPU_VISIBLE_DEVICES")
    bounds = settings.get("TPU_CHIPS_PER_PROCESS_BOUNDS")
    if visible and not bounds:
        bounds = _BOUNDS_OF_CHIPS.get(len(visible.split(",")))
    if not bounds:
        bounds = settings.get("TPU_CHIPS_PER_HOST_BOUNDS")
    if bounds is None and isinstance(platform.chip, TpuChip) and platform.devices > 1:
        sides = platform.chip.topology.partition(":")[2].split("x")
        bounds = ",".join([*sides, "1"][:3])
    chosen = dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"), bounds or "1,1,1")
    if not bounds and not visible:
        chosen["TPU_VISIBLE_CHIPS"] = "0"
    return chosen
