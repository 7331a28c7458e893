"""Programs for a TPU slice, which is several devices. Simulated CPU devices stand in for them wherever one must run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from maxagent.judge.protocol.quick_compile import QUICK_COMPILE

AXIS = "devices"  # The name of the one axis of a slice's mesh.

# Simulated devices deadlock if each waits in another of two independent collectives, so all must keep to one order.
_SAME_ORDER_ON_ALL_DEVICES: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def simulate(devices: int) -> None:
    """Make the CPU appear as that many devices. Call this before JAX has run anything."""
    if devices > 1:
        jax.config.update("jax_num_cpu_devices", devices)


def jit_on_devices(
    function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any] | None, devices: Sequence[Any]
) -> Any:
    """Jit a function with each array sharded along its first axis, or replicated if that axis does not divide.

    The judge fixes the sharding, so no kernel can save a transfer by asking for its inputs elsewhere. If `outputs` is
    None, all outputs are replicated.
    """
    is_simulated = devices[0].platform == "cpu"
    if len(devices) == 1:
        single = jax.sharding.SingleDeviceSharding(devices[0])
        options = QUICK_COMPILE if is_simulated else None
        return jax.jit(function, in_shardings=single, out_shardings=single, compiler_options=options)

    mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
    replicated = jax.NamedSharding(mesh, jax.P())

    def sharding_of(array: Any) -> jax.NamedSharding:
        divides = bool(array.shape) and array.shape[0] % len(devices) == 0
        return jax.NamedSharding(mesh, jax.P(AXIS)) if divides else replicated

    return jax.jit(
        function,
        in_shardings=tuple(map(sharding_of, inputs)),
        out_shardings=replicated if outputs is None else list(map(sharding_of, outputs)),
        compiler_options=_SAME_ORDER_ON_ALL_DEVICES | QUICK_COMPILE if is_simulated else None,
    )


def is_per_device(equation: JaxprEqn) -> bool:
    """Whether the equation is a `shard_map` over several devices."""
    return equation.primitive.name == "shard_map" and equation.params["mesh"].size > 1


def per_device(equation: JaxprEqn, function: Callable[..., Any], *, stacks: bool = False) -> Callable[..., Any]:
    """Return the `shard_map` of `equation` with `function` as its body.

    With `stacks`, the devices' results are joined along their first axis, whatever the equation says.
    """
    params = equation.params
    return jax.shard_map(
        lambda *shards: tuple(function(*shards)),
        mesh=params["mesh"],
        in_specs=params["in_specs"],
        out_specs=jax.P(AXIS) if stacks else params["out_specs"],
        check_vma=params["check_vma"],
    )
