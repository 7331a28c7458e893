"""What a kernel's copies cost, with their padding and latency, as the bytes that would move in the same time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from maxagent.judge.cost_model.tpu.pipeline import BlockTraffic
from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, TpuRates
from maxagent.judge.cost_model.tpu.tiling import copy_cost_bytes
from maxagent.judge.worker.analysis.blocks import block_sizes, memory_space
from maxagent.judge.worker.analysis.kernel_call import KernelCall
from maxagent.judge.worker.jaxpr.jaxprs import inner_jaxprs
from maxagent.judge.worker.tpu.arrays import bits_of


def block_traffic(call: KernelCall) -> list[BlockTraffic]:
    """The cost of the pipeline's copies, for each input and then for each output."""
    uses = (*call.inputs, *call.outputs)
    if not uses:
        return []
    traffic = []
    for use, mapping in zip(uses, call.equation.params["grid_mapping"].block_mappings, strict=True):
        moved = use.moved * _cost_per_byte(mapping) if use.moved.any() else use.moved
        traffic.append(BlockTraffic(moved, use.is_double_buffered))
    return traffic


def manual_copy_bytes(call: KernelCall, rates: TpuRates) -> np.ndarray:
    """The cost at each grid step of the copies that the kernel starts itself."""
    walk = call.walk
    latency_bytes = walk.latencies * DMA_LATENCY_SECONDS * rates.bytes_per_second
    overhead_bytes = _overheads_in(inner_jaxprs(call.equation)[0], "", np.ones(walk.grid.steps), call)
    return walk.copied_bytes + latency_bytes + overhead_bytes


def _cost_per_byte(block_mapping: Any) -> float:
    array, block = block_mapping.array_aval, block_sizes(block_mapping)
    return copy_cost_bytes(block, array.shape, bits_of(array.dtype)) / (math.prod(block) * array.dtype.itemsize)


def _overheads_in(jaxpr: Jaxpr, place: str, runs: np.ndarray, call: KernelCall) -> np.ndarray:
    """The overhead at each grid step of the copies in the part of the kernel at `place`, which has these `runs`."""
    nested, each_run = np.zeros(len(runs)), 0.0
    for index, equation in enumerate(jaxpr.eqns):
        if equation.primitive.name == "dma_start":
            each_run += _overhead_of(equation)
        for number, body in enumerate(inner_jaxprs(equation)):
            inner_place = f"{place}/{index}.{number}"
            nested += _overheads_in(body, inner_place, call.walk.runs.get(inner_place, runs), call)
    return nested + runs * each_run


def _overhead_of(dma_start: JaxprEqn) -> float:
    """What a copy costs beyond its elements' bytes. It is 0 unless one end is a static window of an array in HBM."""
    source_and_destination = dma_start.params["tree"].unflatten([operand.aval for operand in dma_start.invars])[:2]
    for end in source_and_destination:
        array, transforms = getattr(end, "ref", end), getattr(end, "transforms", ())
        if memory_space(array) not in ("any", "hbm"):
            continue
        is_window = all(hasattr(transform, "indices") for transform in transforms) and not hasattr(array, "ref")
        if is_window and all(isinstance(size, int) for size in end.shape):
            window = _window_sizes(array.shape, transforms)
            return copy_cost_bytes(window, array.shape, bits_of(array.dtype)) - math.prod(window) * array.dtype.itemsize
    return 0.0


def _window_sizes(shape: Sequence[int], indexers: Sequence[Any]) -> list[int]:
    """How much the indexers take along each of the array's axes. An axis that an index removes has a size of 1."""
    sizes, remaining_axes = list(shape), list(range(len(shape)))
    for indexer in indexers:
        sliced_axes = []
        for axis, index in zip(remaining_axes, indexer.indices, strict=True):
            if hasattr(index, "stride"):
                sizes[axis] = index.size
                sliced_axes.append(axis)
            else:
                sizes[axis] = 1
        remaining_axes = sliced_axes
    return sizes
