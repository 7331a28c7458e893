"""Reading profiles, and the statistics of a measurement."""

import math

import jax
import numpy as np
import pytest

from maxagent import InputError
from maxagent.judge import find_target
from maxagent.judge.emitted.clocks import busy_seconds
from maxagent.judge.emitted.paired_timing import median_interval, time_in_pairs
from maxagent.judge.protocol.timing_limit import TIMING_VARIABLE, timing_seconds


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
