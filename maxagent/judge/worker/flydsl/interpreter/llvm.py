"""The `llvm` dialect's pointers, structs and atomics. `arith` has its arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.arith import elementwise, poison, unsigned
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation, Unsupported, address_space, fields_of, parse_type

# By the number of `llvm.atomicrmw`'s operation. Each is given what was there, and then the operand.
ATOMICS: dict[int, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    0: lambda old, new: new,
    1: np.add,
    2: np.subtract,
    3: np.bitwise_and,
    5: np.bitwise_or,
    6: np.bitwise_xor,
    7: np.maximum,
    8: np.minimum,
    9: lambda old, new: np.maximum(unsigned(old), unsigned(new)),
    10: lambda old, new: np.minimum(unsigned(old), unsigned(new)),
    11: np.add,
    12: np.subtract,
    13: np.fmax,
    14: np.fmin,
}


def _offset(waves: Waves, op: Operation, pointer: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    if len(fixed := op.integers("rawConstantIndices")) != 1 or "<8>" in op.operand_types[0]:
        raise Unsupported("llvm.getelementptr into an aggregate")
    index = indices[0].astype(np.int64) if indices else fixed[0]
    return pointer + index * parse_type(op.attributes["elem_type"]).nbytes


def _space(op: Operation, position: int) -> int:
    if op.operand_types[position].endswith(("<7>", "<8>")):
        raise Unsupported(f"{op.name} through a buffer's pointer")
    return address_space(op.operand_types[position])


def _load(waves: Waves, op: Operation, pointer: np.ndarray) -> np.ndarray:
    if op.integer("ordering"):
        raise Unsupported("an atomic llvm.load, by which workgroups wait for each other")
    rows = waves.load(op, _space(op, 0), pointer, op.type.nbytes)
    return rows != 0 if op.type.dtype == bool else rows.view(op.type.dtype)


def _store(waves: Waves, op: Operation, value: np.ndarray, pointer: np.ndarray) -> None:
    waves.store(op, _space(op, 1), pointer, waves.raw(value))


def _update(waves: Waves, op: Operation, pointer: np.ndarray, value: np.ndarray) -> np.ndarray:
    if op.integer("bin_op") not in ATOMICS:
        raise Unsupported(f"llvm.atomicrmw's operation {op.integer('bin_op')}")
    return waves.update(op, _space(op, 0), pointer, ATOMICS[op.integer("bin_op")], value)


def _swap_if_equal(waves: Waves, op: Operation, pointer: np.ndarray, expected: np.ndarray, new: np.ndarray) -> Any:
    found = waves.update(
        op, _space(op, 0), pointer, lambda old, wanted, other: np.where(old == wanted, other, old), expected, new
    )
    return found, found == expected


def _cast_space(waves: Waves, op: Operation, pointer: np.ndarray) -> np.ndarray:
    if _space(op, 0) != address_space(op.result_types[0]) or op.result_types[0].endswith(("<7>", "<8>")):
        raise Unsupported("llvm.addrspacecast between kinds of memory")
    return pointer


def _undefined(waves: Waves, op: Operation) -> Any:
    def struct(text: str) -> Any:
        fields = fields_of(text)
        return np.zeros((1, 1), parse_type(text).dtype) if fields is None else tuple(map(struct, fields))

    return poison(waves, op) if fields_of(op.result_types[0]) is None else struct(op.result_types[0])


def _extract_field(waves: Waves, op: Operation, struct: Any) -> Any:
    for position in op.integers("position"):
        struct = struct[position]
    return struct


def _with_field(struct: Any, path: tuple[int, ...], value: Any) -> Any:
    if not path:
        return value
    return (*struct[: path[0]], _with_field(struct[path[0]], path[1:], value), *struct[path[0] + 1 :])


OPERATIONS: dict[str, Handler] = {
    "llvm.addrspacecast": _cast_space,
    "llvm.atomicrmw": _update,
    "llvm.cmpxchg": _swap_if_equal,
    "llvm.extractvalue": _extract_field,
    "llvm.freeze": lambda waves, op, value: value,
    "llvm.getelementptr": _offset,
    "llvm.insertvalue": lambda waves, op, struct, value: _with_field(struct, op.integers("position"), value),
    "llvm.intr.expect": lambda waves, op, value, expected: value,
    "llvm.inttoptr": elementwise(unsigned),
    "llvm.load": _load,
    "llvm.mlir.addressof": lambda waves, op: np.array([[waves.batch.lds_starts[op.word("global_name")]]]),
    "llvm.mlir.poison": _undefined,
    "llvm.mlir.undef": _undefined,
    "llvm.mlir.zero": lambda waves, op: np.zeros((1, op.type.width), op.type.dtype),
    "llvm.ptrtoint": elementwise(lambda pointer: pointer),
    "llvm.store": _store,
}
