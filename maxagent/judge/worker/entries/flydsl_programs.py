"""The entry points of FlyDSL's children. Only `export` imports the candidate, and nothing that it says is believed."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.judge.cost_model.amd import timing
from maxagent.judge.protocol.arrays import read_arrays, write_arrays
from maxagent.judge.protocol.flydsl_program import Fill, FlydslProgram
from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.named_sizes import resized
from maxagent.judge.protocol.result import Rejected, reports_rejection
from maxagent.judge.protocol.task import Platform, Signature, Task
from maxagent.judge.targets.base import Assessment
from maxagent.judge.worker.flydsl import compiled, footprint, internals, recording
from maxagent.judge.worker.flydsl.errors import stage
from maxagent.judge.worker.flydsl.interpreter.findings import Finding, Findings
from maxagent.judge.worker.flydsl.interpreter.machine import Execution, RunOptions
from maxagent.judge.worker.flydsl.profile import summarise_survey
from maxagent.kernels.hardware import AmdChip
from maxagent.sandbox.child import load_module

# Large, of either sign, and finite in every float format; zero; and noise, in which two places differ.
_OTHER_GARBAGE = 0x7B, 0xFB, 0, None
_SAMPLED_LANES = 2048
_MOST_SCRATCH_BYTES = 8 * 2**30


def _setting(task: dict[str, Any], platform: dict[str, Any]) -> tuple[Task, AmdChip]:
    chip = Platform(**platform).chip
    assert isinstance(chip, AmdChip)
    return Task(**task), chip


@reports_rejection
def export(source: str, sizes: dict[str, int], task: dict[str, Any], platform: dict[str, Any]) -> dict[str, Any]:
    """Write the program at these sizes as `0.json`."""
    known, chip = _setting(task, platform)
    internals.choose_architecture(chip.architecture)
    with stage("import", "invalid", chip):
        module = load_module("kernel", source)
    if not callable(function := getattr(module, "workload", None)):
        raise Rejected("invalid", "the file must define a function `workload(*inputs)`")
    signature = known.at(sizes)
    with (
        stage("trace", "invalid", chip),
        resized(module, sizes, known.full_sizes),
    ):
        arguments: list[Any] = list(map(recording.blank, signature.inputs))
        for place, value in sorted(signature.static_inputs.items()):
            arguments.insert(place, value)
        program, outputs = recording.record(function, arguments, chip)
    signature.require_outputs(outputs)
    Path("0.json").write_text(program.model_dump_json())
    return {}


def load(file: str, signature: Signature, chip: AmdChip) -> compiled.LoweredProgram:
    with stage("loading the traced program", "unverified", chip):
        program = FlydslProgram.model_validate_json(Path(file).read_bytes())
        count = len(signature.inputs)
        outputs = zip(program.outputs, signature.outputs, strict=True)
        if program.buffers[:count] != [spec.nbytes for spec in signature.inputs] or any(
            address.offset + spec.nbytes > program.buffers[address.buffer] for address, spec in outputs
        ):
            raise ValueError("its tensors are not the workload's")
    if any(isinstance(step, Fill) and step.buffer < count for step in program.steps):
        raise Rejected("wrong", "it overwrites an input")
    if sum(program.buffers) > signature.nbytes + _MOST_SCRATCH_BYTES:
        raise Rejected("invalid", f"it allocates more than {_MOST_SCRATCH_BYTES // 2**30} GiB of scratch tensors")
    if not program.calls:
        raise Rejected(
            "invalid", "workload() launches no FlyDSL kernel; on this target it must call a @flyc.jit function"
        )
    with stage("compile", "invalid", chip):
        return compiled.LoweredProgram(program, chip)


def _reject_errors(findings: Findings) -> None:
    if errors := findings.of("error"):
        raise Rejected("wrong", str(errors[0]), rule=errors[0].kind, line=errors[0].line or None)


@reports_rejection
def assess(program: str, task: dict[str, Any], platform: dict[str, Any]) -> dict[str, Any]:
    """Compile the full shape's program, survey a sample of its workgroups, and estimate its time."""
    known, chip = _setting(task, platform)
    lowered = load(program, known.full, chip)
    with stage("compile", "invalid", chip):
        assembled = lowered.assemble()
    with stage("survey", "unverified", chip):
        pairs = zip(known.known_inputs(), known.full.inputs, strict=True)
        survey = lowered.run([compiled.stand_in(spec) if one is None else one for one, spec in pairs], compiled.SURVEY)
        launches = compiled.launches(assembled, survey, chip)
        if not launches:
            raise Rejected("invalid", "its @flyc.jit function launches no kernel")
        _reject_errors(survey.trusted)
        profile = summarise_survey(lowered.program, lowered.modules, survey, known.full)
    estimates = [timing.Launch(one.kernel, one.tally, chip).estimate() for one in launches]
    filled = [lowered.program.buffers[step.buffer] for step in lowered.program.steps if isinstance(step, Fill)]
    assessment = Assessment(
        flops=profile.flops,
        kernel_shares={"compute": 1, "memory": 1},
        seconds=sum(one.seconds for one in estimates) + sum(timing.fill_seconds(size, chip) for size in filled),
        blind_spots=["a loop without memory accesses has no count of its own"]
        * any(one.has_uncounted_loop for one in estimates),
        diagnosis=_diagnosis(*max(zip(launches, estimates, strict=True), key=lambda pair: pair[1].seconds)),
    )
    return {"assessment": assessment.model_dump(mode="json"), "profile": profile.model_dump(mode="json")}


def _diagnosis(launch: compiled.CompiledLaunch, estimate: timing.Estimate) -> dict[str, Any]:
    kernel, tally, limit = launch.kernel, launch.tally, Counter(estimate.limits).most_common(1)[0][0]
    return {
        "kernel": tally.kernel,
        "bound": {"MFMA": "compute", "VALU": "compute", "latency": "latency"}.get(limit, "memory"),
        "limit": limit,
        "limit_shares": {name: round(one / estimate.seconds, 3) for name, one in estimate.limits.items()},
        "workgroups": tally.workgroups,
        "vgprs": kernel.vgprs,
        "agprs": kernel.agprs,
        "sgprs": kernel.sgprs,
        "lds_bytes": launch.lds_bytes,
        "spilled_registers": kernel.spills,
        "waves_per_simd": estimate.waves_per_simd,
        "mfma_instructions": kernel.code.count("mfma"),
        "mfmas_per_wave": round(tally.counts["mfma"] / tally.sampled / tally.waves),
    }


@reports_rejection
def interpret(
    program: str,
    sizes: dict[str, int],
    variants: list[str],
    given: str,
    task: dict[str, Any],
    platform: dict[str, Any],
    full: dict[str, Any],
    seed: int | None,
    seconds: float,
) -> dict[str, Any]:
    """Write each variant's outputs, unless the program is not the same kernel as the `full` profile's.

    With a `seed`, only a sample of the workgroups runs, and `written-*` says which bytes they wrote.
    The places of all the stores are then checked too, if that takes no more than `seconds`.
    """
    known, chip = _setting(task, platform)
    signature = known.at(sizes)
    lowered, inputs = (
        load(program, signature, chip),
        [read_arrays(Path(given), one, signature.inputs) for one in variants],
    )

    with stage("interpretation", "unverified", chip):
        profile = summarise_survey(lowered.program, lowered.modules, lowered.run(inputs[0], compiled.SURVEY), signature)
        if sizes and not profile.speaks_for(SurveySummary(**full)):
            return {"profile": None}
        findings, mode = Findings(), RunOptions() if seed is None else RunOptions(sample=_SAMPLED_LANES, seed=seed)
        for variant, arrays in zip(variants, inputs, strict=True):
            outcome = lowered.run(arrays, mode)
            _reject_errors(outcome.findings)
            findings.update(outcome.findings)
            results, suspects = _outputs(lowered, outcome, signature), _reads_of_garbage(outcome.findings)
            write_arrays(Path(), variant, [contents for contents, _ in results])
            if seed is None:
                _require_all_written(results, signature, variant)
            else:
                write_arrays(Path(), f"written-{variant}", [written for _, written in results])
            for garbage in _OTHER_GARBAGE if suspects else ():
                again = lowered.run(arrays, dataclasses.replace(mode, garbage=garbage))
                pairs = zip(results, _outputs(lowered, again, signature), strict=True)
                if again.findings.of("error") or not all(np.array_equal(old[0], new[0]) for old, new in pairs):
                    reason = f"{suspects[0]}, and its result depends on what is there"
                    raise Rejected("wrong", reason, rule=suspects[0].kind, line=suspects[0].line or None)
        notes = [f"Warning: {finding}." for finding in findings.values()]
        if seed is not None and _check_every_store(lowered, inputs[0], variants[0], signature, seconds):
            notes.append("At the full shape, its stores cover the outputs and stay in range.")
    return {"profile": profile.model_dump(mode="json"), "notes": notes}


def _outputs(
    lowered: compiled.LoweredProgram, outcome: Execution, signature: Signature
) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = zip(lowered.program.outputs, signature.outputs, strict=True)
    return [outcome.read(address, spec.nbytes) for address, spec in pairs]


def _reads_of_garbage(findings: Findings) -> list[Finding]:
    return [finding for finding in findings.values() if finding.kind in ("uninitialised", "out-of-range")]


def _check_every_store(
    lowered: compiled.LoweredProgram, inputs: list[np.ndarray], variant: str, signature: Signature, seconds: float
) -> bool:
    """Where all of the workgroups store, which a sample cannot show. Returns whether that could be checked."""
    (module,) = lowered.modules
    if not (cut := footprint.stores_only(module)):
        return False
    survey = lowered.run(inputs, compiled.SURVEY, [cut])
    (launch,) = survey.launches
    reads_back = any(launch.moved["read", buffer] for buffer in range(len(inputs), len(lowered.program.buffers)))
    if reads_back or summarise_survey(lowered.program, [cut], survey, signature).seconds > seconds:
        return False
    outcome = lowered.run(inputs, RunOptions(), [cut])
    _reject_errors(outcome.findings)
    _require_all_written(_outputs(lowered, outcome, signature), signature, variant)
    return True


def _require_all_written(results: list[tuple[np.ndarray, np.ndarray]], signature: Signature, variant: str) -> None:
    for number, ((_, written), spec) in enumerate(zip(results, signature.outputs, strict=True)):
        if not written.all():
            first = [int(one) for one in np.unravel_index(written.argmin() // spec.numpy_dtype.itemsize, spec.shape)]
            reason = f"it never writes {1 - written.mean():.1%} of output {number} ({spec}), from {first} on"
            raise Rejected("wrong", f"on {variant} inputs, {reason}", inputs=variant, output=number, index=str(first))
