"""The reference's outputs at one shape, and the comparison of a kernel's outputs with them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from maxagent.judge.correctness.compare import find_difference
from maxagent.judge.protocol.arrays import ArraySpec, read_array, read_arrays
from maxagent.judge.protocol.files import INPUTS_FOLDER, written_marks
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Expectation, Sizes, Task


@dataclass(frozen=True)
class ReferenceOutputs:
    """The reference's outputs and tolerances at one input shape. No candidate's process can read `folder`."""

    task: Task
    sizes: Sizes
    expectation: Expectation
    folder: Path

    @property
    def inputs_folder(self) -> Path:
        return self.folder / INPUTS_FOLDER

    @property
    def variants(self) -> list[str]:
        """The variants of the inputs that can tell right from wrong. Without any, nothing can be checked here."""
        return list(self.expectation.variants)

    def unusable(self) -> Rejected:
        """The verdict on a kernel that cannot be checked, since there are no variants."""
        return Rejected("unverified", f"the workload cannot tell right from wrong here: {self.expectation.flaw}")

    def compare_all(self, outputs_folder: Path) -> None:
        """Raise `Rejected` unless the outputs that a child has written match on every variant."""
        for variant in self.variants:
            self.compare(outputs_folder, variant)

    def compare(self, outputs_folder: Path, variant: str, written_as: str | None = None) -> None:
        """Raise `Rejected` unless a variant's outputs match. They have its name, unless `written_as` gives another."""
        specs = self.task.at(self.sizes).outputs
        try:
            outputs = read_arrays(outputs_folder, written_as or variant, specs)
        except ValueError as error:
            raise Rejected("crashed", f"left no usable output: {error}") from None
        for index, (actual, expected) in enumerate(zip(outputs, self._read(variant), strict=True)):
            tolerance = self.expectation.variants[variant][index].tolerance
            if difference := find_difference(actual, expected, tolerance):
                reason = f"output {index} ({specs[index]}) on {variant} inputs: {difference.text}{self._hints(variant)}"
                rejected = Rejected("wrong", reason, output=index, inputs=variant)
                rejected.diagnosis.update(difference.facts)
                raise rejected

    def compare_sample(self, outputs_folder: Path, variant: str) -> int:
        """Compare only the elements that a sample of workgroups has written, and return how many those are."""
        specs = self.task.at(self.sizes).outputs
        count = 0
        for index, (spec, expected) in enumerate(zip(specs, self._read(variant), strict=True)):
            marks_spec = ArraySpec(shape=(spec.nbytes,), dtype="bool")
            is_byte_written = read_array(outputs_folder, written_marks(variant), index, marks_spec)
            written = np.flatnonzero(is_byte_written[:: spec.numpy_dtype.itemsize])
            sample = read_array(outputs_folder, variant, index, spec).reshape(-1)[written]
            tolerance = self.expectation.variants[variant][index].tolerance
            if difference := find_difference(sample, expected.reshape(-1)[written], tolerance):
                reason = f"output {index} ({spec}), in a sample of workgroups at the full shape: {difference.text}"
                raise Rejected("wrong", reason, output=index)
            count += len(written)
        return count

    def _read(self, variant: str) -> list[np.ndarray]:
        return read_arrays(self.folder, variant, [output.spec for output in self.expectation.variants[variant]])

    def _hints(self, variant: str) -> str:
        """Remarks on how these inputs differ from those that the kernel's author has in mind."""
        hints = " (at a reduced shape, so every size must come from the inputs)" if self.sizes else ""
        if variant != "drawn" and (ones := self.expectation.inputs_of_ones):
            hints += f" (input {ones[0]} was all ones, and was made to vary; if it is a mask, draw it as bool)"
        return hints


@dataclass
class Coverage:
    """The reference's outputs that a kernel was found to match, with an entry for each check, and notes on them."""

    matched: list[ReferenceOutputs] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def includes_full_shape(self) -> bool:
        return any(not reference.sizes for reference in self.matched)

    @property
    def variants(self) -> list[str]:
        """Every variant that was checked at some shape, once each."""
        return list(dict.fromkeys(variant for reference in self.matched for variant in reference.variants))

    @property
    def flaws(self) -> list[str]:
        """What was amiss with the inputs as drawn, at the shapes where only varied ones could be checked."""
        flaws = (reference.expectation.flaw for reference in self.matched)
        return list(dict.fromkeys(flaw for flaw in flaws if flaw))
