"""All that another part's worker may use of the migration's: importing a migrated project as the verifier does."""

from maxagent.migration.support_library import imported_support_modules, is_support_file
from maxagent.migration.worker.shared.importer import ProjectImporter, Transform, project_path

__all__ = ["ProjectImporter", "Transform", "imported_support_modules", "is_support_file", "project_path"]
