"""Programs for a slice of several TPU devices, which run on simulated ones."""

import pytest
from judging import assert_verdict, built_in, kernel, task, verdict_on

from maxagent.kernels.knobs import write_knobs

SLICE = "tpu7x:2x2x1"
PER_DEVICE = """
def per_device(body):
    return jax.shard_map(body, in_specs=jax.P("devices"), out_specs=jax.P("devices"), check_vma=False)
"""


def test_both_exchanges_of_the_expert_layer_are_correct():
    with built_in("expert-parallel-moe", SLICE, "128x16x128x128") as judge:
        for exchange in ("all_to_all", "replicate"):
            source = write_knobs(judge.workload.seed_source, {"EXCHANGE": exchange})
            result = judge.evaluate(source, with_baseline=False)
            assert_verdict(result, "correct")
            assert "uneven" in result.reason  # Some device is then sent more than it has room for.
            assert result.diagnosis["time_shares"]["links"] > 0 and not result.time_is_lower_bound


def test_a_collective_takes_the_time_of_its_bytes_on_the_links():
    exchange = 'workload = per_device(lambda x: jax.lax.all_to_all(x, "devices", 0, 0, tiled=True))'
    options = {"skip_correctness": True, "with_baseline": False}
    result = verdict_on(SLICE, "draw(0, 65536, 4096)", "lambda x: -x", PER_DEVICE + exchange, **options)
    sent = 2 * 65536 * 4096 / 8 * 7 / 8
    assert result.diagnosis["bound"] == "links"
    assert result.time_ms * result.diagnosis["time_shares"]["links"] == pytest.approx(sent / 87e6, rel=0.01)


def test_a_kernel_that_copies_to_another_device_is_checked_and_its_time_is_a_lower_bound():
    source = """
def send(x, out, sent, received):
    neighbour = (jax.lax.axis_index("devices") + 1) % 8
    copy = pltpu.make_async_remote_copy(x, out, sent, received, (neighbour,))
    copy.start()
    copy.wait()

@per_device
def workload(x):
    anywhere, semaphores = pl.BlockSpec(memory_space=pl.ANY), [pltpu.SemaphoreType.DMA] * 2
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(send, out, in_specs=[anywhere], out_specs=anywhere, scratch_shapes=semaphores)(x)
"""
    with task(SLICE, "draw(0, 128, 128)", "lambda x: jnp.roll(x, 16, 0)") as judge:
        right, wrong = (
            judge.evaluate(kernel(PER_DEVICE + source.replace("+ 1", step)), with_baseline=False)
            for step in ("+ 1", "+ 2")
        )
    assert_verdict(right, "correct")
    assert_verdict(wrong, "wrong")
    assert right.time_is_lower_bound
