"""Each built-in's seed against its reference, at small shapes that blocks do not divide."""

import jax
import numpy as np
import pytest
from judging import assert_verdict

from maxagent.judge import find_target, open_judge
from maxagent.judge.worker.jaxpr import rewrites
from maxagent.kernels.knobs import write_knobs
from maxagent.kernels.workload import built_in_workloads, load_workload


def judged(name, target, shape, grad=False, **knobs):
    chosen = find_target(target)
    workload = load_workload(name, chosen.backend, shape, grad=grad)
    with open_judge(workload, chosen, timeout=300) as judge:
        return judge.evaluate(write_knobs(workload.seed_source, knobs), with_baseline=False)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("attention", "1x300x64", {"BLOCK_K": 256}),
        ("rmsnorm", "40x200", {}),
        ("swiglu", "300x128x300", {}),
        ("grouped-matmul", "300x3x640x640", {}),
        ("fused-moe", "400x3x640x384", {"GRAIN": 64}),
        ("paged-attention", "2x16x2x128x16x3", {"PAGES_PER_STEP": 2}),
        ("token-logprobs", "600x128x300", {"grad": True}),
        ("lindblad-step", "3x128x2", {"BLOCK_STATES": 2, "JOIN_PARTS": True}),
    ],
)
def test_a_tpu_seed_is_correct_and_is_timed(name, shape, options):
    result = judged(name, "tpu-v6e", shape, **options)
    assert_verdict(result, "correct")
    assert result.kernel_share > 0.3 and 0 < result.roofline_fraction < 1 and not result.time_is_lower_bound


@pytest.mark.parametrize(
    ("name", "shape"), [("matmul", "200x300x200"), ("attention", "2x300x64"), ("rmsnorm", "20x256")]
)
def test_a_gpu_seed_is_correct(name, shape):
    assert_verdict(judged(name, "h100", shape), "correct")


def on_cpu(name, shape, **knobs):
    """A workload's reference, its seed for a CPU, and its inputs."""
    workload = load_workload(name, "cpu", shape)
    exec(workload.source, reference := {})
    exec(write_knobs(workload.seed_source, knobs), seed := {})
    reference["CONFIG"].update(workload.shape)
    return reference["workload"], seed["workload"], reference["create_inputs"](np.float32)


def compiled(function, inputs):
    traced = jax.make_jaxpr(function)(*inputs)
    return jax.jit(rewrites.with_kernels(traced, lambda kernel: rewrites.with_params(kernel, interpret=True)))


def test_attention_for_cpus_is_right_where_unshifted_scores_overflow_or_vanish():
    reference, seed, (query, key, value) = on_cpu("attention", "2x150x8", TILE=32, PANEL=64)
    ours, theirs = compiled(seed, (query, key, value)), jax.jit(reference)
    one_row = np.arange(150)[:, None] == 100
    for inputs in [
        (query, key, value),
        (0 * query, key, value),
        (np.where(one_row, 100 * query, query), key, value),
        (np.where(one_row, -10, query), abs(key) + 4, value),
        (5 * query, key, 1e35 * value),
    ]:
        wanted = theirs(*inputs)
        np.testing.assert_allclose(ours(*inputs)[0], wanted, atol=1e-4 * float(abs(wanted).max()))


@pytest.mark.parametrize(
    ("name", "shape", "knobs"),
    [
        ("rmsnorm", "5x40", {}),
        ("swiglu", "20x8x24", {"BLOCK_TOKENS": 8}),
        ("token-logprobs", "30x8x20", {"BLOCK_VOCABULARY": 8}),
    ],
)
def test_a_seed_for_cpus_is_right_where_blocks_do_not_divide(name, shape, knobs):
    reference, seed, inputs = on_cpu(name, shape, **knobs)
    if name == "token-logprobs":
        inputs = *inputs[:2], inputs[2].at[:4].set(np.array([-1, -20, -21, 20]))
        reference, seed = (
            jax.grad(lambda *x, f=f: ((out := f(*x)) @ np.arange(30.0), out), (0, 1), has_aux=True)
            for f in (reference, seed)
        )
    for got, wanted in zip(compiled(seed, inputs)(*inputs), jax.tree.leaves(jax.jit(reference)(*inputs)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_named_shape_gives_every_size():
    for name, details in built_in_workloads().items():
        for model, sizes in details["named"].items():
            assert load_workload(name, "cpu", model).shape == sizes
