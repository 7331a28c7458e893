"""A FlyDSL candidate. It is traced at the full shape first, and at a smaller one once the judge has chosen that."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.judge.children import ChildRunner
from maxagent.judge.protocol.task import Platform, Sizes, Task
from maxagent.judge.submission import Submission

# Where LLVM finds the device libraries, which some functions of `fx.math` need.
_TOOLKIT_VARIABLES = ("ROCM_PATH", "ROCM_ROOT", "ROCM_HOME")


def device_libraries() -> Path:
    root = next((os.environ[name] for name in _TOOLKIT_VARIABLES if os.environ.get(name)), "/opt/rocm")
    return Path(root, "amdgcn", "bitcode")


@dataclass(frozen=True)
class Launches(Submission):
    source: str = ""
    libraries: Path = Path()

    @classmethod
    def recorded(cls, source: str, attempt: ChildRunner, task: Task, platform: Platform, libraries: Path) -> "Launches":
        unplaced = cls(attempt, task, platform, Path(), [{}], source)
        return cls(attempt, task, platform, unplaced.at({}).parent, [{}], source, libraries)

    def at(self, sizes: Sizes) -> Path:
        """The program's file."""
        arguments = {"source": self.source, "sizes": sizes, **self.setting}
        return self.attempt.run("flydsl_programs:export", arguments)[1] / "0.json"

    def digest(self) -> str:
        """The smaller programs are not traced yet, so the source stands for them. Installing ROCm may cure it."""
        return hashlib.sha256(f"{super().digest()}{self.source}{self.libraries.is_dir()}".encode()).hexdigest()

    def examine(self, entry: str, program: Path, given: Path | None = None, **arguments: Any) -> tuple[Any, Path]:
        """Run one of `children`, which may read `program` and the inputs in `given`."""
        libraries = self.libraries
        readable = (program.parent, self.task.folder, libraries.resolve(), *([given] if given else []))
        arguments |= {"program": str(program), **self.setting} | ({"given": str(given)} if given else {})
        environment = {"ROCM_PATH": str(libraries.parents[1])}
        return self.attempt.run(f"flydsl_programs:{entry}", arguments, readable=readable, environment=environment)
