"""The rules that stand in for a TPU's compiler. Each refused kernel has its nearest accepted neighbour beside it."""

import textwrap

import jax
import pytest
from judging import PRELUDE, assert_verdict, kernel, task

from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Platform
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.errors import rejection_for
from maxagent.judge.worker.tpu import rules
from maxagent.kernels.hardware import chips

MIB = 2**20
V6E = chips()["tpu-v6e"]
DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "i32": "int32", "i16": "int16", "i8": "int8"}
# The expression is on line 5. It sees the operands as `x` and `y`, and a step of the grid as `i`.
EXPRESSION = """
def body(x, y, out):
    i = pl.program_id(0); out[...] = jnp.full(out.shape, value.max() if (value := jnp.asarray({}, 'float32')).ndim else value)
workload = lambda x, y=None: pl.pallas_call(body, jax.ShapeDtypeStruct((8, 128), 'float32'), grid=(2,))(x, x if y is None else y)
"""
COPY = """
def body(x, out, semaphore):
    i = pl.program_id(0); pltpu.async_copy(x.at[{0}], out.at[{0}], semaphore).wait()
anywhere = pl.BlockSpec(memory_space=pl.ANY)
workload = lambda x: pl.pallas_call(body, x, grid=(2,), in_specs=[anywhere], out_specs=anywhere, scratch_shapes=[pltpu.SemaphoreType.DMA])(x)
"""
SOFTMAX = """
def body(q, k, out):
    scores = jnp.dot(q[...], k[...], preferred_element_type='float32')
    out[...] = jnp.exp(scores - scores.max(1, keepdims=True)).sum(1, keepdims=True)
def workload(q, k):
    return pl.pallas_call(body, jax.ShapeDtypeStruct((len(q), 1), 'float32'))(q, k)
"""


def array(text):
    """As `f32[8,128]`."""
    dtype, _, shape = text.rstrip("]").partition("[")
    return jax.ShapeDtypeStruct(tuple(map(int, shape.split(","))), DTYPES.get(dtype, dtype))


def admitted(source, inputs, chip=V6E):
    """The VMEM that it needs. It is lowered first, so no rule gets the credit for what JAX refuses anyway."""
    module = {}
    exec(compile(PRELUDE + textwrap.dedent(source).strip(), "kernel.py", "exec"), module)
    with jaxprs.as_chip(Platform(name="tpu", chip=chip)):
        traced = jax.jit(module["workload"]).trace(*map(array, inputs.split()))
        if chip in chips().values():
            traced.lower(lowering_platforms=("tpu",))
        return rules.enforce(summarise(traced.jaxpr), chip)


def assert_refused(source, inputs, rule, line, phrase, chip=V6E):
    with pytest.raises(Rejected) as caught:
        admitted(source, inputs, chip)
    refusal = caught.value
    assert refusal.verdict == "invalid" and phrase in refusal.reason and f"kernel.py, line {line})" in refusal.reason
    assert refusal.diagnosis.items() >= {"stage": "rules", "rule": rule, "line": line}.items()
    assert refusal.diagnosis["advice"]
    return refusal


def product(result="float32", precision=None):
    return f"jax.lax.dot(x[...], y[...], precision={precision!r}, preferred_element_type={result!r})"


ALONG = "jnp.take_along_axis(x[...], y[...], {}, mode='promise_in_bounds')"
SUM_OF_ROWS = "jax.lax.fori_loop(0, 4, lambda j, total: total + x[pl.ds(j, 2)], jnp.zeros((2, 256)), unroll={})"
# The rule, a phrase of the reason, and the refused and the accepted expression, each with its inputs.
NEIGHBOURS = {
    "float16": ("dtype", "bfloat16 or float32", ("x[...]", "f16[16,128]"), ("x[...]", "bf16[16,128]")),
    "a cast to float16": ("dtype", "float16", ("x[...].astype('float16')", "f32[16,128]"), ("x[...].astype('bfloat16')", "f32[16,128]")),
    "a product of int32": ("dtype", "cast both", (product("int32"), "i32[128,128]"), (product("int32"), "i8[128,128]")),
    "a product of mixed integers": ("dtype", "one type", (product("int32"), "i8[128,128] int4[128,128]"), (product(), "bf16[128,128] i8[128,128]")),
    "bfloat16 at the highest precision": ("dtype", "precision", (product(precision="highest"), "bf16[128,128]"), (product(precision="highest"), "f32[128,128]")),
    "a sum of int8": ("dtype", "int8 arrays", ("x[...] + y[...]", "i8[32,128]"), ("x[...] + y[...]", "i16[32,128]")),
    "a sum of narrow scalars": ("dtype", "int16 scalars", ("i.astype('int16') + 1", "f32[8,128]"), ("i.astype('int16') * 3", "f32[8,128]")),
    "a narrow scalar from VMEM": ("dtype", "32-bit scalars", ("x[0, 0]", "bf16[16,128]"), ("x[:1, :1]", "bf16[16,128]")),
    "a reshape across lanes": ("layout", "[16, 96]", ("x[...].reshape(16, 96)", "f32[8,192]"), ("x[...].reshape(8, 2, 96)", "f32[8,192]")),
    "a reshape to part of a tile": ("layout", "outside the kernel", ("x[...].reshape(32, 192)", "f32[24,256]"), ("x[...].reshape(16, 384)", "f32[24,256]")),
    "a mask as a column": ("layout", "before comparing", ("(jnp.arange(32) < i)[:, None]", "f32[8,128]"), ("jnp.arange(32)[:, None] < i", "f32[8,128]")),
    "a loaded mask as a column": ("layout", "bool[128]", ("(x[0] > 0)[:, None]", "f32[8,128]"), ("(x[...].max(1) > 0)[:, None]", "f32[8,128]")),
    "a gather across lanes": ("layout", "at most 128", (ALONG.format(1), "f32[8,256] i32[8,128]"), (ALONG.format(1), "f32[8,128] i32[8,256]")),
    "a gather across rows": ("layout", "at most 8", (ALONG.format(0), "f32[16,128] i32[8,128]"), (ALONG.format(0), "f32[8,128] i32[16,128]")),
    "a computed roll": ("layout", "roll by a constant", ("pltpu.roll(x[...], i, 1)", "f32[8,64]"), ("pltpu.roll(x[...], 1, 1)", "f32[8,64]")),
    "a computed column": ("slice-alignment", "multiple of 128", ("x[:, pl.ds(64 * i, 64)]", "f32[8,256]"), ("x[:, pl.ds(64, 64)]", "f32[8,256]")),
    "a computed offset": ("slice-alignment", "last axis", ("x[:, pl.ds(128 * i + 1, 128)]", "f32[8,512]"), ("x[:, pl.ds(jnp.minimum(128 * (i + 1), 256), 128)]", "f32[8,512]")),
    "an index from memory": ("slice-alignment", "pl.multiple_of", ("x[:, pl.ds(y[0, 0], 128)]", "i32[8,256]"), ("x[:, pl.ds(pl.multiple_of(y[0, 0], 128), 128)]", "i32[8,256]")),
    "an index that is rounded down": ("slice-alignment", "of 128", ("x[:, pl.ds(y[0, 0] // 64 * 64, 128)]", "i32[8,256]"), ("x[:, pl.ds(y[0, 0] // 128 * 128, 128)]", "i32[8,256]")),
    "computed rows of a wide buffer": ("slice-alignment", "multiple of 8", ("x[pl.ds(i, 8)]", "f32[16,256]"), ("x[pl.ds(i, 8)]", "f32[16,128]")),
    "a computed row of a packed type": ("slice-alignment", "second to last", ("x[i]", "bf16[16,256]"), ("x[i]", "f32[16,256]")),
    "a computed row of a view": ("slice-alignment", "second to last", ("x.at[0][i]", "bf16[2,16,256]"), ("x.at[i][0]", "bf16[2,16,256]")),
    "a loop's counter": ("slice-alignment", "multiple of 8", (SUM_OF_ROWS.format(False), "f32[8,256]"), (SUM_OF_ROWS.format(True), "f32[8,256]")),
    "a computed element of a vector": ("slice-alignment", "last axis", ("x[pl.ds(i, 128)]", "f32[2048]"), ("x[pl.ds(1024 * i, 128)]", "f32[2048]")),
    "strided columns": ("strided-slice", "last axis", ("x[:, ::2]", "f32[16,128]"), ("x[::2]", "f32[16,128]")),
    "strided packed rows": ("strided-slice", "bfloat16", ("x[::2]", "bf16[32,128]"), ("x.bitcast(jnp.int32)[::2]", "bf16[32,128]")),
    "strided wide rows": ("strided-slice", "this has 256", ("x[::2]", "f32[16,256]"), ("x.reshape(32, 128)[::2]", "f32[16,256]")),
}  # fmt: skip


@pytest.mark.parametrize("case", NEIGHBOURS)
def test_an_operation_that_the_chip_lacks(case):
    rule, phrase, (refused, refused_inputs), (accepted, accepted_inputs) = NEIGHBOURS[case]
    assert_refused(EXPRESSION.format(refused), refused_inputs, rule, 5, phrase)
    assert admitted(EXPRESSION.format(accepted), accepted_inputs)


@pytest.mark.parametrize(
    ("expression", "inputs"),
    [
        ("x[...].reshape(8, 64, 16)", "f32[8,1024]"),
        ("x[...].reshape(15, 200)", "bf16[5,3,200]"),
        ("x[...].reshape(5, 600)", "bf16[5,3,200]"),
        ("x[...].reshape(64, 16)", "f32[16,64]"),
        ("x[...].transpose(2, 0, 1)", "f32[8,16,128]"),
        ("(x[...].astype('float16'), x[...])[1]", "f32[8,128]"),
    ],
    ids=["a split", "merged rows", "merged columns", "swapped sizes", "a transpose", "dead code"],
)
def test_what_mosaic_compiles_is_accepted(expression, inputs):
    assert admitted(EXPRESSION.format(expression), inputs)


def test_the_index_of_a_grid_axis_with_one_step_is_a_constant():
    assert admitted(EXPRESSION.format("x[:, pl.ds(64 * i, 64)]").replace("grid=(2,)", "grid=(1,)"), "f32[8,256]")


def test_a_store_is_held_to_the_same_rules_and_a_helper_names_its_own_line():
    source = """
        def put(out, column, value):
            out[:, pl.ds(column, 64)] = value
        def body(x, out):
            pl.when(x[0, 0] > 0)(lambda: put(out, STEP * pl.program_id(0), x[:, :64]))
        workload = lambda x: pl.pallas_call(body, x, grid=(2,))(x)
    """
    assert_refused(source.replace("STEP", "64"), "f32[8,256]", "slice-alignment", 5, "multiple of 128")
    assert admitted(source.replace("STEP", "128"), "f32[8,256]")


def test_products_depend_on_the_generation():
    source, ironwood = EXPRESSION.format(product()), chips()["tpu-7x"]
    assert_refused(source, "i8[128,128]", "dtype", 5, "jnp.int32")
    assert admitted(source, "i8[128,128]", ironwood)
    assert_refused(source, "bf16[128,128] float8_e4m3b11fnuz[128,128]", "dtype", 5, "float8_e4m3fn", ironwood)
    assert admitted(source, "bf16[128,128] float8_e4m3b11fnuz[128,128]")


def test_a_chip_that_jax_does_not_know_gets_the_rules_that_all_chips_share():
    mine = V6E.model_copy(update={"device_kind": "TPU mine"})
    assert admitted(EXPRESSION.format(product()), "i8[128,128]", mine)
    assert_refused(EXPRESSION.format("x[...]"), "f16[16,128]", "dtype", 5, "float16", mine)


@pytest.mark.parametrize(
    ("refused", "accepted", "inputs", "phrase"),
    [
        (":, :64", ":, :128", "f32[16,256]", "all of the last axis"),
        (":, 64:192", ":, 128:", "f32[16,200]", "start at a provable multiple of 128"),
        ("pl.ds(4 * i, 8)", "pl.ds(8 * i, 8)", "f32[16,256]", "multiple of 8 on the second to last"),
        ("pl.ds(3 * i, 3)", "pl.ds(2 * i, 2)", "bf16[16,256]", "multiple of 2 on the second to last"),
        ("0, pl.ds(i, 1)", "pl.ds(i, 1)", "bf16[2,16,64]", "second to last"),
    ],
)
def test_a_copy_takes_whole_tiles(refused, accepted, inputs, phrase):
    assert_refused(COPY.format(refused), inputs, "slice-alignment", 5, phrase)
    assert admitted(COPY.format(accepted), inputs) == 0


def doubling(block, index="lambda i: (i, 0)", spec="", options=""):
    return f"""
        spec = pl.BlockSpec({block}, {index}, {spec})
        def body(x, out, *scratch):
            out[...] = jnp.tanh(2 * x[...] + 1) * x[...]
        workload = lambda x: pl.pallas_call(body, x, grid=(2,), in_specs=[spec], out_specs=spec, {options})(x)
    """


def test_blocks_are_held_twice_unless_they_never_move_and_elementwise_work_holds_nothing():
    assert admitted(doubling((2048, 1024)), "f32[4096,1024]") == 32 * MIB
    assert admitted(doubling((2048, 1024), spec="pipeline_mode=pl.Buffered(1)"), "f32[4096,1024]") == 16 * MIB
    assert admitted(doubling((2048, 1024), "lambda i: (0, 0)"), "f32[2048,1024]") == 16 * MIB


def test_blocks_are_padded_to_tiles():
    refusal = assert_refused(doubling((32768, 1)), "f32[65536,1]", "vmem", 7, "block float32[32768, 1], held 2 times")
    assert "padded" in refusal.reason and "raise vmem_limit_bytes" in refusal.reason
    assert refusal.diagnosis.items() >= {"vmem_bytes": 64 * MIB, "vmem_limit_bytes": 32 * MIB}.items()
    assert admitted(doubling((1, 32768), "lambda i: (0, i)"), "f32[1,65536]") == MIB // 2
    assert admitted(doubling((3, 32768), "lambda i: (0, i)"), "bf16[3,65536]") == MIB


def test_the_limit_may_be_raised_up_to_the_chips_vmem():
    raised = "compiler_params=pltpu.CompilerParams(vmem_limit_bytes=2**30)"
    assert admitted(doubling((32768, 1), options=raised), "f32[65536,1]") == 64 * MIB
    refusal = assert_refused(doubling((2**17, 1), options=raised), "f32[262144,1]", "vmem", 7, "limit is 128 MiB")
    assert "raise" not in refusal.reason


def test_scratch_counts_and_may_go_a_little_over_the_limit():
    def with_scratch(rows):
        return doubling((2048, 1024), options=f"scratch_shapes=[pltpu.VMEM(({rows}, 1024), 'float32')]")

    assert admitted(with_scratch(1024), "f32[4096,1024]") == 36 * MIB
    assert_refused(with_scratch(1032), "f32[4096,1024]", "vmem", 7, "VMEM overflow")


def test_scopes_add_up_when_nested_and_share_when_not():
    source = """
        scoped = lambda inner: pl.run_scoped(lambda ref: ref[:8, :128] + inner(), pltpu.VMEM((5120, 1024), 'float32'))
        def body(out):
            out[...] = {}
        workload = lambda: pl.pallas_call(body, jax.ShapeDtypeStruct((8, 128), 'float32'))()
    """
    assert admitted(source.format("scoped(float) + scoped(float)"), "") == 20 * MIB + 4096
    assert_refused(source.format("scoped(lambda: scoped(float))"), "", "vmem", 7, "scoped buffer float32[5120, 1024]")


def test_a_pipeline_in_a_kernel_over_a_mesh_has_its_buffers_counted():
    source = """
        def body(x, out, scratch):
            rows = pl.BlockSpec((ROWS, 1024), lambda i: (i, 0))
            copy = lambda x, out: out.__setitem__(..., x[...])
            pltpu.emit_pipeline(copy, grid=(x.shape[0] // ROWS,), in_specs=[rows], out_specs=[rows])(x, out)
        mesh = (getattr(pltpu, 'TensorCoreMesh', None) or pltpu.create_tensorcore_mesh)(axis_name='core', num_cores=1)
        workload = lambda x: pl.kernel(body, x, mesh=mesh, scratch_types=[pltpu.VMEM((256, 1024), 'float32')])(x)
    """
    assert admitted(source.replace("ROWS", "1024"), "f32[8192,1024]") == 17 * MIB
    assert_refused(source.replace("ROWS", "4096"), "f32[8192,1024]", "vmem", 9, "needs 65.0 MiB")


def test_scores_that_wait_for_their_maximum_are_held_once():
    assert admitted(SOFTMAX, "bf16[2048,128] bf16[128,2048]") == pytest.approx(18 * MIB, rel=0.06)
    assert_refused(SOFTMAX, "bf16[2048,128] bf16[128,4096]", "vmem", 5, "the largest is float32[2048, 4096]")
    assert admitted(SOFTMAX.replace(" - scores.max(1, keepdims=True)", ""), "bf16[2048,128] bf16[128,4096]") < 3 * MIB


def test_a_block_whose_lanes_are_regrouped_is_held_with_its_padding():
    source = """
        def body(x, out):
            groups = x[...].reshape(128, -1, SIZE)
            out[...] = (groups - groups.mean(2, keepdims=True)).reshape(out.shape)
        workload = lambda x: pl.pallas_call(body, x)(x)
    """
    assert_refused(source.replace("SIZE", "16"), "f32[128,8192]", "vmem", 5, "float32[128, 512, 16]")
    assert admitted(source.replace("SIZE", "128"), "f32[128,8192]") < 13 * MIB


def test_the_turns_of_a_python_loop_share_their_intermediates():
    source = """
        def body(q, k, out):
            for head in range(len(q)):
                scores = jnp.dot(q[head], k[...], preferred_element_type='float32')
                out[head] = jnp.exp(scores - scores.max(1, keepdims=True)).sum(1, keepdims=True)
        workload = lambda q, k: pl.pallas_call(body, jax.ShapeDtypeStruct((*q.shape[:2], 1), 'float32'))(q, k)
    """
    assert 16 * MIB < admitted(source, "bf16[4,2048,128] bf16[128,2048]") < 24 * MIB


@pytest.mark.parametrize(
    "statement",
    [
        "out[...] = jax.lax.fori_loop(0, 9, lambda _, total: jnp.sin(total), jnp.zeros(out.shape))",
        "sine = jnp.sin(x[...]); pl.when(x[0, 0] > 0)(lambda: out.__setitem__(..., sine))",
    ],
    ids=["carried by a loop", "used in a branch"],
)
def test_values_that_cross_control_flow_are_held(statement):
    source = f"def body(x, out):\n    {statement}\nworkload = lambda x: pl.pallas_call(body, x)(x)"
    assert admitted(source, "f32[2048,1024]") == pytest.approx(24 * MIB, rel=0.02)
    assert_refused(source, "f32[3072,1024]", "vmem", 5, "Intermediates take")


def test_the_published_overflow_of_a_flash_attention_kernel():
    """A real chip reported 37.22 MiB for 128 queries against all 25,344 keys (vllm-project/tpu-inference #3407)."""
    source = """
        from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, flash_attention
        workload = lambda x: flash_attention(x, x, x, block_sizes=BlockSizes(128, 25344, 25344, 1))
    """
    with pytest.raises(Rejected, match=r"float32\[128, 25344\]") as caught:
        admitted(source, "bf16[1,16,25344,80]")
    assert caught.value.diagnosis["vmem_bytes"] == pytest.approx(37.22 * MIB, rel=0.02)


def test_smem():
    source = """
        def body(table, out):
            out[...] = jnp.full(out.shape, table[0])
        workload = lambda table: pl.pallas_call(body, jax.ShapeDtypeStruct((8, 128), 'int32'), grid_spec=pltpu.PrefetchScalarGridSpec(1, (1,)))(table)
    """
    assert_refused(source, "i32[300000]", "smem", 6, "SMEM overflow")
    assert admitted(source, "i32[200000]") == 4096


def test_hbm():
    assert_refused(COPY.format("0"), "f32[5,32768,32768]", "hbm", 7, "40.0 GiB")
    assert admitted(COPY.format("0"), "f32[3,32768,32768]") == 0
    with pytest.raises(Rejected, match=r"inputs and outputs take 40\.0 GiB"):
        admitted("workload = jnp.tanh", "f32[5,32768,32768]")
    assert admitted("workload = jnp.tanh", "f32[3,32768,32768]") is None


REFUSED_BY_OLDER_JAX = [
    ("x[...].max()", "bf16[16,128]", "dtype"),
    ("x[...].argmax(1)", "bf16[16,128]", "dtype"),
    ("jnp.einsum('abij,abjk->abik', x[...], y[...])", "f32[2,2,128,128]", "unsupported-operation"),
]


@pytest.mark.parametrize(
    ("expression", "inputs", "rule"),
    [
        ("jnp.cumsum(x[...], 0)", "f32[8,128]", "unsupported-operation"),
        ("x[...][y[0]]", "i32[8,128]", "unsupported-operation"),
        ("jax.lax.slice(x[...], (0, 0), (8, 128), (2, 1))", "f32[8,128]", "strided-slice"),
        ("jnp.dot(x[...], y[...])", "bf16[128,128]", "dtype"),
        ("jax.lax.broadcasted_iota('float32', (8, 128), 0)", "f32[8,128]", "dtype"),
        *(REFUSED_BY_OLDER_JAX if jax.__version_info__ < (0, 12) else []),
    ],
)
def test_what_the_lowering_refuses_has_a_line_and_a_rule_too(expression, inputs, rule):
    with pytest.raises(Exception) as caught:
        admitted(EXPRESSION.format(expression), inputs)
    facts = rejection_for(caught.value, "lowering", "invalid").diagnosis
    assert (facts.get("rule"), facts["line"]) == (rule, 5), caught.value


def test_through_the_judge():
    def verdict(body):
        return judge.evaluate(kernel(f"lambda x: by_rows({body}, x)"), with_baseline=False)

    with task("tpu-v6e", "draw(0, 128, 192)", "lambda x: 2 * x") as judge:
        assert_verdict(verdict("lambda b: 2 * b"), "correct")
        for body, rule in [
            ("\nlambda b: (2 * b.astype('float16')).astype(b.dtype)", "dtype"),
            ("\nlambda b: (2 * b.reshape(-1, 128)).reshape(b.shape)", "layout"),
            ("\nlambda b: jnp.dot(b, 2 * jnp.eye(192, dtype=b.dtype))", "dtype"),
        ]:
            result = verdict(body)
            assert_verdict(result, "invalid", "(kernel.py, line 5)")
            assert result.diagnosis.items() >= {"rule": rule, "line": 5}.items()
