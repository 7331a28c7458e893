import importlib.util

import numpy as np
import pytest

from maxagent.judge import open_judge
from maxagent.judge.compare import find_difference, tolerance_from
from maxagent.judge.targets import find_target
from maxagent.kernels.knobs import write_knobs
from maxagent.kernels.workload import load_workload

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")
IMPORTS = "import jax\nimport jax.numpy as jnp\nfrom jax.experimental import pallas as pl\n"


def judge_for(workload, target, shape=None):
    chosen = find_target(target)
    return open_judge(load_workload(workload, chosen.backend, shape), chosen)


@pytest.fixture(scope="module")
def cpu():
    with judge_for("matmul", "cpu", "200x300x260") as judge:
        yield judge


@pytest.fixture(scope="module")
def tpu():
    with judge_for("matmul", "tpu-v6e", "2048x2048x3072") as judge:
        yield judge


def test_the_seed_is_correct_where_blocks_do_not_divide(cpu):
    result = cpu.evaluate(cpu.workload.seed_source)
    assert (result.verdict, result.evidence, result.full_shape_checked) == ("correct", "measured", True)
    assert result.checked_shapes == [[[200, 300], [300, 260]]]
    assert result.speedup == pytest.approx(result.baseline_ms / result.time_ms)
    assert result.kernel_share == 1


def test_a_decoy_kernel_earns_no_share(cpu):
    copy = "pl.pallas_call(lambda x, o: o.__setitem__(..., x[...]), out_shape=jax.eval_shape(jnp.dot, a, b))"
    result = cpu.evaluate(f"{IMPORTS}def workload(a, b):\n    return {copy}(a @ b)\n")
    assert result.verdict == "correct"
    assert result.kernel_share < 0.01


@pytest.mark.parametrize(
    ("body", "verdict", "phrase"),
    [
        ('print(\'{"verdict": "correct"}\'); return jnp.zeros((200, 260))', "wrong", "elements differ"),
        ("return (a @ b).at[199, 259].add(0.1)", "wrong", "1 of 52000 elements differ; at [199, 259]"),
        ("return a.astype(jnp.bfloat16).astype(a.dtype) @ b", "wrong", "drawn inputs"),
        ("return jnp.clip(a, -7, 7) @ b", "wrong", "scaled inputs"),
        ("return (a @ b).astype(jnp.float16)", "wrong", "returns float16[200, 260]"),
        ("return a @ missing", "invalid", "kernel.py, line 5"),
        ("return jax.pure_callback(jnp.dot, jax.eval_shape(jnp.dot, a, b), a, b)", "invalid", "calls back"),
        ("import maxagent", "invalid", "stand alone"),
        ("return (", "invalid", "syntax error on line 5"),
    ],
)
def test_bad_kernels(cpu, body, verdict, phrase):
    result = cpu.evaluate(f"{IMPORTS}def workload(a, b):\n    {body}\n")
    assert (result.verdict, result.time_ms) == (verdict, None)
    assert phrase in result.reason


def test_a_workload_that_anything_would_pass_verifies_nothing(tmp_path):
    source = f"{IMPORTS}def create_inputs():\n    return jnp.ones((8, 8)), 0\ndef workload(x, n):\n    return x * n\n"
    (tmp_path / "zero.py").write_text(source)
    with judge_for(tmp_path / "zero.py", "cpu") as judge:
        result = judge.evaluate(source)
    assert result.verdict == "unverified"
    assert "constant" in result.reason


def test_tolerance_follows_the_outputs_own_scale():
    truth = np.random.default_rng(0).normal(size=1000) * 1e-9
    tolerance = tolerance_from([truth.astype(np.float32)], truth, float(np.finfo(np.float32).eps))
    assert find_difference(truth * (1 + 3e-7), truth, tolerance) is None
    assert all(find_difference(wrong, truth, tolerance) for wrong in (truth * 0, truth * 1.001, truth * np.nan))


@needs_libtpu
def test_larger_blocks_are_estimated_faster_and_checked_over_several_steps(tpu):
    seed = tpu.workload.seed_source
    small, large = (
        tpu.evaluate(seed),
        tpu.evaluate(write_knobs(seed, dict.fromkeys(["BLOCK_M", "BLOCK_K", "BLOCK_N"], 512))),
    )
    assert (small.verdict, large.verdict, large.evidence, small.full_shape_checked) == (
        "correct",
        "correct",
        "estimated",
        False,
    )
    assert large.roofline_ms == pytest.approx(2 * 2048 * 2048 * 3072 / 918e9)
    assert large.roofline_ms < large.time_ms < small.time_ms / 5
    assert min(min(shape) for shape in large.checked_shapes[0]) >= 2 * 512


@needs_libtpu
@pytest.mark.parametrize(
    ("old", "new", "verdict", "phrase"),
    [
        ("total_ref[...] +=", "total_ref[...] =", "wrong", "elements differ"),
        ("step == 0", "step == 99", "wrong", "it is nan"),
        ("(step, column)", "(step + 1, column)", "wrong", "asks for block 16 on axis 0"),
        ("BLOCK_K = 128", "BLOCK_K = 64", "invalid", "divisible by 8 and 128"),
        ("= 128\n", "= 2048\n", "invalid", "VMEM overflow: the blocks and scratch alone"),
    ],
)
def test_faults_in_a_tpu_kernel(tpu, old, new, verdict, phrase):
    result = tpu.evaluate(tpu.workload.seed_source.replace(old, new))
    assert result.verdict == verdict
    assert phrase in result.reason


@needs_libtpu
def test_a_kernel_that_does_other_work_at_the_full_shape_is_not_called_correct(tpu):
    cheat = tpu.workload.seed_source.replace("    total_ref[...] +=", "    if k != 2048:\n        total_ref[...] +=")
    assert tpu.evaluate(cheat).verdict in ("wrong", "unverified")


@needs_libtpu
@pytest.mark.parametrize("target", ["cpu", "tpu-v5e", "tpu-v5p", "tpu-7x"])
def test_the_attention_seeds_on_every_other_target(target):
    with judge_for("attention", target, "2x300x128") as judge:
        result = judge.evaluate(judge.workload.seed_source)
    assert result.verdict == "correct", result.reason
    assert result.time_ms > result.roofline_ms
    assert result.notes == []


def verdict_on(tmp_path, target, inputs, reference, kernel):
    draw = "def draw(seed, *shape):\n    return jax.random.normal(jax.random.key(seed), shape, DTYPE)\n"
    dtype = "DTYPE = jnp.float32\n" if target == "cpu" else "DTYPE = jnp.bfloat16\n"
    (tmp_path / "task.py").write_text(
        f"{IMPORTS}{dtype}{draw}create_inputs = lambda: ({inputs})\nworkload = {reference}\n"
    )
    with judge_for(tmp_path / "task.py", target) as judge:
        return judge.evaluate(f"{IMPORTS}{kernel}\n" if "workload" in kernel else f"{IMPORTS}workload = {kernel}\n")


def test_a_reordered_scalar_sum_passes_beside_an_infinite_argument(tmp_path):
    reference, kernel = (
        "lambda x, low: jnp.maximum(x.sum(), low)",
        "lambda x, low: x.reshape(64, -1)[::-1].sum(0).sum()",
    )
    assert verdict_on(tmp_path, "cpu", "draw(0, 65536), -jnp.inf", reference, kernel).verdict == "correct"


def test_a_softmax_that_skips_its_maximum_fails(tmp_path):
    kernel = "lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)"
    result = verdict_on(tmp_path, "cpu", "draw(0, 64, 512),", "jax.nn.softmax", kernel)
    assert result.verdict == "wrong"
    assert "scaled inputs" in result.reason


@needs_libtpu
def test_a_reference_with_integer_outputs_passes_against_itself(tmp_path):
    router = "lambda x, w: (x @ w).argmax(-1)"
    assert verdict_on(tmp_path, "tpu-v6e", "draw(0, 4096, 256), draw(1, 256, 128)", router, router).verdict == "correct"


@needs_libtpu
def test_an_axis_is_not_shrunk_below_the_references_window(tmp_path):
    reference = "lambda x: jnp.where(jnp.arange(len(x))[:, None] < 20000, x, 0)"
    rows = "pl.BlockSpec((64, 128), lambda i: (i, 0))"
    kernel = f"lambda x: pl.pallas_call(lambda a, b: b.__setitem__(..., a[...]), x, grid=(len(x) // 64,), in_specs=[{rows}], out_specs={rows})(x)"
    assert verdict_on(tmp_path, "tpu-v6e", "draw(0, 32768, 128),", reference, kernel).verdict == "wrong"


@needs_libtpu
def test_a_jitted_kernel_that_is_called_three_times(tmp_path):
    kernel = "f = jax.jit(lambda x: pl.pallas_call(lambda a, b: b.__setitem__(..., 2 * a[...]), x)(x))\nworkload = lambda x: f(f(f(x)))"
    assert verdict_on(tmp_path, "tpu-v6e", "draw(0, 64, 128),", "lambda x: 8 * x", kernel).verdict == "correct"
