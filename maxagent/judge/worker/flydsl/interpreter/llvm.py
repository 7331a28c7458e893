"""The `llvm` dialect's pointers, structs and atomics. `arith` has its arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.arith import elementwise, poison, unsigned
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation, Unsupported, address_space, fields_of, parse_type

_BUFFER_POINTER, _BUFFER_DESCRIPTOR = "<7>", "<8>"  # These are the ends of the types of two kinds of pointer.

# The keys are the numbers of `llvm.atomicrmw`'s operations. Each function is given the old value and the operand.
_ATOMICS: dict[int, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    0: lambda old, new: new,  # xchg
    1: np.add,
    2: np.subtract,
    3: np.bitwise_and,
    5: np.bitwise_or,
    6: np.bitwise_xor,
    7: np.maximum,
    8: np.minimum,
    9: lambda old, new: np.maximum(unsigned(old), unsigned(new)),  # umax
    10: lambda old, new: np.minimum(unsigned(old), unsigned(new)),  # umin
    11: np.add,  # fadd
    12: np.subtract,  # fsub
    13: np.fmax,
    14: np.fmin,
}


def _offset(waves: Waves, op: Operation, pointer: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """The one index is an operand if it is computed, and otherwise an attribute."""
    constant_indices = op.integers("rawConstantIndices")
    if len(constant_indices) != 1 or _BUFFER_DESCRIPTOR in op.operand_types[0]:
        raise Unsupported("llvm.getelementptr into an aggregate")
    index = indices[0].astype(np.int64) if indices else constant_indices[0]
    return pointer + index * parse_type(op.attributes["elem_type"]).nbytes


def _points_into_buffer(pointer_type: str) -> bool:
    return pointer_type.endswith((_BUFFER_POINTER, _BUFFER_DESCRIPTOR))


def _space(op: Operation, position: int) -> int:
    """The address space of the pointer that is the operand at this position."""
    if _points_into_buffer(op.operand_types[position]):
        raise Unsupported(f"{op.name} through a buffer's pointer")
    return address_space(op.operand_types[position])


def _load(waves: Waves, op: Operation, pointer: np.ndarray) -> np.ndarray:
    if op.integer("ordering"):
        raise Unsupported("an atomic llvm.load, by which workgroups wait for each other")
    rows = waves.load(op, _space(op, 0), pointer, op.type.nbytes)
    return rows != 0 if op.type.dtype == bool else rows.view(op.type.dtype)


def _store(waves: Waves, op: Operation, value: np.ndarray, pointer: np.ndarray) -> None:
    waves.store(op, _space(op, 1), pointer, waves.bytes_per_lane(value))


def _read_modify_write(waves: Waves, op: Operation, pointer: np.ndarray, value: np.ndarray) -> np.ndarray:
    if op.integer("bin_op") not in _ATOMICS:
        raise Unsupported(f"llvm.atomicrmw's operation {op.integer('bin_op')}")
    return waves.update_atomically(op, _space(op, 0), pointer, _ATOMICS[op.integer("bin_op")], value)


def _compare_and_swap(waves: Waves, op: Operation, pointer: np.ndarray, expected: np.ndarray, new: np.ndarray) -> Any:
    """The result is a struct of the old value and whether it was replaced."""

    def swapped(old: np.ndarray, expected: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.where(old == expected, new, old)

    old = waves.update_atomically(op, _space(op, 0), pointer, swapped, expected, new)
    return old, old == expected


def _cast_space(waves: Waves, op: Operation, pointer: np.ndarray) -> np.ndarray:
    if _space(op, 0) != address_space(op.result_types[0]) or _points_into_buffer(op.result_types[0]):
        raise Unsupported("llvm.addrspacecast between kinds of memory")
    return pointer


def _undefined(waves: Waves, op: Operation) -> Any:
    is_struct = fields_of(op.result_types[0]) is not None
    return _zeros(op.result_types[0]) if is_struct else poison(waves, op)


def _zeros(type_text: str) -> Any:
    """A struct is held as a tuple of its fields."""
    fields = fields_of(type_text)
    return np.zeros((1, 1), parse_type(type_text).dtype) if fields is None else tuple(map(_zeros, fields))


def _extract_field(waves: Waves, op: Operation, struct: Any) -> Any:
    for position in op.integers("position"):
        struct = struct[position]
    return struct


def _with_field(struct: Any, path: tuple[int, ...], value: Any) -> Any:
    """A copy of the struct in which the field at `path` is `value`."""
    if not path:
        return value
    fields = list(struct)
    fields[path[0]] = _with_field(fields[path[0]], path[1:], value)
    return tuple(fields)


OPERATIONS: dict[str, Handler] = {
    "llvm.addrspacecast": _cast_space,
    "llvm.atomicrmw": _read_modify_write,
    "llvm.cmpxchg": _compare_and_swap,
    "llvm.extractvalue": _extract_field,
    "llvm.freeze": lambda waves, op, value: value,
    "llvm.getelementptr": _offset,
    "llvm.insertvalue": lambda waves, op, struct, value: _with_field(struct, op.integers("position"), value),
    "llvm.intr.expect": lambda waves, op, value, expected: value,
    "llvm.inttoptr": elementwise(unsigned),
    "llvm.load": _load,
    "llvm.mlir.addressof": lambda waves, op: np.array([[waves.batch.launch.lds_starts[op.word("global_name")]]]),
    "llvm.mlir.poison": _undefined,
    "llvm.mlir.undef": _undefined,
    "llvm.mlir.zero": lambda waves, op: np.zeros((1, op.type.width), op.type.dtype),
    "llvm.ptrtoint": elementwise(lambda pointer: pointer),
    "llvm.store": _store,
}
