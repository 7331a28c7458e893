"""Migrating and verifying one class without writing a folder, for callers that go on to use its code."""

from dataclasses import dataclass
from pathlib import Path

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration.output.result import ModuleStatus
from maxagent.migration.pipeline import MigratedCode, OriginalRun, Pipeline
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.support_library import support_source
from maxagent.progress import Listener


@dataclass(frozen=True)
class MigratedClass:
    """A migrated file's `source`, what it uses of the support library, and how the class of interest fared.

    `status` is None if the class is no module. `float_weights` names its floating-point weights, if it matched PyTorch.
    """

    source: str
    support_source: str
    status: ModuleStatus | None
    float_weights: list[str]


def migrate_in_memory(file: Path, class_name: str, on_progress: Listener) -> MigratedClass:
    """Migrate a file that stands alone, by rules and with inferred examples, and verify it."""
    with sandbox.scratch_folder() as scratch:
        pipeline = Pipeline(scratch / "out", scratch, on_progress)
        tree, name = pipeline.read_project(file, ()), file.resolve().name
        if others := tree.sources.keys() - {name}:
            raise InputError(f"{file} imports {min(others)}. Put the module and all that it needs in one file.")
        original = pipeline.run_original(tree, pipeline.find_examples(tree)[0])
        migrated = pipeline.compare(original, pipeline.rewrite(original))
        modules = pipeline.report(original, migrated, repairs=()).modules
        return MigratedClass(
            source=migrated.translation.rewritten.sources.get(name, ""),
            support_source=support_source(migrated.translation.support_names),
            status=next((module for module in modules if module.name == class_name), None),
            float_weights=_float_weights(class_name, original, migrated),
        )


def _float_weights(class_name: str, original: OriginalRun, migrated: MigratedCode) -> list[str]:
    for result in migrated.case_results:
        if result.case.name == class_name and result.parity.matches_as_given:
            weights = load_arrays(original.recording.folder, result.case.weights_file)
            return [name for name, array in weights.items() if array.dtype.kind == "f"]
    return []
