"""Reading HLO and profiles, and the statistics of a measurement."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent import InputError
from maxagent.judge import find_target
from maxagent.judge.emitted.clocks import busy_seconds
from maxagent.judge.emitted.paired_timing import median_interval, time_in_pairs
from maxagent.judge.protocol.timing_limit import TIMING_VARIABLE, timing_seconds
from maxagent.judge.worker.analysis.hlo import convolution_flops, parse_module


def instruction(text):
    computations, entry = parse_module(f"ENTRY %main (a: f32[]) -> f32[] {{\n  ROOT %x.1 = {text}\n}}")
    return computations[entry]["x.1"]


@given(st.integers(1, 999), st.integers(1, 999), st.sampled_from([("bf16", 2), ("f32", 4), ("f8e4m3fn", 1)]))
def test_an_arrays_bytes_are_padded_to_its_tiles(rows, columns, dtype):
    name, size = dtype
    padded = 8 * math.ceil(rows / 8) * 128 * math.ceil(columns / 128) * size
    assert instruction(f"{name}[{rows},{columns}]{{1,0:T(8,128)}} copy(%a)").memory_bytes() == padded
    assert instruction(f"{name}[{columns},{rows}]{{0,1:T(8,128)}} copy(%a)").memory_bytes() == padded
    in_vmem = instruction(f"{name}[{rows},{columns}]{{1,0:T(8,128)S(1)}} copy(%a)")
    assert (in_vmem.memory_bytes(), in_vmem.memory_bytes(include_vmem=True)) == (0, padded)


@given(*[st.integers(1, 3)] * 4, st.integers(0, 3))
def test_a_convolutions_work_leaves_out_the_padding(window, stride, spread, gap, padding):
    def convolve(image, weights):
        return jax.lax.conv_general_dilated(image, weights, [stride], [(padding, 1)], [spread], [gap])

    inputs = jnp.ones((2, 3, 9)), jnp.ones((5, 3, window))
    computations, entry = parse_module(jax.jit(convolve).lower(*inputs).compiler_ir("hlo").as_hlo_module().to_string())
    *_, root = computations[entry].values()
    assert convolution_flops(root, computations[entry]) == 2 * convolve(*inputs).sum()  # Each product adds a one.


def test_device_time_counts_overlapping_operations_once_and_the_host_not_at_all():
    def plane(name, line, *spans):
        events = (f"events {{ offset_ps: {start}000 duration_ps: {length}000 }}" for start, length in spans)
        return f'planes {{ name: "{name}" lines {{ name: "{line}" {" ".join(events)} }} }}'

    text = (
        plane("/device:TPU:0", "XLA Ops", (10, 100), (20, 30), (100, 20), (500, 5))
        + plane("/device:TPU:0", "XLA Modules", (1, 900))
        + plane("/host:CPU", "XLA Ops", (1, 900))
    )
    assert busy_seconds(jax.profiler.ProfileData.from_text_proto(text)) == pytest.approx(115e-9)


def test_the_interval_holds_the_median_95_times_in_100():
    samples = np.random.default_rng(0).exponential(size=(2000, 25))
    held = np.mean([low <= math.log(2) <= high for low, high in map(median_interval, samples)])
    assert 0.94 < held < 0.98
    assert median_interval([1.0] * 5) is None


def test_a_machine_that_slows_down_does_not_change_the_speed_up(monkeypatch):
    monkeypatch.delenv(TIMING_VARIABLE)
    elapsed = 0.0

    def clock(calls):
        nonlocal elapsed
        seconds = calls[0]() * (1 + elapsed)
        elapsed += seconds * len(calls)
        return seconds

    outcome = time_in_pairs(lambda: 0.01, lambda: 0.03, clock, timing_seconds(), lambda: elapsed)
    assert outcome.baseline_seconds / outcome.seconds == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize(("limit", "noise", "lasts"), [("", 0, 1), ("", 1, 8), ("20", 1, 20), ("0.01", 1, 0.24)])
def test_a_measurement_lasts_until_it_is_precise_or_its_limit_and_always_has_an_interval(
    monkeypatch, limit, noise, lasts
):
    monkeypatch.setenv(TIMING_VARIABLE, limit)
    samples, rng = [], np.random.default_rng(0)

    def clock(calls):
        samples.append(0.01 * rng.lognormal(sigma=noise))
        return samples[-1]

    assert time_in_pairs(None, None, clock, timing_seconds(), lambda: 0.01 * len(samples)).speedup_interval
    assert 0.01 * len(samples) == pytest.approx(lasts, abs=0.1)


@pytest.mark.parametrize("limit", ["0", "8s", "nan"])
def test_a_limit_that_is_no_duration_is_refused(monkeypatch, limit):
    monkeypatch.setenv(TIMING_VARIABLE, limit)
    with pytest.raises(InputError, match=TIMING_VARIABLE):
        find_target("cpu")
