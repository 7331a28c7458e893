"""The child that runs a recorded FlyDSL program in our interpreter."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxagent.judge.protocol.arrays import read_arrays, write_arrays
from maxagent.judge.protocol.files import written_marks
from maxagent.judge.protocol.replies import FlydslInterpretation
from maxagent.judge.protocol.requests import FlydslInterpretRequest, WorkgroupSample
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Signature
from maxagent.judge.worker.entries.flydsl_loading import amd_chip_of, load, reject_errors
from maxagent.judge.worker.flydsl import compiled, footprint
from maxagent.judge.worker.flydsl.errors import stage
from maxagent.judge.worker.flydsl.interpreter.findings import Findings
from maxagent.judge.worker.flydsl.interpreter.machine import Execution, RunOptions
from maxagent.judge.worker.flydsl.survey import summarise_survey

# Bytes that are large, of either sign, and finite in every float format; zero; and noise, in which two places differ.
_OTHER_GARBAGE = 0x7B, 0xFB, 0, None
_SAMPLED_LANES = 2048

Arrays = list[np.ndarray]


class _Output(NamedTuple):
    """The bytes of one output after a run, and which of them the kernel wrote."""

    contents: np.ndarray
    is_written: np.ndarray


def interpret(request: FlydslInterpretRequest) -> FlydslInterpretation | None:
    """Write each variant's outputs. Return None instead if the program is another kernel than the full shape's."""
    chip, sample = amd_chip_of(request.platform), request.sample
    signature = request.task.at(request.sizes)
    lowered = load(request.program, signature, chip)
    inputs = {variant: read_arrays(request.inputs_folder, variant, signature.inputs) for variant in request.variants}
    first_variant = request.variants[0]

    with stage("interpretation", "unverified", chip):
        survey = lowered.run(inputs[first_variant], compiled.SURVEY)
        summary = summarise_survey(lowered.program, lowered.modules, survey, signature)
        if request.sizes and not summary.speaks_for(request.full):
            return None
        interpreter = _Interpreter(lowered, signature)
        warnings = Findings()
        for variant, arrays in inputs.items():
            warnings.update(interpreter.write_outputs(variant, arrays, sample))
        notes = [f"Warning: {finding}." for finding in warnings.values()]
        if sample and interpreter.check_every_store(first_variant, inputs[first_variant], sample.seconds_for_stores):
            notes.append("At the full shape, its stores cover the outputs and stay in range.")
    return FlydslInterpretation(survey=summary, notes=notes)


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    """The runs of one program. Each method raises `Rejected` for a fault that it finds."""

    lowered: compiled.LoweredProgram
    signature: Signature

    def write_outputs(self, variant: str, inputs: Arrays, sample: WorkgroupSample | None) -> Findings:
        """Run the program, or a sample of its workgroups, and return the interpreter's warnings."""
        options = RunOptions(sample=_SAMPLED_LANES, seed=sample.seed) if sample else RunOptions()
        execution = self.lowered.run(inputs, options)
        reject_errors(execution.findings)
        outputs = self._outputs(execution)
        write_arrays(Path(), variant, [output.contents for output in outputs])
        if sample:
            write_arrays(Path(), written_marks(variant), [output.is_written for output in outputs])
        else:
            self._require_all_written(outputs, variant)
        self._require_garbage_unused(execution, inputs, options)
        return execution.findings

    def check_every_store(self, variant: str, inputs: Arrays, seconds: float) -> bool:
        """Check where all the workgroups store, which a sample cannot show. Return whether that could be done."""
        program = self.lowered.program
        (module,) = self.lowered.modules
        if not (stores := footprint.stores_only(module)):
            return False
        survey = self.lowered.run(inputs, compiled.SURVEY, [stores])
        (tally,) = survey.tallies
        own_buffers = range(len(inputs), len(program.buffers))
        if any(tally.moved["read", buffer] for buffer in own_buffers):
            return False  # Where it stores depends on what it has stored, and those values are left out.
        if summarise_survey(program, [stores], survey, self.signature).seconds > seconds:
            return False
        execution = self.lowered.run(inputs, RunOptions(), [stores])
        reject_errors(execution.findings)
        self._require_all_written(self._outputs(execution), variant)
        return True

    def _require_garbage_unused(self, execution: Execution, inputs: Arrays, options: RunOptions) -> None:
        """A kernel may read what nothing has written, so long as other garbage there gives the same outputs."""
        findings = execution.findings.values()
        read = next((finding for finding in findings if finding.kind in ("uninitialised", "out-of-range")), None)
        if read is None:
            return
        outputs = self._outputs(execution)
        for garbage in _OTHER_GARBAGE:
            again = self.lowered.run(inputs, dataclasses.replace(options, garbage=garbage))
            pairs = zip(outputs, self._outputs(again), strict=True)
            is_same = all(np.array_equal(before.contents, after.contents) for before, after in pairs)
            if again.findings.of("error") or not is_same:
                reason = f"{read}, and its result depends on what is there"
                raise Rejected("wrong", reason, rule=read.kind, line=read.line or None)

    def _require_all_written(self, outputs: list[_Output], variant: str) -> None:
        for number, (output, spec) in enumerate(zip(outputs, self.signature.outputs, strict=True)):
            if output.is_written.all():
                continue
            first_element = output.is_written.argmin() // spec.numpy_dtype.itemsize
            index = [int(position) for position in np.unravel_index(first_element, spec.shape)]
            share = 1 - output.is_written.mean()
            reason = f"on {variant} inputs, it never writes {share:.1%} of output {number} ({spec}), from {index} on"
            raise Rejected("wrong", reason, inputs=variant, output=number, index=str(index))

    def _outputs(self, execution: Execution) -> list[_Output]:
        places = zip(self.lowered.program.outputs, self.signature.outputs, strict=True)
        return [_Output(*execution.read(address, spec.nbytes)) for address, spec in places]
