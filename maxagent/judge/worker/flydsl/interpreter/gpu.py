"""The `gpu` dialect inside a kernel. Barriers and launches pause a run, and `machine` carries them out."""

import math

import numpy as np

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.worker.flydsl.interpreter.launch import Extent
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation


def _axis(op: Operation) -> int:
    """The axis that the operation asks about. `gpu` gives it as an attribute, and `rocdl` at the end of the name."""
    return "xyz".index(op.word("dimension") if "dimension" in op.attributes else op.name[-1])


def _coordinate(op: Operation, flat_indices: np.ndarray, extent: Extent) -> np.ndarray:
    """The coordinate along the operation's axis. In a flat index, x changes fastest."""
    axis = _axis(op)
    return (flat_indices // math.prod(extent[:axis]) % extent[axis]).astype(op.type.dtype)[:, None]


def _thread_id(waves: Waves, op: Operation) -> np.ndarray:
    return _coordinate(op, waves.thread_ids, waves.batch.launch.block)


def _workgroup_id(waves: Waves, op: Operation) -> np.ndarray:
    return _coordinate(op, waves.batch.grid_indices[waves.batch_positions], waves.batch.launch.grid)


def _shuffle(waves: Waves, op: Operation, value: np.ndarray, offset: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
    """As MLIR lowers it, a lane whose source lies past its group of `width` lanes keeps its own value."""
    lanes = waves.lane_ids[:, None]
    sources = {"xor": lanes ^ offset, "up": lanes - offset, "down": lanes + offset, "idx": waves.per_lane(offset)}
    source = sources[op.word("mode")]
    group_end = (lanes + width) & -width
    is_valid = source < group_end
    return [waves.from_lanes(value, np.where(is_valid, source, lanes)[:, 0]), is_valid]


OPERATIONS: dict[str, Handler] = {
    "gpu.block_dim": lambda waves, op: np.array([[waves.batch.launch.block[_axis(op)]]]),
    "gpu.block_id": _workgroup_id,
    "gpu.grid_dim": lambda waves, op: np.array([[waves.batch.launch.grid[_axis(op)]]]),
    "gpu.lane_id": lambda waves, op: waves.lane_ids[:, None],
    "gpu.shuffle": _shuffle,
    "gpu.subgroup_id": lambda waves, op: waves.thread_ids[:, None] // WAVE_LANES,
    "gpu.thread_id": _thread_id,
    **{f"rocdl.workitem.id.{axis}": _thread_id for axis in "xyz"},
    **{f"rocdl.workgroup.id.{axis}": _workgroup_id for axis in "xyz"},
}
