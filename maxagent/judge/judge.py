"""The pipeline. Children run the code; outputs are compared and scored here, where no candidate ran."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge.arrays import read_arrays
from maxagent.judge.children import Attempt, run_reference
from maxagent.judge.compare import find_difference
from maxagent.judge.lint import lint
from maxagent.judge.result import CheckResult, Rejected
from maxagent.judge.targets.base import Baseline, Execution, Target
from maxagent.judge.task import Expectation, Task
from maxagent.kernels.workload import Workload

DEFAULT_TIMEOUT = 120.0

_REFERENCE = "maxagent.judge.tracing.reference"
_EXPECTATION_FILE = "expectation.json"


@dataclass(frozen=True)
class Judge:
    """Judges kernels for one workload and target. It can be sent to other processes on this machine."""

    workload: Workload
    target: Target
    task: Task
    baseline: Baseline
    folder: Path
    timeout: float

    def evaluate(self, source: str, *, skip_correctness: bool = False) -> CheckResult:
        result = functools.partial(CheckResult, target=self.target.name, evidence=self.target.evidence)
        try:
            lint(source)
            with sandbox.scratch_folder() as scratch:
                attempt = Attempt(scratch, self.timeout)
                execution = self._execute(source, attempt, check=not skip_correctness)
                if skip_correctness:
                    return self._scored(result("unverified", "correctness was not checked"), execution)
                shapes = [list(spec.resized(execution.sizes).shape) for spec in self.task.inputs]
                result = functools.partial(result, checked_shapes=[shapes], full_shape_checked=not execution.sizes)
                variants = self._compare(execution)
                return self._scored(
                    result(
                        "correct",
                        f"matches the reference on {variants} inputs{' at a reduced shape' * bool(execution.sizes)}",
                    ),
                    execution,
                )
        except Rejected as rejection:
            return result(rejection.verdict, rejection.reason)

    def _execute(self, source: str, attempt: Attempt, *, check: bool) -> Execution:
        try:
            return self.target.execute(source, self.task, self.baseline, attempt, check=check)
        except (KeyError, TypeError, ValueError) as error:  # The candidate can overwrite its process's report.
            raise Rejected("crashed", f"left a garbled report ({type(error).__name__})") from error

    def _compare(self, execution: Execution) -> str:
        """The names of the input variants that matched, which is all of them, or `Rejected`."""
        folder, expectation = self._expect(execution.sizes)
        if expectation.flaw:
            raise Rejected("unverified", f"the workload cannot tell right from wrong here: {expectation.flaw}")
        specs = [spec.resized(execution.sizes) for spec in self.task.outputs]
        for variant, expected in expectation.variants.items():
            try:
                outputs = read_arrays(execution.outputs_folder, variant, specs)
            except ValueError as error:
                raise Rejected("crashed", f"left no usable output: {error}") from None
            truths = read_arrays(folder, variant, [output.spec for output in expected])
            for index, (output, truth) in enumerate(zip(outputs, truths, strict=True)):
                if difference := find_difference(output, truth, expected[index].tolerance):
                    hint = " (at a reduced shape, so every size must come from the inputs)" * bool(execution.sizes)
                    raise Rejected("wrong", f"output {index} ({specs[index]}) on {variant} inputs: {difference}{hint}")
        return ", ".join(expectation.variants)

    def _expect(self, sizes: dict[int, int]) -> tuple[Path, Expectation]:
        """Computed once per shape and job, in a folder that no candidate can read."""
        pairs = sorted(sizes.items())
        folder = self.folder / f"expected-{hashlib.sha256(repr(pairs).encode()).hexdigest()[:16]}"
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=self.folder))
            known = self.task.model_dump(mode="json")
            arguments = {"workload": dataclasses.asdict(self.workload), "task": known, "sizes": pairs}
            try:
                found = run_reference(
                    self.workload, f"{_REFERENCE}:expect", arguments, draft, readable=(self.task.inputs_folder,)
                )
            except InputError as error:
                raise Rejected("unverified", str(error)) from None
            (draft / _EXPECTATION_FILE).write_text(Expectation(**found).model_dump_json())
            with contextlib.suppress(OSError):  # Another worker got there first, with the same answer.
                draft.rename(folder)
        return folder, Expectation.model_validate_json((folder / _EXPECTATION_FILE).read_text())

    def _scored(self, result: CheckResult, execution: Execution) -> CheckResult:
        ceilings, work = self.baseline.ceilings, (self.task.flops, self.task.least_bytes)
        roofline = ceilings.seconds(*work)
        notes = list(execution.notes)
        if execution.seconds < roofline:
            notes.append("Faster than the roofline: it may skip work that the workload counts, or run from cache.")
        return dataclasses.replace(
            result,
            time_ms=1e3 * execution.seconds,
            baseline_ms=1e3 * execution.baseline_seconds,
            roofline_ms=1e3 * roofline,
            speedup=execution.baseline_seconds / execution.seconds,
            roofline_fraction=roofline / execution.seconds,
            kernel_share=execution.program.kernel_share(ceilings.is_compute_bound(*work)),
            flops_source=self.task.flops_source,
            vmem_bytes=execution.vmem_bytes,
            notes=notes,
        )


@contextlib.contextmanager
def open_judge(workload: Workload, target: Target, timeout: float = DEFAULT_TIMEOUT) -> Iterator[Judge]:
    """Draw secret inputs and prepare the baseline, once for all the kernels that are judged inside."""
    if not 0 < timeout < math.inf:
        raise InputError(f"--timeout is {timeout:g}. Give a positive number of seconds.")
    with sandbox.scratch_folder() as folder:
        inputs, baseline = folder / "inputs", folder / "baseline"
        inputs.mkdir()
        baseline.mkdir()
        arguments = {"workload": dataclasses.asdict(workload), "default_dtype": target.default_dtype}
        task = Task(**run_reference(workload, f"{_REFERENCE}:describe", arguments, inputs))
        try:
            prepared = target.prepare(workload, task, baseline)
        except Rejected as rejection:
            raise InputError(f"The workload {workload.name} has no baseline: {rejection.reason}.") from None
        yield Judge(workload, target, task, prepared, folder, timeout)
