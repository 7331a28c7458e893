"""FlyDSL drafts, traced and interpreted in this process, against their references."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from judging import needs_flydsl, task

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.worker.flydsl.interpreter.machine import RunOptions
from maxagent.kernels.hardware import chips
from maxagent.kernels.knobs import write_knobs
from maxagent.kernels.worker.drafter import CannotDraft, TracedReference
from maxagent.kernels.worker.drafter.amd import draft_flydsl

pytestmark = needs_flydsl


def drawn(shapes, dtype="float32"):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


def drafted(function, *input_lists):
    traces = [jax.make_jaxpr(function)(*inputs) for inputs in input_lists]
    (kernel,) = draft_flydsl(TracedReference(traces, list("abcdefg"[: len(input_lists[0])])))
    return kernel


def run(source, inputs, folder, chip="mi300x", compiles=False):
    from maxagent.judge.worker.flydsl import compiled, recording

    (file := folder / "kernel.py").write_text(source)
    blanks = [recording.blank(ArraySpec(shape=array.shape, dtype=array.dtype.name)) for array in inputs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLYDSL_GPU_ARCH", chips()[chip].architecture)
        program, specs = recording.record(runpy.run_path(str(file))["workload"], blanks)
        lowered = compiled.LoweredProgram(program, chips()[chip])
        if compiles:
            lowered.assemble()
    execution = lowered.run(inputs, RunOptions())
    assert not execution.findings
    outputs = []
    for address, spec in zip(program.outputs, specs, strict=True):
        contents, is_written = execution.read(address, spec.nbytes)
        assert is_written.all()
        outputs.append(contents.view(spec.numpy_dtype).reshape(spec.shape))
    return outputs


def assert_same(source, function, inputs, folder, **options):
    tolerance = 2e-5 if inputs[0].dtype == np.float32 else 3e-2
    expected = jax.tree.leaves(jax.jit(function)(*inputs))
    for got, wanted in zip(run(source, inputs, folder, **options), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.float32(got), np.float32(wanted)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * np.abs(wanted).max())


def attend(q, k, v, visible=lambda row, column: column <= row, fill=-1e30):
    rows, columns = jnp.arange(q.shape[-2])[:, None], jnp.arange(k.shape[-2])
    scores = jnp.einsum("...qd,...kd->...qk", q * q.shape[-1] ** -0.5, k)
    return jax.nn.softmax(jnp.where(visible(rows, columns), scores, fill)) @ v


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def rotate(x, angles):
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * angles - second, second * angles + first], axis=-1).transpose(1, 0, 2)


def grouped_band(q, k, v):
    k, v = jnp.repeat(k, 2, axis=0), jnp.repeat(v, 2, axis=0)
    return attend(q, k, v, lambda row, column: (column <= row) & (row - column < 20), -jnp.inf)


SKIPPING = {"SKIP_BLOCKS": True, "BLOCK_N": 16, "WAVES": 1}
CASES = {
    "a long row": ("rowwise", lambda x, w: (layer_norm(x) * (1 + w), x.var(-1)), [(3, 1101), (1101,)], "float32", {"KEEP_ROW": False, "THREADS_PER_ROW": 128}),
    "two softmaxes": ("rowwise", lambda x, y: (jax.nn.softmax(x) * jax.nn.log_softmax(y)).sum(-1), [(2, 5, 30)] * 2, "float32", {}),
    "columns": ("rowwise", lambda x: jax.nn.softmax(x, axis=0), [(9, 7)], "bfloat16", {}),
    "views": ("3 × rowwise", rotate, [(2, 5, 12), (5, 6)], "float32", {}),
    "gated": ("matmul", lambda x, g, u: jax.nn.silu(x @ g) * (x @ u), [(40, 72), (72, 34), (72, 34)], "bfloat16", {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 32}),
    "a band": ("attention", grouped_band, [(4, 70, 8), (2, 70, 8), (2, 70, 8)], "float16", SKIPPING),
    "rows that see nothing": ("attention", lambda q, k, v: attend(q, k, v, lambda row, column: column < row - 3), [(40, 8)] * 3, "float32", SKIPPING),
}  # fmt: skip


@pytest.mark.parametrize(("summary", "function", "shapes", "dtype", "knobs"), CASES.values(), ids=CASES)
def test_a_draft_equals_its_reference(summary, function, shapes, dtype, knobs, tmp_path):
    inputs = drawn(shapes, dtype)
    kernel = drafted(function, inputs)
    assert kernel.summary == summary
    assert_same(write_knobs(kernel.source, knobs), function, inputs, tmp_path)


def test_a_draft_takes_its_sizes_from_its_inputs(tmp_path):
    def function(x, weights):
        return x @ weights.astype(x.dtype).T / x.shape[1]

    def inputs(rows, depth):
        return [*drawn([(rows, depth)], "bfloat16"), np.arange(6 * depth).astype(np.int8).reshape(6, depth)]

    source = drafted(function, inputs(64, 64), inputs(32, 64), inputs(64, 32), inputs(64, 16)).source
    assert_same(source, function, inputs(5, 40), tmp_path, chip="mi355x")
    with pytest.raises(ValueError, match="drafted for other shapes"):
        run(source, [inputs(5, 40)[0], inputs(5, 48)[1]], tmp_path)


def test_a_size_that_no_shape_gives_away_is_a_constant_that_the_judge_can_set(tmp_path):
    def by_heads(heads):
        return lambda x: jax.nn.softmax(x.reshape(len(x), heads, -1)).reshape(x.shape)

    sizes = (8, 16), (4, 16), (2, 16), (8, 8), (8, 4)
    traces = [jax.make_jaxpr(by_heads(heads))(*drawn([(2, heads * width)])) for heads, width in sizes]
    reference = TracedReference(traces, ["x"], sizes={"heads": [heads for heads, _ in sizes]}, config_keys=["heads"])
    (kernel,) = draft_flydsl(reference)
    assert_same(f'{kernel.source}\nCONFIG["heads"] = 3', by_heads(3), drawn([(2, 3 * 12)]), tmp_path)


def test_cross_entropy_is_one_kernel(tmp_path):
    def function(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]

    inputs = [*drawn([(4, 30)]), np.array([0, 29, -2, 7], np.int32)]
    kernel = drafted(function, inputs)
    assert kernel.summary == "rowwise"
    assert_same(kernel.source, function, inputs, tmp_path)


def test_functions_are_accurate_and_need_no_device_libraries(tmp_path):
    names = "tanh erf erfc logistic log1p sin cos floor ceil sign exp".split()
    functions = [*(getattr(lax, name) for name in names), jax.nn.softplus, lambda x: x**3.0, lambda x: 1.5**x]

    def function(x):
        x = -x  # With a common source, they all fit one kernel.
        return [apply(x) for apply in functions]

    magnitudes = np.concatenate([[0, 1, 1e-30, 1e-8, 100, 1e4], np.geomspace(1e-4, 9, 100)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    results = run(drafted(function, [x]).source, [x], tmp_path, compiles=True)
    for got, wanted in zip(results, jax.jit(function)(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: jnp.tanh(x).cumsum(1), "`cumsum` on float32"), (lambda x: x % 3, "`rem` on floats")],
)
def test_it_names_the_operation_that_is_in_the_way(function, reason):
    with pytest.raises(CannotDraft, match=reason):
        drafted(function, drawn([(4, 8)]))


def test_an_amd_target_drafts_in_flydsl():
    with task("mi300x", "draw(0, 8, 128)", "lambda x: x * x") as judge:
        (kernel,) = judge.drafts().kernels
    assert "@flyc.jit\ndef launch(" in kernel.source
