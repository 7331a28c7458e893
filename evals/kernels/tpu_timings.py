"""The published TPU timings, each with a workload that repeats it, and their split into fitted and held-out families.

JAXBENCH is a clone of aryatschand/JAXBench with its history; the measurements are in `tpu_timings.csv`.
TOKAMAX is the unpacked wheel of tokamax 0.0.18, whose autotuning data holds its own.
"""

import collections
import contextlib
import csv
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxbench import WORKLOADS, at_commit, for_this_jax

from maxagent.judge import find_target
from maxagent.judge.protocol.requests import DescribeRequest
from maxagent.judge.protocol.task import Platform, SeededWorkload, Task
from maxagent.judge.worker.entries.reference import describe
from maxagent.kernels.workload import Workload

# Constants may be fitted to these Pallas families, to JAXBench's odd-numbered XLA programs, and to the first table
# below. Everything else is held out.
FITTED_PALLAS = ("matmul/pallas", "8p_GEMM", "1p_Flash_Attention", "6p_Paged_Attention")

# Each of tokamax's data files, with the operation that it times.
_LOSS = "linear_softmax_cross_entropy_loss"
TOKAMAX_FITTED = {
    "pallas_mosaic_tpu_flash_attention_vjp": "attention.pallas_mosaic_tpu_vjp:PallasMosaicTpuFlashAttentionVjp",
    f"pallas_mosaic_tpu_{_LOSS}_vjp": f"{_LOSS}.pallas_mosaic_tpu:PallasMosaicTpuLinearSoftmaxCrossEntropyLossVjp",
    "dot_product_attention": "attention.base:DotProductAttention",
    "gated_linear_unit": "gated_linear_unit.base:GatedLinearUnit",
    "normalization": "normalization.base:Normalization",
    "ragged_dot": "ragged_dot.base:RaggedDot",
}
TOKAMAX_HELD_OUT = {
    "pallas_mosaic_tpu_flash_attention": "attention.pallas_mosaic_tpu:PallasMosaicTpuFlashAttention",
    f"pallas_mosaic_tpu_{_LOSS}": f"{_LOSS}.pallas_mosaic_tpu:PallasMosaicTpuLinearSoftmaxCrossEntropyLoss",
    "pallas_mosaic_tpu_ragged_dot": "ragged_dot.pallas_mosaic_tpu:PallasMosaicTpuRaggedDot",
    _LOSS: f"{_LOSS}.base:LinearSoftmaxCrossEntropyLoss",
    "triangle_multiplication": "triangle_multiplication.base:TriangleMultiplication",
}
_DISPATCH_MS = 0.1
_CHIPS = {"tpu_v5_lite": "tpu-v5e", "tpu_v5": "tpu-v5p", "tpu_v6_lite": "tpu-v6e", "tpu7x": "tpu-7x"}


@dataclass
class Row:
    chip: str
    family: str
    name: str
    source: str
    published_ms: float
    group: str  # Rows of one group do the same work, so their order can be checked.
    is_pallas: bool
    is_fitted: bool
    dispatch_ms: float = 0.0  # What the host's clock adds, by the source's own account.
    estimate_ms: float | None = None

    @property
    def error(self) -> float:
        """A row without an estimate has an infinite one."""
        return (self.estimate_ms + self.dispatch_ms) / self.published_ms - 1 if self.estimate_ms else float("inf")

    def __str__(self) -> str:
        return f"{self.name}: {self.estimate_ms or 0:.4g} for {self.published_ms} ms, {self.error:+.0%}"


@contextlib.contextmanager
def described(row: Row) -> Iterator[tuple[Task, Platform]]:
    """The row's workload, traced in this process. Its program is `0.json` in the task's folder."""
    platform = find_target(row.chip).platform
    seeded = SeededWorkload(workload=Workload(row.name, row.source), default_dtype="bfloat16", secret=0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield describe(DescribeRequest(seeded, platform, finds_dimensions=False)), platform


def _configured(file: str, **settings: object) -> str:
    return f"{(WORKLOADS / file).read_text()}\nSETTINGS.update({settings!r})\n"


def jaxbench_rows(checkout: Path) -> Iterator[Row]:
    """With those of the JAX documentation's matmul tutorial."""
    for line in csv.DictReader(Path(__file__).with_name("tpu_timings.csv").read_text().splitlines()):
        program, commit = line["program"], line["source"].partition("@")[2]
        if line["settings"]:
            size, *blocks = map(int, line["settings"].split())
            source = _configured("blocked_matmul.py", size=size, blocks=blocks, transposed="transposed" in program)
            family, name, group, is_pallas = program, f"{program} {line['settings']}", f"{program} {size}", bool(blocks)
        else:
            source = for_this_jax(at_commit(checkout, commit, f"benchmark/{program}"))
            family = group = program.partition("/")[0]
            name, is_pallas = f"{program}@{commit}", "optimized" in program
        is_fitted = family in FITTED_PALLAS if is_pallas else family.partition("_")[0][-2] in "13579"
        dispatch_ms = _DISPATCH_MS if line["timer"] == "host" else 0.0
        yield Row(line["chip"], family, name, source, float(line["ms"]), group, is_pallas, is_fitted, dispatch_ms)


def kernelbench_rows(checkout: Path) -> Iterator[Row]:
    """XLA's times for KernelBench's single operations, which no held-out program repeats. All are fitted."""
    interface = (WORKLOADS / "model_class.py").read_text()
    for record in json.loads((checkout / "pallas_eval/results/baseline_validation.json").read_text())["results"]:
        if record["level"] == "level1" and record["status"] == "pass":
            name, ms = record["name"], record["avg_ms"]
            source = for_this_jax(f"{(checkout / f'jaxkernelbench/level1/{name}.py').read_text()}\n{interface}")
            yield Row("tpu-v6e", "kernelbench", name, source, ms, name, False, True, _DISPATCH_MS)


def tokamax_rows(folder: Path, most: int) -> Iterator[Row]:
    """At most `most` records of each operation on each chip, evenly spaced in their file."""
    for family, operation in (TOKAMAX_FITTED | TOKAMAX_HELD_OUT).items():
        for device, chip in _CHIPS.items():
            file = folder / "tokamax/data/autotuning" / device / f"{family}.json"
            records = [record for record in json.loads(file.read_text()).items() if record[1]] if file.exists() else []
            count = min(most, len(records))
            for place in (number * len(records) // count for number in range(count)):
                call, timings = records[place]
                source = _configured("tokamax_operation.py", operation=operation, call=call, timings=timings)
                ms = min(statistics.median(timing["evaluation_times_ms"]) for timing in timings.values())
                name = f"{family} {chip} #{place}"
                yield Row(chip, family, name, source, ms, name, "pallas" in family, family in TOKAMAX_FITTED)


def print_errors(rows: list[Row], *, by_family: bool = False) -> None:
    kinds = collections.defaultdict(list)
    for row in rows:
        kind = f"{'Pallas' if row.is_pallas else 'XLA'}, {'fitted' if row.is_fitted else 'held out'}"
        kinds[kind].append(row.error)
        if by_family and not row.family[0].isdigit():  # Each of JAXBench's families is a row or two.
            kinds[f"{kind}, {row.family}"].append(row.error)
            kinds[f"{kind}, {row.family}, {row.chip}"].append(row.error)
    for kind, errors in sorted(kinds.items()):
        close = sum(abs(error) <= 0.25 for error in errors)
        typical, bias = statistics.median(map(abs, errors)), statistics.median(errors)
        print(f"{kind}: {close} of {len(errors)} within 25%, median error {typical:.1%}, median bias {bias:+.1%}")
