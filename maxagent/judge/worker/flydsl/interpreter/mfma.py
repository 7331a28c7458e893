"""The matrix instructions (MFMAs): 16×16 and 32×32 tiles of one block, with and without block scales.

Lane `l` holds row `l % side` of the left operand and that column of the right one, and the `l // side`th run of their
contraction. Of the result it holds column `l % side`, in runs of four rows that the groups of lanes take in turn.
"""

import functools
import itertools
from typing import Any

import ml_dtypes
import numpy as np

from maxagent.judge.cost_model.amd.isa import WAVE_LANES
from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation, Unsupported

_SCALED_BLOCK = 32  # So many elements share a scale.
_SCALES_OF_ONE = np.array([[0x7F7F7F7F]], np.int32)
_SCALED_FORMATS = {"fp8_e4m3": "fp8", "fp8_e5m2": "bf8", "fp4_e2m1": "fp4"}
_NUMPY_FORMATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "i8": np.int8}
_FLOAT8_FORMATS = {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}
# gfx942 has formats of its own, with no negative zero and another bias.
_GFX942_FLOAT8_FORMATS = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}

# Narrow floats are decoded by tables of what each byte means.
_EVERY_BYTE = np.arange(256, dtype=np.uint8)
_FP4_PAIRS = np.stack([_EVERY_BYTE & 15, _EVERY_BYTE >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_SCALES = _EVERY_BYTE.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


@functools.cache
def _float8_table(format_name: str, architecture: str) -> np.ndarray:
    formats = _GFX942_FLOAT8_FORMATS if architecture == "gfx942" else _FLOAT8_FORMATS
    return _EVERY_BYTE.view(formats[format_name]).astype(np.float32)


def _decoded(waves: Waves, operand: np.ndarray, format_name: str) -> np.ndarray:
    """Each lane's elements, as float32."""
    raw = waves.bytes_per_lane(operand)
    if format_name == "fp4":
        return _FP4_PAIRS.take(raw[:, : _SCALED_BLOCK // 2], axis=0).reshape(waves.lane_count, -1)
    if format_name in _NUMPY_FORMATS:
        return raw.view(_NUMPY_FORMATS[format_name]).astype(np.float32)
    return _float8_table(format_name, waves.batch.architecture).take(raw)


def _matrices(elements: np.ndarray, side: int, halves: int = 1) -> np.ndarray:
    """Arrange the lanes' elements by wave, row and contraction.

    With two `halves`, a lane holds a run from each half of the contraction.
    """
    # The axes are wave, group of lanes, row, half, and position in the run.
    runs = elements.reshape(len(elements) // WAVE_LANES, WAVE_LANES // side, side, halves, -1)
    return runs.transpose(0, 2, 3, 1, 4).reshape(len(runs), side, -1)


def _multiply_add(waves: Waves, op: Operation, left: np.ndarray, right: np.ndarray, addend: np.ndarray) -> np.ndarray:
    """Multiply each wave's matrices, and add the product to the lanes' accumulators."""
    active = waves.mask.reshape(-1, WAVE_LANES)
    if (active.any(axis=1) != active.all(axis=1)).any():
        raise Unsupported(f"{op.name} in a wave that has inactive lanes")
    wave_count, side, depth = left.shape
    if tally := waves.batch.tally:
        runs = waves.wave_runs()
        tally.counts.mfmas += runs
        tally.counts.flops += runs * 2 * side * side * depth
    # The axes are wave, turn, group of lanes, row in the run of four, and column.
    product = (left @ right.transpose(0, 2, 1)).reshape(wave_count, -1, WAVE_LANES // side, 4, side)
    by_lane = product.transpose(0, 2, 4, 1, 3).reshape(waves.lane_count, -1)
    return addend + by_lane.astype(addend.dtype, copy=False)


def _unscaled_mfma(side: int, left_format: str, right_format: str) -> Handler:
    def handle(waves: Waves, op: Operation, left: np.ndarray, right: np.ndarray, addend: np.ndarray) -> np.ndarray:
        if op.integer("cbsz") or op.integer("abid") or op.word("blgp") != "none":
            raise Unsupported(f"{op.name} with cbsz, abid or blgp")
        left, right = _decoded(waves, left, left_format), _decoded(waves, right, right_format)
        return _multiply_add(waves, op, _matrices(left, side), _matrices(right, side), addend)

    return handle


def _scaled_mfma(side: int) -> Handler:
    """In these, `cbsz` and `blgp` give the operands' formats, and `opselA` and `opselB` pick a byte of each scale."""

    def scaled(waves: Waves, op: Operation, operand: Any, mlir_format: str, scale: Any, byte: int) -> np.ndarray:
        if mlir_format not in _SCALED_FORMATS:
            raise Unsupported(f"{op.name} on {mlir_format}")
        format_name = _SCALED_FORMATS[mlir_format]
        elements = _matrices(_decoded(waves, operand, format_name), side, halves=1 if format_name == "fp4" else 2)
        factors = _matrices(_SCALES.take(waves.bytes_per_lane(scale)[:, byte, None]), side)
        blocks = elements.reshape(*factors.shape, _SCALED_BLOCK)
        return (blocks * factors[..., None]).reshape(elements.shape)

    def handle(waves: Waves, op: Operation, left: Any, right: Any, addend: Any, *scales: np.ndarray) -> np.ndarray:
        # The compiler reads two constant zeros as "no scales", and picks the instruction that has none.
        if all(len(scale) == 1 and not scale.any() for scale in scales):
            scales = _SCALES_OF_ONE, _SCALES_OF_ONE
        left = scaled(waves, op, left, op.word("cbsz"), scales[0], op.integer("opselA"))
        right = scaled(waves, op, right, op.word("blgp"), scales[1], op.integer("opselB"))
        return _multiply_add(waves, op, left, right, addend)

    return handle


def _handlers_for(side: int) -> dict[str, Handler]:
    """The MFMAs with tiles of this side. Each name has the result's type, the sizes, and the operands' formats."""
    shape, depth = f"{side}x{side}x", 256 // side  # This depth is that of 16-bit operands on gfx942.
    formats = {
        f"f32.{shape}{depth // 4}f32": ("f32", "f32"),
        f"f32.{shape}{depth}f16": ("f16", "f16"),
        f"f32.{shape}{2 * depth}.f16": ("f16", "f16"),
        f"f32.{shape}{depth}bf16.1k": ("bf16", "bf16"),
        f"f32.{shape}{2 * depth}.bf16": ("bf16", "bf16"),
        f"i32.{shape}{2 * depth}.i8": ("i8", "i8"),
        f"i32.{shape}{4 * depth}.i8": ("i8", "i8"),
    }
    for left, right in itertools.product(_FLOAT8_FORMATS, repeat=2):
        formats[f"f32.{shape}{2 * depth}.{left}.{right}"] = left, right
    handlers = {f"rocdl.mfma.{name}": _unscaled_mfma(side, left, right) for name, (left, right) in formats.items()}
    handlers[f"rocdl.mfma.scale.f32.{shape}{8 * depth}.f8f6f4"] = _scaled_mfma(side)
    return handlers


OPERATIONS = _handlers_for(16) | _handlers_for(32)
