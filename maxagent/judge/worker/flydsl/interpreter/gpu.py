"""The `gpu` dialect inside a kernel. Barriers and launches are control flow, which `machine` has."""

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.waves import LANES, Extent, Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation


def _axis(op: Operation) -> int:
    return "xyz".index(op.word("dimension") if "dimension" in op.attributes else op.name[-1])


def _coordinate(op: Operation, places: np.ndarray, extent: Extent) -> np.ndarray:
    axis = _axis(op)
    return (places // np.prod(extent[:axis], dtype=int) % extent[axis]).astype(op.type.dtype)[:, None]


def _thread(waves: Waves, op: Operation) -> np.ndarray:
    return _coordinate(op, waves.threads, waves.batch.block)


def _workgroup(waves: Waves, op: Operation) -> np.ndarray:
    return _coordinate(op, waves.batch.places[waves.members], waves.batch.grid)


def _shuffle(waves: Waves, op: Operation, value: np.ndarray, offset: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
    """As MLIR lowers it: a lane whose source lies past its group of `width` lanes keeps its own value."""
    lanes = waves.lanes[:, None]
    sources = {"xor": lanes ^ offset, "up": lanes - offset, "down": lanes + offset, "idx": lanes * 0 + offset}
    source = sources[op.word("mode")]
    is_valid = source < (lanes + width & -width)
    return [waves.from_lanes(value, np.where(is_valid, source, lanes)[:, 0]), is_valid]


OPERATIONS: dict[str, Handler] = {
    "gpu.block_dim": lambda waves, op: np.array([[waves.batch.block[_axis(op)]]]),
    "gpu.block_id": _workgroup,
    "gpu.grid_dim": lambda waves, op: np.array([[waves.batch.grid[_axis(op)]]]),
    "gpu.lane_id": lambda waves, op: waves.lanes[:, None],
    "gpu.shuffle": _shuffle,
    "gpu.subgroup_id": lambda waves, op: waves.threads[:, None] // LANES,
    "gpu.thread_id": _thread,
    **{f"rocdl.workitem.id.{axis}": _thread for axis in "xyz"},
    **{f"rocdl.workgroup.id.{axis}": _workgroup for axis in "xyz"},
}
