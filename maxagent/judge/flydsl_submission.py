"""A FlyDSL candidate. It is traced at the full shape first, and at a smaller one once the judge has chosen that."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from maxagent.judge import entries
from maxagent.judge.children import ChildOutput, ChildRunner
from maxagent.judge.protocol.files import program_file
from maxagent.judge.protocol.replies import FlydslAssessment, FlydslInterpretation
from maxagent.judge.protocol.requests import FlydslInterpretRequest, FlydslTraceRequest
from maxagent.judge.protocol.task import Platform, Sizes, Task
from maxagent.judge.submission import Submission

_TOOLKIT_VARIABLES = ("ROCM_PATH", "ROCM_ROOT", "ROCM_HOME")


def device_libraries() -> Path:
    """The folder in which LLVM looks for ROCm's device libraries, which some functions of `fx.math` need."""
    root = next((os.environ[name] for name in _TOOLKIT_VARIABLES if os.environ.get(name)), "/opt/rocm")
    return Path(root, "amdgcn", "bitcode")


@dataclass(frozen=True, kw_only=True)
class FlydslSubmission(Submission):
    """A FlyDSL kernel's program at the full shape, and its source, from which others can be traced."""

    source: str
    libraries: Path  # What `device_libraries` found.

    def digest(self) -> str:
        """The smaller programs are not traced yet, so the source stands for them. Installing ROCm changes it too."""
        return hashlib.sha256(f"{super().digest()}{self.source}{self.libraries.is_dir()}".encode()).hexdigest()

    def trace_at(self, sizes: Sizes) -> Path:
        """Trace the kernel at a reduced shape, and return the program's file. Raises `Rejected`."""
        request = FlydslTraceRequest(self.task, self.platform, self.source, sizes)
        return program_file(self.runner.run(entries.trace_flydsl_candidate, request).folder)

    def assess(self) -> FlydslAssessment:
        """Compile the full shape's program and estimate its time. Raises `Rejected`."""
        readable = (self.libraries.resolve(),)
        return self.run(entries.compile_flydsl, self.assess_request, readable=readable, environment=self._toolkit).reply

    def interpret(self, request: FlydslInterpretRequest) -> ChildOutput[FlydslInterpretation | None]:
        """Interpret one of the kernel's programs. Raises `Rejected`."""
        readable = (request.program.parent, request.inputs_folder, self.libraries.resolve())
        return self.run(entries.interpret_flydsl, request, readable=readable, environment=self._toolkit)

    @property
    def _toolkit(self) -> dict[str, str]:
        return {"ROCM_PATH": str(self.libraries.parents[1])}


def trace_flydsl_kernel(
    source: str, runner: ChildRunner, task: Task, platform: Platform, libraries: Path
) -> FlydslSubmission:
    """Trace a kernel at the full shape. Raises `Rejected`."""
    output = runner.run(entries.trace_flydsl_candidate, FlydslTraceRequest(task, platform, source, sizes={}))
    return FlydslSubmission(runner, task, platform, output.folder, source=source, libraries=libraries)
