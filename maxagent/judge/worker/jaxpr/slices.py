"""Programs for a slice of several TPU devices. Simulated CPU devices stand in for them wherever one must run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

AXIS = "devices"
# For programs that run on the CPU a few times and are never timed. It about halves the time to compile them.
QUICK_COMPILE: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}

# Simulated devices deadlock if each waits in another of two independent collectives.
_IN_ONE_ORDER: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def simulate(devices: int) -> None:
    """Before JAX has run anything."""
    if devices > 1:
        jax.config.update("jax_num_cpu_devices", devices)


def jit_on_devices(
    function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any] | None, devices: Sequence[Any]
) -> Any:
    """`function` jitted with each array split along its first axis, or copied if that does not divide.

    The judge fixes this, so no kernel can save a transfer by asking for its inputs elsewhere.
    """
    is_simulated = devices[0].platform == "cpu"
    if len(devices) == 1:
        alone = jax.sharding.SingleDeviceSharding(devices[0])
        return jax.jit(
            function, in_shardings=alone, out_shardings=alone, compiler_options=QUICK_COMPILE if is_simulated else None
        )
    mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))

    def placed(array: Any) -> jax.NamedSharding:
        is_split = bool(array.shape) and array.shape[0] % len(devices) == 0
        return jax.NamedSharding(mesh, jax.P(AXIS) if is_split else jax.P())

    results = jax.NamedSharding(mesh, jax.P()) if outputs is None else list(map(placed, outputs))
    options = _IN_ONE_ORDER | QUICK_COMPILE if is_simulated else None
    return jax.jit(function, in_shardings=tuple(map(placed, inputs)), out_shardings=results, compiler_options=options)


def is_per_device(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "shard_map" and equation.params["mesh"].size > 1


def per_device(equation: JaxprEqn, function: Callable[..., Any], *, stacks: bool = False) -> Callable[..., Any]:
    """A `shard_map` with another body. If that `stacks`, its results are joined along their first axis."""
    params = equation.params
    return jax.shard_map(
        lambda *shards: tuple(function(*shards)),
        mesh=params["mesh"],
        in_specs=params["in_specs"],
        out_specs=jax.P(AXIS) if stacks else params["out_specs"],
        check_vma=params["check_vma"],
    )
