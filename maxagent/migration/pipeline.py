"""The steps of a migration. `api.py` puts them in order."""

import dataclasses
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from maxagent.atomic_files import write_files
from maxagent.migration.assistant import MigrationSession
from maxagent.migration.examples import proposals
from maxagent.migration.examples.finder import infer_examples, observe_command
from maxagent.migration.examples.proposals import MissingExamples
from maxagent.migration.examples.recording import Examples, Recording, record, with_observations
from maxagent.migration.libraries.inclusion import with_excerpts, with_libraries
from maxagent.migration.output import parity_export, report_text
from maxagent.migration.output.axes_table import axes_table
from maxagent.migration.output.conclusion import conclude
from maxagent.migration.output.result import MigrationResult
from maxagent.migration.project.commands import portable_command
from maxagent.migration.project.destination import Destination
from maxagent.migration.project.edits import Edits
from maxagent.migration.project.layout import report_path
from maxagent.migration.project.manifest import ManifestExamples, ManifestProposal, Recipe
from maxagent.migration.project.tree import SourceTree, scan
from maxagent.migration.protocol.axes import MeshSizes
from maxagent.migration.protocol.found_examples import Obstacles
from maxagent.migration.repair import earlier_repairs
from maxagent.migration.repair.earlier_repairs import SavedRepair
from maxagent.migration.repair.revision import Revision
from maxagent.migration.translation import TranslatedProject, translate
from maxagent.migration.verify import earlier_checks, training
from maxagent.migration.verify.coverage import FileCoverage, coverage_of, statement_lines
from maxagent.migration.verify.earlier_checks import Checks
from maxagent.migration.verify.sharded import ShardingStatus, check_sharded
from maxagent.migration.verify.training import TrainingRun, TrainingStatus
from maxagent.migration.verify.verification import CaseResult, Verifier
from maxagent.progress import Listener, Update

_SWITCHED_OFF = "verification was switched off"


@dataclass(frozen=True)
class OriginalRun:
    """The PyTorch side: the source with its libraries' excerpts, and what it did on the examples and in training."""

    tree: SourceTree
    examples: Examples | None
    recording: Recording
    training_run: TrainingRun | None = None


@dataclass(frozen=True)
class MigratedCode:
    """The JAX side. `folder` holds the files that are checked, and `case_results` says how they fared.

    `by_rules` is the translation without any repair. `carried_repairs` are those of earlier migrations, each either in
    `translation` or set aside.
    """

    translation: TranslatedProject
    by_rules: TranslatedProject
    folder: Path
    carried_repairs: list[SavedRepair] = field(default_factory=list)
    case_results: list[CaseResult] = field(default_factory=list)


@dataclass(frozen=True)
class Pipeline:
    """The steps of one migration into `out`, in the order in which they run. Only `write` changes `out`."""

    out: Path
    scratch: Path
    on_progress: Listener
    verifies: bool = True
    edits: Edits = field(default_factory=Edits)

    def read_project(self, source: Path, packages: Sequence[str]) -> SourceTree:
        """Read the source, and check that the libraries to include can be."""
        self._announce(f"Reading {source}")
        return with_libraries(scan(source), packages)

    def find_examples(self, tree: SourceTree, command: str | None = None) -> tuple[Examples | None, Obstacles]:
        """Record examples from the user's command, or else infer them from the source and say why some are missing."""
        if command is not None:
            self._announce(f"Watching {command}")
            return observe_command(tree, command, self.scratch), {}
        self._announce("Looking for ways to build and call each module")
        return infer_examples(tree, self.scratch)

    def run_original(
        self,
        tree: SourceTree,
        examples: Examples | None,
        command: str | None = None,
        earlier_training: TrainingRun | None = None,
    ) -> OriginalRun:
        """Run the examples under PyTorch, and the command too if the project trains and has not been run before."""
        if tree.included.packages:
            self._announce(f"Following the examples into {', '.join(tree.included.packages)}")
            tree = with_excerpts(tree, examples, self.scratch)
        if examples is None:
            return OriginalRun(tree, None, Recording(self.scratch))

        self._announce("Running the examples under PyTorch")
        recording = record(tree, examples, self._new_folder("recording"))
        if not command or not training.trains(tree):
            return OriginalRun(tree, examples, recording)

        self._announce("Training under PyTorch")
        training_run = earlier_training or training.run_original(tree, command, self.scratch)
        return OriginalRun(tree, examples, with_observations(recording, training_run.observations), training_run)

    def rewrite(self, original: OriginalRun, saved_repairs: Sequence[SavedRepair] = ()) -> MigratedCode:
        """Translate the project by rules, and put back the repairs of earlier migrations that still fit."""
        by_rules = translate(original.tree, original.examples, original.recording)
        translation, carried_repairs = earlier_repairs.applied(by_rules, original.tree, saved_repairs)
        return MigratedCode(translation, by_rules, self._stage(translation), carried_repairs)

    def take_as_it_is(self, original: OriginalRun) -> MigratedCode:
        """In place of `rewrite`, take the code that is in `out`. The rules still give its examples and its classes."""
        by_rules = translate(original.tree, original.examples, original.recording)
        return MigratedCode(by_rules, by_rules, self.out)

    def missing_examples(self, original: OriginalRun, migrated: MigratedCode) -> MissingExamples | None:
        """The modules that no working example runs, if there are any."""
        classes = migrated.translation.rewritten.classes
        return proposals.find_missing(classes, original.tree, original.recording, self.scratch)

    def compare(self, original: OriginalRun, migrated: MigratedCode, earlier: Checks | None = None) -> MigratedCode:
        """Replay the recorded examples under JAX, but for those whose `earlier` checks still hold.

        A carried repair that no longer helps is set aside.
        """
        if not migrated.translation.jax_examples:
            return migrated
        verifier, recording = self._verifier(original, migrated), original.recording
        case_results = verifier.verify(recording, earlier_checks.still_valid(earlier or {}, verifier, recording))
        migrated = dataclasses.replace(migrated, case_results=case_results)
        if not migrated.carried_repairs:
            return migrated
        revision, carried_repairs = earlier_repairs.reverified(
            self._revision(original, migrated), migrated.by_rules, migrated.carried_repairs
        )
        return dataclasses.replace(self._adopt(revision, migrated), carried_repairs=carried_repairs)

    def compare_sharded(self, original: OriginalRun, migrated: MigratedCode, mesh: MeshSizes) -> ShardingStatus | None:
        """Hold the models, sharded over simulated devices, to what they computed in `compare`, if that ran any."""
        if not migrated.case_results:
            return None
        return check_sharded(self._verifier(original, migrated), original.recording, migrated.case_results, mesh)

    def repair(self, original: OriginalRun, migrated: MigratedCode, assistant: MigrationSession) -> MigratedCode:
        """Hand the modules that failed the comparison to the assistant, if any did."""
        if not migrated.case_results:
            return migrated
        revision = self._revision(original, migrated)
        if revision.next_failure() is None:
            return migrated
        return self._adopt(assistant.repair(revision), migrated)

    def report(
        self,
        original: OriginalRun,
        migrated: MigratedCode,
        repairs: Sequence[SavedRepair],
        notes_on_out: Sequence[str] = (),
        assistant: MigrationSession | None = None,
        obstacles: Obstacles | None = None,
    ) -> MigrationResult:
        """Give each module its status, compare training, and gather the notes."""
        result = conclude(
            self.out,
            original.tree,
            original.recording,
            migrated.translation,
            migrated.folder,
            migrated.case_results,
            repairs=[repair.credit for repair in repairs if not repair.set_aside],
            why_unverified="no example runs it; add one with --examples" if self.verifies else _SWITCHED_OFF,
            obstacles=(obstacles or {}) if self.verifies else {},
        )
        notes = [
            *result.notes,
            *earlier_repairs.notes_on_set_aside(repairs),
            *earlier_repairs.notes_on_unknown_originals(migrated.carried_repairs),
            *notes_on_out,
        ]
        training_status = self._compare_training(original, migrated)
        coverage = _coverage(original, migrated, training_status)
        result = dataclasses.replace(result, training=training_status, coverage=coverage, notes=notes)
        if assistant and (account := assistant.account()):
            if account.trouble:
                notes = [*notes, f"{account.trouble}, so rules alone did the rest."]
            result = dataclasses.replace(result, usage=account.usage, notes=notes)
        return result

    def write(
        self,
        destination: Destination,
        original: OriginalRun,
        migrated: MigratedCode,
        result: MigrationResult,
        repairs: Sequence[SavedRepair],
        command: str | None,
        packages: Sequence[str],
    ) -> MigrationResult:
        """Write the code, its parity tests, the report and the manifest into `out`, in one step.

        Returns the result with what became of the user's edits.
        """
        self._announce(f"Writing {self.out}")
        tree, examples, translation = original.tree, original.examples, migrated.translation
        tests = parity_export.parity_files(
            migrated.case_results, original.recording.folder, translation.jax_examples or "", tree.package
        )
        generated = tests | earlier_repairs.set_aside_files(repairs)
        support_in_use = destination.support_in_use([*generated, *translation.files])
        translation = translation.with_support(support_in_use, axes_table(migrated.case_results))
        merge = self.edits.merge(translation.files)
        result = dataclasses.replace(result, conflicts=merge.conflicts, notes=[*result.notes, *merge.notes()])
        generated[report_path(tree)] = report_text.markdown(result, bool(tests), tree.root).encode()

        recipe = Recipe(
            examples=None,
            command=portable_command(command, tree) if command else None,
            include=list(packages),
            repairs=[repair.to_json() for repair in repairs],
        )
        if migrated.case_results:
            verifier = self._verifier(original, migrated)
            recipe["checks"] = earlier_checks.to_keep(migrated.case_results, verifier, original.recording)
        if examples:
            recipe["examples"] = ManifestExamples(
                source=examples.source, origin=Path(examples.origin).name, is_users=examples.is_users
            )
            recipe["proposals"] = [
                ManifestProposal(model=proposal.model, examples=proposal.examples) for proposal in examples.proposals
            ]
        destination.write(translation.files, generated, recipe)
        return result

    def _compare_training(self, original: OriginalRun, migrated: MigratedCode) -> TrainingStatus | None:
        if self.verifies and original.training_run:
            self._announce("Training under JAX")
            return training.compare(original.tree, original.training_run, migrated.folder, self.scratch)
        if training.trains(original.tree):
            return TrainingStatus("unverified", "give its command to --observe" if self.verifies else _SWITCHED_OFF)
        return None

    def _verifier(self, original: OriginalRun, migrated: MigratedCode) -> Verifier:
        examples, jax_examples = original.examples, migrated.translation.jax_examples
        assert examples is not None and jax_examples is not None
        return Verifier(
            original.tree, migrated.folder, examples, jax_examples, self.scratch, self.on_progress, edits=self.edits
        )

    def _revision(self, original: OriginalRun, migrated: MigratedCode) -> Revision:
        verifier = self._verifier(original, migrated)
        return Revision(verifier, original.recording, migrated.translation, migrated.case_results)

    def _adopt(self, revision: Revision, migrated: MigratedCode) -> MigratedCode:
        folder = self._stage(revision.translation)
        return dataclasses.replace(
            migrated, translation=revision.translation, folder=folder, case_results=revision.case_results
        )

    def _stage(self, translation: TranslatedProject) -> Path:
        """Write a translation into a scratch folder of `out`'s name, where children can import it."""
        folder = self._new_folder(self.out.name)
        write_files(folder, translation.files_to_check(self.edits))
        return folder

    def _new_folder(self, name: str) -> Path:
        """An unused path in the scratch folder that ends in `name`."""
        return Path(tempfile.mkdtemp(dir=self.scratch), name)

    def _announce(self, message: str) -> None:
        self.on_progress(Update(message))


def _coverage(original: OriginalRun, migrated: MigratedCode, trained: TrainingStatus | None) -> list[FileCoverage]:
    """Of the project's files that the rules changed. The others run as they always did."""
    rewritten = migrated.by_rules.rewritten.sources
    changed = {path: source for path, source in original.tree.sources.items() if rewritten.get(path) != source}
    called = (result for result in migrated.case_results if result.parity.phase != "loading weights")
    runs = [(result.parity.status, result.case.lines) for result in called]
    if trained and original.training_run:
        observed = {path: seen for path, seen in original.training_run.observations.items() if path in changed}
        lines = {path: sorted(statement_lines(changed[path]) - {*seen.unrun_lines}) for path, seen in observed.items()}
        runs.append((trained.status, lines))
    return coverage_of(changed, runs)
