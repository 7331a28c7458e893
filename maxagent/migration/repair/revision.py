"""A migration while it is being repaired: what fails, where to look, and how it fares with other sources."""

import dataclasses
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from maxagent.atomic_files import write_files
from maxagent.migration.examples.recording import Recording
from maxagent.migration.output.statuses import module_statuses
from maxagent.migration.protocol.cases import ClassKey
from maxagent.migration.syntax import functions_in
from maxagent.migration.translation import TranslatedProject
from maxagent.migration.verify.verification import CaseResult, Verifier
from maxagent.source_files import parse_source


@dataclass(frozen=True)
class ModuleFailure:
    """A module that does not verify. `function`, in `file`, is where the fault most likely lies.

    `inputs` describes the tensors that the module was given, as in `float32[2, 3]`.
    """

    module: ClassKey
    reason: str
    file: str
    function: str
    inputs: list[str]

    @property
    def module_name(self) -> str:
        return self.module[1]


@dataclass(frozen=True)
class Revision:
    """A translation together with how it fared. `with_sources` gives the next one, already verified."""

    verifier: Verifier
    recording: Recording
    translation: TranslatedProject
    case_results: list[CaseResult]

    @property
    def sources(self) -> dict[str, str]:
        """The migrated files."""
        return self.translation.rewritten.sources

    @property
    def original_sources(self) -> dict[str, str]:
        """The project's files in PyTorch."""
        return self.verifier.tree.sources

    @property
    def examples_source(self) -> str:
        """The examples file in PyTorch."""
        return self.verifier.examples.source

    def verified(self) -> set[ClassKey]:
        """The modules that verify."""
        classes = self.translation.rewritten.classes
        statuses = module_statuses(classes, self.case_results, [], self.recording.observations, "", {})
        return {(module.file, module.name) for module in statuses if module.status == "verified"}

    def next_failure(self, given_up: Collection[ClassKey] = ()) -> ModuleFailure | None:
        """The smallest module that fails, and that holds none of those which have been `given_up`."""
        for result in self._failing_cases():
            if _classes_in(result).isdisjoint(given_up):
                return self._locate_fault(result)
        return None

    def failure_of(self, module: ClassKey) -> ModuleFailure | None:
        """The module's own failure, or else that of a module which holds it."""
        holding = [result for result in self._failing_cases() if module in _classes_in(result)]
        own = [result for result in holding if _top_class(result) == module]
        return next(map(self._locate_fault, own or holding), None)

    def has_failure_near(self, path: str) -> bool:
        """Whether a case fails that holds a module of that file, or of a file that may import it."""
        files = self._with_importers([path])
        return any(result.case.files & files for result in self._failing_cases())

    def with_sources(self, changed: Mapping[str, str], focus: ClassKey | None = None) -> "Revision":
        """Change some files, and check again the examples that hold `focus`, or else all that the change may reach."""
        if focus:
            affected = [result for result in self.case_results if focus in _classes_in(result)]
        else:
            files = self._with_importers(changed)
            affected = [result for result in self.case_results if result.case.files & files]
        examples = {result.case.example for result in affected}

        translation = self.translation.with_sources(changed)
        unaffected = [result for result in self.case_results if result.case.example not in examples]
        case_results = [*unaffected, *self._verify(translation, examples)]
        case_results.sort(key=lambda result: result.case.example)
        return dataclasses.replace(self, translation=translation, case_results=case_results)

    def _verify(self, translation: TranslatedProject, examples: Collection[int]) -> list[CaseResult]:
        folder = Path(tempfile.mkdtemp(dir=self.verifier.folder))
        out = folder / self.verifier.out.name
        write_files(out, translation.files_to_check(self.verifier.edits))
        verifier = dataclasses.replace(self.verifier, out=out, folder=Path(tempfile.mkdtemp(dir=folder)))
        cases = [case for case in self.recording.cases if case.example in examples]
        case_results = verifier.verify(dataclasses.replace(self.recording, cases=cases))
        shutil.rmtree(folder)
        return case_results

    def _with_importers(self, paths: Collection[str]) -> set[str]:
        """These files, and every file that may import them however indirectly. Naming a module counts as importing."""
        reached, pending = set(paths), list(paths)
        while pending:
            path = Path(pending.pop())
            module_name = path.parent.name if path.stem == "__init__" else path.stem
            importers = {other for other, source in self.sources.items() if module_name in source} - reached
            reached |= importers
            pending += importers
        return reached

    def _failing_cases(self) -> list[CaseResult]:
        """Those whose top module is the project's own, the smallest model first."""
        failing = []
        for result in self.case_results:
            has_failed = result.parity.status in ("mismatch", "unsupported")
            if has_failed and "" in result.case.classes and self._may_repair(_top_class(result)[0]):
                failing.append(result)
        return sorted(failing, key=lambda result: len(result.case.classes))

    def _may_repair(self, file: str) -> bool:
        """Only the project's own files are repaired, and no library's excerpt."""
        return file in self.original_sources and file in self.sources

    def _locate_fault(self, result: CaseResult) -> ModuleFailure:
        """Blame the function that raised, or else a method of the first submodule that differs."""
        module, reason, raised = _top_class(result), result.parity.reason, result.parity.raised
        inputs = _describe_inputs(result)
        if raised and raised.file and raised.line and self._may_repair(raised.file):
            source = self.sources[raised.file]
            for name, function in functions_in(parse_source(source)).items():
                if function.lineno <= raised.line <= (function.end_lineno or 0):
                    quoted = source.split("\n")[raised.line - 1].strip()
                    return ModuleFailure(module, f"{reason}, which is `{quoted}`", raised.file, name, inputs)

        is_in_constructor = result.parity.phase in ("building", "initialising", "loading weights")
        method = "__init__" if is_in_constructor else "__call__"
        file, owner = self._class_that_defines(method, self._lineage_at_the_divergence(result))
        return ModuleFailure(module, reason, file, f"{owner}.{method}", inputs)

    def _lineage_at_the_divergence(self, result: CaseResult) -> list[ClassKey]:
        """The class and bases of the project's innermost submodule around the first one that differs."""
        classes, path = result.case.classes, result.parity.first_divergence or ""
        while path:
            if path in classes and self._may_repair(classes[path][0][0]):
                break
            path = path.rpartition(".")[0]
        return classes[path]

    def _class_that_defines(self, method: str, lineage: list[ClassKey]) -> ClassKey:
        for file, name in lineage:
            if self._may_repair(file) and f"{name}.{method}" in functions_in(parse_source(self.sources[file])):
                return file, name
        return lineage[0]


def _top_class(result: CaseResult) -> ClassKey:
    return result.case.classes[""][0]


def _classes_in(result: CaseResult) -> set[ClassKey]:
    return {cls for lineage in result.case.classes.values() for cls in lineage}


def _describe_inputs(result: CaseResult) -> list[str]:
    if not result.case.trials:
        return []
    trial = result.case.trials[0]
    return [f"{dtype}{shape}" for dtype, shape in zip(trial.dtypes, trial.shapes, strict=True)]
