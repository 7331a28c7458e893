"""Rewriting PyTorch as Flax NNX, and proving the two equal.

Start reading at `api.migrate`. Each layer imports only from those below it:

    api.py            `migrate` and `verify`, which say in what order the steps run
    planning/         `plan`, which works out the memory of a migrated model
    pipeline.py       the steps
    assistant.py      what a language model may do for a migration
    repair/           replacing single functions, and keeping those replacements
    output/           the result, the report and the parity tests
    translation.py    the rewritten project, as the files that go into `OUT`
    verify/           comparing the migrated code with what the original did
    libraries/        `--include`
    examples/         finding examples, and recording the original on them
    project/          reading `SRC` and writing `OUT`
    entries.py        the calls into worker/, which alone imports torch and jax
    rewrite/          the rules
    protocol/         the types that cross the process boundary
    emitted/          the code that is copied into users' projects

Other parts of maxagent use `api`, `weights`, `output.report_contents` and the names below. Each name is imported on
first use, because every child imports this package too, and must not load the rewriter beside the user's code.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxagent.migration.assistant import MigrationAssistant, MigrationSession, SessionAccount
    from maxagent.migration.examples.jobs import hub_cache_access
    from maxagent.migration.examples.proposals import MissingExamples
    from maxagent.migration.examples.reading import read_examples
    from maxagent.migration.examples.recording import ProposedExamples
    from maxagent.migration.in_memory import migrate_in_memory
    from maxagent.migration.migrated_model import MigratedModel, read_migrated_model
    from maxagent.migration.output.report_text import precision_summary
    from maxagent.migration.output.result import MigrationResult, ModuleStatus
    from maxagent.migration.planning.api import MemoryPlan
    from maxagent.migration.protocol.axes import mesh_text
    from maxagent.migration.protocol.cases import EXAMPLES_FILE, ClassKey
    from maxagent.migration.repair.revision import ModuleFailure, Revision
    from maxagent.migration.repair.splicing import ALLOWED_PACKAGES, SpliceError, splice
    from maxagent.migration.support_library import SUPPORT_MODULE, public_signatures
    from maxagent.migration.syntax import support_alias

_HOMES = {
    "assistant": ("MigrationSession", "MigrationAssistant", "SessionAccount"),
    "examples.jobs": ("hub_cache_access",),
    "examples.proposals": ("MissingExamples",),
    "examples.reading": ("read_examples",),
    "examples.recording": ("ProposedExamples",),
    "in_memory": ("migrate_in_memory",),
    "migrated_model": ("MigratedModel", "read_migrated_model"),
    "output.report_text": ("precision_summary",),
    "output.result": ("MigrationResult", "ModuleStatus"),
    "planning.api": ("MemoryPlan",),
    "protocol.axes": ("mesh_text",),
    "protocol.cases": ("EXAMPLES_FILE", "ClassKey"),
    "repair.revision": ("ModuleFailure", "Revision"),
    "repair.splicing": ("ALLOWED_PACKAGES", "SpliceError", "splice"),
    "support_library": ("SUPPORT_MODULE", "public_signatures"),
    "syntax": ("support_alias",),
}

__all__ = [
    "ALLOWED_PACKAGES",
    "EXAMPLES_FILE",
    "SUPPORT_MODULE",
    "ClassKey",
    "MemoryPlan",
    "MigratedModel",
    "MigrationAssistant",
    "MigrationResult",
    "MigrationSession",
    "MissingExamples",
    "ModuleFailure",
    "ModuleStatus",
    "ProposedExamples",
    "Revision",
    "SessionAccount",
    "SpliceError",
    "hub_cache_access",
    "mesh_text",
    "migrate_in_memory",
    "precision_summary",
    "public_signatures",
    "read_examples",
    "read_migrated_model",
    "splice",
    "support_alias",
]

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
