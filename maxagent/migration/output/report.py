"""Each module's status, from the results of the cases that it took part in."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.rewrite import Gap, ModuleClass
from maxagent.migration.verify.comparison import Parity, ParityStatus
from maxagent.migration.verify.precision import Precision, worst_of
from maxagent.migration.verify.training import TrainingStatus
from maxagent.migration.verify.verification import CaseResult
from maxagent.runs import Usage
from maxagent.runs.results import StoredMigration

_WORST_FIRST = ("mismatch", "unsupported", "verified", "unverified")
_NEVER_CALLED = Parity("unverified", "it was built, but never called")
_CHANGES_INPUTS = "it changes an argument in place, which its caller sees in PyTorch and not in JAX"


@dataclass(frozen=True)
class ModuleStatus:
    """`error` is the largest difference from PyTorch, as a share of the output's scale, in the examples it was in.

    `precision` is given for a class that matches in float32, and was the top module of an example or tried alone.
    """

    file: str
    name: str
    status: ParityStatus
    reason: str
    error: float | None = None
    jittable: bool | None = None
    precision: Precision | None = None


@dataclass(frozen=True)
class Repair:
    """A function that a language model wrote, such as `Block.__call__`."""

    file: str
    function: str
    model: str


@dataclass(frozen=True)
class MigrationResult:
    """`problems` are files that could not be migrated, and `unrun_lines` the statements that no example reached."""

    out: Path
    support: str
    modules: list[ModuleStatus]
    untranslated: list[Gap] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    unrun_lines: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    training: TrainingStatus | None = None

    @property
    def succeeded(self) -> bool:
        checked = [*self.modules, *filter(None, [self.training])]
        return not self.problems and all(one.status in ("verified", "unverified") for one in checked)  # type: ignore[attr-defined]

    def to_json(self) -> StoredMigration:
        untranslated = [{"file": gap.file, "line": gap.line, "reason": gap.reason} for gap in self.untranslated]
        return cast(StoredMigration, {**dataclasses.asdict(self), "out": str(self.out), "untranslated": untranslated})


def with_repairs(result: MigrationResult, repairs: Sequence[Repair]) -> MigrationResult:
    modules = []
    for module in result.modules:
        own = (one for one in repairs if one.file == module.file and one.function.startswith(f"{module.name}."))
        remarks = [f"{one.function.partition('.')[2]} is model-written ({one.model})" for one in own]
        modules.append(dataclasses.replace(module, reason="; ".join([module.reason, *remarks])))
    return dataclasses.replace(result, modules=modules, repairs=list(repairs))


def module_statuses(
    classes: Sequence[ModuleClass],
    case_results: Sequence[CaseResult],
    gaps: Sequence[Gap],
    observations: Mapping[str, FileObservations],
    why_unverified: str,
) -> list[ModuleStatus]:
    parities: dict[tuple[str, str], list[Parity]] = defaultdict(list)
    skipped = {path: reason for one in case_results for path, reason in one.skipped.items()}
    callable_classes = {(cls.file, cls.name) for cls in classes if "forward" in cls.first_lines}
    lost = [result.case for result in case_results if result.case.is_lost]
    why_unverified += "".join(f", or it is in {case.where_lost}" for case in lost if not case.classes)
    for one in case_results:
        for path, lineage in one.case.classes.items():
            is_idle = path and path not in one.case.call_sites and not callable_classes.isdisjoint(lineage)
            for key in lineage:
                if one.case.is_lost:
                    parities[key].insert(0, one.parity)
                elif is_idle:
                    parities[key].append(_NEVER_CALLED)
                elif not path and key == lineage[0]:
                    notes = [*one.parity.notes, _CHANGES_INPUTS] if one.case.changes_inputs else one.parity.notes
                    parities[key].append(dataclasses.replace(one.parity, notes=notes))
                elif not path or one.parity.status == "verified":
                    parities[key].append(dataclasses.replace(one.parity, precision=None))
                else:
                    parities[key].append(
                        Parity("unverified", f"it ran only inside {one.case.name}, which did not verify")
                    )

    inherit_their_call = {
        lineage[0]
        for result in case_results
        for path, lineage in result.case.classes.items()
        if not path or path in result.case.call_sites
    } - callable_classes
    statuses = []
    for cls in classes:
        own_gaps = [gap for gap in gaps if (gap.file, gap.cls) == (cls.file, cls.name)]
        found = parities[cls.file, cls.name]
        inherits_call = (cls.file, cls.name) in inherit_their_call
        if found and not inherits_call and not _was_exercised(cls, observations.get(cls.file, FileObservations())):
            found = [one for one in found if one.status != "verified"] or [_NEVER_CALLED]
        parity = min(found, key=_severity, default=Parity("unverified", why_unverified))
        if parity.status == "verified":
            losses = [
                case.where_lost for case in lost if any((cls.file, cls.name) in keys for keys in case.classes.values())
            ]
            verified = [parity for parity in found if parity.status == "verified"]
            statuses.append(_verified(cls, verified, own_gaps, skipped, losses))
        elif parity.status == "unverified" and (gap := _blocking(own_gaps)):
            statuses.append(ModuleStatus(cls.file, cls.name, "unsupported", f"line {gap.line}: {gap.reason}"))
        else:
            statuses.append(
                ModuleStatus(
                    cls.file,
                    cls.name,
                    parity.status,
                    parity.reason,
                    parity.error,
                    parity.jittable,
                    parity.precision,
                )
            )
    return statuses


def _severity(parity: Parity) -> tuple[bool, int]:
    """The worst comes first. A failure in float32 is worse than one that only bfloat16 shows."""
    fails_as_given = parity.status in ("mismatch", "unsupported") and not parity.matches_as_given
    return not fails_as_given, _WORST_FIRST.index(parity.status)


def _was_exercised(cls: ModuleClass, seen: FileObservations) -> bool:
    """Its `forward` ran, or lacking one, some other method. A class with only a constructor is done once built."""
    lines = [cls.first_lines["forward"]] if "forward" in cls.first_lines else cls.first_lines.values()
    return not lines or any(line not in seen.unrun_lines for line in lines)


def _blocking(gaps: Sequence[Gap]) -> Gap | None:
    return next((gap for gap in gaps if gap.function in (None, "__init__", "forward")), None)


def _verified(
    cls: ModuleClass,
    parities: list[Parity],
    gaps: Sequence[Gap],
    skipped: Mapping[str, RaisedError],
    losses: Sequence[str],
) -> ModuleStatus:
    error = max(parity.error or 0.0 for parity in parities)
    remarks = [f"matches PyTorch to {error:.0e}" if error else "matches PyTorch exactly"]
    remarks += dict.fromkeys(note for parity in parities for note in parity.notes)
    precision = worst_of([parity.precision for parity in parities if parity.precision])
    remarks += [f"it was not compared in {loss}" for loss in losses]
    if functions := dict.fromkeys(gap.function or "its body" for gap in gaps):
        remarks.append(f"untranslated code is marked in {', '.join(functions)}")
    if cls.file in skipped:
        remarks.append(f"part of its file's top level was passed over: {skipped[cls.file]}")
    jittable = all(parity.jittable for parity in parities)
    return ModuleStatus(cls.file, cls.name, "verified", "; ".join(remarks), error, jittable, precision)
