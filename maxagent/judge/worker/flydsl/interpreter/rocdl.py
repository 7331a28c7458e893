"""The `rocdl` dialect but for MFMAs and waits: buffers, moves between lanes, hints, intrinsics and assembly."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.worker.flydsl.interpreter.arith import elementwise, unsigned
from maxagent.judge.worker.flydsl.interpreter.waits import assembly_lines
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import GLOBAL, LDS, Operation, Unsupported

_ADDS_LANE_ID = 1 << 23  # It is a flag in a buffer's descriptor.
_WORD_BYTES = 4
_HINTS = "s.setprio", "s.nop", "s.sleep", "sched.group.barrier", "iglp.opt"
_ASSEMBLY_HINT = re.compile(r"(s_waitcnt|s_nop|s_setprio)\b[\w\s()&,]*")


@functools.cache
def name_of(op: Operation) -> str:
    """The name under which the tables list an operation.

    An intrinsic or a piece of inline assembly goes by what it holds. Waits and other hints in assembly are left out.
    """
    if op.name == "llvm.call_intrinsic":
        return re.sub(r"\.[if]\d+$", "", op.word("intrin"))  # The suffix names a type.
    if op.name != "llvm.inline_asm":
        return op.name
    instructions = "; ".join(line for line in assembly_lines(op) if not _ASSEMBLY_HINT.fullmatch(line))
    return f"assembly `{instructions}`" if instructions or op.results else "assembly hints"


def _make_descriptor(waves: Waves, op: Operation, base: Any, stride: Any, size: Any, flags: Any) -> np.ndarray:
    """A buffer's descriptor is held as two columns: its address, and how many bytes from there are in range."""
    if stride.any() or (flags & _ADDS_LANE_ID).any():
        raise Unsupported("a buffer with a stride")
    return np.concatenate(np.broadcast_arrays(base, size.astype(np.int64) & 0xFFFFFFFF), axis=1)


class _Part(NamedTuple):
    """The `size` bytes from `start` on of each lane's access to a buffer."""

    start: int
    size: int
    addresses: np.ndarray
    in_range: np.ndarray


def _parts(waves: Waves, descriptor: np.ndarray, size: int, offsets: tuple[np.ndarray, ...]) -> list[_Part]:
    """The chip checks the range of each word by itself, so an access across a buffer's end is split into words."""
    offset = sum(unsigned(term).astype(np.int64) for term in offsets)
    addresses = descriptor[:, :1] + offset
    bytes_left = waves.per_lane(descriptor[:, 1:] - offset)[:, 0]
    crosses_end = size > _WORD_BYTES and (waves.mask & (bytes_left > 0) & (bytes_left < size)).any()
    if not crosses_end:
        return [_Part(0, size, addresses, bytes_left >= size)]
    return [
        _Part(start, _WORD_BYTES, addresses + start, bytes_left >= start + _WORD_BYTES)
        for start in range(0, size, _WORD_BYTES)
    ]


def _read_buffer(
    waves: Waves, op: Operation, descriptor: np.ndarray, size: int, offsets: tuple[np.ndarray, ...]
) -> np.ndarray:
    parts = _parts(waves, descriptor, size, offsets)
    return np.hstack([waves.load(op, GLOBAL, part.addresses, part.size, part.in_range) for part in parts])


# The last operands of an access to a buffer are each lane's offset, the wave's offset, and perhaps a cache policy.


def _load(waves: Waves, op: Operation, descriptor: np.ndarray, *offsets: np.ndarray) -> np.ndarray:
    return _read_buffer(waves, op, descriptor, op.type.nbytes, offsets[:2]).view(op.type.dtype)


def _store(waves: Waves, op: Operation, value: np.ndarray, descriptor: np.ndarray, *offsets: np.ndarray) -> None:
    rows = waves.bytes_per_lane(value)
    for part in _parts(waves, descriptor, rows.shape[1], offsets[:2]):
        waves.store(op, GLOBAL, part.addresses, rows[:, part.start : part.start + part.size], part.in_range)


def _load_to_lds(waves: Waves, op: Operation, descriptor: Any, target: Any, size: Any, *offsets: np.ndarray) -> None:
    """The wave has one address in LDS, where its lanes' data lands side by side. A third offset moves both ends."""
    nbytes = int(size[0, 0])
    if nbytes not in (4, 16):
        raise Unsupported(f"{op.name} of {nbytes} bytes")
    rows = _read_buffer(waves, op, descriptor, nbytes, offsets[:3])
    wave_address = waves.from_first_active_lane(target) + offsets[2]
    waves.store(op, LDS, wave_address + nbytes * waves.lane_ids[:, None], rows)


def _atomic(combine: Callable[..., np.ndarray]) -> Handler:
    def handle(waves: Waves, op: Operation, value: np.ndarray, descriptor: np.ndarray, *offsets: np.ndarray) -> Any:
        parts = _parts(waves, descriptor, value.itemsize * value.shape[1], offsets[:2])
        # An atomic is never split. It happens if its last word is in range.
        old = waves.update_atomically(op, GLOBAL, parts[0].addresses, combine, value, in_range=parts[-1].in_range)
        return old if op.results else None

    return handle


def _read_transposed(waves: Waves, op: Operation, pointer: np.ndarray) -> np.ndarray:
    """Each group of 16 lanes reads 4 rows of 16 elements, and each lane is left with a column."""
    elements = waves.load(op, LDS, pointer, 8).view(np.uint16)
    return elements.reshape(-1, 4, 16).transpose(0, 2, 1).reshape(-1, 4).view(op.type.dtype)


def _ballot(waves: Waves, op: Operation, vote: np.ndarray) -> np.ndarray:
    """Every lane gets a bit for each lane of its wave, which is set if that one is active and votes yes."""
    votes = (waves.per_lane(vote)[:, 0] & waves.mask).reshape(-1, WAVE_LANES)
    bits = np.packbits(votes, axis=1, bitorder="little").view(np.int64)
    return bits.repeat(WAVE_LANES, axis=0).astype(op.type.dtype)


def _read_lane(waves: Waves, op: Operation, value: np.ndarray, lane: np.ndarray) -> np.ndarray:
    return waves.per_lane(value)[waves.rows_of_lanes(waves.per_lane(lane)[:, 0])]


def _backward_permute(waves: Waves, op: Operation, byte_index: np.ndarray, value: np.ndarray) -> np.ndarray:
    return waves.from_lanes(value, waves.per_lane(byte_index)[:, 0] // _WORD_BYTES)


def _count_lower_lanes(first_lane: int) -> Handler:
    """`mbcnt` counts the set bits that stand for lanes below its own, in a mask of 32 lanes from `first_lane` on."""

    def handle(waves: Waves, op: Operation, bits: np.ndarray, addend: np.ndarray) -> np.ndarray:
        lower_lanes = (1 << np.clip(waves.lane_ids[:, None] - first_lane, 0, 32)) - 1
        return (addend + np.bitwise_count(unsigned(bits) & lower_lanes)).astype(np.int32)

    return handle


def _permute_bytes(waves: Waves, op: Operation, high: np.ndarray, low: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Selectors 0 to 7 are bytes, 8 to 11 spread the signs of the odd ones, 12 is zero, and the rest are ones."""
    source_bytes = np.hstack([waves.bytes_per_lane(low), waves.bytes_per_lane(high)])
    signs = (source_bytes[:, 1::2] >> 7) * np.uint8(255)
    zeros_and_ones = waves.per_lane(np.array([[0, 255]], np.uint8))
    choices = np.hstack([source_bytes, signs, zeros_and_ones])
    return np.take_along_axis(choices, np.minimum(waves.bytes_per_lane(selector), 13), axis=1).view(np.int32)


def _pack_bfloat16(waves: Waves, op: Operation, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.hstack(np.broadcast_arrays(low, high)).astype(ml_dtypes.bfloat16).view(op.type.dtype)


def _ignore(waves: Waves, op: Operation, *operands: Any) -> None:
    """A hint changes only the order and speed of instructions."""


OPERATIONS: dict[str, Handler] = {
    **{f"rocdl.{name}": _ignore for name in _HINTS},
    "rocdl.make.buffer.rsrc": _make_descriptor,
    "rocdl.raw.ptr.buffer.load": _load,
    "rocdl.raw.ptr.buffer.store": _store,
    "rocdl.raw.ptr.buffer.load.lds": _load_to_lds,
    "rocdl.raw.ptr.buffer.load.async.lds": _load_to_lds,
    "rocdl.raw.ptr.buffer.atomic.fadd": _atomic(np.add),
    "rocdl.raw.ptr.buffer.atomic.fmax": _atomic(np.fmax),
    "rocdl.raw.ptr.buffer.atomic.smax": _atomic(np.maximum),
    "rocdl.raw.ptr.buffer.atomic.umin": _atomic(lambda old, new: np.minimum(unsigned(old), unsigned(new))),
    "rocdl.ds.read.tr16.b64": _read_transposed,
    "rocdl.ds_bpermute": _backward_permute,
    "rocdl.ballot": _ballot,
    "rocdl.mbcnt.lo": _count_lower_lanes(0),
    "rocdl.mbcnt.hi": _count_lower_lanes(32),
    "rocdl.readfirstlane": lambda waves, op, value: waves.from_first_active_lane(value),
    "rocdl.readlane": _read_lane,
    "rocdl.exp2": elementwise(np.exp2),
    "rocdl.rcp": elementwise(np.reciprocal),
    "rocdl.rsq": elementwise(lambda value: 1 / np.sqrt(value)),
    "rocdl.sqrt": elementwise(np.sqrt),
    "llvm.amdgcn.exp2": elementwise(np.exp2),
    "llvm.amdgcn.rcp": elementwise(np.reciprocal),
    "llvm.amdgcn.perm": _permute_bytes,
    "assembly `v_cvt_pk_bf16_f32 $0, $1, $2`": _pack_bfloat16,
}
