"""The right outputs, and the comparison with them. No candidate's process can read them or learn the secret seed."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.judge.arrays import read_arrays
from maxagent.judge.children import once, run_reference
from maxagent.judge.compare import find_difference
from maxagent.judge.result import Rejected
from maxagent.judge.task import Expectation, Platform, Sizes, Task


@dataclass(frozen=True)
class Answers:
    """At one shape."""

    task: Task
    sizes: Sizes
    expectation: Expectation
    folder: Path

    @property
    def given(self) -> Path:
        """The folder of inputs."""
        return self.folder / "given"

    @property
    def variants(self) -> list[str]:
        return list(self.expectation.variants)

    def compare(self, outputs_folder: Path, variant: str, written_as: str | None = None) -> None:
        specs, expected = self.task.at(self.sizes).outputs, self.expectation.variants[variant]
        try:
            outputs = read_arrays(outputs_folder, written_as or variant, specs)
        except ValueError as error:
            raise Rejected("crashed", f"left no usable output: {error}") from None
        truths = read_arrays(self.folder, variant, [output.spec for output in expected])
        for index, (output, truth) in enumerate(zip(outputs, truths, strict=True)):
            if difference := find_difference(output, truth, expected[index].tolerance):
                hint = " (at a reduced shape, so every size must come from the inputs)" * bool(self.sizes)
                reason = f"output {index} ({specs[index]}) on {variant} inputs: {difference.text}{hint}"
                raise Rejected("wrong", reason, output=index, inputs=variant, **difference.facts)


@dataclass
class Checked:
    """What a kernel's outputs were found to match."""

    answers: list[Answers] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class AnswerKey:
    """`origin` is the workload with its dtype and secret seed."""

    origin: dict[str, Any]
    task: Task
    platform: Platform
    folder: Path

    def at(self, sizes: Sizes, *, only_one_variant: bool = False) -> Answers:
        """Computed once per shape and job. If the reference fails there, the answers have no variants and a flaw."""

        def compute(folder: Path) -> Any:
            setting = {"task": self.task.model_dump(mode="json"), "platform": self.platform.model_dump(mode="json")}
            arguments = {"origin": self.origin, "sizes": sizes, "only_one": only_one_variant, **setting}
            try:
                return run_reference(self.origin["workload"]["name"], "truth:expect", arguments, folder)
            except InputError as error:
                return {"variants": {}, "flaw": str(error).rstrip("."), "traced_flops": 0}

        name = hashlib.sha256(repr((sorted(sizes.items()), only_one_variant)).encode()).hexdigest()[:16]
        folder = self.folder / f"answers-{name}"
        return Answers(self.task, sizes, Expectation(**once(folder, compute)), folder)


def unusable(answers: Answers) -> Rejected:
    return Rejected("unverified", f"the workload cannot tell right from wrong here: {answers.expectation.flaw}")
