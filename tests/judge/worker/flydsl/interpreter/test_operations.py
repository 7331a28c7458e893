"""The interpreter's matrix instructions and arithmetic."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent.judge.worker.flydsl import ir
from maxagent.judge.worker.flydsl.interpreter.control import OPERATIONS
from maxagent.judge.worker.flydsl.interpreter.launch import Launch
from maxagent.judge.worker.flydsl.interpreter.waves import Waves


def run(name, result, *values, architecture="gfx950", **attributes):
    """One operation, in a single wave."""
    launch = Launch("kernel", grid=(1, 1, 1), block=(64, 1, 1))
    batch = SimpleNamespace(launch=launch, workgroups=range(1), tally=None, architecture=architecture)
    op = ir.Operation(name, (), (), (0,), (result,), attributes, (), 0)
    with np.errstate(all="ignore"):
        return OPERATIONS[name](Waves(batch, range(1)), op, *values)


def in_lanes(matrix):
    """AMD's layout of an operand, element by element."""
    side, depth = matrix.shape
    each = depth * side // 64
    return np.array([matrix[lane % side, lane // side * each :][:each] for lane in range(64)])


def from_lanes(result, side):
    def element(i, j):
        lane, register = (16 * (i // 4) + j, i % 4) if side == 16 else (32 * (i // 4 % 2) + j, 4 * (i // 8) + i % 4)
        return result[lane, register]

    return np.array([[element(i, j) for j in range(side)] for i in range(side)])


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(
    ("suffix", "depth", "dtype", "architecture"),
    [
        ("f32", 4, np.float32, "gfx942"),
        ("f16", 16, np.float16, "gfx942"),
        ("bf16.1k", 16, ml_dtypes.bfloat16, "gfx942"),
        (".f16", 32, np.float16, "gfx950"),
        (".bf16", 32, ml_dtypes.bfloat16, "gfx950"),
        (".fp8.fp8", 32, ml_dtypes.float8_e4m3fnuz, "gfx942"),
        (".fp8.fp8", 32, ml_dtypes.float8_e4m3fn, "gfx950"),
        (".bf8.bf8", 32, ml_dtypes.float8_e5m2, "gfx950"),
    ],
)
def test_an_mfma_is_a_matmul(side, suffix, depth, dtype, architecture):
    depth = depth * 16 // side
    left, right = np.random.default_rng(0).integers(-4, 5, (2, side, depth))
    operands = (in_lanes(matrix).astype(dtype) for matrix in (left, right))
    name, ones = f"rocdl.mfma.f32.{side}x{side}x{depth}{suffix}", np.ones((1, side**2 // 64), np.float32)
    result = run(name, "f32", *operands, ones, architecture=architecture, blgp="none")
    assert (from_lanes(result, side) == left @ right.T + 1).all()


@pytest.mark.parametrize("side", [16, 32])
def test_a_scaled_mfma_applies_the_chosen_byte_to_each_block(side):
    depth, rng = 2048 // side, np.random.default_rng(0)
    codes, scales = rng.integers(0, 16, (2, side, depth)), rng.integers(125, 130, (2, side, depth // 32))
    values = (
        np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (-1) ** (codes // 8) * 2.0 ** (scales - 127).repeat(32, 2)
    )
    left, right = ((lanes[:, ::2] | lanes[:, 1::2] << 4).astype(np.uint8) for lanes in map(in_lanes, codes))
    factors = in_lanes(scales[0]).astype(np.int32) << 16, in_lanes(scales[1]).astype(np.int32)
    name, zeros = f"rocdl.mfma.scale.f32.{side}x{side}x{depth}.f8f6f4", np.zeros((1, side**2 // 64), np.float32)
    result = run(name, "f32", left, right, zeros, *factors, cbsz="fp4_e2m1", blgp="fp4_e2m1", opselA="2 : i32")
    assert (from_lanes(result, side) == values[0] @ values[1].T).all()


WORDS = st.integers(-(2**31) + 1, 2**31 - 1)
EXACT = {
    "addi": lambda a, b: a + b,
    "muli": lambda a, b: a * b,
    "divsi": lambda a, b: int(a / b),
    "remsi": lambda a, b: a - b * int(a / b),
    "floordivsi": lambda a, b: a // b,
    "ceildivsi": lambda a, b: -(-a // b),
    "divui": lambda a, b: (a % 2**32) // (b % 2**32),
    "remui": lambda a, b: (a % 2**32) % (b % 2**32),
    "maxui": lambda a, b: max(a % 2**32, b % 2**32),
}


@given(st.sampled_from(sorted(EXACT)), WORDS, WORDS.filter(bool))
def test_integers_wrap_and_round_as_in_llvm(name, left, right):
    result = run(f"arith.{name}", "i32", np.array([[left]], np.int32), np.array([[right]], np.int32))
    assert result.dtype == np.int32 and (result.item() - EXACT[name](left, right)) % 2**32 == 0


def test_each_predicate_of_integers_has_its_number():
    left, right = np.array([[-1, 1, 1]], np.int32), np.array([[1, 1, -1]], np.int32)
    results = [run("arith.cmpi", "i1", left, right, predicate=f"{number} : i64")[0] for number in range(10)]
    assert ["".join(map(str, result.astype(int))) for result in results] == (
        "010 101 100 110 001 011 001 011 100 110".split()
    )


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_each_predicate_of_floats_has_its_number_and_its_answer_for_nan(dtype):
    left, right = np.array([[0, 1, 2, np.nan]], dtype), np.ones((1, 4), dtype)
    results = [run("arith.cmpf", "i1", left, right, predicate=f"{number} : i64")[0] for number in range(16)]
    assert ["".join(map(str, result.astype(int))) for result in results] == (
        "0000 0100 0010 0110 1000 1100 1010 1110 0101 0011 0111 1001 1101 1011 0001 1111".split()
    )
