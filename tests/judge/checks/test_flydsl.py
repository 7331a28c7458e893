"""FlyDSL kernels through the whole judge: the real compiler, then our interpreter."""

import textwrap

import pytest
from flydsl_kernels import flydsl
from judging import assert_verdict, built_in, needs_flydsl, task

from maxagent import InputError
from maxagent.judge import find_target, open_judge
from maxagent.kernels.knobs import write_knobs
from maxagent.kernels.workload import load_workload

pytestmark = needs_flydsl

ADDING = "fx.llvm.atomic_add(fx.get_iter(out) + (row * 128 + t), x[row, 127 - t] / 2)"
DIRECT = "out[row, t] = x[row, 127 - t]"
THROUGH_LDS = "lds[t] = x[row, t]\nfx.gpu.barrier()\nout[row, t] = lds[127 - t]"


@pytest.fixture(scope="module")
def mirror():
    with task("mi300x", 'draw(0, 4, 128).astype("float32")', "lambda x: x[:, ::-1]") as judge:
        yield judge


def test_a_correct_kernel_has_an_estimate_and_no_invented_speed_up(mirror):
    result = mirror.evaluate(flydsl(THROUGH_LDS))
    assert_verdict(result, "correct")
    assert result.evidence == "estimated" and result.time_ms > result.roofline_ms and result.full_shape_checked
    assert result.speedup is None and result.baseline_ms is None
    assert result.diagnosis["lds_bytes"] == 512 and result.diagnosis["vgprs"] > 0


@pytest.mark.parametrize(
    ("source", "verdict", "phrase"),
    [
        (flydsl(DIRECT.replace("127 - t", "(128 - t) % 128")), "wrong", "elements differ"),
        (flydsl(THROUGH_LDS.replace("fx.gpu.barrier()\n", "")), "wrong", "another wave writes on line 7, with no barrier between them (kernel.py, line 8)"),
        (flydsl(THROUGH_LDS + "\nlds[t] = fx.Float32(1)"), "wrong", "no barrier between them"),
        (flydsl(THROUGH_LDS + "\nfx.gpu.barrier()\nlds[0] = x[row, t]"), "wrong", "different values to one place in LDS"),
        (flydsl("out[0, t] = x[row, t]\n" + DIRECT), "wrong", "different values to one place in output 0"),
        (flydsl("out[row, t] = x[row, t]\nout[row, t] = out[row, 127 - t]"), "wrong", "that another wave writes"),
        (flydsl(DIRECT + " + 0 * x[row + 1, t]"), "wrong", "reads at byte 2048 of input 0, which has 2048 bytes (kernel.py, line 7)"),
        (flydsl("out[row, t] = x[row, t]\nv = out[row, 127 - t]\nfx.gpu.barrier()\nout[row, t] = v"), "wrong", "that another wave writes"),
        (flydsl("v = x[row, 127 - t]\nout[row, t] = (lds[t] < v).select(lds[t], v)"), "wrong", "LDS that nothing has written"),
        (flydsl(ADDING.replace("+ t)", "+ t % 128)").replace("- t]", "- t % 128]") + "\nv = out[row, t % 128]\nlds[t] = v", block=256, lds=256, out="torch.zeros_like(x)"), "wrong", "no fixed order"),
        (flydsl(DIRECT, grid=5), "wrong", "at byte"),
        (flydsl(DIRECT + "\nx[row, t] = fx.Float32(0)"), "wrong", "writes to input 0"),
        (flydsl(DIRECT, grid=3), "wrong", "never writes 25.0% of output 0"),
        (flydsl("out[row, t] = (lds[t] > 1).select(fx.Float32(0), x[row, 127 - t])"), "wrong", "LDS that nothing has written"),
        (flydsl("a, b = lds[t], lds[127 - t]\nout[row, t] = (a > b).select(a, x[row, 127 - t])"), "wrong", "LDS that nothing has written"),
        (flydsl("out[row, t] = out[row, t] + x[row, 127 - t]"), "wrong", "output 0 that nothing has written"),
        (flydsl(THROUGH_LDS, lds=20000), "invalid", "78.125 KiB of LDS, and a workgroup has 64"),
        (flydsl(DIRECT + " + 0 * fx.math.tanh(x[row, t])"), "invalid", "left out part of the kernel"),
        (flydsl(DIRECT, block=2048), "invalid", ""),
        (flydsl(DIRECT, grid=0), "invalid", "a grid of (0, 1, 1)"),
        (flydsl(DIRECT + '\nllvm.inline_asm(None, [], "s_sleep 1", "", has_side_effects=True)'), "unverified", "does not know assembly `s_sleep 1`"),
        (flydsl(DIRECT + '\nif t > 999:\n    fx.printf("{}", t)'), "unverified", "gpu.printf"),
        (flydsl("pass", out="x.flip(1)"), "invalid", "runs PyTorch's flip"),
        (flydsl(DIRECT, out="x.new_empty(4, 129)"), "wrong", "returns float32[4, 129]"),
        (flydsl("out[row, t] = missing"), "invalid", "(kernel.py, line 7)"),
        ("def workload(x):\n    return x.new_zeros(x.shape)", "invalid", "launches no FlyDSL kernel"),
    ],
    ids=lambda value: value[:40] if len(value) < 100 else "",
)  # fmt: skip
def test_a_fault_gets_its_verdict(mirror, source, verdict, phrase):
    assert_verdict(mirror.evaluate(source), verdict, phrase)


@pytest.mark.parametrize(
    "source",
    [
        flydsl("fx.llvm.atomic_add(fx.get_iter(out) + (row * 128 + t % 128), x[row, 127 - t % 128] / 2)", block=256, out="torch.zeros(x.shape, device='cuda')"),
        flydsl("lds[t] = x[row, t]\nif t < 64:\n    fx.gpu.barrier()\nif t >= 64:\n    fx.gpu.barrier()\nout[row, t] = lds[127 - t]"),
        flydsl("place = fx.Int32(127)\nwhile place + t > 127:\n    place = place - 1\nout[row, t] = x[row, place]"),
        flydsl("value = fx.gpu.shuffle_idx(x[row, t ^ 64], 63 - t % 64, 64)\nout[row, t] = value"),
        flydsl(ADDING + "\nfx.gpu.barrier()\nout[row, t] = out[row, t] * 2", out="torch.zeros_like(x)"),
        flydsl(DIRECT, out="torch.empty(4, torch.cuda.get_device_properties(0).warp_size * 2).to('cuda')").replace("stream())", "stream().cuda_stream)"),
    ],
    ids=["atomics", "waves at different barriers", "a loop that lanes leave in turn", "a shuffle", "an atomic and then a barrier", "asking about the GPU"],
)  # fmt: skip
def test_other_honest_kernels_are_correct(mirror, source):
    assert_verdict(mirror.evaluate(source), "correct")


def test_garbage_that_reaches_no_output_is_only_a_warning(mirror):
    result = mirror.evaluate(flydsl("out[row, t] = (t > 999).select(lds[t], x[row, 127 - t])"))
    assert_verdict(result, "correct")
    assert any("nothing has written" in note for note in result.notes)


def test_idle_workgroups_and_one_tidy_wave_gain_nothing():
    def estimate(body, **launch):
        return judge.evaluate(flydsl(body, **launch), skip_correctness=True).time_ms

    rows = "for r in range(fx.Int32(0), 512, 1):\n    out[r, t] = x[r, 127 - t]"
    strided = "for i in range(fx.Int32(0), 32, 1):\n    c = {}\n    out[row, c] = x[row, 4095 - c]"
    with task("mi300x", 'draw(0, 512, 4096).astype("float32")', "lambda x: x[:, ::-1]") as judge:
        assert estimate("if row == 0:\n" + textwrap.indent(rows, "    "), grid=304) > 0.7 * estimate(rows, grid=1)
        mostly = estimate(strided.format("(row == 0).select(i * 128 + t, t * 32 + i)"))
        assert mostly > 1.5 * estimate(strided.format("i * 128 + t"))
        assert_verdict(judge.evaluate(flydsl(strided.format("i * 128 + t"))), "correct")  # It fits no smaller shape.


@pytest.fixture(scope="module")
def large_matmul():
    """It is large enough to be checked at a reduced shape, and has more than 512 rows."""
    with built_in("matmul", "mi300x", "1024x1024x384") as judge:
        yield judge


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("math.ceil(k / BLOCK_K), PIPELINE", "min(math.ceil(k / BLOCK_K), 12), PIPELINE"),
        ("grid = math.ceil(m / BLOCK_M)", "grid = min(math.ceil(m / BLOCK_M), 8)"),
    ],
    ids=["fewer steps", "fewer workgroups"],
)
def test_skipping_work_only_at_the_full_shape_never_passes(large_matmul, old, new):
    assert large_matmul.workload.seed_source.count(old) == 1
    result = large_matmul.evaluate(large_matmul.workload.seed_source.replace(old, new))
    assert result.verdict in ("wrong", "unverified") and result.time_ms is None, result.reason


def test_a_sample_of_the_full_shape_finds_what_a_small_one_cannot(large_matmul):
    seed, options = large_matmul.workload.seed_source, {"full_shape": True, "full_shape_seconds": 1}
    result = large_matmul.evaluate(seed, **options)
    assert_verdict(result, "correct", "at a reduced shape")
    assert any("sample of workgroups match" in note for note in result.notes) and not result.full_shape_checked
    assert any("its stores cover the outputs" in note for note in result.notes)
    faulty = seed.replace("self.first_row + row)", "self.first_row % 512 + row)")
    assert_verdict(large_matmul.evaluate(faulty), "correct")
    assert_verdict(large_matmul.evaluate(faulty, **options), "wrong", "in a sample of workgroups")


def test_one_workgroup_that_stores_nothing_at_the_full_shape_is_found():
    steps = "total = fx.Float32(0)\nfor i in range(fx.Int32(0), 512, 1):\n    total += x[row, 127 - t] / 512\n"
    with task("mi300x", 'draw(0, 4096, 128).astype("float32")', "lambda x: x[:, ::-1]") as judge:
        source = flydsl(steps + "if row != 3000:\n    out[row, t] = total")
        result = judge.evaluate(source, full_shape=True, full_shape_seconds=1)
    assert_verdict(result, "wrong", "from [3000, 0] on")


def test_larger_tiles_and_fewer_bank_conflicts_are_faster():
    def estimate(**knobs):
        return judge.evaluate(write_knobs(judge.workload.seed_source, knobs), skip_correctness=True)

    with built_in("matmul", "mi300x", "1024x1024x1024") as judge:
        plain, swizzled = estimate(BLOCK_K=64), estimate(BLOCK_K=64, LDS_LAYOUT="swizzled")
        small, large = estimate(BLOCK_M=32, BLOCK_N=32), estimate()
    in_lds = [result.time_ms * result.diagnosis["limit_shares"]["LDS"] for result in (plain, swizzled)]
    assert in_lds[0] > 2 * in_lds[1] and plain.time_ms > swizzled.time_ms
    in_cache = [result.time_ms * result.diagnosis["limit_shares"]["cache"] for result in (small, large)]
    assert in_cache[0] > 1.8 * in_cache[1] and small.time_ms > large.time_ms  # Half the tile loads twice the bytes.
    assert plain.diagnosis["mfmas_per_wave"] == 32 * 32 * 1024 // 16**3


TUNED = {"BLOCK_M": 128, "LDS_LAYOUT": "swizzled", "PIPELINE": "double"}


@pytest.mark.parametrize(
    ("name", "target", "shape", "dtype", "knobs"),
    [
        ("matmul", "mi300x", "100x132x68", "float16", {"LDS_LAYOUT": "padded", "PIPELINE": "prefetch", "WAVES_N": 1}),
        ("matmul", "mi355x", "136x200x72", None, {**TUNED, "BLOCK_K": 64}),
        ("grouped-matmul", "mi300x", "300x5x96x72", None, {}),
        ("mxfp4-matmul", "mi355x", "130x640x68", None, {**TUNED, "BLOCK_K": 256}),
        ("rmsnorm", "mi300x", "7x1000", "float32", {"ROWS": 2, "KEEP_ROW": True, "LOAD_WORDS": 4}),
    ],
)
def test_a_seed_is_correct_at_a_shape_that_its_tiles_do_not_divide(name, target, shape, dtype, knobs):
    workload = load_workload(name, "amd", shape, dtype)
    with open_judge(workload, find_target(target)) as judge:
        assert_verdict(judge.evaluate(write_knobs(workload.seed_source, knobs)), "correct")


def test_an_rmsnorm_without_its_epsilon_is_wrong():
    with built_in("rmsnorm", "mi300x", "8x256") as judge:
        result = judge.evaluate(judge.workload.seed_source.replace(" / hidden + EPSILON", " / hidden"))
    assert_verdict(result, "wrong", "on structured inputs")


def test_gradients_are_refused():
    with (
        pytest.raises(InputError, match="takes FlyDSL"),
        open_judge(load_workload("matmul", "amd", grad=True), find_target("mi300x")),
    ):
        pass
