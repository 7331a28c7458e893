"""Each module's and each function's status, from the cases that it took part in."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from maxagent.migration.output.result import ModuleStatus
from maxagent.migration.protocol.cases import ClassKey
from maxagent.migration.protocol.found_examples import Obstacles
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.rewrite import Gap, ModuleClass
from maxagent.migration.verify.comparison import Parity
from maxagent.migration.verify.precision import worst_of
from maxagent.migration.verify.verification import CaseResult

_WORST_FIRST = ("mismatch", "unsupported", "verified", "unverified")
_NEVER_CALLED = Parity("unverified", "it was built, but never called")
_CHANGES_INPUTS = "it changes an argument in place, which its caller sees in PyTorch and not in JAX"


def module_statuses(
    classes: Sequence[ModuleClass],
    case_results: Sequence[CaseResult],
    gaps: Sequence[Gap],
    observations: Mapping[str, FileObservations],
    why_unverified: str,
    obstacles: Obstacles,
) -> list[ModuleStatus]:
    """Give each class the worst parity that any case shows for it.

    One that is in no case gets `why_unverified`, with its obstacle if one is known.
    """
    with_own_forward = {(cls.file, cls.name) for cls in classes if "forward" in cls.first_lines}
    parities_by_class = _parities_by_class(case_results, with_own_forward)
    called_with_inherited_forward = _called_classes(case_results) - with_own_forward
    for result in case_results:
        if result.case.is_lost and not result.case.name:  # It is not known what this example would have built.
            why_unverified += f", or it is in {result.case.where_lost}"

    statuses = []
    for cls in classes:
        parities = parities_by_class[cls.file, cls.name]
        has_run = (cls.file, cls.name) in called_with_inherited_forward or _has_run_own_code(cls, observations)
        if parities and not has_run:
            parities = [parity for parity in parities if parity.status != "verified"] or [_NEVER_CALLED]
        own_gaps = [gap for gap in gaps if (gap.file, gap.cls) == (cls.file, cls.name)]
        obstacle = obstacles.get((cls.file, cls.name)) or obstacles.get((cls.file, None))
        not_run = Parity("unverified", f"{obstacle}, so {why_unverified}" if obstacle else why_unverified)
        statuses.append(_status_of(cls, parities or [not_run], own_gaps, case_results))
    return statuses


def function_statuses(case_results: Sequence[CaseResult]) -> list[ModuleStatus]:
    """Give each function that an example yields the worst parity that any of its cases shows."""
    parities: defaultdict[tuple[str, str], list[Parity]] = defaultdict(list)
    for result in sorted(case_results, key=lambda result: result.case.example):
        if result.case.function:
            parities[result.case.function.file, result.case.name].append(result.parity)
    statuses = []
    for (file, name), found in parities.items():
        worst, verified = min(found, key=_severity), [parity for parity in found if parity.status == "verified"]
        if worst.status != "verified":
            statuses.append(ModuleStatus(file, name, worst.status, worst.reason))
            continue
        error, remarks = _error_and_remarks(verified)
        remarks += dict.fromkeys(f"in another example, {parity.reason}" for parity in found if parity not in verified)
        jittable = False if any(parity.jittable is False for parity in verified) else None
        statuses.append(ModuleStatus(file, name, "verified", "; ".join(remarks), error, jittable))
    return sorted(statuses, key=lambda status: status.file)


def _error_and_remarks(parities: list[Parity]) -> tuple[float, list[str]]:
    error = max(parity.error or 0.0 for parity in parities)
    match = f"matches PyTorch to {error:.0e}" if error else "matches PyTorch exactly"
    return error, [match, *dict.fromkeys(note for parity in parities for note in parity.notes)]


def _parities_by_class(
    case_results: Sequence[CaseResult], with_own_forward: set[ClassKey]
) -> defaultdict[ClassKey, list[Parity]]:
    """What each case shows for the class of each of its parts, and for that class's bases."""
    parities: defaultdict[ClassKey, list[Parity]] = defaultdict(list)
    for result in case_results:
        for path, lineage in result.case.classes.items():
            was_called = not path or path in result.case.call_sites
            is_idle = not was_called and not with_own_forward.isdisjoint(lineage)
            for cls in lineage:
                if result.case.is_lost:  # Of the reasons for being unverified, this one says the most.
                    parities[cls].insert(0, result.parity)
                elif is_idle:
                    parities[cls].append(_NEVER_CALLED)
                elif result.case.function and (was_called or result.parity.status != "verified"):
                    parities[cls].append(Parity("unverified", f"it ran only inside {result.case.name}"))
                else:
                    parities[cls].append(_parity_of_part(result, path, is_base_class=cls != lineage[0]))
    return parities


def _parity_of_part(result: CaseResult, path: str, is_base_class: bool) -> Parity:
    """What a case shows for the submodule at `path`. The empty path is the case's top module."""
    parity, is_top = result.parity, not path
    if is_top and not is_base_class:
        notes = [*parity.notes, _CHANGES_INPUTS] if result.case.changes_inputs else parity.notes
        return dataclasses.replace(parity, notes=notes)
    if is_top or parity.status == "verified":
        return dataclasses.replace(parity, precision=None)  # Precision is measured only at the top module's output.
    return Parity("unverified", f"it ran only inside {result.case.name}, which did not verify")


def _called_classes(case_results: Sequence[CaseResult]) -> set[ClassKey]:
    return {
        lineage[0]
        for result in case_results
        for path, lineage in result.case.classes.items()
        if not path or path in result.case.call_sites
    }


def _has_run_own_code(cls: ModuleClass, observations: Mapping[str, FileObservations]) -> bool:
    """Whether its `forward` ran, or lacking one, another method. A class with only a constructor is done once built."""
    unrun_lines = observations.get(cls.file, FileObservations()).unrun_lines
    lines = [cls.first_lines["forward"]] if "forward" in cls.first_lines else cls.first_lines.values()
    return not lines or any(line not in unrun_lines for line in lines)


def _status_of(
    cls: ModuleClass, parities: list[Parity], gaps: Sequence[Gap], case_results: Sequence[CaseResult]
) -> ModuleStatus:
    worst = min(parities, key=_severity)
    if worst.status == "verified":
        return _verified_status(cls, [parity for parity in parities if parity.status == "verified"], gaps, case_results)
    blocking_gap = next((gap for gap in gaps if gap.function in (None, "__init__", "forward")), None)
    if worst.status == "unverified" and blocking_gap:
        return ModuleStatus(cls.file, cls.name, "unsupported", f"line {blocking_gap.line}: {blocking_gap.reason}")
    return ModuleStatus(cls.file, cls.name, worst.status, worst.reason, worst.error, worst.jittable, worst.precision)


def _severity(parity: Parity) -> tuple[bool, int]:
    """A key that sorts the worst first. A failure in float32 is worse than one that only bfloat16 shows."""
    fails_as_given = parity.status in ("mismatch", "unsupported") and not parity.matches_as_given
    return not fails_as_given, _WORST_FIRST.index(parity.status)


def _verified_status(
    cls: ModuleClass, parities: list[Parity], gaps: Sequence[Gap], case_results: Sequence[CaseResult]
) -> ModuleStatus:
    """The status of a class that verified, with all that limits that finding."""
    error, remarks = _error_and_remarks(parities)
    for case in (result.case for result in case_results if result.case.is_lost):
        if any((cls.file, cls.name) in lineage for lineage in case.classes.values()):
            remarks.append(f"it was not compared in {case.where_lost}")
    if functions := dict.fromkeys(gap.function or "its body" for gap in gaps):
        remarks.append(f"untranslated code is marked in {', '.join(functions)}")
    if import_errors := [result.skipped[cls.file] for result in case_results if cls.file in result.skipped]:
        remarks.append(f"part of its file's top level was passed over: {import_errors[-1]}")

    jittable = all(parity.jittable is not False for parity in parities)
    precision = worst_of([parity.precision for parity in parities if parity.precision])
    return ModuleStatus(cls.file, cls.name, "verified", "; ".join(remarks), error, jittable, precision)
