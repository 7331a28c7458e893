"""One device's memory for each way of using a model."""

from dataclasses import dataclass
from typing import Literal

from maxagent.migration.protocol.axes import MeshSizes
from maxagent.migration.protocol.memory import Footprint

Mode = Literal["inference", "lora", "full"]
_ADAM_MOMENTS = 2  # optax keeps them in the parameters' dtype.


@dataclass(frozen=True)
class DeviceMemory:
    """The bytes on one device. `parameters` includes buffers and adapters. Only the activations are an estimate."""

    parameters: int
    gradients: int
    optimizer: int
    estimated_activations: int
    total: int
    fits: bool


def device_memory(footprint: Footprint, mesh: MeshSizes, mode: Mode, batch: int, capacity: int) -> DeviceMemory:
    """What a step on `batch` samples in all takes of a device that has `capacity` bytes."""
    trained = {"inference": 0, "lora": footprint.adapters, "full": footprint.trainable}[mode]
    parameters = footprint.parameters + footprint.buffers + (footprint.adapters if mode == "lora" else 0)
    per_sample = footprint.forward_activations + (0 if mode == "inference" else footprint.saved_activations)
    gathered = footprint.gathered * (2 if mode == "full" else 1)  # Its gradient is as large, until it is scattered.
    activations = round(per_sample * _samples_per_device(batch, mesh)) + gathered
    total = parameters + trained + _ADAM_MOMENTS * trained + activations
    return DeviceMemory(parameters, trained, _ADAM_MOMENTS * trained, activations, total, total <= capacity)


def batch_devices(mesh: MeshSizes) -> int:
    """The number of parts into which the mesh can split a batch."""
    return mesh.get("data", 1) * mesh.get("fsdp", 1)


def _samples_per_device(batch: int, mesh: MeshSizes) -> int:
    """As in the support library's `shard_batch`, an axis that does not divide the batch leaves it whole."""
    for axis in ("data", "fsdp"):
        if batch % mesh.get(axis, 1) == 0:
            batch //= mesh.get(axis, 1)
    return batch
