"""Examples that an assistant proposes for the modules that inference could not call.

An example here is the text that follows `yield` in an examples file.
"""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from maxagent.migration.examples.finder import with_examples
from maxagent.migration.examples.recording import Examples, ProposedExamples, Recording, record
from maxagent.migration.project.manifest import Manifest
from maxagent.migration.project.tree import SourceTree, neighbours
from maxagent.migration.protocol.cases import ClassKey
from maxagent.migration.protocol.import_paths import module_name
from maxagent.migration.rewrite import ModuleClass
from maxagent.source_files import parse_source

# A manifest without `proposals` is of an earlier release, which recorded them only under this comment.
_CREDITED_BLOCK = re.compile(r"(?m)^    # Proposed by (.+)\.\n((?:    yield .+\n)+)")


@dataclass(frozen=True)
class ExampleOutcome:
    """What an example did under PyTorch. `classes` are those in its model, if it worked."""

    classes: set[ClassKey]
    error: str | None


@dataclass(frozen=True)
class MissingExamples:
    """The modules that no working example runs, by file, and what an assistant needs in order to propose some."""

    classes_by_file: dict[str, list[str]]
    tree: SourceTree
    scratch: Path

    def source_of(self, path: str) -> str:
        return self.tree.sources[path]

    def module_name_of(self, path: str) -> str:
        """The name under which an example loads the file."""
        return module_name(self.tree.root, path, self.tree.package)

    def files_imported_by(self, path: str) -> list[str]:
        """The project's other files that it imports, from its own folder or from the root."""
        parsed = parse_source(self.source_of(path))
        imported = [
            (folder / neighbour).as_posix()
            for folder in (Path(path).parent, Path())
            for neighbour in neighbours(self.tree.root / folder, parsed)
        ]
        return [other for other in dict.fromkeys(imported) if other in self.tree.sources and other != path]

    def try_example(self, example: str) -> ExampleOutcome:
        """Run one example under PyTorch, in the sandbox."""
        return _try_example(example, self.tree, self.scratch)


def find_missing(
    classes: Sequence[ModuleClass], tree: SourceTree, recording: Recording, scratch: Path
) -> MissingExamples | None:
    """The project's callable modules that are in no working example, or None if every one is."""
    covered = _classes_in_working_cases(recording)
    classes_by_file: dict[str, list[str]] = {}
    for cls in classes:
        if cls.file in tree.sources and "forward" in cls.first_lines and (cls.file, cls.name) not in covered:
            classes_by_file.setdefault(cls.file, []).append(cls.name)
    return MissingExamples(classes_by_file, tree, scratch) if classes_by_file else None


def with_proposals(examples: Examples | None, proposals: Sequence[ProposedExamples]) -> Examples | None:
    """Add proposals to the examples that were found."""
    for proposal in proposals:
        earlier = examples.proposals if examples else ()
        extended = with_examples(examples, proposal.examples, f"Proposed by {proposal.model}.")
        examples = replace(extended, proposals=(*earlier, proposal))
    return examples


def carry_over(manifest: Manifest, tree: SourceTree, scratch: Path) -> list[ProposedExamples]:
    """The proposals of the last migration that still run. The repairs that they led to need them to verify."""
    kept = []
    for proposal in recorded_in(manifest):
        if working := [example for example in proposal.examples if _try_example(example, tree, scratch).classes]:
            kept.append(ProposedExamples(proposal.model, working))
    return kept


def recorded_in(manifest: Manifest) -> list[ProposedExamples]:
    """The proposals that a migration used."""
    if "proposals" in manifest:
        return [ProposedExamples(**proposal) for proposal in manifest["proposals"]]
    earlier = manifest.get("examples")
    if not earlier or earlier["is_users"]:
        return []
    return [
        ProposedExamples(model, [line.removeprefix("    yield ") for line in lines.splitlines()])
        for model, lines in _CREDITED_BLOCK.findall(earlier["source"])
    ]


def _try_example(example: str, tree: SourceTree, scratch: Path) -> ExampleOutcome:
    recording = record(tree, with_examples(None, [example]), Path(tempfile.mkdtemp(dir=scratch), "proposal"))
    error = recording.problem or next((case.error for case in recording.cases), None)
    return ExampleOutcome(_classes_in_working_cases(recording), str(error) if error else None)


def _classes_in_working_cases(recording: Recording) -> set[ClassKey]:
    working = (case for case in recording.cases if not case.error)
    return {cls for case in working for lineage in case.classes.values() for cls in lineage}
