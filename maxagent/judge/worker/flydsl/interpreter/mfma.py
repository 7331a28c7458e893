"""The matrix instructions: 16×16 and 32×32 tiles of one block, with and without block scales.

Lane `l` holds row `l % side` of the left operand and that column of the right one, and the `l // side`th run of their
contraction. Of the result it holds column `l % side`, in runs of four rows that the groups of lanes take in turn.
"""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from maxagent.judge.worker.flydsl.interpreter.waves import LANES, Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation, Unsupported

_SCALED_BLOCK = 32
_EVERY_BYTE = np.arange(256, dtype=np.uint8)
_FP4 = np.stack([_EVERY_BYTE & 15, _EVERY_BYTE >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_SCALES = _EVERY_BYTE.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
_SCALED_FORMATS = {"fp8_e4m3": "fp8", "fp8_e5m2": "bf8", "fp4_e2m1": "fp4"}
_WIDE = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "i8": np.int8}


@functools.cache
def _eight_bit_floats(name: str, architecture: str) -> np.ndarray:
    """gfx942 has formats of its own, with no negative zero and another bias."""
    standard, own = {"fp8": ("float8_e4m3fn", "float8_e4m3fnuz"), "bf8": ("float8_e5m2", "float8_e5m2fnuz")}[name]
    return _EVERY_BYTE.view(getattr(ml_dtypes, own if architecture == "gfx942" else standard)).astype(np.float32)


def _decoded(waves: Waves, operand: np.ndarray, name: str) -> np.ndarray:
    raw = waves.raw(operand)
    if name == "fp4":
        return _FP4.take(raw[:, : _SCALED_BLOCK // 2], axis=0).reshape(waves.count, -1)
    if name in _WIDE:
        return raw.view(_WIDE[name]).astype(np.float32)
    return _eight_bit_floats(name, waves.batch.architecture).take(raw)


def _matrices(elements: np.ndarray, side: int, halves: int = 1) -> np.ndarray:
    """By wave, row and contraction. With two `halves`, a lane holds a run from each half of the contraction."""
    runs = elements.reshape(len(elements) // LANES, LANES // side, side, halves, -1)
    return runs.transpose(0, 2, 3, 1, 4).reshape(len(runs), side, -1)


def _accumulate(waves: Waves, op: Operation, left: np.ndarray, right: np.ndarray, addend: np.ndarray) -> np.ndarray:
    active = waves.mask.reshape(-1, LANES)
    if (active.any(axis=1) != active.all(axis=1)).any():
        raise Unsupported(f"{op.name} in a wave that has inactive lanes")
    count, side, depth = left.shape
    if tally := waves.batch.tally:
        tally.counts["mfma"] += waves.runs()
        tally.counts["flops"] += waves.runs() * 2 * side * side * depth
    product = (left @ right.transpose(0, 2, 1)).reshape(count, -1, LANES // side, 4, side)
    return addend + product.transpose(0, 2, 4, 1, 3).reshape(waves.count, -1).astype(addend.dtype, copy=False)


def _plain(side: int, left_format: str, right_format: str) -> Handler:
    def handle(waves: Waves, op: Operation, left: np.ndarray, right: np.ndarray, addend: np.ndarray) -> np.ndarray:
        if op.integer("cbsz") or op.integer("abid") or op.word("blgp") != "none":
            raise Unsupported(f"{op.name} with cbsz, abid or blgp")
        left, right = _decoded(waves, left, left_format), _decoded(waves, right, right_format)
        return _accumulate(waves, op, _matrices(left, side), _matrices(right, side), addend)

    return handle


def _scaled(side: int) -> Handler:
    def matrices(waves: Waves, op: Operation, operand: Any, format_name: str, scale: Any, byte: int) -> np.ndarray:
        if (name := _SCALED_FORMATS.get(op.word(format_name))) is None:
            raise Unsupported(f"{op.name} on {op.word(format_name)}")
        elements = _matrices(_decoded(waves, operand, name), side, halves=1 if name == "fp4" else 2)
        factors = _matrices(_SCALES.take(waves.raw(scale)[:, byte, None]), side)[..., None]
        return (elements.reshape(*factors.shape[:3], _SCALED_BLOCK) * factors).reshape(elements.shape)

    def handle(waves: Waves, op: Operation, left: Any, right: Any, addend: Any, *scales: np.ndarray) -> np.ndarray:
        # The compiler reads two constant zeros as "no scales", and picks the instruction that has none.
        if all(len(scale) == 1 and not scale.any() for scale in scales):
            scales = (np.array([[0x7F7F7F7F]], np.int32),) * 2
        left = matrices(waves, op, left, "cbsz", scales[0], op.integer("opselA"))
        right = matrices(waves, op, right, "blgp", scales[1], op.integer("opselB"))
        return _accumulate(waves, op, left, right, addend)

    return handle


def _table() -> dict[str, Handler]:
    table = {}
    for side in (16, 32):
        shape, depth = f"{side}x{side}x", 256 // side  # The depth is that of 16-bit operands on gfx942.
        table[f"f32.{shape}{depth // 4}f32"] = _plain(side, "f32", "f32")
        table[f"f32.{shape}{depth}f16"] = table[f"f32.{shape}{2 * depth}.f16"] = _plain(side, "f16", "f16")
        table[f"f32.{shape}{depth}bf16.1k"] = table[f"f32.{shape}{2 * depth}.bf16"] = _plain(side, "bf16", "bf16")
        table[f"i32.{shape}{2 * depth}.i8"] = table[f"i32.{shape}{4 * depth}.i8"] = _plain(side, "i8", "i8")
        for left in ("fp8", "bf8"):
            for right in ("fp8", "bf8"):
                table[f"f32.{shape}{2 * depth}.{left}.{right}"] = _plain(side, left, right)
        table[f"scale.f32.{shape}{8 * depth}.f8f6f4"] = _scaled(side)
    return {f"rocdl.mfma.{name}": handler for name, handler in table.items()}


OPERATIONS = _table()
