"""Where a migration puts its own files in `OUT`, beside those of the source."""

from collections.abc import Iterable

from maxagent.atomic_files import STATE_FOLDER
from maxagent.errors import InputError
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.support_library import is_support_file

REPORT_FILE = "MIGRATION.md"
PARITY_TESTS_FOLDER = "parity_tests"


def report_path(tree: SourceTree) -> str:
    """The report makes way for a file of the same name in the source."""
    return f"{STATE_FOLDER}/{REPORT_FILE}" if REPORT_FILE in tree.other_files else REPORT_FILE


def require_free_names(tree: SourceTree, additions: Iterable[str]) -> None:
    """Refuse a source that has a Python file where the migration must add one of its own."""
    # A module and a package of one name would hide each other, so the source may have neither.
    support_namesakes = filter(is_support_file, (*tree.sources, *tree.unreadable))
    for path in (*additions, *support_namesakes):
        if path in tree.sources or path in tree.unreadable:
            raise InputError(f"{tree.root} has a file {path}, whose name the migrated code needs. Rename it.")
