"""What `--grad` forgives where inputs are extreme, and what it still finds there."""

from judging import assert_verdict, kernel, workload_source

from maxagent.judge import find_target, open_judge
from maxagent.kernels.workload import Workload

ATTENTION = "lambda q, k, v: jax.nn.softmax(q @ k.mT / 8) @ v"
# The backward pass of flash attention. Its difference is all rounding where one weight is nearly 1.
FLASH = f"""
workload = jax.custom_vjp({ATTENTION})
def backward(saved, change):
    q, k, v, out = saved
    weights = jax.nn.softmax(q @ k.mT / 8)
    to_scores = weights * (change @ v.mT - (out * change).sum(-1, keepdims=True)) / 8
    return to_scores @ k, to_scores.mT @ q, weights.mT @ change
workload.defvjp(lambda *inputs: (workload(*inputs), (*inputs, workload(*inputs))), backward)
"""
NORM = "lambda x: (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)"
NORM_WITH_BACKWARD = f"""
workload = jax.custom_vjp({NORM})
def backward(x, change):
    mean = lambda y: y.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.maximum(VARIANCE, 0) + 1e-5)
    normed = (x - mean(x)) * scale
    return (scale * (change - mean(change) - normed * mean(change * normed)),)
workload.defvjp(lambda x: (workload(x), x), backward)
"""


def judge_of(inputs, reference):
    return open_judge(Workload("task", workload_source(inputs, reference), grad=True), find_target("cpu"))


def test_a_saturated_softmaxs_gradient_may_be_rounding_but_not_clipped():
    with judge_of("[draw(seed, 2, 128, 64) for seed in range(3)]", ATTENTION) as judge:
        assert_verdict(judge.evaluate(kernel(FLASH), with_baseline=False), "correct")
        clipped = FLASH.replace("weights.mT @ change", "weights.mT @ change.clip(-50, 50)")
        assert_verdict(judge.evaluate(kernel(clipped), with_baseline=False), "wrong", "scaled")


def test_a_one_pass_variance_is_found_in_a_backward_pass():
    with judge_of("draw(0, 64, 256),", NORM) as judge:
        one_pass = NORM_WITH_BACKWARD.replace("VARIANCE", "mean(x * x) - mean(x) ** 2")
        assert_verdict(judge.evaluate(kernel(one_pass), with_baseline=False), "wrong", "shifted")


def test_a_softmax_that_is_saturated_in_every_row_leaves_room_for_rounding(monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 1)  # With this secret, no two large scores nearly tie.
    with judge_of("[draw(seed, 1, 32, 64) for seed in range(3)]", ATTENTION) as judge:
        assert_verdict(judge.evaluate(kernel(FLASH), with_baseline=False), "correct")
