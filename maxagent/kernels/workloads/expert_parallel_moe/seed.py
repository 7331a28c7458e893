"""An expert layer whose tokens and experts are split over the mesh axis `devices`. Call it under `jax.set_mesh`.

`all_to_all` sends each token to the devices that hold its experts. `replicate` gives every device all tokens, and sums
the devices' results; each needs only its own tokens' sums, so that is the scattering half of an all-reduce.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from maxagent.kernels.workloads.fused_moe.seed import workload as own_experts

EXCHANGE = "all_to_all"

KNOBS = {
    "EXCHANGE": ["all_to_all", "replicate"],
    "CAPACITY": [256, 384, 512],
    "BLOCK_WIDTH": [256, 512],
    "BLOCK_HIDDEN": [512, 1024, 2048],
}

AXIS = "devices"
HEADROOM = 1.25  # The most that one device may send another, as a multiple of the mean. Beyond it the output is NaN.

Layer = Callable[[jax.Array, jax.Array], jax.Array]  # From rows sorted by expert, and each expert's count of them.


def counts_of(numbers: jax.Array, length: int) -> jax.Array:
    return (numbers.reshape(-1, 1) == jnp.arange(length)).sum(axis=0)


def by_all_to_all(
    layer: Layer, held: int, room: int, tokens: jax.Array, choices: jax.Array, scores: jax.Array
) -> jax.Array:
    exchange = functools.partial(jax.lax.all_to_all, axis_name=AXIS, split_axis=0, concat_axis=0, tiled=True)
    experts, devices = choices.reshape(-1), jax.lax.axis_size(AXIS)
    order, counts = jnp.argsort(experts), counts_of(experts // held, devices)
    starts, slots = jnp.cumsum(counts) - counts, jnp.arange(room)
    sent = order[starts[:, None] + slots].reshape(-1)
    # An empty slot names the expert after the last, so it is sorted to the end and never computed.
    wanted = exchange(jnp.where((slots < counts[:, None]).reshape(-1), experts[sent] % held, held))
    by_expert = jnp.argsort(wanted)
    results = layer(exchange(tokens[sent // choices.shape[1]])[by_expert], counts_of(wanted, held))
    places = choices // held * room + jnp.argsort(order).reshape(choices.shape) - starts[choices // held]
    returned = exchange(results[jnp.argsort(by_expert)])[places]
    return (returned * scores[..., None].astype(jnp.float32)).sum(axis=1)


def by_replicating(
    layer: Layer, held: int, room: int, tokens: jax.Array, choices: jax.Array, scores: jax.Array
) -> jax.Array:
    tokens, choices, scores = jax.lax.all_gather((tokens, choices, scores), AXIS, tiled=True)
    wanted = jnp.where(choices // held == jax.lax.axis_index(AXIS), choices % held, held).reshape(-1)
    own = jnp.argsort(wanted)[: jax.lax.axis_size(AXIS) * room]
    owners = own // choices.shape[1]
    results = layer(tokens[owners], counts_of(wanted[own], held)) * scores.reshape(-1, 1)[own]
    sums = jnp.zeros_like(tokens).at[owners].add(jnp.where(wanted[own, None] < held, results, 0))
    return jax.lax.psum_scatter(sums, AXIS, tiled=True)


def on_one_device(
    tokens: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, choices: jax.Array, scores: jax.Array
) -> jax.Array:
    held, devices = len(gate), jax.lax.axis_size(AXIS)
    room = -(-int(HEADROOM * choices.size) // (16 * devices)) * 16 + 16
    route = by_all_to_all if EXCHANGE == "all_to_all" else by_replicating
    out = route(lambda rows, sizes: own_experts(rows, gate, up, down, sizes), held, room, tokens, choices, scores)
    fits = jax.lax.pmax(counts_of(choices // held, devices).max(), AXIS) <= room
    return jnp.where(fits, out, jnp.nan).astype(tokens.dtype)


def workload(*inputs: jax.Array) -> jax.Array:
    if AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        raise ValueError(f"this kernel needs a mesh axis {AXIS!r}, as the target tpu7x:2x2x1 has")
    return jax.shard_map(on_one_device, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS), check_vma=False)(*inputs)
