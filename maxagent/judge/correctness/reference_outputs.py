"""The right outputs, and the comparison with them. No candidate's process can read them or learn the secret seed."""

import contextlib
import hashlib
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.errors import InputError
from maxagent.judge.children import locked, once, run_reference
from maxagent.judge.correctness.compare import find_difference
from maxagent.judge.protocol.arrays import ArraySpec, read_array, read_arrays
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Expectation, Platform, Sizes, Task, as_arguments

USUAL_VARIANTS = 5  # How many a large workload has, at most.
_MOST_KEPT_BYTES = 4 * 2**30


@dataclass(frozen=True)
class ReferenceOutputs:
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
                if variant != "drawn" and (ones := self.expectation.inputs_of_ones):
                    hint += f" (input {ones[0]} was all ones, and was made to vary; if it is a mask, draw it as bool)"
                reason = f"output {index} ({specs[index]}) on {variant} inputs: {difference.text}{hint}"
                raise Rejected("wrong", reason, output=index, inputs=variant, **difference.facts)

    def compare_sample(self, outputs_folder: Path, variant: str) -> int:
        """Only the elements that `written-VARIANT` marks, by the byte. Returns how many those are."""
        specs, expected, count = self.task.at(self.sizes).outputs, self.expectation.variants[variant], 0
        truths = read_arrays(self.folder, variant, [output.spec for output in expected])
        for index, (spec, truth) in enumerate(zip(specs, truths, strict=True)):
            marks = ArraySpec(shape=(spec.nbytes,), dtype="bool")
            places = np.flatnonzero(
                read_array(outputs_folder, f"written-{variant}", index, marks)[:: spec.numpy_dtype.itemsize]
            )
            sample = read_array(outputs_folder, variant, index, spec).reshape(-1)[places]
            if difference := find_difference(sample, truth.reshape(-1)[places], expected[index].tolerance):
                reason = f"output {index} ({spec}), in a sample of workgroups at the full shape: {difference.text}"
                raise Rejected("wrong", reason, output=index)
            count += len(places)
        return count


@dataclass
class Checked:
    """What a kernel's outputs were found to match."""

    answers: list[ReferenceOutputs] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Oracle:
    """`origin` is the workload with its dtype and secret seed."""

    origin: dict[str, Any]
    task: Task
    platform: Platform
    folder: Path
    busy_seconds: float = 600  # For how long answers may be in use after they were asked for.

    def at(self, sizes: Sizes, *, only_one_variant: bool = False) -> ReferenceOutputs:
        """Computed once per shape and job. If the reference fails there, the answers have no variants and a flaw."""

        def compute(folder: Path) -> Any:
            setting = as_arguments(self.task, self.platform)
            arguments = {"origin": self.origin, "sizes": sizes, "only_one": only_one_variant, **setting}
            workload_name, variants = self.origin["workload"]["name"], 1 if only_one_variant else USUAL_VARIANTS
            try:
                return run_reference(workload_name, "oracle:expect", arguments, folder, variants=variants)
            except InputError as error:
                return {"variants": {}, "flaw": str(error).rstrip("."), "traced_flops": 0}

        name = hashlib.sha256(repr((sorted(sizes.items()), only_one_variant)).encode()).hexdigest()[:16]
        folder = self.folder / f"answers-{name}"
        expectation = Expectation(**once(folder, compute))
        folder.touch()
        self._forget_old_answers()
        return ReferenceOutputs(self.task, sizes, expectation, folder)

    def _forget_old_answers(self) -> None:
        """Every block size may have its own reduced shape, and a night's worth of answers would fill the disk."""
        with contextlib.suppress(FileNotFoundError):  # Another worker is at it too.
            folders = [record.with_suffix("") for record in self.folder.glob("answers-*.json")]
            kept = 0
            for folder in sorted(folders, key=lambda one: -one.stat().st_mtime):
                kept += sum(file.stat().st_size for file in folder.rglob("*"))
                with locked(folder.with_suffix(".lock")):
                    if kept > _MOST_KEPT_BYTES and time.time() - folder.stat().st_mtime > self.busy_seconds:
                        folder.with_suffix(".json").unlink()
                        shutil.rmtree(folder)


def unusable(answers: ReferenceOutputs) -> Rejected:
    return Rejected("unverified", f"the workload cannot tell right from wrong here: {answers.expectation.flaw}")
