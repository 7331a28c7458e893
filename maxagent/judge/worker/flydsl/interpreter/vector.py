"""The `vector` dialect, for vectors of one axis."""

from collections.abc import Sequence

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.arith import OPERATIONS as ARITHMETIC
from maxagent.judge.worker.flydsl.interpreter.arith import reinterpreted, unsigned
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    **dict.fromkeys(("maximumf", "maxsi", "maxui"), np.maximum),
    **dict.fromkeys(("minimumf", "minsi", "minui"), np.minimum),
}


def _joined(values: Sequence[np.ndarray]) -> np.ndarray:
    """The values' elements side by side. The result is uniform only if all of them are."""
    rows = max(map(len, values))
    return np.concatenate([value if len(value) == rows else value.repeat(rows, axis=0) for value in values], axis=1)


def _extract(waves: Waves, op: Operation, vector: np.ndarray, position: np.ndarray | None = None) -> np.ndarray:
    """The position is an operand if it is computed, and otherwise an attribute."""
    if position is not None:
        return np.take_along_axis(waves.per_lane(vector), waves.per_lane(position) % vector.shape[1], axis=1)
    return _slice(vector, op.integer("static_position"), op)


def _slice(vector: np.ndarray, start: int, op: Operation) -> np.ndarray:
    return vector[:, start : start + op.type.width]


def _insert(
    waves: Waves, op: Operation, part: np.ndarray, vector: np.ndarray, position: np.ndarray | None = None
) -> np.ndarray:
    if position is not None:
        return np.where(np.arange(vector.shape[1]) == position, part, vector)
    start = op.integer("offsets") or op.integer("static_position")
    return _joined([vector[:, :start], part, vector[:, start + part.shape[1] :]])


def _reduce(waves: Waves, op: Operation, *values: np.ndarray) -> np.ndarray:
    """A second operand is an accumulator, which counts as one more element."""
    kind, elements = op.word("kind"), _joined(values)
    if kind.endswith("ui"):
        elements = unsigned(elements)
    return _REDUCTIONS[kind].reduce(elements, axis=1, keepdims=True).astype(op.type.dtype)


def _interleave(waves: Waves, op: Operation, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    alternating = np.arange(op.type.width).reshape(2, -1).T.reshape(-1)
    return _joined([first, second])[:, alternating]


OPERATIONS: dict[str, Handler] = {
    "vector.bitcast": lambda waves, op, value: reinterpreted(value, op),
    "vector.broadcast": lambda waves, op, value: np.broadcast_to(value, (len(value), op.type.width)),
    "vector.extract": _extract,
    "vector.extract_strided_slice": lambda waves, op, vector: _slice(vector, op.integer("offsets"), op),
    "vector.fma": ARITHMETIC["math.fma"],
    "vector.from_elements": lambda waves, op, *values: _joined(values),
    "vector.to_elements": lambda waves, op, vector: np.split(vector, vector.shape[1], axis=1),
    "vector.insert": _insert,
    "vector.insert_strided_slice": _insert,
    "vector.interleave": _interleave,
    "vector.reduction": _reduce,
    "vector.shape_cast": lambda waves, op, value: value,
    "vector.shuffle": lambda waves, op, *values: _joined(values)[:, op.integers("mask")],
    "vector.step": lambda waves, op: np.arange(op.type.width)[None],
    "llvm.extractelement": _extract,
    "llvm.insertelement": lambda waves, op, vector, element, position: _insert(waves, op, element, vector, position),
}
