"""A migration while it is being repaired: what fails, where to look, and how it fares with other sources."""

import ast
import dataclasses
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from maxagent.atomic_files import write_files
from maxagent.migration import pipeline
from maxagent.migration.examples.recording import Recording
from maxagent.migration.output.report import module_statuses
from maxagent.migration.repair.splicing import functions_in
from maxagent.migration.verify.verification import CaseResult, Verifier
from maxagent.source_files import parse_source

ClassKey = tuple[str, str]  # Its file and its name.


@dataclass(frozen=True)
class Failure:
    """`function`, in `file`, is where the fault most likely lies. `inputs` describes the module's tensors."""

    module: ClassKey
    reason: str
    file: str
    function: str
    inputs: list[str]


@dataclass(frozen=True)
class Revision:
    verifier: Verifier
    recording: Recording
    draft: pipeline.Draft
    case_results: list[CaseResult]

    @property
    def sources(self) -> dict[str, str]:
        return self.draft.rewritten.sources

    def verified(self) -> set[ClassKey]:
        statuses = module_statuses(self.draft.rewritten.classes, self.case_results, [], self.recording.observations, "")
        return {(one.file, one.name) for one in statuses if one.status == "verified"}

    def next_failure(self, hopeless: Collection[ClassKey]) -> Failure | None:
        """The smallest module that fails, and that holds none of those which are `hopeless`."""
        hopeful = (one for one in self._failing() if not any(key in hopeless for key in _classes(one)))
        return next(map(self._located, hopeful), None)

    def failure_of(self, module: ClassKey) -> Failure | None:
        """Its own, or else that of a module which it lies in."""
        holders = [one for one in self._failing() if module in _classes(one)]
        own = [one for one in holders if one.case.classes[""][0] == module]
        return next(map(self._located, own or holders), None)

    def has_failure_near(self, path: str) -> bool:
        """In a module of that file, or of one that may import it."""
        reached = self._importers([path])
        return any(file in reached for failing in self._failing() for file, _ in _classes(failing))

    def with_sources(self, changed: Mapping[str, str], focus: ClassKey | None = None) -> "Revision":
        """Checked again on the examples that hold the class `focus`, or else on all that a change could reach."""
        draft, reached = pipeline.with_sources(self.draft, changed), self._importers(changed)
        examples = {
            one.case.example
            for one in self.case_results
            if (focus in _classes(one) if focus else any(file in reached for file, _ in _classes(one)))
        }
        folder = Path(tempfile.mkdtemp(dir=self.verifier.folder))
        out = folder / self.verifier.out.name
        write_files(out, draft.files)
        cases = [case for case in self.recording.cases if case.example in examples]
        verifier = dataclasses.replace(self.verifier, out=out, folder=Path(tempfile.mkdtemp(dir=folder)))
        fresh = verifier.verify(dataclasses.replace(self.recording, cases=cases))
        shutil.rmtree(folder)
        case_results = [*(one for one in self.case_results if one.case.example not in examples), *fresh]
        return dataclasses.replace(
            self, draft=draft, case_results=sorted(case_results, key=lambda one: one.case.example)
        )

    def _importers(self, paths: Collection[str]) -> set[str]:
        """With every file that may import them, however indirectly."""
        reached, pending = set(paths), list(paths)
        while pending:
            path = Path(pending.pop())
            name = path.stem if path.stem != "__init__" else path.parent.name
            found = {other for other, source in self.sources.items() if name in source} - reached
            reached |= found
            pending += found
        return reached

    def _failing(self) -> list[CaseResult]:
        failing = (one for one in self.case_results if one.parity.status in ("mismatch", "unsupported"))
        ours = (one for one in failing if "" in one.case.classes and self._is_in_the_project(one.case.classes[""][0]))
        return sorted(ours, key=lambda one: len(one.case.classes))

    def _is_in_the_project(self, key: ClassKey) -> bool:
        return key[0] in self.verifier.tree.sources and key[0] in self.sources

    def _located(self, result: CaseResult) -> Failure:
        parity, classes = result.parity, result.case.classes
        module, raised = classes[""][0], parity.raised
        trials = result.case.trials[:1]
        inputs = [f"{dtype}{shape}" for one in trials for dtype, shape in zip(one.dtypes, one.shapes, strict=True)]
        if raised and raised.file and raised.line and self._is_in_the_project((raised.file, "")):
            file, line = raised.file, raised.line
            for name, function in functions_in(parse_source(self.sources[file])).items():
                if function.lineno <= line <= (function.end_lineno or 0):
                    quoted = self.sources[file].split("\n")[line - 1].strip()
                    return Failure(module, f"{parity.reason}, which is `{quoted}`", file, name, inputs)
        path = parity.first_divergence or ""
        while path and not (path in classes and self._is_in_the_project(classes[path][0])):
            path = path.rpartition(".")[0]
        method = "__init__" if parity.phase in ("building", "initialising") else "__call__"
        owners = (key for key in classes[path] if self._is_in_the_project(key))
        defined = (key for key in owners if f"{key[1]}.{method}" in functions_in(parse_source(self.sources[key[0]])))
        file, owner = next(defined, classes[path][0])
        return Failure(module, parity.reason, file, f"{owner}.{method}", inputs)


def _classes(result: CaseResult) -> list[ClassKey]:
    return [key for lineage in result.case.classes.values() for key in lineage]


def excerpt(source: str, names: Collection[str]) -> str:
    """The file without those top-level classes and functions that `names` do not lead to."""
    statements, lines = parse_source(source).body, source.split("\n")
    definitions = {node.name: node for node in statements if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    unneeded, pending = dict(definitions), list(names)
    while pending:
        if node := unneeded.pop(pending.pop(), None):
            pending += [one.id for one in ast.walk(node) if isinstance(one, ast.Name)]
    for node in sorted(unneeded.values(), key=lambda one: -one.lineno):
        del lines[min(one.lineno for one in (node, *node.decorator_list)) - 1 : node.end_lineno]
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines))
