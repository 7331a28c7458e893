"""Clocks for device work. Each makes some calls, one after another, and returns the mean seconds of one.

This file needs only JAX, since it is shipped with every exported kernel.
"""

import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

Call = Callable[[], Any]
Clock = Callable[[Sequence[Call]], float]

# The lines of a profile on which a TPU's and a GPU's operations appear.
_OPERATION_LINES = re.compile(r"XLA Ops$|Stream #")
_ROTATED_BYTES = 2**27  # More than any cache holds.
_MAX_COPIES = 16


def rotating(inputs: Sequence[Any]) -> Iterator[list[jax.Array]]:
    """Cycle through copies of the inputs without end, so that a kernel does not find them in a cache."""
    input_bytes = max(sum(array.nbytes for array in inputs), 1)
    count = min(max(_ROTATED_BYTES // input_bytes, 1), _MAX_COPIES)
    return itertools.cycle([[jnp.array(array) for array in inputs] for _ in range(count)])


def on_host(calls: Sequence[Call]) -> float:
    """Time the calls by the host's clock, which includes their dispatch."""
    start = time.perf_counter()
    for call in calls:
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / len(calls)


def on_device(calls: Sequence[Call]) -> float:
    """Time the calls by the device's own timestamps, which leave out dispatch."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            on_host(calls)
        profiles = (jax.profiler.ProfileData.from_file(str(file)) for file in Path(folder).rglob("*.xplane.pb"))
        return sum(map(busy_seconds, profiles)) / len(calls)


def busy_seconds(profile: Any) -> float:
    """Return for how long any operation ran on a device. Operations nest and overlap, and such time counts once."""
    planes = (plane for plane in profile.planes if plane.name.startswith("/device:"))
    lines = (line for plane in planes for line in plane.lines if _OPERATION_LINES.match(line.name))
    spans = sorted((event.start_ns, event.start_ns + event.duration_ns) for line in lines for event in line.events)
    busy_ns = counted_until = 0.0
    for start, end in spans:
        busy_ns += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return busy_ns / 1e9


def best_clock(call: Call) -> tuple[Clock, str | None]:
    """Return the device's clock if it sees `call`, and else the host's, with a note that says so."""
    if jax.default_backend() == "cpu":
        return on_host, None
    if on_device([call]) > 0:
        return on_device, None
    return on_host, "The profiler saw no device activity, so the times are the host's and include dispatch."
