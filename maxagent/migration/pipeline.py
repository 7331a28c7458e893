"""The steps of one migration. `maxagent.agents.max_code` decides which of them run."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from maxagent import sandbox
from maxagent.atomic_files import STATE_FOLDER
from maxagent.errors import InputError
from maxagent.migration import support_library
from maxagent.migration.examples.recording import Examples, Recording
from maxagent.migration.libraries.inclusion import libraries_to_include
from maxagent.migration.output import report_text
from maxagent.migration.output.report import MigrationResult, Repair, module_statuses
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.cuts import cut_lines, without_cuts
from maxagent.migration.repair.splicing import support_alias
from maxagent.migration.rewrite import Gap, Rewritten, rewrite_project
from maxagent.migration.verify.unrun_lines import unrun_lines
from maxagent.migration.verify.verification import CaseResult
from maxagent.source_files import describe_syntax_error, encode_like, encode_source, parse_source, read_source
from maxagent.tested_versions import REQUIREMENTS_FILE

# By the support library's names that call for them.
_NOTES = {
    "DataLoader torch_data torchvision save_image": "Data loading stays on PyTorch, whose batches become JAX arrays.",
    "DistributedDataParallel": "DistributedDataParallel now splits each batch over the devices of one process. "
    "Start it without torchrun, give it the batch of all ranks together, and expect batch statistics over all of that.",
}


@dataclass(frozen=True)
class Draft:
    """The rewritten project, and the content of every file that goes into `OUT`. A model has `filled` some gaps."""

    rewritten: Rewritten
    files: dict[str, bytes]
    filled: Sequence[Gap] = ()

    @property
    def jax_examples(self) -> str | None:
        return self.rewritten.sources.get(EXAMPLES_FILE)


def read_examples(path: Path) -> Examples:
    source = read_source(path, "examples file")
    try:
        parse_source(source)
    except SyntaxError as error:
        raise InputError(f"The examples file {path} has a {describe_syntax_error(error)}. Fix that line.") from None
    return Examples(source, str(path))


def draft(tree: SourceTree, examples: Examples | None, recording: Recording) -> Draft:
    """The examples are rewritten along with the project, to build the same models on the JAX side."""
    sources = {**tree.sources, **({EXAMPLES_FILE: examples.source} if examples else {})}
    included = tree.included
    rewritten = rewrite_project(sources | included.relinked | included.sources, recording.observations, tree.package)
    rewritten.sources = {path: without_cuts(text) for path, text in rewritten.sources.items()}
    files = included.notices | {
        path: encode_source(rewritten.sources.get(path, without_cuts(text))) for path, text in included.sources.items()
    }
    for path in (*tree.sources, *tree.unreadable, *tree.other_files):
        try:
            original = (tree.root / path).read_bytes()
        except OSError:
            continue
        new = rewritten.sources.get(path)
        files[path] = original if new in (None, tree.sources.get(path)) else encode_like(original, new or "")
    support = support_library.support_files(name for names in rewritten.support_names.values() for name in names)
    additions = {
        **support,
        REQUIREMENTS_FILE: report_text.requirements([*support.values(), *rewritten.sources.values()]),
    }
    if examples and not examples.is_users:
        additions[EXAMPLES_FILE] = examples.source
    require_free_names(tree, additions)
    return Draft(rewritten, {path: encode_source(text) for path, text in additions.items()} | files)


def require_free_names(tree: SourceTree, additions: Iterable[str]) -> None:
    # A module and a package of one name would hide each other, so the source may have neither.
    support_namesakes = filter(support_library.is_support_file, (*tree.sources, *tree.unreadable))
    for path in (*additions, *support_namesakes):
        if path in tree.sources or path in tree.unreadable:
            raise InputError(f"{tree.root} has a file {path}, whose name the migrated code needs. Rename it.")


def with_sources(drafted: Draft, changed: Mapping[str, str]) -> Draft:
    """The support library grows by whatever the new sources use."""
    if not changed:
        return drafted
    files, names = dict(drafted.files), dict(drafted.rewritten.support_names)
    for path, source in changed.items():
        names[path] = {*names.get(path, ()), *re.findall(rf"\b{support_alias(source)}\.(\w+)", source)}
        files[path] = encode_like(files[path], source)
    rewritten = replace(drafted.rewritten, sources=drafted.rewritten.sources | dict(changed), support_names=names)
    return with_support(Draft(rewritten, files), ())


def with_support(drafted: Draft, more: Iterable[str]) -> Draft:
    """`more` are names of the support library that code outside the draft needs."""
    support = support_library.support_files(set(more).union(*drafted.rewritten.support_names.values()))
    return replace(drafted, files=drafted.files | {path: source.encode() for path, source in support.items()})


def without_gaps_in(drafted: Draft, repairs: Sequence[Repair]) -> Draft:
    functions = {(one.file, one.function.replace(".__call__", ".forward")) for one in repairs}
    gaps = drafted.rewritten.gaps
    filled = [gap for gap in gaps if (gap.file, ".".join(filter(None, (gap.cls, gap.function)))) in functions]
    rewritten = replace(drafted.rewritten, gaps=[gap for gap in gaps if gap not in filled])
    return replace(drafted, rewritten=rewritten, filled=filled)


def conclude(
    tree: SourceTree,
    out: Path,
    checked: Path,
    drafted: Draft,
    recording: Recording,
    case_results: list[CaseResult],
    why_unverified: str,
) -> MigrationResult:
    """`checked` is the folder with the files that were verified, which may not be in `out` yet."""
    rewritten = drafted.rewritten
    sources = tree.sources | tree.included.sources
    # A library's tables name many layers that this project never builds.
    built = {key for case in recording.cases for lineage in case.classes.values() for key in lineage}
    classes = [cls for cls in rewritten.classes if cls.file in tree.sources or (cls.file, cls.name) in built]
    classes = [cls for cls in classes if cls.file in sources]
    gaps = [gap for gap in rewritten.gaps if gap.file in sources and _is_still_marked(gap, checked)]
    unrun = unrun_lines(tree.sources, recording.observations) | {
        path: sorted(set(seen.unrun_lines) - cut_lines(sources[path]))
        for path, seen in recording.observations.items()
        if path in tree.included.sources
    }
    gaps += [
        replace(gap, reason=f"{gap.reason}; a model rewrote the function, but no example runs this line")
        for gap in drafted.filled
        if gap.line in unrun.get(gap.file, ())
    ]
    notes = [f"Nothing was verified, because {recording.problem}."] if recording.problem else []
    notes += recording.notes
    notes += _notes_on_libraries(tree, recording)
    if report_text.REPORT_FILE in drafted.files:
        notes.append(f"The source has its own {report_text.REPORT_FILE}, so the report is in {STATE_FOLDER}/.")
    if EXAMPLES_FILE in drafted.files:
        notes.append(
            f"The examples that were found are in {EXAMPLES_FILE}; edit them and pass that file to --examples."
        )
    names = {name for path, used in rewritten.support_names.items() if path in tree.sources for name in used}
    notes += [note for signs, note in _NOTES.items() if names & set(signs.split())]
    if recording.cases and (missing := sandbox.missing_protections()):
        notes.append(f"Your code ran without full confinement: {'; '.join(missing)}.")
    return MigrationResult(
        out=out,
        support=support_library.SUPPORT_MODULE,
        modules=module_statuses(classes, case_results, gaps, recording.observations, why_unverified),
        untranslated=gaps,
        problems={**tree.unreadable, **rewritten.failures},
        left_alone=tree.left_alone,
        unrun_lines={path: lines for path, lines in sorted(unrun.items()) if lines},
        notes=notes,
    )


def _notes_on_libraries(tree: SourceTree, recording: Recording) -> list[str]:
    notes = [
        f"This code imports {name}, which is built on PyTorch. To migrate what it uses of it, pass --include {name}."
        for name in libraries_to_include(tree, recording.libraries)
    ]
    for name in tree.included.packages:
        is_used = f"{name}_jax/ORIGIN.txt" in tree.included.notices
        notes.append(
            f"The parts of {name} that this code reaches are in {name}_jax, with its licence."
            if is_used
            else f"This code reaches nothing in {name} that is part of a model."
        )
    if tree.included.unreached:
        notes.append(f"No example reaches these, so they stay on PyTorch: {', '.join(tree.included.unreached)}.")
    return notes


def _is_still_marked(gap: Gap, out: Path) -> bool:
    """The user may have filled the gap since."""
    file = out / gap.file
    return file.is_file() and gap.reason.encode("ascii", "ignore")[:60] in file.read_bytes()
