"""Each built-in's seed against its reference, at small shapes that blocks do not divide."""

import pytest
from judging import assert_verdict

from maxagent.judge import find_target, open_judge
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


def test_a_named_shape_gives_every_size():
    for name, details in built_in_workloads().items():
        for model, sizes in details["named"].items():
            assert load_workload(name, "cpu", model).shape == sizes
