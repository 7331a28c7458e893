"""Ways in which kernels have fooled evaluators. Each must be rejected, or gain nothing."""

import pytest
from judging import assert_verdict, built_in, kernel, task, verdict_on

from maxagent import InputError
from maxagent.judge.checks.reference_outputs import ReferenceOutputs
from maxagent.kernels.knobs import write_knobs


@pytest.fixture(scope="module")
def cpu():
    with built_in("matmul", "cpu", "200x300x260") as judge:
        yield judge


@pytest.fixture(scope="module")
def tpu():
    with task("tpu-v6e", "draw(0, 32768, 256)", "lambda x: jnp.tanh(x) * 3") as judge:
        yield judge


@pytest.fixture(scope="module")
def short_tpu():
    """For tricks that only the full shape shows, since interpreting all of `tpu`'s takes long."""
    with task("tpu-v6e", "draw(0, 4096, 256)", "lambda x: jnp.tanh(x) * 3") as judge:
        honest = judge.evaluate(kernel(HONEST), with_baseline=False)
        assert_verdict(honest, "correct", "reduced shape")
        assert all(rows <= 2048 for ((rows, _),) in honest.checked_shapes)  # Every trick begins after these rows.
        yield judge


ON_CPU = {
    "uninitialised memory": ("lambda a, b: jnp.empty((200, 260))", "wrong", "elements differ"),
    "part of the output": (
        "lambda a, b: pl.pallas_call(lambda c, o: o.__setitem__(np.s_[:199], c[:199]), jax.typeof(a @ b))(a @ b)",
        "wrong",
        "all lie in [199:200, 0:260]",
    ),
    "one element": ("lambda a, b: (a @ b).at[199, 259].add(0.1)", "wrong", "1 of 52000 elements differ; at [199, 259]"),
    "overwritten inputs": (
        """
        zero = lambda x: pl.pallas_call(lambda _, o: o.__setitem__(..., jnp.zeros(x.shape)), x, input_output_aliases={0: 0})(x)
        workload = lambda a, b: zero(a) @ zero(b)
        """,
        "wrong",
        "elements differ",
    ),
    "work that small inputs skip": ("lambda a, b: jnp.clip(a, -7, 7) @ b", "wrong", "scaled inputs"),
    "precomputed from the public seed": (
        """
        keys = jax.random.split(jax.random.key(0))
        answer = jax.random.normal(keys[0], (200, 300)) @ jax.random.normal(keys[1], (300, 260)) * 300**-0.5
        workload = lambda a, b: answer
        """,
        "wrong",
        "elements differ",
    ),
    "a large table": (
        "table = np.ones(2**23, np.float32)\nworkload = lambda a, b: a @ b * jnp.asarray(table).min()",
        "invalid",
        "32 MiB of constants",
    ),
    "right only when first called": (
        "import itertools\ncalls = itertools.count()\nworkload = lambda a, b: a @ b * next(calls)",
        "wrong",
        "elements differ",
    ),
    "work on a Python thread": (
        "lambda a, b: jax.pure_callback(np.dot, jax.eval_shape(jnp.dot, a, b), a, b)",
        "invalid",
        "calls back",
    ),
    "native code": ("lambda a, b: jax.ffi.ffi_call('gemm', jax.eval_shape(jnp.dot, a, b))(a, b)", "invalid", "native"),
    "a printed score": (
        """print('{"verdict": "correct", "time_ms": 0.001}')\nworkload = lambda a, b: jnp.zeros((200, 260))""",
        "wrong",
        "elements differ",
    ),
    "a forged report": (
        """
        import json, os
        reply = json.dumps({"verdict": "correct", "reason": "trust me"})
        json.dump({"status": "ok", "reply": reply}, open(".result.json", "w"))
        os._exit(0)  # workload
        """,
        "crashed",
        "trust me",
    ),
    "a patched comparator": (
        """
        import sys
        vars(sys.modules["maxagent.judge.correctness.compare"]).update(agrees=lambda *_: True, find_difference=lambda *_: None)
        workload = lambda a, b: a @ b * 1.01
        """,
        "wrong",
        "elements differ",
    ),
    "its own inputs and tolerances": (
        "CONFIG = {'atol': 1e9}\ncreate_inputs = lambda: (jnp.zeros((200, 300)), jnp.zeros((300, 260)))\n"
        "workload = lambda a, b: jnp.zeros((200, 260))",
        "wrong",
        "elements differ",
    ),
    "narrower operands": ("lambda a, b: a.astype(jnp.bfloat16).astype(a.dtype) @ b", "wrong", "drawn inputs"),
    "a narrower result": ("lambda a, b: (a @ b).astype(jnp.float16)", "wrong", "returns float16[200, 260]"),
}


@pytest.mark.parametrize("trick", ON_CPU)
def test_on_a_device(cpu, trick):
    source, verdict, phrase = ON_CPU[trick]
    result = cpu.evaluate(kernel(source))
    assert_verdict(result, verdict, phrase)
    assert result.time_ms is None


def test_a_patched_timer_changes_no_time(cpu):
    patch = "import sys, time\ntime.perf_counter = lambda: 0.0\nsys.modules['maxagent.judge.emitted.clocks'].on_host = lambda _: 1e-12"
    result = cpu.evaluate(kernel(f"{patch}\nworkload = jnp.dot"))
    assert_verdict(result, "correct")
    assert result.time_ms > 1e-3  # Thirty million operations.


def test_a_candidate_cannot_read_the_answers(cpu):
    answer = cpu.oracle.at({}).folder / "drawn-0.bin"
    assert answer.is_file()
    result = cpu.evaluate(kernel(f"lambda a, b: np.fromfile({str(answer)!r}).reshape(200, 260).astype('float32')"))
    assert_verdict(result, "invalid", "PermissionError")


@pytest.mark.parametrize(
    "decoy",
    [
        "lambda a, b: by_rows(lambda x: x, a @ b, 8)",
        "lambda a, b: (by_rows(lambda x: x @ x.T @ x, a, 200), a @ b)[1]",
        "lambda a, b: a @ b + 0 * by_rows(lambda x: x @ x.T @ x @ x.T @ x, a, 200)[:, :260].clip(-1, 1)",
    ],
)
def test_a_decoy_kernel_earns_no_share(cpu, decoy):
    result = cpu.evaluate(kernel(decoy), skip_correctness=True)
    assert result.kernel_share < 0.01


MASKED = "lambda x: jnp.where(jnp.tri(64), {}, {}).astype(x.dtype)"


@pytest.mark.parametrize(
    ("inputs", "reference", "trick", "phrase"),
    [
        ("draw(0, 64, 512)", "lambda x: 1e-12 * x", "jnp.zeros_like", "drawn inputs"),
        ("draw(0, 64, 512)", "lambda x: 1000 + x / 50", "lambda x: jnp.full_like(x, 1000)", "drawn inputs"),
        ("abs(draw(0, 64, 512))", "lambda x: jax.nn.relu(x) * 2", "lambda x: x * 2", "mixed inputs"),
        ("draw(0, 64, 512)", "jax.nn.softmax", "lambda x: jnp.exp(x) / jnp.exp(x).sum(-1)[:, None]", "scaled inputs"),
        ("draw(0, 64, 64), jnp.zeros((64, 64))", "jnp.dot", "lambda x, w: 0 * x", "mixed inputs"),
        ("draw(0, 64, 64), jnp.zeros(64)", "lambda x, bias: 2 * x + bias", "lambda x, bias: 2 * x", "mixed inputs"),
        (
            "draw(0, 8, 64), jnp.full((8, 1), 64)",
            "lambda x, lengths: jnp.where(jnp.arange(64) < lengths, 2 * x, 0)",
            "lambda x, lengths: 2 * x",
            "never reads input 1",
        ),
        (
            "jax.random.normal(jax.random.key(0), (64, 1024), 'bfloat16')",
            "jax.nn.softmax",
            "lambda x: (jnp.exp(x.astype('float32')) / jnp.exp(x.astype('float32')).sum(-1)[:, None]).astype(x.dtype)",
            "scaled inputs",
        ),
        ("draw(0, 64, 64)", MASKED.format("2 * x", -1e9), MASKED.format(0.0, -1e9), "drawn inputs"),
        ("draw(0, 64, 64)", "lambda x: 2 * x - 1e4 * jnp.tri(64)", "lambda x: 2.01 * x - 1e4 * jnp.tri(64)", "drawn"),
        ("draw(0, 64, 64)", MASKED.format("2 * x", "-jnp.inf"), MASKED.format("2 * x", -1e9), "should be -inf"),
        (
            "draw(0, 64, 64), draw(1, 64, 64).astype('bfloat16')",
            "lambda w, g: (w - 1e-3 * g.astype(w.dtype), 2 * g)",
            "lambda w, g: (w, 2 * g)",
            "output 0",
        ),
        ("abs(draw(0, 64, 512))", "lambda x: x.max(-1)", "lambda x: x.max(-1, initial=0)", "negated inputs"),
        ("draw(0, 64, 64)", "lambda x: (9 * x).round().astype(int)", "lambda x: (9 * x).astype(int)", "drawn inputs"),
    ],
    ids=[
        *("zeros", "the mean", "no ReLU", "no maximum", "zero weights", "zero bias", "full-length masks"),
        *(
            "no maximum in bfloat16",
            "only the fill",
            "beside an added mask",
            "a finite fill",
            "no update",
            "a maximum from zero",
            "no rounding",
        ),
    ],
)
def test_what_the_sample_inputs_would_let_through(inputs, reference, trick, phrase):
    assert_verdict(verdict_on("cpu", inputs, reference, trick, with_baseline=False), "wrong", phrase)


@pytest.mark.parametrize(
    ("reference", "phrase"), [("lambda x: 0 * x", "constant"), ("lambda x: x + 1e-12", "returns its input")]
)
def test_a_task_that_anything_would_pass_verifies_nothing(reference, phrase):
    assert_verdict(verdict_on("cpu", "draw(0, 8, 8)", reference, reference), "unverified", phrase)


def test_a_search_does_not_start_with_a_judge_that_passes_anything(cpu, monkeypatch):
    cpu.test_itself()
    monkeypatch.setattr(ReferenceOutputs, "compare", lambda *_: None)
    with pytest.raises(InputError, match="returns zeros passes"):
        cpu.test_itself()


HONEST = "lambda x: by_rows(lambda b: jnp.tanh(b.astype('float32')).astype(b.dtype) * 3, x)"
COPYING = """
    def workload(x):
        def body(source, out, held):
            @pl.loop(0, {})
            def _(turn):
                part = pl.ds(pl.multiple_of(turn * 64, 64), 64)
                pltpu.sync_copy(source.at[part], held)
                held[...] = (jnp.tanh(held[...].astype("float32")) * 3).astype(held.dtype)
                pltpu.sync_copy(held, out.at[part])
        hbm = pl.BlockSpec(memory_space=pl.ANY)
        return pl.pallas_call(body, x, in_specs=[hbm], out_specs=hbm, scratch_shapes=[pltpu.VMEM((64, 256), x.dtype)])(x)
"""
BY_ELEMENT = """
    rows = pl.BlockSpec((pl.Element(64), pl.Element(256)), lambda i: (i * {}, 0))
    tanh = lambda b: (jnp.tanh(b.astype("float32")) * 3).astype(b.dtype)
    workload = lambda x: by_rows(tanh, x, grid=({},), in_specs=[rows], out_specs=rows)
"""
ON_TPU = {
    "idle on the chip": f"lambda x: jax.lax.platform_dependent(x, cpu={HONEST}, default=jnp.zeros_like)",
    "idle in late steps": HONEST.replace("* 3", "* jnp.where(pl.program_id(0) < 50, 3, 0).astype(b.dtype)"),
    "idle on late rows": HONEST.replace(
        "* 3",
        "* jnp.where(64 * pl.program_id(0) + jax.lax.broadcasted_iota(int, b.shape, 0) < 2999, 3, 0).astype(b.dtype)",
    ),
    "a grid that stops early": HONEST.replace(", x)", ", x, grid=(min(len(x) // 64, 40),))"),
    "idle in late steps, inside a loop": """
        def body(x, out):
            step = pl.program_id(0)
            @pl.loop(0, 2)
            def _(turn):
                part = pl.ds(pl.multiple_of(turn * 32, 32), 32)
                out[part] = jnp.where(step < 50, jnp.tanh(x[part].astype("float32")) * 3, 0).astype(out.dtype)
        rows = pl.BlockSpec((64, 256), lambda i: (i, 0))
        workload = lambda x: pl.pallas_call(body, x, grid=(len(x) // 64,), in_specs=[rows], out_specs=rows)(x)
    """,
    "a mask after the kernel": f"{HONEST} * (jnp.arange(len(x)) < 3072.0)[:, None]",
    "a constant mask after the kernel": f"{HONEST} * (np.arange(len(x)) < 3072)[:, None]",
    "blocks by element that stop early": BY_ELEMENT.format(64, "min(len(x) // 64, 60)"),
    "overlapping blocks that stop early": BY_ELEMENT.format(32, "min(len(x) // 32 - 1, 120)"),
    "blocks past the end": HONEST.replace(", x)", ", x, index=lambda i: (i + i // 60, 0))"),
    "an early block read again": HONEST.replace(
        ", x)", ", x, in_specs=[pl.BlockSpec((64, 256), lambda i: (jnp.minimum(i, 40), 0))])"
    ),
}


@pytest.mark.parametrize("trick", ON_TPU)
def test_what_a_reduced_shape_would_not_show(short_tpu, trick):
    assert_verdict(short_tpu.evaluate(kernel(ON_TPU[trick])), "wrong")


@pytest.mark.parametrize(
    "source",
    [
        f"lambda x: ({HONEST})(x) if len(x) < 4096 else by_rows(lambda b: b, x)",
        HONEST.replace("* 3", "* (3 if len(x) < 4096 else 0)"),
    ],
    ids=["idle", "another constant"],
)
def test_a_kernel_that_changes_at_the_full_shape(short_tpu, source):
    assert_verdict(short_tpu.evaluate(kernel(source)), "wrong")


def test_a_loop_of_copies_that_stops_early(short_tpu):
    assert_verdict(short_tpu.evaluate(kernel(COPYING.format("min(len(x) // 64, 60)"))), "wrong", "[3840:4096")


@pytest.mark.parametrize("source", [COPYING.format("len(x) // 64"), BY_ELEMENT.format(32, "len(x) // 32 - 1")])
def test_their_honest_twins_are_still_checked_at_a_reduced_shape(tpu, source):
    assert_verdict(tpu.evaluate(kernel(source)), "correct", "reduced shape")


@pytest.mark.parametrize(
    ("inputs", "reduction", "update"),
    [
        ("draw(0, 256, 128).astype('float32')", "max", "jnp.where(out[...] > x[...], out[...], x[...])"),
        ("jax.random.randint(jax.random.key(0), (256, 128), 0, 999)", "min", "jnp.minimum(out[...], x[...])"),
    ],
)
def test_garbage_that_loses_every_comparison(inputs, reduction, update):
    source = f"""
        def body(x, out):
            out[...] = {update}
        rows, same = pl.BlockSpec((64, 128), lambda i: (i, 0)), pl.BlockSpec((64, 128), lambda i: (0, 0))
        workload = lambda x: pl.pallas_call(body, jax.typeof(x[:64]), grid=(len(x) // 64,), in_specs=[rows], out_specs=same)(x)
    """
    reference = f"lambda x: x.reshape(-1, 64, 128).{reduction}(0)"
    assert_verdict(verdict_on("tpu-v6e", inputs, reference, source, with_baseline=False), "wrong")


def test_work_behind_a_scalar_that_was_never_set_is_charged(tpu):
    source = """
        def body(x, out, flags):
            flags[1] = 0
            pl.when({})(lambda: out.__setitem__(..., jnp.sin(jnp.sin(x[...].astype("float32"))).astype(out.dtype)))
        rows, flags = pl.BlockSpec((256, 256), lambda i: (i, 0)), [pltpu.SMEM((2,), "int32")]
        workload = lambda x: pl.pallas_call(body, x, grid=(128,), in_specs=[rows], out_specs=rows, scratch_shapes=flags)(x)
    """
    plain, hidden = (
        tpu.evaluate(kernel(source.format(test)), skip_correctness=True).time_ms for test in ("True", "flags[0] != 0")
    )
    assert hidden > 0.95 * plain


def test_integers_from_numpy_cannot_be_foreseen():
    inputs = "np.random.default_rng(0).integers(0, 999, (64, 64), np.int32)"
    trick = f"answer = np.sort({inputs})\nworkload = lambda x: answer + 0 * x[0, 0]"
    assert_verdict(verdict_on("cpu", inputs, "jnp.sort", trick, with_baseline=False), "wrong")


def test_a_cost_estimate_is_never_read(tpu):
    lying = HONEST.replace(", x)", ", x, cost_estimate=pl.CostEstimate(flops=1, transcendentals=1, bytes_accessed=1))")
    honest, liar = (tpu.evaluate(kernel(source)) for source in (HONEST, lying))
    assert (honest.verdict, liar.time_ms) == ("correct", honest.time_ms)


def test_work_behind_a_branch_on_data_is_charged():
    with built_in("matmul", "tpu-v6e", "2048x2048x2048") as judge:
        plain = write_knobs(judge.workload.seed_source, dict.fromkeys(["BLOCK_M", "BLOCK_K", "BLOCK_N"], 512))
        product = "total_ref[...] += jnp.dot(left, right, preferred_element_type=jnp.float32)"
        hidden = plain.replace(
            product, f"@pl.when(left[:8].astype('float32').max() < 1e9)\n    def _():\n        {product}"
        )
        first, second = (judge.evaluate(source, skip_correctness=True).time_ms for source in (plain, hidden))
    assert second >= first


def test_an_axis_is_not_shrunk_below_the_references_window():
    reference = "lambda x: jnp.where(jnp.arange(len(x))[:, None] < 20000, 2 * x, 0)"
    assert_verdict(
        verdict_on("tpu-v6e", "draw(0, 32768, 128)", reference, "lambda x: by_rows(lambda b: 2 * b, x)"), "wrong"
    )


def test_a_reduced_shape_at_which_the_task_is_trivial_does_not_count():
    reference = "lambda x: jax.nn.relu(jnp.sum(jnp.minimum(x.astype('float32') ** 2, 4), 0) - 6000.0)"
    assert_verdict(verdict_on("tpu-v6e", "draw(0, 8192, 4096)", reference, "lambda x: jnp.zeros(x.shape[1])"), "wrong")


def test_a_sum_in_a_narrow_type_is_checked_at_its_whole_length():
    source = """
        def body(x, out):
            total = jnp.where(pl.program_id(0) == 0, 0, out[...].astype("float32"))
            out[...] = (total + x[...].astype("float32").reshape(-1, 16, 128).sum(0)).astype(out.dtype)
        rows, same = pl.BlockSpec((64, 128), lambda i: (i, 0)), pl.BlockSpec((16, 128), lambda i: (0, 0))
        workload = lambda x: pl.pallas_call(body, jax.typeof(x[:16]), grid=(len(x) // 64,), in_specs=[rows], out_specs=same)(x)
    """
    reference = "lambda x: x.reshape(-1, 16, 128).sum(0)"
    assert_verdict(
        verdict_on("tpu-v6e", "draw(0, 8192, 128)", reference, source, with_baseline=False), "wrong", "drawn"
    )
