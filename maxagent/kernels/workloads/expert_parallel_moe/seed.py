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
HEADROOM = 1.25  # The most that one device may send another, as a multiple of the mean. Beyond it XLA does the work.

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
    room: int, tokens: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, *routing: jax.Array
) -> jax.Array:
    route = by_all_to_all if EXCHANGE == "all_to_all" else by_replicating
    out = route(lambda rows, sizes: own_experts(rows, gate, up, down, sizes), len(gate), room, tokens, *routing)
    return out.astype(tokens.dtype)


def with_room_for_all(
    tokens: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, choices: jax.Array, scores: jax.Array
) -> jax.Array:
    """Slow, but right even if every token chooses the experts of one device."""

    def layer(rows: jax.Array, sizes: jax.Array) -> jax.Array:
        activations = jax.nn.silu(jax.lax.ragged_dot(rows, gate, sizes)) * jax.lax.ragged_dot(rows, up, sizes)
        return jax.lax.ragged_dot(activations, down, sizes)

    return by_replicating(layer, len(gate), choices.size, tokens, choices, scores)


def workload(*inputs: jax.Array) -> jax.Array:
    mesh = jax.sharding.get_abstract_mesh()
    if AXIS not in mesh.axis_names:
        raise ValueError(f"this kernel needs a mesh axis {AXIS!r}, as the target tpu7x:2x2x1 has")
    _, gate, _, _, choices, _ = inputs
    devices = mesh.shape[AXIS]
    room = -(-int(HEADROOM * choices.size / devices) // (16 * devices)) * 16 + 16
    receivers = choices.reshape(devices, -1, 1) // (len(gate) // devices)
    fits = (receivers == jnp.arange(devices)).sum(axis=1).max() <= room
    per_device = functools.partial(jax.shard_map, in_specs=jax.P(AXIS), out_specs=jax.P(AXIS), check_vma=False)
    return jax.lax.cond(
        fits, per_device(functools.partial(on_one_device, room)), per_device(with_room_for_all), *inputs
    )
