"""Compiling a whole model with libtpu, for a profile or to check a patch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.files import DUMP_FOLDER
from maxagent.judge.worker.libtpu.schedule import Dumps
from maxagent.judge.worker.libtpu.xla_time import XlaModel
from maxagent.kernels.hardware import TpuChip


def ready_to_compile(function: Callable[..., Any], arrays: list[Any], chip: TpuChip) -> Any:
    """Lowered for a device of libtpu's that stands for the chip."""
    device = topologies.get_topology_desc(chip.topology, "tpu", chips_per_host_bounds=(1, 1, 1)).devices[0]
    place = jax.sharding.SingleDeviceSharding(device)
    return jax.jit(function).lower(
        *(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place) for array in arrays)
    )


def seconds_by_instruction(module: str, chip: TpuChip, dtype: str) -> tuple[dict[str, float], set[str]]:
    """With the estimate's blind spots. `module` is the compiled HLO."""
    model = XlaModel(module, Dumps(Path(DUMP_FOLDER)), TpuRates.of(chip, dtype), chip.cores, skipped=())
    return model.by_instruction, model.blind_spots
