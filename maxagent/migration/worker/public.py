"""All that another part's worker may use of the migration's: importing a migrated project as the verifier does."""

from maxagent.migration.support_library import imported_support_modules, is_support_file
from maxagent.migration.worker.shared.importer import ProjectImporter, Transform, project_path
from maxagent.migration.worker.shared.more_support import extend_support, run_definitions
from maxagent.migration.worker.shared.submodule_calls import SubmoduleCall, watching

__all__ = [
    "ProjectImporter",
    "SubmoduleCall",
    "Transform",
    "extend_support",
    "imported_support_modules",
    "is_support_file",
    "project_path",
    "run_definitions",
    "watching",
]
