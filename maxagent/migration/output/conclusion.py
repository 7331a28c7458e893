"""Drawing a migration's result from all that it found: statuses, untranslated code, lines never run, and notes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from maxagent import sandbox
from maxagent.atomic_files import STATE_FOLDER
from maxagent.migration.examples.recording import Recording
from maxagent.migration.libraries.notes import notes_on_libraries
from maxagent.migration.output.result import MigrationResult, ModuleStatus, Repair
from maxagent.migration.output.statuses import function_statuses, module_statuses
from maxagent.migration.project.layout import REPORT_FILE
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.cuts import cut_lines
from maxagent.migration.protocol.found_examples import Obstacles
from maxagent.migration.protocol.slow_lines import SlowLine
from maxagent.migration.rewrite import Gap, ModuleClass
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.syntax import name_in_pytorch
from maxagent.migration.translation import TranslatedProject
from maxagent.migration.verify.unrun_lines import unrun_lines
from maxagent.migration.verify.verification import CaseResult

_DATA_LOADING = frozenset({"DataLoader", "torch_data", "torchvision", "save_image"})  # In the support library.
_MARK_LENGTH = 60  # So much of a gap's reason is looked for in its `TODO(migration)` comment.


def conclude(
    out: Path,
    tree: SourceTree,
    recording: Recording,
    translation: TranslatedProject,
    checked_folder: Path,
    case_results: Sequence[CaseResult],
    *,
    repairs: Sequence[Repair],
    why_unverified: str,
    obstacles: Obstacles,
) -> MigrationResult:
    """Sum up a migration. `checked_folder` holds the files that were verified, which may not be in `out` yet."""
    unrun = _unrun_lines(tree, recording)
    gaps = _remaining_gaps(tree, translation, checked_folder, repairs, unrun)
    classes = _reported_classes(tree, translation, recording)
    failed_imports: Obstacles = {
        (path, None): f"importing its file raises {error}" for path, error in recording.skipped.items()
    }
    obstacles = failed_imports | obstacles
    statuses = module_statuses(classes, case_results, gaps, recording.observations, why_unverified, obstacles)
    return MigrationResult(
        out=out,
        support=SUPPORT_MODULE,
        modules=[_with_credits(status, repairs) for status in statuses],
        untranslated=gaps,
        problems={**tree.unreadable, **translation.rewritten.failures},
        left_alone=tree.left_alone,
        unrun_lines=unrun,
        notes=[*_notes_on_missing_packages(statuses), *_notes(tree, translation, recording)],
        repairs=list(repairs),
        functions=function_statuses(case_results),
        slow_lines=_slow_lines(case_results),
    )


def _slow_lines(case_results: Sequence[CaseResult]) -> list[SlowLine]:
    """One entry for each line and kind, however many examples show it."""
    lines = {(slow.file, slow.line, slow.kind): slow for result in case_results for slow in result.parity.slow_lines}
    return sorted(lines.values())


def _reported_classes(tree: SourceTree, translation: TranslatedProject, recording: Recording) -> list[ModuleClass]:
    """The project's modules, and those of a library that an example built. A library's tables name many more."""
    built = {cls for case in recording.cases for lineage in case.classes.values() for cls in lineage}
    return [
        cls
        for cls in translation.rewritten.classes
        if cls.file in tree.sources or (cls.file in tree.included.sources and (cls.file, cls.name) in built)
    ]


def _unrun_lines(tree: SourceTree, recording: Recording) -> dict[str, list[int]]:
    """By file, the lines that no example ran. Those that were cut from an excerpt do not count."""
    unrun = dict(unrun_lines(tree.sources, recording.observations))
    for path, observed in recording.observations.items():
        if path in tree.included.sources:
            unrun[path] = sorted(set(observed.unrun_lines) - cut_lines(tree.included.sources[path]))
    return {path: lines for path, lines in sorted(unrun.items()) if lines}


def _remaining_gaps(
    tree: SourceTree,
    translation: TranslatedProject,
    checked_folder: Path,
    repairs: Sequence[Repair],
    unrun: Mapping[str, list[int]],
) -> list[Gap]:
    """What the rules left untranslated and the user has not filled since. A repair fills only the gaps that ran."""
    repaired_functions = {(repair.file, name_in_pytorch(repair.function)) for repair in repairs}
    still_open, filled_unchecked = [], []
    for gap in translation.rewritten.gaps:
        function = ".".join(filter(None, (gap.cls, gap.function)))
        if (gap.file, function) in repaired_functions:
            if gap.line in unrun.get(gap.file, ()):
                reason = f"{gap.reason}; a model rewrote the function, but no example runs this line"
                filled_unchecked.append(replace(gap, reason=reason))
        elif (gap.file in tree.sources or gap.file in tree.included.sources) and _is_marked(gap, checked_folder):
            still_open.append(gap)
    return still_open + filled_unchecked


def _is_marked(gap: Gap, folder: Path) -> bool:
    """Whether the gap's comment is still in its file."""
    file = folder / gap.file
    return file.is_file() and gap.reason.encode("ascii", "ignore")[:_MARK_LENGTH] in file.read_bytes()


def _with_credits(module: ModuleStatus, repairs: Sequence[Repair]) -> ModuleStatus:
    """Say in a module's status which of its methods a model wrote."""
    remarks = [module.reason]
    for repair in repairs:
        owner, _, method = repair.function.partition(".")
        if method and (repair.file, owner) == (module.file, module.name):
            remarks.append(f"{method} is model-written ({repair.model})")
    return replace(module, reason="; ".join(remarks))


def _notes_on_missing_packages(statuses: Sequence[ModuleStatus]) -> list[str]:
    reasons = "\n".join(module.reason for module in statuses if module.status == "unverified")
    if missing := sorted(set(re.findall(r"No module named '(\w+)'", reasons))):
        return [f"Some modules could not run without {', '.join(missing)}. Install what is missing, and migrate again."]
    return []


def _notes(tree: SourceTree, translation: TranslatedProject, recording: Recording) -> list[str]:
    notes = [f"Nothing was verified, because {recording.problem}."] if recording.problem else []
    notes += recording.notes
    notes += notes_on_libraries(tree, recording.libraries)
    if REPORT_FILE in translation.files:
        notes.append(f"The source has its own {REPORT_FILE}, so the report is in {STATE_FOLDER}/.")
    if EXAMPLES_FILE in translation.files:
        notes.append(
            f"The examples that were found are in {EXAMPLES_FILE}; edit them and pass that file to --examples."
        )

    used_by_file = translation.rewritten.support_names
    support_names = {name for path in tree.sources for name in used_by_file.get(path, ())}
    if support_names & _DATA_LOADING:
        notes.append("Data loading stays on PyTorch, whose batches become JAX arrays.")
    if "DistributedDataParallel" in support_names:
        notes.append(
            "DistributedDataParallel now splits each batch over the devices of one process. Start it without "
            "torchrun, give it the batch of all ranks together, and expect batch statistics over all of that."
        )
    if support_names & {"fully_shard", "fully_sharded_data_parallel", "parallelize_module"}:
        notes.append(
            "FSDP and tensor parallelism now shard over the devices of one process, which is rank 0 of 1. Start it "
            "without torchrun, and give it the batch of all ranks together. Nothing is offloaded to the CPU."
        )

    if recording.cases and (missing := sandbox.missing_protections()):
        notes.append(f"Your code ran without full confinement: {'; '.join(missing)}.")
    return notes
