"""The interpreter's matrix instructions and arithmetic, the readers of IR and assembly, and the replay on a device."""

import ctypes
from types import SimpleNamespace

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from judging import needs_flydsl

from maxagent.judge.cost_model.amd import isa
from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.flydsl_program import Address, Fill, FlydslProgram, LauncherCall
from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.flydsl import ir
from maxagent.judge.worker.flydsl.interpreter.control import OPERATIONS
from maxagent.judge.worker.flydsl.interpreter.waves import Waves
from maxagent.judge.worker.flydsl.profile import summarise_survey


def run(name, result, *values, architecture="gfx950", **attributes):
    batch = SimpleNamespace(places=[0], block=(64, 1, 1), first=0, tally=None, architecture=architecture)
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
    operands = (in_lanes(one).astype(dtype) for one in (left, right))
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
    left, right = ((one[:, ::2] | one[:, 1::2] << 4).astype(np.uint8) for one in map(in_lanes, codes))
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


@needs_flydsl
@given(st.sampled_from(["f16", "bf16", "f32", "i8", "i64"]), st.binary(min_size=8, max_size=8), st.integers(1, 200))
def test_a_constant_reads_back_as_mlir_prints_it(name, pattern, count):
    from flydsl._mlir import ir as mlir

    kind = f"vector<{count}x{name}>"
    raw = (pattern * count)[: ir.parse_type(kind).nbytes]
    with mlir.Context():
        printed = str(mlir.Attribute.parse(f'dense<"0x{raw.hex()}"> : {kind}'))
    assert ir.constant(printed, kind).tobytes() == raw


def test_a_kernel_that_waits_for_less_at_the_full_shape_is_another_kernel():
    def profile(left):
        wait = ir.Operation("rocdl.s.waitcnt", (), (), (), (), {"bitfield": f"{left} : i32"}, (), 0)
        module = ir.Module(ir.Block((), (), ()), {"kernel": ir.Block((), (), (wait,))}, {})
        program = FlydslProgram(buffers=[4], steps=[], outputs=[Address(buffer=0)])
        signature = Signature(inputs=[], static_inputs={}, outputs=[ArraySpec(shape=(1,), dtype="float32")])
        return summarise_survey(program, [module], SimpleNamespace(launches=[]), signature)

    assert profile(0).speaks_for(profile(0)) and not profile(0).speaks_for(profile(4))


NESTS = st.recursive(st.just("v_add_f32 v0, v0, v1"), lambda inner: st.lists(inner, min_size=1, max_size=3))


@given(st.lists(NESTS, max_size=4))
def test_loops_are_read_as_they_nest(nest):
    def written(item, label):
        if isinstance(item, str):
            return f"\t{item} ; a comment: with a colon\n"
        body = "".join(written(one, f"{label}_{place}") for place, one in enumerate(item))
        return f"{label}:\n\t.p2align 4\n\ts_nop 0\n{body}\ts_cbranch_scc1 {label}\n"

    def read(region):
        return [
            read(one) if isinstance(one, isa.Region) else "v_add_f32 v0, v0, v1"
            for one in region.items
            if getattr(one, "unit", "") != "scalar"
        ]

    assert read(isa.read_code("".join(written(one, f".LBB{place}") for place, one in enumerate(nest)))) == nest


@pytest.mark.parametrize(
    ("line", "unit", "cycles", "nbytes"),
    [
        ("buffer_store_short v0, v1, s[0:3], 0 offen", "store", 4, 2),
        ("buffer_load_ushort v0, v1, s[0:3], 0 offen", "load", 4, 2),
        ("global_load_dwordx4 v[0:3], v1, off", "load", 4, 16),
        ("scratch_load_dword v0, off, off", "load", 4, 0),
        ("v_mfma_f32_32x32x8_bf16 a[0:15], v[0:1], v[2:3], a[0:15]", "mfma", 32, 0),
        ("v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[4:7], v[8:11], v[0:3], v1, v2 cbsz:4 blgp:4", "mfma", 16, 0),
        ("v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[4:11], v[12:19], v[0:3]", "mfma", 32, 0),
    ],
)
def test_an_instruction_has_its_unit_and_cost(line, unit, cycles, nbytes):
    assert isa.read_code(line).items == (isa.Instruction(unit, cycles, nbytes),)


@needs_flydsl
def test_a_replay_gives_launchers_the_addresses_of_jax_arrays():
    """A function that adds on the CPU stands in for the GPU's launcher."""
    from maxagent.judge.worker.entries.flydsl_on_device import LinkedProgram

    def add(arguments):
        source, target, count = (int.from_bytes(one, "little") for one in arguments)
        source, target = (np.ctypeslib.as_array((ctypes.c_float * count).from_address(one)) for one in (source, target))
        target += source

    steps = [
        Fill(buffer=1, element=np.float32(10).tobytes().hex()),
        LauncherCall(ir="", arguments=[Address(buffer=0, offset=4), Address(buffer=1), "02000000"]),
    ]
    program, spec = (
        FlydslProgram(buffers=[12, 12], steps=steps, outputs=[Address(buffer=1)]),
        ArraySpec(shape=(3,), dtype="float32"),
    )
    replay = LinkedProgram(
        program,
        Signature(inputs=[spec], static_inputs={}, outputs=[spec]),
        [add],
        lambda: None,
    )
    for _ in range(2):
        assert replay.outputs(replay(jnp.arange(3.0)))[0].view(np.float32).tolist() == [11, 12, 10]
