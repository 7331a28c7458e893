"""The `rocdl` dialect but for MFMAs and waits: buffers, moves between lanes, hints, intrinsics and assembly."""

import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from maxagent.judge.worker.flydsl.interpreter.arith import elementwise, unsigned
from maxagent.judge.worker.flydsl.interpreter.waits import assembly_lines
from maxagent.judge.worker.flydsl.interpreter.waves import LANES, Handler, Waves
from maxagent.judge.worker.flydsl.ir import GLOBAL, LDS, Operation, Unsupported

_ADDS_LANE = 1 << 23  # A flag of a buffer's descriptor.
_WORD = 4
_HINTS = "s.setprio", "s.nop", "s.sleep", "sched.group.barrier", "iglp.opt"
_ASSEMBLY_HINT = re.compile(r"(s_waitcnt|s_nop|s_setprio)\b[\w\s()&,]*")


def _describe_buffer(waves: Waves, op: Operation, base: Any, stride: Any, size: Any, flags: Any) -> np.ndarray:
    """As two columns: the address, and the bytes that are in range."""
    if stride.any() or (flags & _ADDS_LANE).any():
        raise Unsupported("a buffer with a stride")
    return np.concatenate(np.broadcast_arrays(base, size.astype(np.int64) & 0xFFFFFFFF), axis=1)


def _words_in_range(waves: Waves, buffer: np.ndarray, size: int, *offsets: np.ndarray) -> list[tuple[slice, Any, Any]]:
    """The parts of an access, each with its addresses and the lanes that are in range. The chip checks each word."""
    offset = sum(unsigned(one).astype(np.int64) for one in offsets)
    addresses, room = buffer[:, :1] + offset, waves.each(buffer[:, 1:] - offset)[:, 0]
    if size <= _WORD or not ((room > 0) & (room < size) & waves.mask).any():
        return [(slice(0, size), addresses, room >= size)]
    return [(slice(at, at + _WORD), addresses + at, room >= at + _WORD) for at in range(0, size, _WORD)]


def _read_buffer(waves: Waves, op: Operation, buffer: np.ndarray, size: int, *offsets: np.ndarray) -> np.ndarray:
    parts = _words_in_range(waves, buffer, size, *offsets)
    return np.hstack([waves.load(op, GLOBAL, places, part.stop - part.start, kept) for part, places, kept in parts])


def _load(waves: Waves, op: Operation, buffer: np.ndarray, *offsets: np.ndarray) -> np.ndarray:
    return _read_buffer(waves, op, buffer, op.type.nbytes, *offsets[:2]).view(op.type.dtype)


def _store(waves: Waves, op: Operation, value: np.ndarray, buffer: np.ndarray, *offsets: np.ndarray) -> None:
    rows = waves.raw(value)
    for part, addresses, kept in _words_in_range(waves, buffer, rows.shape[1], *offsets[:2]):
        waves.store(op, GLOBAL, addresses, rows[:, part], kept)


def _load_to_lds(waves: Waves, op: Operation, buffer: Any, target: Any, size: Any, *offsets: np.ndarray) -> None:
    """The wave has one address in LDS, and its lanes' data lands there side by side."""
    nbytes = int(size[0, 0])
    if nbytes not in (4, 16):
        raise Unsupported(f"{op.name} of {nbytes} bytes")
    rows = _read_buffer(waves, op, buffer, nbytes, *offsets[:3])
    waves.store(op, LDS, waves.first_active(target) + offsets[2] + nbytes * waves.lanes[:, None], rows)


def _atomic(combine: Callable[..., np.ndarray]) -> Handler:
    def handle(waves: Waves, op: Operation, value: np.ndarray, buffer: np.ndarray, *offsets: np.ndarray) -> Any:
        parts = _words_in_range(waves, buffer, value.itemsize * value.shape[1], *offsets[:2])
        found = waves.update(op, GLOBAL, parts[0][1], combine, value, kept=parts[-1][2])
        return found if op.results else None

    return handle


def _read_transposed(waves: Waves, op: Operation, pointer: np.ndarray) -> np.ndarray:
    """Each group of 16 lanes reads 4 rows of 16 elements, and each lane is left with a column."""
    elements = waves.load(op, LDS, pointer, 8).view(np.uint16)
    return elements.reshape(-1, 4, 16).transpose(0, 2, 1).reshape(-1, 4).view(op.type.dtype)


def _ballot(waves: Waves, op: Operation, vote: np.ndarray) -> np.ndarray:
    votes = np.packbits((waves.each(vote)[:, 0] & waves.mask).reshape(-1, LANES), axis=1, bitorder="little")
    return votes.view(np.int64).repeat(LANES, axis=0).astype(op.type.dtype)


def _read_lane(waves: Waves, op: Operation, value: np.ndarray, lane: np.ndarray) -> np.ndarray:
    return waves.each(value)[np.arange(waves.count) - waves.lanes + waves.each(lane)[:, 0] % LANES]


def _count_lower_lanes(first: int) -> Handler:
    def handle(waves: Waves, op: Operation, bits: np.ndarray, addend: np.ndarray) -> np.ndarray:
        lower = (1 << np.clip(waves.lanes[:, None] - first, 0, 32)) - 1
        return (addend + np.bitwise_count(unsigned(bits) & lower)).astype(np.int32)

    return handle


def _permute_bytes(waves: Waves, op: Operation, high: np.ndarray, low: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Selectors 0 to 7 are bytes, 8 to 11 spread the signs of the odd ones, 12 is zero, and the rest are ones."""
    pool = np.hstack([waves.raw(low), waves.raw(high)])
    constants = np.broadcast_to(np.array([0, 255], np.uint8), (waves.count, 2))
    pool = np.hstack([pool, (pool[:, 1::2] >> 7) * np.uint8(255), constants])
    return np.take_along_axis(pool, np.minimum(waves.raw(selector), 13), axis=1).view(np.int32)


def _pack_bfloat16(waves: Waves, op: Operation, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.hstack(np.broadcast_arrays(low, high)).astype(ml_dtypes.bfloat16).view(op.type.dtype)


def _nothing(waves: Waves, op: Operation, *values: Any) -> None:
    return None


def specific_name(op: Operation) -> str:
    """An intrinsic or inline assembly goes by what it holds. Waits and other hints in assembly are left out."""
    if op.name == "llvm.call_intrinsic":
        return re.sub(r"\.[if]\d+$", "", op.word("intrin"))
    if op.name != "llvm.inline_asm":
        return op.name
    rest = "; ".join(line for line in assembly_lines(op) if not _ASSEMBLY_HINT.fullmatch(line))
    return f"assembly `{rest}`" if rest or op.results else "assembly hints"


_EXP2, _RECIPROCAL = elementwise(np.exp2), elementwise(np.reciprocal)

OPERATIONS: dict[str, Handler] = {
    **{f"rocdl.{name}": _nothing for name in _HINTS},
    "rocdl.make.buffer.rsrc": _describe_buffer,
    "rocdl.raw.ptr.buffer.load": _load,
    "rocdl.raw.ptr.buffer.store": _store,
    "rocdl.raw.ptr.buffer.load.lds": _load_to_lds,
    "rocdl.raw.ptr.buffer.load.async.lds": _load_to_lds,
    "rocdl.raw.ptr.buffer.atomic.fadd": _atomic(np.add),
    "rocdl.raw.ptr.buffer.atomic.fmax": _atomic(np.fmax),
    "rocdl.raw.ptr.buffer.atomic.smax": _atomic(np.maximum),
    "rocdl.raw.ptr.buffer.atomic.umin": _atomic(lambda old, new: np.minimum(unsigned(old), unsigned(new))),
    "rocdl.ds.read.tr16.b64": _read_transposed,
    "rocdl.ds_bpermute": lambda waves, op, place, value: waves.from_lanes(value, waves.each(place)[:, 0] >> 2),
    "rocdl.ballot": _ballot,
    "rocdl.mbcnt.lo": _count_lower_lanes(0),
    "rocdl.mbcnt.hi": _count_lower_lanes(32),
    "rocdl.readfirstlane": lambda waves, op, value: waves.first_active(value),
    "rocdl.readlane": _read_lane,
    "rocdl.exp2": _EXP2,
    "rocdl.rcp": _RECIPROCAL,
    "rocdl.rsq": elementwise(lambda value: 1 / np.sqrt(value)),
    "rocdl.sqrt": elementwise(np.sqrt),
    "llvm.amdgcn.exp2": _EXP2,
    "llvm.amdgcn.rcp": _RECIPROCAL,
    "llvm.amdgcn.perm": _permute_bytes,
    "assembly `v_cvt_pk_bf16_f32 $0, $1, $2`": _pack_bfloat16,
}
