"""Compiling a whole model with libtpu, to profile it or to check a patch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.files import DUMP_FOLDER
from maxagent.judge.worker.libtpu.hlo_time import HloTimer
from maxagent.judge.worker.libtpu.schedule import Dumps
from maxagent.kernels.hardware import TpuChip


def ready_to_compile(function: Callable[..., Any], arrays: list[Any], chip: TpuChip) -> Any:
    """The function, lowered for a device of libtpu's that stands for the chip."""
    device = topologies.get_topology_desc(chip.topology, "tpu", chips_per_host_bounds=(1, 1, 1)).devices[0]
    sharding = jax.sharding.SingleDeviceSharding(device)
    inputs = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding) for array in arrays]
    return jax.jit(function).lower(*inputs)


def seconds_by_instruction(module: str, chip: TpuChip, dtype: str) -> tuple[dict[str, float], set[str]]:
    """The estimated time of each instruction of a compiled HLO module, and the estimate's blind spots."""
    timer = HloTimer(module, Dumps(Path(DUMP_FOLDER)), TpuRates.of(chip, dtype), chip.cores, kernel_names=())
    return timer.seconds_by_instruction, timer.total().blind_spots
