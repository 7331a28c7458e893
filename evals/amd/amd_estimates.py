"""Our time estimates against the gfx950 timings of FlyDSL's fp8 GEMM that ROCm/aiter has measured.

python evals/amd/amd_estimates.py FLYDSL_CHECKOUT AITER_CHECKOUT [--fit]

Weight shapes (N, K) are split in two by a hash, and a seeded sample of each half's rows is compiled. `--fit` refits the
model's constants to the first half. No shape of the second half is in the first.
"""

import csv
import dataclasses
import functools
import random
import re
import statistics
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from maxagent.judge.cost_model.amd import timing
from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.worker.flydsl import compiled, internals, recording
from maxagent.kernels.hardware import chips

ROWS_OF_EACH = 60
# The tile; then direct copies to LDS, waves per SIMD, the order of workgroups, and LDS stages. aiter spells it so.
NAME = re.compile(r"flydsl_bpreshuflle_(\d+)x(\d+)x(\d+)_F8_F8_B16_(\d)x(\d)x(\d)x(\d)_default")


def timings(aiter):
    rows = {}
    for file in sorted(Path(aiter, "aiter/configs").rglob("*a8w8_bpreshuffle_tuned_gemm*.csv")):
        for row in csv.DictReader(file.read_text().splitlines()):
            name = NAME.fullmatch(row["kernelName"])
            if name and (row["gfx"], row["cu_num"], row["splitK"]) == ("gfx950", "256", "0"):
                rows[int(row["M"]), int(row["N"]), int(row["K"])] = tuple(map(int, name.groups())), float(row["us"])
    halves = [[], []]
    for shape, (settings, microseconds) in sorted(rows.items()):
        halves[zlib.crc32(repr(shape[1:]).encode()) % 2].append((shape, settings, microseconds))
    return [random.Random(0).sample(half, ROWS_OF_EACH) for half in halves]


def estimator_for(shape, settings):
    """A function from the model's constants to the estimate of this launch."""
    from kernels.gemm.preshuffle_gemm import compile_preshuffle_gemm

    (m, n, k), chip = shape, chips()["mi355x"]
    names = "tile_m", "tile_n", "tile_k", "use_async_copy", "waves_per_eu", "xcd_swizzle", "lds_stage"
    options = dict(zip(names, settings, strict=True))
    internals.choose_architecture(chip.architecture)
    launch = compile_preshuffle_gemm(N=n, K=k, **options | {"waves_per_eu": options["waves_per_eu"] or None})

    def workload(a, b, row_scales, column_scales):
        out = torch.empty(m * n, dtype=torch.bfloat16)
        launch(out, a, b, row_scales, column_scales, out, m, n, None)
        return out

    sizes = (m * k, "float8_e4m3fn"), (n * k, "float8_e4m3fn"), (m, "float32"), (n, "float32")
    specs = [ArraySpec(shape=(size,), dtype=dtype) for size, dtype in sizes]
    lowered = compiled.LoweredProgram(recording.record(workload, [*map(recording.blank, specs)])[0], chip)
    survey = lowered.run([*map(compiled.stand_in, specs)], compiled.SURVEY)
    (only,) = compiled.launches(lowered.assemble(), survey, chip)
    return functools.partial(timing.estimate_launch, only.kernel, only.tally.summary(), chip)


def log_ratios(rows, constants):
    return np.array([np.log(1e6 * estimate(constants).seconds / measured) for estimate, measured in rows])


def fitted(rows):
    start = np.array(dataclasses.astuple(timing.FITTED))
    upper = np.log(np.array([1e-5, 3000, 64, 1, 8]) / start) + 1e-9

    def constants(steps):
        return timing.AmdConstants(*(start * np.exp(steps)).tolist())

    steps = least_squares(
        lambda steps: log_ratios(rows, constants(steps)), 0 * start, bounds=(-3, upper), loss="soft_l1", f_scale=0.1
    )
    return constants(steps.x)


def report(title, rows, constants):
    errors = np.abs(np.exp(log_ratios(rows, constants)) - 1)
    shortest, longest = min(time for _, time in rows), max(time for _, time in rows)
    print(
        f"{title}: {len(rows)} timings of {shortest:.1f} to {longest:.0f} µs; "
        f"median error {statistics.median(errors):.1%}, {(errors <= 0.3).sum()} within 30%, worst {errors.max():.0%}"
    )


def main(flydsl, aiter, *options):
    sys.path.insert(0, flydsl)
    halves = [[], []]
    for half, rows in zip(halves, timings(aiter), strict=True):
        for shape, settings, microseconds in rows:
            try:
                half.append((estimator_for(shape, settings), microseconds))
            except Exception as error:
                print(f"{shape} {settings} has no estimate: {error!s:.200}")
    constants = fitted(halves[0]) if "--fit" in options else timing.FITTED
    print(constants)
    report("Fitted", halves[0], constants)
    report("Held out", halves[1], constants)


if __name__ == "__main__":
    main(*sys.argv[1:])
