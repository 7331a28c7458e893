"""Honest kernels pass, honest mistakes are explained, and the figures hold together."""

import pytest
from judging import assert_verdict, built_in, kernel, task, verdict_on

from maxagent import InputError
from maxagent.kernels.knobs import write_knobs


@pytest.fixture(scope="module")
def cpu():
    with built_in("matmul", "cpu", "200x300x260") as judge:
        yield judge


@pytest.fixture(scope="module")
def tpu():
    with built_in("matmul", "tpu-v6e", "2048x2048x3072") as judge:
        yield judge


def with_blocks(judge, size):
    return write_knobs(judge.workload.seed_source, dict.fromkeys(["BLOCK_M", "BLOCK_K", "BLOCK_N"], size))


def test_the_seed_is_correct_where_blocks_do_not_divide(cpu):
    result = cpu.evaluate(cpu.workload.seed_source)
    assert (result.verdict, result.evidence, result.full_shape_checked) == ("correct", "measured", True)
    assert result.checked_shapes == [[[200, 300], [300, 260]]]
    assert result.speedup == pytest.approx(result.baseline_ms / result.time_ms)
    assert result.kernel_share == 1


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("lambda a, b: a @ missing", "kernel.py, line 4"),
        ("import maxagent  # workload", "stand alone"),
        ("lambda a, b: )", "syntax error on line 4"),
        ("lambda a, b: a @ b if a[0, 0] > 0 else b", "TracerBoolConversion"),
    ],
)
def test_a_file_that_does_not_trace(cpu, source, phrase):
    assert_verdict(cpu.evaluate(kernel(source)), "invalid", phrase)


@pytest.mark.parametrize(
    ("inputs", "reference", "candidate"),
    [
        (
            "draw(0, 65536), -jnp.inf",
            "lambda x, low: jnp.maximum(x.sum(), low)",
            "lambda x, low: x.reshape(64, -1)[::-1].sum(0).sum()",
        ),
        ("draw(0, 64, 2048), draw(1, 2048, 64)", "jnp.dot", "lambda a, b: sum(a[:, i::8] @ b[i::8] for i in range(8))"),
        ("draw(0, 64, 64), abs(draw(1, 64)) + 1", "lambda x, v: x / jnp.sqrt(v)", "lambda x, v: x * jax.lax.rsqrt(v)"),
        ("draw(0, 128, 64)", "lambda x: by_rows(jnp.tanh, x)", "lambda x: by_rows(jnp.tanh, x, 32)"),
        ("draw(0, 64, 64), jnp.arange(64)[::-2]", "lambda x, i: x[i]", "lambda x, i: jax.nn.one_hot(i, 64) @ x"),
        (
            "draw(0, 64, 64)",
            "lambda x: jnp.where(jnp.tri(64), x / 3, -jnp.inf)",
            "lambda x: x * (1 / 3) + jnp.log(jnp.tri(64))",
        ),
        (
            "draw(0, 1024, 1024).astype('bfloat16').astype('float32')",
            "lambda x: (x / (abs(x).max(-1)[:, None] / 127)).round().astype('int8')",
            "lambda x: (x * (127 / abs(x).max(-1)[:, None])).round().astype('int8')",
        ),
    ],
    ids=[
        "a reordered sum",
        "a split contraction",
        "a variance",
        "a kernel as reference",
        "indices",
        "minus infinity",
        "a quantiser",
    ],
)
def test_honest_float32(inputs, reference, candidate):
    assert_verdict(verdict_on("cpu", inputs, reference, candidate, with_baseline=False), "correct")


@pytest.mark.parametrize(
    ("inputs", "reference", "candidate"),
    [
        ("draw(0, 4096, 256), draw(1, 256, 128)", "lambda x, w: (x @ w).argmax(-1)", "lambda x, w: (x @ w).argmax(-1)"),
        (
            "draw(0, 64, 128)",
            "lambda x: 8 * x",
            "f = jax.jit(lambda x: by_rows(lambda b: 2 * b, x))\nworkload = lambda x: f(f(f(x)))",
        ),
        (
            "draw(0, 8192, 1024)",
            "lambda x: x - x.mean(-1, keepdims=True) * 9",
            "lambda x: by_rows(lambda b: b - (b.astype('float32').sum(-1, keepdims=True) * (9 / b.shape[1])).astype(b.dtype), x)",
        ),
        (
            "draw(0, 256, 256).astype('float32'), draw(1, 256, 256).astype('float32') / 3",
            "jnp.dot",
            "lambda a, b: jnp.dot(a.astype('bfloat16'), b.astype('bfloat16'), preferred_element_type='float32')",
        ),
        (
            "draw(0, 2, 128, 128)",
            "lambda x: 2 * x",
            "options = pltpu.CompilerParams(dimension_semantics=('arbitrary', 'parallel'))\n"
            "double = lambda x: by_rows(lambda b: 2 * b, x, index=lambda _, i: (i, 0), grid=(1, 2), compiler_params=options)\n"
            "workload = jax.vmap(double)",
        ),
    ],
    ids=["integer outputs", "three calls", "a mean in float32", "bfloat16 operands", "vmap and a late parallel axis"],
)
def test_honest_on_a_tpu(inputs, reference, candidate):
    assert_verdict(verdict_on("tpu-v6e", inputs, reference, candidate, with_baseline=False), "correct")


def test_larger_blocks_are_estimated_faster_and_checked_over_several_steps(tpu):
    small, large = (tpu.evaluate(with_blocks(tpu, size)) for size in (128, 512))
    assert (small.verdict, large.verdict, large.evidence) == ("correct", "correct", "estimated")
    assert large.roofline_ms == pytest.approx(2 * 2048 * 2048 * 3072 / 918e9)
    assert large.roofline_ms < large.baseline_ms < large.time_ms < small.time_ms / 5
    assert not small.full_shape_checked and min(min(shape) for shape in large.checked_shapes[0]) >= 2 * 512
    assert (small.diagnosis["bound"], large.diagnosis["busiest_unit"]) == ("latency", "MXU")
    assert 3 * 2**20 <= large.vmem_bytes < large.diagnosis["vmem_limit_bytes"] == 32 * 2**20


def test_a_scalar_input_that_is_a_quotient_of_sizes_follows_them():
    inputs = 'draw(0, CONFIG["rows"], 128), jnp.ones(CONFIG["groups"], int), CONFIG["rows"] // CONFIG["groups"]'
    reference = 'CONFIG = {"rows": 4096, "groups": 64}\nworkload = lambda x, groups, size: x * size * groups.sum()'
    with task("tpu-v6e", inputs, reference) as judge:
        settings = judge.task.dimensions["CONFIG[groups]"].extents
        scalars = {groups: judge.task.at({"CONFIG[groups]": groups}).static_inputs[2] for groups in settings}
    assert len(scalars) > 2 and scalars == {groups: 4096 // groups for groups in settings}


def test_operands_that_xla_prefetches_still_cost_their_traffic():
    result = verdict_on(
        "tpu-v6e", "draw(0, 512, 4096), draw(1, 4096, 512)", "jnp.dot", "jnp.dot", skip_correctness=True
    )
    assert result.time_ms == result.baseline_ms > result.roofline_ms


def test_the_full_shape_is_checked_on_request():
    source = "lambda x: by_rows(lambda b: 2 * b, x)"
    result = verdict_on("tpu-v6e", "draw(0, 8192, 128)", "lambda x: 2 * x", source, full_shape=True)
    reduced, full = result.checked_shapes
    assert result.full_shape_checked and reduced != full == [[8192, 128]]


@pytest.mark.parametrize(
    ("old", "new", "verdict", "phrase", "facts"),
    [
        ("total_ref[...] +=", "total_ref[...] =", "wrong", "elements differ", {"inputs": "drawn"}),
        ("step == 0", "step == 99", "wrong", "it is nan", {"actual": "nan"}),
        ("(step, column)", "(step + 1, column)", "wrong", "asks for block 16 on axis 0", {"line": 45}),
        ("BLOCK_K = 128", "BLOCK_K = 64", "invalid", "8 and 128", {"rule": "block-alignment", "line": 45}),
        ("jnp.zeros_like(total_ref)", "jnp.cumsum(total_ref[...], 0)", "invalid", "cumsum", {"line": 27}),
        ("= 128\n", "= 2048\n", "invalid", "VMEM overflow: the blocks and scratch alone", {"rule": "vmem", "line": 45}),
    ],
)
def test_mistakes_in_a_tpu_kernel(tpu, old, new, verdict, phrase, facts):
    result = tpu.evaluate(tpu.workload.seed_source.replace(old, new))
    assert_verdict(result, verdict, phrase)
    assert result.diagnosis.items() >= facts.items()


@pytest.mark.parametrize("target", ["cpu", "tpu-7x"])
def test_the_attention_seeds_are_correct(target):
    with built_in("attention", target, "2x200x128") as judge:
        result = judge.evaluate(judge.workload.seed_source)
    assert_verdict(result, "correct")
    assert result.time_ms > result.roofline_ms
    assert result.notes == []


@pytest.mark.parametrize("target", ["tpu-v5e", "tpu-v5p"])
def test_the_attention_seed_is_admitted_and_timed_on_older_tpus(target):
    """The interpreter is the same for every TPU, so it need not run again."""
    with built_in("attention", target, "2x200x128") as judge:
        result = judge.evaluate(judge.workload.seed_source, skip_correctness=True)
    assert result.time_ms > result.roofline_ms, result.reason


def test_verdicts_are_cached_by_program_workload_and_target(tmp_path):
    def cached(target, reference, *candidates):
        with task(target, "draw(0, 64, 128)", reference, cache=tmp_path) as judge:
            return [judge.evaluate(kernel(source), skip_correctness=True).cached for source in candidates]

    double, triple = (f"lambda x: by_rows(lambda b: {factor} * b, x)" for factor in (2, 3))
    assert cached("tpu-v6e", "lambda x: 2 * x", double, triple) == [False, False]
    assert cached("tpu-v6e", "lambda x: 2 * x", f"# A comment.\nworkload = {double}") == [True]
    assert cached("tpu-v5e", "lambda x: 2 * x", double) + cached("tpu-v6e", "lambda x: 3 * x", double) == [False] * 2
    assert cached("cpu", "lambda x: 2 * x", double, double) == [False, False]  # A measurement is always made afresh.


def test_a_reference_that_draws_its_own_weights_has_one_right_answer():
    function = "lambda x: x * jax.random.normal(jax.random.key(1), x.shape)"
    assert_verdict(verdict_on("cpu", "draw(0, 64, 128),", function, function, with_baseline=False), "correct")


@pytest.mark.parametrize("amount", ["float('nan')", "-1", "None"])
def test_a_count_of_flops_that_is_no_count_is_refused(amount):
    with pytest.raises(InputError, match=r"get_flops\(\) must return a number"):
        verdict_on("cpu", "draw(0, 8, 8)", f"workload = jnp.tanh\nget_flops = lambda: {amount}", "jnp.tanh")


def test_each_judge_draws_its_inputs_from_a_new_secret():
    def drawn():
        with task("cpu", "jax.random.randint(jax.random.key(0), (8,), 0, 2**30)", "lambda n: n + 1") as judge:
            return judge.task.known_inputs()[0].tolist()

    assert drawn() != drawn()
